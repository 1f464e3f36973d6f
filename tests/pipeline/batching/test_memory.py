"""Memory follows the budget in bytes, also where rows are far larger than the first ones."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from tests.helpers import run_python, write

BUDGET, ALLOCATOR = 64, 60  # MiB; see "Memory" in docs/guarantees.md
SHORT, LONG, LONG_BYTES = 50_000, 8000, 50_000

PROGRAM = f"""
import re, sys
import numpy as np, pandas as pd
import inputfns as ifn

def mib(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

def examples():
    for row in range({SHORT + LONG}):
        repeats = 1 if row < {SHORT} else {LONG_BYTES // 10}
        yield {{"id": row, "text": f"{{row:09}}x" * repeats}}

list(ifn.numpy_input_fn(np.zeros(1), shuffle=False)())
kind, path, shuffle = sys.argv[1:]
open("/proc/self/clear_refs", "w").write("5")
idle = mib("VmRSS")
factory = getattr(ifn, kind + "_input_fn")
options = dict(batch_size=64, shuffle=shuffle == "True", memory_budget={BUDGET} << 20)
fn = factory(examples if kind == "generator" else path, **options)
ids = np.concatenate(list(fn().map(lambda batch: batch["id"]).rebatch(4096)))
assert np.array_equal(np.sort(ids), np.arange(len(ids)))
print(len(ids), mib("VmHWM") - idle)
"""


def peak_mib(kind, path, shuffle, rows):
    done = run_python(PROGRAM, kind, path, shuffle)
    assert done.returncode == 0, done.stderr
    found, peak = map(int, done.stdout.split())
    assert found == rows
    return peak


@pytest.mark.slow
def test_a_small_file_of_many_repeats_of_a_long_text(tmp_path):
    texts = [*map(str, range(1000)), *["x" * 10_000] * 30_000]
    path = write(tmp_path / "t.parquet", {"id": np.arange(31_000), "text": texts})
    assert peak_mib("parquet", path, True, 31_000) < 2 * BUDGET


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Short rows, and then 400 MB of long ones."""
    folder = tmp_path_factory.mktemp("skewed")
    long = (f"{row:09}x" * (LONG_BYTES // 10) for row in range(LONG))
    table = pa.table({"id": np.arange(SHORT + LONG), "text": [*map(str, range(SHORT)), *long]})
    write(folder / "t.parquet", table)
    pyarrow.csv.write_csv(table, folder / "t.csv")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("kind", ["parquet", "csv", "generator"])
def test_short_rows_and_then_long_ones(skewed, kind, shuffle):
    page = 2 * 1024 * LONG_BYTES >> 20 if kind == "parquet" else 0  # as stored, and unpacked
    peak = peak_mib(kind, skewed / f"t.{kind}", shuffle, SHORT + LONG)
    assert peak < 2 * BUDGET + ALLOCATOR + page


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_wide_table_whose_pages_alone_exceed_the_budget(tmp_path, shuffle):
    values = np.random.default_rng(0).random(400_000)
    columns = {"id": np.arange(400_000), **{f"x{number}": values for number in range(120)}}
    path = write(tmp_path / "t.parquet", columns)
    assert peak_mib("parquet", path, shuffle, 400_000) < 2 * BUDGET + ALLOCATOR
