"""What earlier releases stored, ordered and offered still holds in today's code."""

import functools
import io
import json
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python

FIRST_RELEASE, LATEST_RELEASE = "6239a3c", "6ae3d8a"
RELEASES = [FIRST_RELEASE, LATEST_RELEASE]
PROGRAM = Path(__file__).with_name("program.py")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(stage, code, *folders):
    done = run_python(PROGRAM, stage, *folders, timeout=280, PYTHONPATH=str(code))
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout.splitlines()[-1])
    assert Path(result["package"]) == code / "inputfns"
    return result


def unpack(release, folder):
    """Put the package of a release in a folder, and return the folder."""
    archive = subprocess.run(["git", "archive", release, "inputfns"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {release} in the checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.fixture
def runs_by_release(tmp_path_factory):
    """For each release, what the program printed under it, and then under today's code.

    To save time, the releases run side by side, and today's code goes on from both in one process.
    """
    packages = [unpack(release, tmp_path_factory.mktemp("release")) for release in RELEASES]
    folders = [tmp_path_factory.mktemp("stored") for _ in RELEASES]
    with ThreadPoolExecutor() as pool:
        stored = list(pool.map(functools.partial(run, "store"), packages, folders))
    today = run("continue", ROOT, *folders)
    return {
        release: (then, today | continued)
        for release, then, continued in zip(RELEASES, stored, today["continued"], strict=True)
    }


def check_a_run_goes_on_in_the_order_that_the_release_began(runs):
    then, now = runs
    for name, order in then["orders"].items():
        assert 0 < len(then["trained"][name]) < len(order) / 2
        assert then["trained"][name] + now["trained"][name] == order, name


def check_a_seed_keeps_its_order_where_that_mixed_well(runs):
    then, now = runs
    changed = {name for name, order in then["orders"].items() if now["orders"][name] != order}
    assert changed == {name for name in then["orders"] if name.startswith("poor")}


def check_a_seed_keeps_every_order(runs):
    then, now = runs
    assert now["orders"] == then["orders"]


def check_no_disk_budget_keeps_a_poor_order_of_fixed_width_columns(runs):
    then, now = runs
    assert now["without disk"] == then["orders"]["poor, fixed width"]


def check_wals_ends_where_the_release_would_have(runs):
    then, now = runs
    assert now["wals"]["losses"] == pytest.approx(then["wals"]["losses"], rel=1e-4)
    assert now["wals"]["best"] == then["wals"]["best"]


def check_a_lone_trainer_goes_on_where_a_cluster_stopped(runs):
    assert runs[1]["seen"] == [2] * 200


def check_saved_shards_open_whole(runs):
    assert runs[1]["shards"] == [3, True]


def check_a_saved_vocabulary_gives_the_same_ids(runs):
    then, now = runs
    assert len(then["vocabulary"]["values"]) == 50
    assert now["vocabulary"] == then["vocabulary"]


def check_the_best_export_is_still_the_one_to_beat(runs):
    assert runs[1]["exported"] == [False, True]


def accepts_the_same_calls(old, new):
    """New parameters must be optional, and must not shift or rename the old ones."""
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in old if kind.startswith("POSITIONAL")]
    kept = all(
        kind.startswith("VAR") or by_name.get(name, (0, 0))[1] == default or default == "required"
        for name, kind, default in old
    )
    required = {name for name, kind, default in new if default == "required" and "VAR" not in kind}
    return (
        kept
        and [name for name, kind, _ in new if kind.startswith("POSITIONAL")][: len(positional)]
        == positional
        and {name for name, kind, _ in old if "VAR" not in kind} <= set(by_name)
        and required <= {name for name, _, default in old if default == "required"}
    )


def check_every_released_name_takes_the_calls_that_it_took(runs):
    then, now = (each["signatures"] for each in runs)
    assert len(then) > 200
    assert then.keys() <= now.keys()
    broken = [
        name for name, old in then.items() if old and not accepts_the_same_calls(old, now[name])
    ]
    assert not broken


def check_what_holds_for_every_release(runs):
    check_a_run_goes_on_in_the_order_that_the_release_began(runs)
    check_wals_ends_where_the_release_would_have(runs)
    check_a_lone_trainer_goes_on_where_a_cluster_stopped(runs)
    check_saved_shards_open_whole(runs)
    check_the_best_export_is_still_the_one_to_beat(runs)
    check_every_released_name_takes_the_calls_that_it_took(runs)


def test_todays_code_goes_on_from_each_release(runs_by_release):
    """It is one test, so that the programs run once however tests are dealt to processes."""
    first = runs_by_release[FIRST_RELEASE]
    check_what_holds_for_every_release(first)
    check_a_seed_keeps_its_order_where_that_mixed_well(first)
    check_no_disk_budget_keeps_a_poor_order_of_fixed_width_columns(first)

    latest = runs_by_release[LATEST_RELEASE]
    check_what_holds_for_every_release(latest)
    check_a_seed_keeps_every_order(latest)
    check_a_saved_vocabulary_gives_the_same_ids(latest)
