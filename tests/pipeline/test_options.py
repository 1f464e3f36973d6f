"""What an editor offers for `**options` is what each factory takes."""

import dataclasses
import inspect

import pytest

import inputfns as ifn
from inputfns.pipeline import options

SHARED = {field.name for field in dataclasses.fields(options.Options)}
SHARED -= {"added_filters", "added_splits", "added_steps", "added_files", "workers"}
FACTORIES = "parquet csv json tfrecord arrow shards source indexed numpy pandas generator"


@pytest.mark.parametrize("name", FACTORIES.split())
def test_each_option_is_an_argument_or_a_typed_key_and_not_both(name):
    parameters = inspect.signature(getattr(ifn, f"{name}_input_fn")).parameters
    typed = getattr(options, parameters["options"].annotation.removeprefix("Unpack[")[:-1])
    refused = {"filters"} if name == "generator" else set()
    assert typed.__optional_keys__ == SHARED - set(parameters) - refused


def test_replace_offers_those_of_a_reader_too():
    of_a_reader = set(inspect.signature(ifn.reader_input_fn).parameters) - {"reader"}
    assert options.ReplaceOptions.__optional_keys__ == SHARED | of_a_reader | {"workers"}
