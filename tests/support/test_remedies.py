"""Scratch space is missing or full, and each case then does what the message says."""

import numpy as np
import pandas as pd
import pytest

import inputfns as ifn
from tests.helpers import open_scratch, write
from tests.wals.plain import ratings, read

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:inputfns")]


@pytest.fixture
def start_with(monkeypatch):
    """Set TMPDIR as a new program would find it: `tempfile` reads it only once."""

    def start(folder):
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr("tempfile.tempdir", None)

    return start


def spilled():
    """Without a cluster, an input keeps the rows of shards in scratch space."""
    return ifn.shards_input_fn(ifn.shards.Shards.from_pandas(pd.DataFrame({"a": [1, 2]}), 1))


def test_a_missing_tmpdir_is_made(tmp_path, start_with):
    start_with(folder := tmp_path / "scratch")
    with pytest.warns(UserWarning, match="Make that folder before the program starts"):
        spilled()
    folder.mkdir()
    start_with(folder)
    fn = spilled()
    assert open_scratch(folder)
    assert fn.head()["a"].tolist() == [1, 2]


def test_tmpdir_is_pointed_at_a_folder_that_can_be_written(tmp_path, monkeypatch, start_with):
    path = write(tmp_path / "t.parquet", {"a": np.arange(50_000)})
    shuffled = ifn.parquet_input_fn(path, batch_size=5000, shuffle=True, memory_budget=1 << 16)

    def order():
        return np.concatenate([batch["a"] for batch in shuffled.replace().as_numpy_iterator()])

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ifn.InputError, match="point TMPDIR at a larger disk"):
        spilled()
    with pytest.warns(UserWarning, match="Point TMPDIR at a folder that has room"):
        expected = order()
    start_with(tmp_path)
    assert spilled().head()["a"].tolist() == [1, 2]
    np.testing.assert_array_equal(order(), expected)


def test_a_larger_memory_budget_spares_wals_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ifn.InputError, match="or raise memory_budget"):
        read(ratings(), memory_budget=1)
    assert read(ratings(), memory_budget=1 << 20).shape == (30, 40)
