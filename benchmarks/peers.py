"""Rows a second from Parquet, beside other libraries' loaders.

Each peer needs its own versions, so this script installs it in an environment of its own (about
2 GB each), with uv if that is on the PATH and otherwise with pip. The product and each peer run
beside the `from_generator` baseline in their own process. A peer's ratio is the product's lead
over the baseline times the baseline's lead over that peer. A slow loader is judged by its first
few seconds. A peer that fails is reported, the others go on, and the exit status is 1.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness
import peer_loaders
import pyarrow.parquet as pq
import tables

import inputfns as ifn

OLD = ["tensorflow==2.15.*", "numpy<2", "pandas<3", "pyarrow==14.*"]
# For each loader in peer_loaders.py: its name in the table, and what it needs.
PEERS = {
    "datasets": ("Hugging Face datasets, shuffled", ["datasets", "tensorflow"]),
    "petastorm": ("petastorm, shuffled", ["petastorm", "setuptools<80", *OLD]),
    "tensorflow_io": ("tensorflow-io, unshuffled", ["tensorflow-io==0.36.*", *OLD]),
}
TABLES = {"3 columns": (tables.narrow, 10_000_000), "40 columns": (tables.wide, 2_000_000)}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
TIMEOUT = 900


def call(*command: object) -> str:
    words, env = [str(each) for each in command], os.environ | OFFLINE
    return subprocess.run(
        words, env=env, check=True, capture_output=True, text=True, timeout=TIMEOUT
    ).stdout


def environment(folder: Path, python: str, packages: list[str], bare: Sequence[str] = ()) -> Path:
    """Return the Python of an environment with these packages, which is made if need be.

    The `bare` ones are installed without what they ask for.
    """
    inside, receipt = folder / "bin" / "python", folder / "packages.txt"
    packages = [*packages, "psutil"]
    if not receipt.exists() or receipt.read_text().split() != [*packages, *bare]:
        print(f"Installing {', '.join(packages)} in {folder}", flush=True)
        if shutil.which("uv"):
            call(python, "-m", "venv", "--without-pip", folder)
            install = ["uv", "pip", "install", "--python", inside]
        else:
            call(python, "-m", "venv", folder)
            install = [inside, "-m", "pip", "install"]
        call(*install, *packages)
        if bare:
            call(*install, "--no-deps", *bare)
        receipt.write_text("\n".join([*packages, *bare]))
    return inside


def run_peer(report: harness.Report, peer: str, paths: list[Path]) -> list[dict[str, Any]]:
    """Return the peer's results and its baseline's. A failure is recorded, and gives none."""
    args, (name, packages), output = report.args, PEERS[peer], paths[0].with_name(f"{peer}.json")
    flags = ["--json", output, "--rounds", report.rounds, *["--quick"] * args.quick]
    stage = "install"
    try:
        python = environment(args.envs / peer, args.python, packages)
        stage = "run"
        call(python, peer_loaders.__file__, peer, *paths, *flags)
    except subprocess.CalledProcessError as error:
        print(error.stderr[-2000:], file=sys.stderr)
        last = error.stderr.strip().rpartition("\n")[2]
        report.fail("Peers", name, f"could not {stage} (status {error.returncode}): {last}")
    except (OSError, subprocess.TimeoutExpired) as error:
        report.fail("Peers", name, f"could not {stage}: {error}")
    else:
        return json.loads(output.read_text())
    return []


def case_name(table: str) -> str:
    return f"Peers, {table}, batch {peer_loaders.BATCH:,}"


def compare(report: harness.Report, path: Path, results: dict[str, list[dict[str, Any]]]) -> None:
    def ours() -> Any:
        return ifn.parquet_input_fn(path, batch_size=peer_loaders.BATCH, shuffle=True)()

    case = case_name(path.stem)
    contenders = {
        "inputfns, shuffled": harness.rate(ours, pq.read_metadata(path).num_rows),
        peer_loaders.BASELINE: peer_loaders.baseline(path),
    }
    report.compare(case, contenders, "M rows/s")
    lead = report.results[-1]["ratio"]
    for peer, rows in results.items():
        if rows:
            baseline, theirs = (row | {"case": case} for row in rows if row["case"] == path.stem)
            ratio = lead * theirs["ratio"]
            report.keep(theirs | {"name": PEERS[peer][0], "ratio": ratio, "peer": True})
            report.keep(baseline | {"name": "  from_generator beside it"})


def main() -> None:
    flags = harness.parser(__doc__)
    harness.add_envs(flags)
    flags.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    flags.add_argument(
        "--python", default=sys.executable, help="for the peers: TensorFlow 2.15 needs 3.10 or 3.11"
    )
    args = flags.parse_args()
    report = harness.Report(args)
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            Path(folder, f"{each}.parquet") for each in TABLES if report.wants(case_name(each))
        ]
        if not paths:
            return
        for path in paths:
            make, rows = TABLES[path.stem]
            pq.write_table(make(3000 if args.quick else rows), path, tables.ROW_GROUP)
        results = {peer: run_peer(report, peer, paths) for peer in args.peers}
        for path in paths:
            compare(report, path, results)
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
