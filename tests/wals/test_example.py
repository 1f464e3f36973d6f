import re
import runpy
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["recommender.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "docs" / "examples" / "recommender.py"), run_name="__main__")
    output = capsys.readouterr().out
    return output, *map(float, re.findall(r"\d\.\d+", output)[:2])


def test_the_example_finds_the_genres_and_plots_each_sweep(monkeypatch, capsys, tmp_path):
    output, recall, popular = run(monkeypatch, capsys, "--plot", tmp_path / "loss.svg")
    assert recall > 1.5 * popular > 0 and "\n20 of those" in output
    assert re.findall(r"b'(genre\d+)", output) == ["genre0"] * 3
    picture = (tmp_path / "loss.svg").read_text()
    assert ">Sweep<" in picture
    assert len(re.findall(r"<use [^>]*fill: #1f77b4", picture)) >= 8


def test_the_example_on_movielens(monkeypatch, capsys, public_data):
    output, *recalls = run(monkeypatch, capsys, public_data / "movielens-small" / "ratings.csv")
    assert min(recalls) > 0 and "contribution" in output
