"""Rows a second from wide tables and a click log, beside HybridBackend, LanceDB and Merlin.

Each peer is installed in an environment of its own, and runs in its own process, in turn with the
product. HybridBackend needs Python 3.6, and Merlin 3.10 or 3.11. Merlin reads only numbers.
"""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import pyarrow.parquet as pq
import shuffle
import tables
from peers import call, environment

HERE = Path(__file__).resolve().parent
HYBRIDBACKEND = [
    ["pip==21.3.1"],
    ["tensorflow==1.15.5", "hybridbackend-tf115-cpu", "protobuf<3.20"],
]
MERLIN = """
    tensorflow==2.15.1 numpy<2 pandas<1.6 pyarrow<15 dask==2023.5.1 distributed==2023.5.1 numba tqdm
    betterproto<2 npy-append-array tensorflow-metadata
"""


def hybridbackend(folder: Path, python: str) -> Path:
    """uv does not support Python 3.6, so this one takes pip."""
    inside = folder / "bin" / "python"
    if not inside.exists():
        call(python, "-m", "venv", folder)
    for packages in HYBRIDBACKEND:
        call(inside, "-m", "pip", "install", *packages)
    return inside


def merlin(folder: Path, python: str) -> Path:
    bare = ["merlin-dataloader==23.8.*", "merlin-core==23.8.*"]  # They ask for CUDA's packages.
    return environment(folder, python, MERLIN.split(), bare)


def lancedb(folder: Path, python: str) -> Path:
    return environment(folder, python, ["lancedb==0.40.*"], [])


def peer_speed(python: Path, script: str, path: Path, rows: int) -> float:
    return float(call(python, HERE / script, path, shuffle.BATCH, rows).splitlines()[-1])


def main() -> None:
    flags = harness.parser(__doc__)
    harness.add_envs(flags)
    flags.add_argument("--python36", default="python3.6", help="for HybridBackend")
    flags.add_argument("--python", default=sys.executable, help="for LanceDB and Merlin")
    args = flags.parse_args()
    report, peers = harness.Report(args), {}
    for name, install, python in (
        ("HybridBackend, unshuffled", hybridbackend, args.python36),
        ("LanceDB, shuffled", lancedb, args.python),
        ("Merlin, shuffled", merlin, args.python),
    ):
        try:
            peers[name] = install(args.envs / install.__name__, python), install.__name__
        except (OSError, subprocess.SubprocessError) as error:
            report.fail("Peers", name, f"could not install: {error}")
    with tempfile.TemporaryDirectory() as folder:
        for table, (make, rows, group_rows) in tables.LARGE.items():
            if not report.wants(case := f"Peers, {table}"):
                continue
            path, rows = Path(folder, "table.parquet"), rows // (400 if args.quick else 1)
            pq.write_table(make(rows), path, group_rows)
            contenders = {"inputfns, shuffled": shuffle.speed(path, rows)}
            for name, (python, peer) in peers.items():
                if peer != "merlin" or make is not tables.clicks:
                    script = f"{peer}_loader.py"
                    contenders[name] = functools.partial(peer_speed, python, script, path, rows)
            report.compare(case, contenders, "M rows/s", memory=False)
    sys.exit(len(peers) < 3)


if __name__ == "__main__":
    main()
