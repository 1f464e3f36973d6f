"""What an editor offers for `**options` is what each factory takes."""

import dataclasses
import inspect

import pytest

import inputfns as ifn
from inputfns.pipeline import options

SHARED = {field.name for field in dataclasses.fields(options.Options)}
SHARED = {name for name in SHARED if not name.startswith("added_")} - {"workers"}
FACTORIES = "parquet csv json tfrecord arrow shards source indexed numpy pandas generator"


@pytest.mark.parametrize("name", FACTORIES.split())
def test_each_option_is_an_argument_or_a_typed_key_and_not_both(name):
    factory = getattr(ifn, f"{name}_input_fn")
    # An editor reads the code. `help` shows another signature, which has the shared options too.
    parameters = inspect.getargs(factory.__code__).args
    typed = getattr(options, factory.__annotations__["options"].removeprefix("Unpack[")[:-1])
    refused = {"filters"} if name == "generator" else set()
    assert typed.__optional_keys__ == SHARED - set(parameters) - refused


def test_replace_offers_those_of_a_reader_too():
    of_a_reader = set(inspect.signature(ifn.reader_input_fn).parameters) - {"reader"}
    assert options.ReplaceOptions.__optional_keys__ == SHARED | of_a_reader | {"workers"}
