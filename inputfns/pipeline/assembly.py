"""Builds a chain of steps from its options.

An input never changes. A method such as `map` or `replace` makes new options, which list every step
as a `Recipe`, and the chain is built again from its start. Making a step can be costly, since it
may call the user's function or store its result. So the new chain takes over the old one's steps,
up to the first that differs, provided that the start still gives the same rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from inputfns.errors import InputError
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.pipeline.columns.filters import names_tested
from inputfns.pipeline.feeds.base import Feed
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.options import Options, Recipe
from inputfns.pipeline.steps.base import Step
from inputfns.pipeline.steps.encode import Encode
from inputfns.pipeline.steps.map import Map
from inputfns.pipeline.steps.select import Select


def assembled(start: Feed, earlier: Sequence[Step] = ()) -> OneInput:
    """Return the chain that the start's options describe.

    The `earlier` steps are reused for as long as their recipes match. Two kinds of step are added
    where they first can be. The option `encode` is applied to each column as soon as that column
    exists. A generator's filters and splits are applied as soon as a step has counted its rows. (A
    counted source applies its own.)
    """
    chain, options = OneInput(start), start.options
    if options.workers and not start.has_workers:
        raise InputError(
            f"workers is for indexed_input_fn; {start.name} is read by threads.",
            f"To run a function in processes, call .map(function, workers={options.workers}).",
        )
    tests = (*options.all_filters, *options.added_splits) if start.num_rows is None else ()
    not_yet_encoded: dict[str, Encoder] = {}

    def add(recipe: Recipe) -> None:
        nonlocal chain, earlier
        number = len(chain.steps)
        if number < len(earlier) and _is_same(tuple(earlier[number].recipe), tuple(recipe)):
            step = earlier[number].after(chain)
        else:
            # All later steps get other rows from here on, so none of them can be reused.
            step, earlier = recipe.make(chain, **recipe.arguments), ()
            step.recipe = recipe
        chain = OneInput(start, (*chain.steps, step))

    for recipe in _recipes(options):
        if recipe.waits:
            not_yet_encoded = dict(recipe.arguments["vocabularies"])
        else:
            add(recipe)
        if names := [field.name for field in chain.fields if field.name in not_yet_encoded]:
            ready = {name: not_yet_encoded.pop(name) for name in names}
            _refuse_ids_of_ids(chain, ready)
            add(Recipe(Encode, {"vocabularies": ready}))
        if tests and chain.is_counted:
            add(Recipe(Select, {"tests": tests}))
            tests = ()
    if not_yet_encoded:
        Encode(chain, not_yet_encoded)  # It raises, unless those are columns that are not read.
    if tests:
        what = "be split" if options.added_splits else "be filtered"
        raise InputError(
            f"a generator's rows are not counted, so it cannot {what}.",
            "If it ends, call .cache() on it first. If not, leave the rows out in the generator.",
        )
    chain.layout  # noqa: B018  It raises if the batches' options do not fit the columns.
    return chain


def reassembled(chain: OneInput, options: Options) -> OneInput:
    """Return the chain of the same source under other options, reusing the steps that still fit."""
    _check_new_tests(chain, options)
    start = chain.start.changed(options)
    return assembled(start, chain.steps if start.rows_key() == chain.start.rows_key() else ())


def _recipes(options: Options) -> Iterator[Recipe]:
    """Yield the recipes of all steps: the factory's `encode` and `transform`, then the methods'."""
    if options.encode:
        yield Recipe(Encode, {"vocabularies": options.encode}, waits=True)
    if options.transform is not None:
        yield Recipe(Map, {"function": options.transform, "kind": "transform"})
    yield from options.added_steps


def _is_same(one: object, other: object) -> bool:
    """Compare arguments without calling their own `==`, which may give an array."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _is_same(tuple(one.items()), tuple(other.items()))
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (isinstance(one, str) and one == other)


def _refuse_ids_of_ids(chain: OneInput, ready: Mapping[str, Encoder]) -> None:
    """Raise if a column that is about to be encoded seems to hold ids already.

    Say `encode` gives one vocabulary for "item" and "next_item", and a map makes "next_item" from
    "item". The map sees "item" as ids, so encoding its result would look up ids as if they were
    values.
    """
    integers = [f.name for f in chain.fields if f.name in ready and f.dtype.kind in "iu"]
    for new, old in itertools.product(integers, sorted(chain.vocabularies)):
        if (
            new != old
            and chain.vocabularies[old] == ready[new]
            and new not in chain.start.stored_names
        ):
            raise InputError(
                f"encode maps {new!r}, which a step adds, by the vocabulary of {old!r}. But "
                f"{old!r} is encoded before that step, so what is taken from it is ids.",
                f"Leave {new!r} out of encode. If it does hold values, encode it afterwards with "
                f"fn.encode({{{new!r}: vocabulary}}).",
            )


def _check_new_tests(chain: OneInput, options: Options) -> None:
    """Raise if a filter or split that the new options add cannot be applied to the stored rows.

    Splits and tuple filters act before all steps, wherever in the chain the user writes them. So
    they cannot test a column that a step makes, and each step may refuse a test for reasons of its
    own.
    """
    if not chain.steps:
        return
    old, made_by_steps = chain.options, set[str]()
    if chain.start.num_rows is not None:
        made_by_steps = chain.all_names - chain.up_to(0).all_names - set(chain.start.stored_names)
    known = chain.all_names.union(chain.start.stored_names)
    # Each new test's name in messages, and its columns. A random split has None.
    tests: list[tuple[str, list[str] | None]] = [
        ("the filter", names_tested(each, known))
        for each in options.all_filters
        if not any(each is earlier for earlier in old.all_filters)
    ]
    tests += [
        ("the split", None if part.by is None else [part.by])
        for part in options.added_splits
        if part not in old.added_splits
    ]
    for what, columns in tests:
        for name in made_by_steps.intersection(columns or ()):
            raise InputError(
                f"{what} tests the stored rows before all steps, and {name!r} is made by a step.",
                "Use a function, which sees the columns where it stands, as in "
                f"fn.filter(lambda c: np.isin(c[{name!r}], chosen)).",
            )
        for step in chain.steps:
            step.check_test_of(columns, what)
