"""What `help()` shows."""

import doctest
import inspect
import pydoc

import pandas as pd
import pytest

import inputfns as ifn
from inputfns import factories, input_fn
from inputfns.pipeline.option_help import MEANINGS
from inputfns.pipeline.options import AllOptions


@pytest.mark.parametrize("module", [factories, input_fn])
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(module, extraglobs={"ifn": ifn, "pd": pd})
    assert results.attempted and not results.failed


def test_a_factory_shows_the_shared_options():
    text = pydoc.render_doc(ifn.parquet_input_fn)
    assert "batch_size=128" in text and "shuffle: Whether" in text
    assert set(MEANINGS) == AllOptions.__optional_keys__
    assert inspect.signature(ifn.csv_input_fn).parameters["filters"].default is None
