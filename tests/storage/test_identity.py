"""A file that changes is noticed before any of its new rows, and a mere copy is not a change."""

import os
import pickle
import shutil

import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import rows, write
from tests.tables import values_of

PLAIN = {"compression": None, "use_dictionary": False}
BIG = 3_000_000


def overwrite(path, other):
    with open(path, "r+b") as file:
        file.write(other.read_bytes())


def test_a_file_that_is_overwritten_while_it_is_read_gives_no_foreign_row(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": np.arange(BIG)}, BIG, **PLAIN)
    other = write(tmp_path / "other", {"id": -1 - np.arange(BIG)}, BIG, **PLAIN)
    batches = iter(ifn.parquet_input_fn(path, batch_size=10_000, memory_budget=8 << 20)())
    next(batches)
    overwrite(path, other)
    with pytest.raises(Exception, match="has changed"):
        for batch in batches:
            assert batch["id"].numpy().min() >= 0
    assert ifn.parquet_input_fn(path).num_rows == BIG


def test_a_change_that_no_sample_shows_is_noticed_by_its_time(tmp_path):
    ids = np.arange(100_000)
    path = write(tmp_path / "t.parquet", {"id": ids}, **PLAIN)
    fn = ifn.parquet_input_fn(path)
    ids[[5000, 5001]] = 5001, 5000
    write(path, {"id": ids}, **PLAIN)
    for each in fn, pickle.loads(pickle.dumps(fn)):
        with pytest.raises(ifn.InputError, match="has changed"):
            values_of(each._pipeline)


@pytest.mark.parametrize("count", [10, 100_000])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_workers_own_copy_reads(tmp_path, kind, count):
    path = tmp_path / f"t.{kind}"
    if kind == "csv":
        path.write_text("\n".join(["id", *map(str, range(count))]))
    else:
        write(path, {"id": np.arange(count)})
    sent = pickle.dumps(getattr(ifn, f"{kind}_input_fn")(path, batch_size=count))
    shutil.copy(path, tmp_path / "copy")
    os.utime(tmp_path / "copy", (1, 1))
    os.replace(tmp_path / "copy", path)
    assert rows(pickle.loads(sent))["id"] == list(range(count))
