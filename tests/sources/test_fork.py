"""An input that is made once, and then read by a forked process for each shard."""

import pytest

from tests.helpers import run_python

PROGRAM = """
import multiprocessing, sys, threading
import numpy as np, pandas as pd, pyarrow as pa
import inputfns as ifn
from inputfns.pipeline.feed import Run
from inputfns.wals.inputs.input_fn import matrix_of

ROWS, SHARDS = 1_200_000, 4
frame = pd.DataFrame({"id": np.arange(ROWS), **dict.fromkeys("abcdefg", 0)})
frame[["id"]].to_csv(sys.argv[1], index=False)
fns = {
    "stream": ifn.arrow_input_fn(pa.table(frame).to_reader(), batch_size=1000),
    "csv": ifn.csv_input_fn(sys.argv[1], batch_size=1000),
    "generator": ifn.generator_input_fn(lambda: ({"id": row} for row in range(400))),
}
cells = pd.DataFrame({"row": frame["id"] // 100, "col": frame["id"] % 100})
matrix = matrix_of(ifn.wals_input_fn(cells, row="row", col="col", memory_budget=1 << 20), "data")


def read(shard):
    found = {}
    for name, fn in fns.items():
        blocks = fn._feed.blocks(Run(shard, SHARDS), 0, threading.Event())
        found[name] = np.concatenate([block.columns[0] for block in blocks])
    columns = np.concatenate([block.indices for _, block in matrix.blocks(0)])
    return found, np.array_equal(columns, cells["col"])


with multiprocessing.get_context("fork").Pool(SHARDS) as pool:
    results = pool.map_async(read, range(SHARDS), 1).get(60)
for name in fns:
    ids = np.sort(np.concatenate([found[name] for found, _ in results]))
    assert np.array_equal(ids, np.arange(400 if name == "generator" else ROWS)), name
assert all(is_whole for _, is_whole in results)
"""


@pytest.mark.slow
def test_each_row_comes_once(tmp_path):
    done = run_python(PROGRAM, tmp_path / "t.csv")
    assert done.returncode == 0, done.stderr
