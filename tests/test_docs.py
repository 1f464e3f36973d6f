"""The manual is whole, and its code runs: each page's Python blocks in order, and each example."""

import re
import runpy
import sys
import types

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inputfns as ifn
from tests.helpers import ROOT, run_python

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
CLUSTERS = DOCS / "clusters.md"


def script_of(page, folder):
    script = folder / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    return script


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != CLUSTERS and BLOCK.search(page.read_text())],
    ids=lambda page: page.name,
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script_of(page, tmp_path)), run_name="__main__")


@pytest.mark.slow
def test_clusters_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_python(script_of(CLUSTERS, tmp_path), PYTHONPATH=str(ROOT))
    assert result.returncode == 0, result.stderr


def test_the_only_block_that_is_not_run_needs_a_bucket():
    # tests/sources/test_remote.py reads from a local S3 server instead.
    fence = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)
    (block,) = [block for page in PAGES for block in fence.findall(page.read_text())]
    assert all("bucket/" in line for line in block.splitlines())


def test_every_example_is_named_by_a_test_and_linked_from_a_page():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    pages = "".join(page.read_text() for page in PAGES)
    for path in (DOCS / "examples").glob("*.py"):
        assert f'"{path.name}"' in tests
        assert f"(examples/{path.name})" in pages


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")} - {"index.md"}


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from public_names(value)
        else:
            yield f"{module.__name__}.{name}", value


def test_the_reference_has_every_public_name_and_no_other():
    text = "".join(page.read_text() for page in (DOCS / "api").glob("*.md"))
    entries = re.findall(r"^::: (\S+)$", text, re.MULTILINE)
    aliases = re.findall(r"`(inputfns\.[\w.]+)`", text)
    public = dict(public_names(ifn))
    assert sorted(entries + aliases) == sorted(public)
    for alias in aliases:  # A mere mention will do only for what is documented under another name.
        name = alias.rpartition(".")[2]
        home = ifn if f"inputfns.{name}" in entries else tf.compat.v1.train
        assert public[alias] is getattr(home, name)


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Run an example with these arguments, and return what it prints."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "docs" / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def check_quickstart_beats_its_baselines(output):
    error, mean_error, recall, popular_recall = map(float, re.findall(r"\d\.\d+", output)[:4])
    assert error < 0.9 * mean_error
    assert recall > 1.5 * popular_recall


def test_quickstart(example):
    check_quickstart_beats_its_baselines(example("quickstart.py"))


def test_quickstart_on_movielens(example, public_data, tmp_path):
    ratings = public_data / "movielens-small" / "ratings.csv"
    pd.read_csv(ratings).to_parquet(tmp_path / "ratings.parquet")
    from_csv = example("quickstart.py", ratings)
    check_quickstart_beats_its_baselines(from_csv)
    assert example("quickstart.py", "ratings.parquet").splitlines()[2:] == from_csv.splitlines()[2:]


def test_python_reader_sees_a_new_value_at_every_step(example, tmp_path):
    calls, error = re.findall(r"[\d.]+", example("python_reader.py", "run"))
    assert calls == "300"
    assert float(error) < 0.01
    events = EventAccumulator(str(tmp_path / "run"), {"scalars": 0}).Reload()
    expected = np.random.default_rng(0).standard_normal((300, 9), np.float32)[:, 0]
    assert [event.value for event in events.Scalars("first_pixel")] == expected.tolist()


def test_accounting_story(example):
    level = tf.get_logger().level  # The example turns logging up.
    try:
        output = example("accounting.py")
    finally:
        tf.get_logger().setLevel(level)
    assert "never reaches 139 of the 1,000 rows" in output
    assert re.findall(r"last_run.rows = (\d+)", output) == ["861", "1000"]


def test_divergence_story(example):
    output = example("divergence.py")
    assert "Loss on four points: 0.000000" in output
    assert "too large a step for inputs of this scale" in output
    assert "loss = tf.reduce_sum(" in output
    assert "about 0.00687" in output
    assert "Loss on seven standardized points: 0.000000" in output
