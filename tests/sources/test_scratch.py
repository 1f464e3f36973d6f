"""Scratch space is linear in the data."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.sources.slices import compacted
from inputfns.store import store
from tests.helpers import scratch_bytes
from tests.tables import values_of


@pytest.fixture(autouse=True)
def nothing_pinned_in_memory(monkeypatch):
    monkeypatch.setattr(store, "_MOST_PINNED_IN_MEMORY", 0)


@pytest.mark.parametrize("kind", ["stream", "shards"])
def test_a_large_dictionary_is_not_stored_with_every_piece(scratch, kind):
    words = [f"{number:0100}" for number in np.random.default_rng(0).permutation(200_000)]
    frame = pd.DataFrame({"word": pd.Categorical(words)})
    if kind == "stream":
        fn = ifn.arrow_input_fn(pa.table(frame).to_reader())
    else:
        fn = ifn.shards_input_fn(ifn.shards.Shards.from_pandas([frame]))
    assert 0 < scratch_bytes(scratch) < 1.5 * 200_000 * 100
    assert values_of(fn._pipeline)["word"] == [word.encode() for word in words]


WORDS = pa.array(["a", None, "b", "c", "d", "b"]).dictionary_encode()
LISTS = pa.ListArray.from_arrays([0, 1, None, 3, 6], WORDS)


@pytest.mark.parametrize(
    "array",
    [
        WORDS,
        LISTS,
        pa.FixedSizeListArray.from_arrays(WORDS, 2),
        pa.MapArray.from_arrays([0, 1, 3, 3, 6], pa.array(range(6)), WORDS),
        pa.StructArray.from_arrays([LISTS, pa.array(range(4))], ["lists", "number"]),
    ],
    ids=lambda array: type(array).__name__,
)
def test_a_compact_copy_has_the_same_values_at_any_depth(array):
    batch = pa.record_batch({"column": array})[1:2]
    copy = compacted(batch)
    copy.validate(full=True)
    assert copy.schema == batch.schema
    assert copy.to_pylist() == batch.to_pylist()
    assert '"d"' not in str(copy.column(0))


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_sparse_json_keys_cost_no_more_than_their_text(scratch, tmp_path, nested):
    cells = [{f"k{row % 500}": row} for row in range(30_000)]
    records = [{"id": row, **({"in": c} if nested else c)} for row, c in enumerate(cells)]
    path = tmp_path / "t.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    fn = ifn.json_input_fn(path, columns=["id"])
    assert 0 < scratch_bytes(scratch) < 3 * path.stat().st_size
    assert values_of(fn._pipeline)["id"] == list(range(30_000))
    column, leaf = ("in", "in.k7") if nested else ("k7", "k7")
    found = values_of(fn.replace(columns=[column], nulls={column: -1})._pipeline)[leaf]
    assert found == [row if row % 500 == 7 else -1 for row in range(30_000)]
