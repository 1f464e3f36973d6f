import subprocess
import sys

import pytest

from tests.helpers import ROOT

FIT_AND_LIST_DASK = """
import sys
import inputfns as ifn
from tests.wals.plain import fit, ratings, read

table, path = ratings(), sys.argv[1]
table.to_parquet(path)
for make in (lambda: table, lambda: path, lambda: ifn.parquet_input_fn(path, shuffle=False)):
    for options in ({}, {"memory_budget": 2000}):
        assert len(fit(read(make(), **options)).history) == 4
print([name for name in sys.modules if name.split(".")[0] in ("dask", "distributed")])
"""


@pytest.mark.slow
def test_a_local_fit_does_not_load_dask(tmp_path):
    command = [sys.executable, "-c", FIT_AND_LIST_DASK, tmp_path / "ratings.parquet"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
