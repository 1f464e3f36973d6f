"""Run the benchmark scripts, each in its own process, and print one table.

The spread is the lowest and the highest round. A ratio is how many times better the first line of
its case is than that line. `Report.compare` in harness.py says how peak memory is measured. If a
script fails, the rest still run, the table says so, and the exit status is 1.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import chart
import harness

ROUNDS = 3
# The scripts behind docs/performance.md. Together they take less than 45 minutes on 2 cores.
USUAL = [
    *("epochs", "shuffle", "input", "tfrecord", "python_data", "workers", "steps", "vocabularies"),
    *("scale", "end_to_end", "serving", "estimator", "wals", "wals_online", "wals_cluster"),
]
SCRIPTS = [*USUAL, "wals_scale", "recall", "peers", "table_peers"]
PACKAGES = ["tensorflow", "numpy", "pyarrow", "numba", "implicit", "irspack"]


def chosen(args: argparse.Namespace) -> list[str]:
    if args.only in SCRIPTS:
        return [args.only]
    skipped = set(args.skip)
    if not importlib.util.find_spec("tensorflow_estimator"):  # The extra tf-estimator.
        skipped.add("estimator")
    return [each for each in (SCRIPTS if args.all else USUAL) if each not in skipped]


def run(script: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return a script's results. Its output is shown only if it fails."""
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        command = [sys.executable, Path(__file__).with_name(f"{script}.py"), "--json", output]
        command += ["--rounds", str(args.rounds), *["--quick"] * args.quick]
        command += [] if args.only in SCRIPTS else [f"--only={args.only}"]
        command += ["--envs", args.envs] if script.endswith("peers") else []
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        rows = json.loads(output.read_text()) if output.exists() else []
    print(f"{script} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
        rows.append({"case": "Errors", "name": script, "error": f"exit status {done.returncode}"})
    return [{"script": script, **row} for row in rows]


def setting(args: argparse.Namespace) -> dict[str, object]:
    facts = {"system": f"{platform.system()} {platform.machine()}", "cores": os.cpu_count()}
    facts |= {"python": platform.python_version(), "rounds": args.rounds, "quick": args.quick}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def main() -> None:
    flags = harness.parser(__doc__, ROUNDS)
    flags.epilog = f"--only also takes the name of a script: {', '.join(SCRIPTS)}."
    flags.add_argument("--all", action="store_true", help="also wals_scale, recall and peers")
    flags.add_argument("--skip", nargs="+", choices=SCRIPTS, default=[], metavar="SCRIPT")
    flags.add_argument("--chart", type=Path, help="draw the ratios to the peers in this SVG file")
    flags.add_argument("--load", nargs="+", type=Path, help="show these --json files; run nothing")
    harness.add_envs(flags)
    args = flags.parse_args()
    args.rounds = args.rounds or (1 if args.quick else ROUNDS)
    if args.load:
        runs = [json.loads(path.read_text()) for path in args.load]
        if not all(isinstance(each, dict) and "results" in each for each in runs):
            flags.error("--load takes files from `run.py --json`, not from a single script.")
        saved = runs[0] | {"results": [row for each in runs for row in each["results"]]}
    else:
        saved = {"version": 1, "setting": setting(args), "results": []}
        with ThreadPoolExecutor(2 if args.quick else 1) as pool:  # Quick figures mean nothing.
            for results in pool.map(lambda script: run(script, args), chosen(args)):
                saved["results"] += results
                if args.json:
                    args.json.write_text(json.dumps(saved, indent=1) + "\n")
    if not (rows := saved["results"]):
        flags.error(f"No case has {args.only!r} in its name. Try --all, or another --only.")
    print(", ".join(f"{name} {value}" for name, value in saved["setting"].items()))
    for before, row in zip([None, *rows], rows, strict=False):
        harness.show(row, before)
    if args.chart:
        if not (bars := [row for row in rows if row.get("peer") and row["script"] != "recall"]):
            flags.error("These results have no ratio to a peer, so there is nothing to draw.")
        args.chart.write_text(chart.svg(bars))
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
