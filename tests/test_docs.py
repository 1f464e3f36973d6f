"""The manual is whole, and its code runs: each page's Python blocks in order, and each example."""

import importlib.util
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
from inputfns.pipeline.options import AllOptions
from tests.helpers import ROOT, run_python

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
README, TUTORIAL, CLUSTERS = PAGES[0], DOCS / "index.md", DOCS / "clusters.md"


def code_of(page):
    return "\n".join(BLOCK.findall(page.read_text()))


def code_before(page):
    """Return the whole tutorial for a page that continues it, and otherwise only its imports."""
    if page in (README, TUTORIAL):
        return ""
    if re.search(r"continues\s+the\s+\[tutorial\]", page.read_text()):
        return code_of(TUTORIAL)
    return "".join(re.findall(r"^import .*\n", code_of(TUTORIAL), re.MULTILINE))


def script_of(page, folder):
    script = folder / "page.py"
    script.write_text(code_before(page) + code_of(page))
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
    # tests/storage/test_remote.py reads from a local S3 server instead.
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
    assert linked == {page.name for page in DOCS.glob("*.md")}


def test_every_path_that_the_manual_names_exists():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"(?<![\w/])(?:inputfns|tests|benchmarks|docs|\.ci)/[\w./-]*[\w/]", text)
    paths += re.findall(r"`(\.importlinter|inputfns/|tests/)`", text)
    assert "inputfns/pipeline/options.py" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_page_that_the_code_names_exists():
    files = [
        path for top in ("inputfns", "benchmarks", "tests") for path in (ROOT / top).rglob("*.py")
    ]
    named = {name for path in files for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_contributors_page_names_every_folder_and_only_real_names():
    page = (DOCS / "contributing.md").read_text()
    for package in (ROOT / "inputfns").glob("*/__init__.py"):
        assert f"`inputfns/{package.parent.name}/`" in page
    code = "".join(path.read_text() for path in (ROOT / "inputfns").rglob("*.py"))
    classes = set(re.findall(r"`((?:[A-Z][a-z]+)+)`", page))
    assert "BaseSource" in classes
    assert classes <= set(re.findall(r"^class (\w+)", code, re.MULTILINE))


def test_the_manual_names_every_shared_option():
    page = (DOCS / "input.md").read_text()
    assert [name for name in AllOptions.__optional_keys__ if f"`{name}" not in page] == []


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_clicks_serves_a_model_that_has_learned_tastes(example):
    auc, liked, other = map(float, re.findall(r"\d\.\d{3}\b", example("clicks.py"))[-3:])
    assert auc > 0.85
    assert liked > 5 * other
    assert len((DOCS / "examples" / "clicks.py").read_text().splitlines()) < 100


def test_accounting_story(example):
    level = tf.get_logger().level  # The example turns logging up.
    try:
        output = example("accounting.py")
    finally:
        tf.get_logger().setLevel(level)
    assert "never reaches 139 of the 1,000 rows" in output
    assert re.findall(r"last_run.rows = (\d+)", output) == ["861", "1000"]


@pytest.mark.slow
def test_divergence_story(example):
    output = example("divergence.py")
    assert "Loss on four points: 0.000000" in output
    assert "too large a step for inputs of this scale" in output
    assert "loss = tf.reduce_sum(" in output
    assert "about 0.00687" in output
    assert "Loss on seven standardized points: 0.000000" in output


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the test-jax extra")
def test_keras_on_jax_trains_where_tensorflow_cannot_be_imported(tmp_path):
    script = DOCS / "examples" / "keras_on_jax.py"
    result = run_python(script, PYTHONPATH=str(ROOT), KERAS_HOME=str(tmp_path), JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.removeprefix("Loss on jax:")) < 1e-4


@pytest.mark.parametrize("name", ["next_item.py", "forecast.py", "text_chunks.py"])
def test_the_examples_of_steps_are_short(name):
    assert len((DOCS / "examples" / name).read_text().splitlines()) < 60


@pytest.mark.slow
def test_next_item_beats_the_most_popular_films(example, public_data):
    output = example("next_item.py", public_data / "movielens-small")
    ours, popular = map(float, re.findall(r"0\.\d+", output))
    assert ours > 1.5 * popular


@pytest.mark.slow
def test_forecast_beats_repeating_yesterday(example):
    ours, yesterday = map(float, re.findall(r"\d\.\d+", example("forecast.py")))
    assert ours < 0.75 * yesterday


@pytest.mark.slow
def test_text_is_tokenized_once(example):
    first, second = example("text_chunks.py"), example("text_chunks.py")
    counts = [sum(map(int, re.findall(r"Tokenizing (\d+)", each))) for each in (first, second)]
    assert counts == [3016, 16]
    assert first.endswith("accuracy 1.000\n") and second.endswith("accuracy 1.000\n")


@pytest.mark.slow
def test_a_daily_job_takes_in_three_days_one_of_them_in_mid_epoch(example, tmp_path):
    def arrive(day):
        items = [f"item {n % (10 * day)}" for n in range(1000)]
        price = [n % (10 * day) / 10 for n in range(1000)]
        pd.DataFrame({"item": items, "price": price}).to_parquet(tmp_path / f"log/{day}.parquet")

    def run(*most_steps):
        output = example("daily.py", "log", "model", *most_steps)
        return [float(each) for each in re.findall(r"[\d.]+\d|\d", output)]

    (tmp_path / "log").mkdir()
    arrive(1)
    assert run()[:2] == [30, 10]  # 3 epochs of 10 steps, and 10 known items
    arrive(2)
    assert run(7)[:2] == [37, 20]
    arrive(3)
    steps, items, error = run()
    assert (steps, items) == (30 + 20 + 2 * 30, 30)
    assert error < 0.01


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torchdata"), reason="needs the test-torch extra")
def test_the_torch_loop_goes_on_from_its_checkpoint(example, tmp_path):
    alone = example("torch_loop.py")
    assert float(alone.split()[-1]) == pytest.approx(3, abs=0.05)
    assert example("torch_loop.py").split()[-1] == alone.split()[-1]
    assert (tmp_path / "checkpoint.pt").exists()
