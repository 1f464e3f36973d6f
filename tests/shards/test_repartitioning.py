from unittest import mock

import numpy as np
import pandas as pd
from hypothesis import given, settings, strategies as st

from inputfns.shards import Shards, repartitioning


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 9))
def test_partitioning_in_rounds_gives_the_shards_of_one_round(before, after):
    data = Shards.from_pandas(pd.DataFrame({"key": np.arange(60) % 23, "id": range(60)}), before)
    expected = [each["id"].tolist() for each in data.partition_by("key", after).collect()]
    with mock.patch.object(repartitioning, "_MAX_FAN_OUT", 2):
        parted = data.partition_by("key", after)
        assert [each["id"].tolist() for each in parted.collect()] == expected
        assert len(parted) == 60


def test_the_pieces_are_far_fewer_than_the_square_of_the_shards():
    pieces, real = [], repartitioning._buckets

    def buckets(*arguments, **settings):
        pieces.extend(found := real(*arguments, **settings))
        return found

    data = Shards.from_pandas(pd.DataFrame({"key": range(640)}), 64)
    with mock.patch.object(repartitioning, "_buckets", buckets):
        assert len(data.partition_by("key", 64)) == 640
    assert len(pieces) <= 2 * 64 * 8
