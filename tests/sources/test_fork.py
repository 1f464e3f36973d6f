"""An input that is made once, and then read by a forked process for each shard."""

import pytest

from tests.helpers import run_python, write, write_examples

PROGRAM = """
import contextlib, multiprocessing, os, sys, threading
import numpy as np, pandas as pd, pyarrow as pa
import inputfns as ifn
from inputfns.pipeline.assignment import Assignment
from inputfns.wals.inputs.input_fn import matrix_of

KIND, PATH = sys.argv[1:]
ROWS, SHARDS = 400 if KIND == "generator" else 1_200_000, 4
frame = pd.DataFrame({"id": np.arange(ROWS), **dict.fromkeys("abcdefg", 0)})
cells = pd.DataFrame({"row": frame["id"] // 100, "col": frame["id"] % 100})
if KIND == "stream":
    fn = ifn.arrow_input_fn(pa.table(frame).to_reader(), batch_size=1000)
elif KIND == "csv":
    frame[["id"]].to_csv(PATH, index=False)
    fn = ifn.csv_input_fn(PATH, batch_size=1000)
elif KIND == "generator":
    fn = ifn.generator_input_fn(lambda: ({"id": row} for row in range(ROWS)))
else:
    fn = ifn.wals_input_fn(cells, row="row", col="col", memory_budget=1 << 20)
    matrix = matrix_of(fn, "data")


def read(shard):
    if KIND == "wals":
        return np.concatenate([block.indices for _, block in matrix.blocks(0)])
    blocks = fn._pipeline.blocks(Assignment(shard, SHARDS), 0, threading.Event())
    return np.concatenate([block.columns[0] for block in blocks])


# Forks share a file's offset. A race for it seldom spoils a row, but any use of it moves it.
scratch = []
for descriptor in os.listdir("/proc/self/fd"):
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("(deleted)"):
            scratch.append(int(descriptor))
assert scratch or KIND == "generator"
for descriptor in scratch:
    os.lseek(descriptor, 1, os.SEEK_SET)
with multiprocessing.get_context("fork").Pool(SHARDS) as pool:
    results = pool.map_async(read, range(SHARDS), 1).get(60)
assert all(os.lseek(each, 0, os.SEEK_CUR) == 1 for each in scratch), "a shared offset has moved"
if KIND == "wals":
    assert all(np.array_equal(columns, cells["col"]) for columns in results)
else:
    assert np.array_equal(np.sort(np.concatenate(results)), frame["id"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "csv", "generator", "wals"])
def test_each_row_comes_once(tmp_path, kind):
    done = run_python(PROGRAM, kind, tmp_path / "t.csv")
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_fork_reads_or_raises_at_once(tmp_path):
    write_examples(tmp_path / "t.tfrecord", [{"id": row} for row in range(99)])
    write(tmp_path / "t.parquet", {"id": range(400_000), "x": range(400_000)})
    done = run_python(
        """
        import multiprocessing, sys, threading
        import numpy as np
        import inputfns as ifn

        def outcome(read):
            results = multiprocessing.get_context("fork").SimpleQueue()

            def child():
                try:
                    results.put(sum(int(batch["id"].sum()) for batch in read()))
                except ifn.InputError as error:
                    results.put("fork" in error.problem and "refused")

            process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
            process.start()
            process.join(30)
            print("hung" if results.empty() else results.get())

        class Stuck:
            entered, released = threading.Event(), threading.Event()

            def __len__(self):
                return 20

            def __getitem__(self, index):
                if index == 19 and not multiprocessing.parent_process():
                    self.entered.set()
                    self.released.wait()
                return {"id": index}

        examples = ifn.indexed_input_fn(Stuck(), batch_size=1)
        begun = examples.as_numpy_iterator()
        threading.Thread(target=list, args=[begun], daemon=True).start()
        Stuck.entered.wait()
        outcome(examples.as_numpy_iterator)
        Stuck.released.set()

        options = {"shuffle": True, "memory_budget": 1 << 20, "batch_size": 9999}
        stored = ifn.parquet_input_fn(sys.argv[1] + "/t.parquet", **options)
        begun = stored.as_numpy_iterator()
        first = int(next(begun)["id"].sum())
        outcome(lambda: begun)
        outcome(stored.as_numpy_iterator)
        print(first + sum(int(batch["id"].sum()) for batch in begun))

        records = ifn.tfrecord_input_fn(sys.argv[1] + "/t.tfrecord")
        records.head()
        outcome(records.as_numpy_iterator)
        """,
        tmp_path,
    )
    total = str(sum(range(400_000)))
    assert done.stdout.split() == ["190", "refused", total, total, "refused"], done.stderr
