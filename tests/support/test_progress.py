"""A long pass shows a bar on a terminal. A short one does not, and none writes to a log."""

import io
import sys

import pandas as pd
import pytest

import inputfns as ifn
from inputfns.support import progress

FRAME = pd.DataFrame({"user": range(3000), "item": [1, 2, 3] * 1000})


def parse(folder):
    FRAME.to_csv(folder / "t.csv", index=False)
    ifn.csv_input_fn(folder / "t.csv")


PASSES = {
    "Parsing": parse,
    "Counting rows": lambda _: ifn.arrow_input_fn(FRAME).split([0.5, 0.5]),
    "Taking statistics": lambda _: ifn.column_stats(ifn.arrow_input_fn(FRAME)),
    "Counting values": lambda _: ifn.vocabularies(ifn.arrow_input_fn(FRAME), ["item"]),
    "Reading entries": lambda _: ifn.wals_input_fn(FRAME, row="user", col="item"),
    "Building blocks": lambda _: ifn.wals_input_fn(
        FRAME, row="user", col="item", memory_budget=9999
    ),
    "Saving shards": lambda folder: ifn.shards.Shards.from_pandas(FRAME, 2).to_parquet(
        folder / "s"
    ),
}


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_shows_a_bar_only_when_it_is_long_and_on_a_terminal(name, tmp_path, monkeypatch):
    def shown(is_terminal, quiet_seconds):
        screen = io.StringIO()
        screen.isatty = lambda: is_terminal
        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
        PASSES[name](tmp_path)
        return screen.getvalue()

    assert name in shown(True, 0)
    assert shown(True, 999) == shown(False, 0) == ""
