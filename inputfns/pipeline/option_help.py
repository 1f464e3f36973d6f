"""Makes `help()` show the options that a factory takes as `**options`.

The factories share two dozen options, whose names and defaults are defined once, in `Options`. This
module adds them to each factory's signature and docstring, so that nobody has to look them up.
"""

from __future__ import annotations

import dataclasses
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from inputfns.pipeline.options import Options

Factory = TypeVar("Factory", bound=Callable[..., Any])

MEANINGS = {
    "columns": "The features. By default, all columns but the label.",
    "label": "A column, or a list of them. Each batch is then `(features, labels)`.",
    "batch_size": "The rows in one replica's step.",
    "num_epochs": "How many passes over the rows. None repeats for ever.",
    "shuffle": "Whether each epoch has a new order.",
    "seed": "It decides that order, and the draws of a map with `rng`.",
    "shard": "`(index, count)`, or False for all rows. True takes it from the caller's cluster.",
    "lanes": "Keeps each step's rows the same on any number of workers that divides it.",
    "remainder": 'What becomes of the last short batch: "keep", "drop", "pad" or "carry".',
    "start_step": "How many batches to leave out at the start.",
    "resume": "Whether an Estimator's training begins at the row where its checkpoint left off.",
    "nulls": 'A fill for each column, or "drop" to leave out rows. By default a null raises.',
    "dtypes": "A type for each column that is to be cast.",
    "ragged": 'How lists come: "ragged", "sparse", "padded" or `Padded(length)`, or a dict.',
    "weight": "A column of row weights.",
    "encode": "A `Vocabulary` for each column that is to become ids.",
    "bucket_by": "A column of lists. Rows whose lists have like lengths then share a batch.",
    "pad_value": "What lists are padded with.",
    "filters": 'The stored rows to keep, as in `[("year", ">=", 2020)]`.',
    "transform": "A function of a dict of NumPy columns, as for `InputFn.map`.",
    "memory_budget": "Bytes of memory for shuffling and reading ahead.",
    "disk_budget": "Bytes of scratch space for decoded rows.",
    "cache_dir": "A local folder that keeps decoded rows between runs.",
    "skip_errors": "How many damaged files, row groups, lines or records may be left out.",
}
_ENDING = """

Returns:
    An `InputFn`. Call it for a `tf.data.Dataset`, or add steps to it.

Raises:
    InputError: If an option does not fit the data, or the data cannot be read."""


def showing(options: Any) -> Callable[[Factory], Factory]:
    """Return a decorator for a factory whose `**options` are the keys of this TypedDict."""
    defaults = dataclasses.asdict(Options())
    names = [name for name in MEANINGS if name in options.__optional_keys__]

    def decorate(factory: Factory) -> Factory:
        signature = inspect.signature(factory)
        *named, rest = signature.parameters.values()
        shared = [name for name in names if name not in signature.parameters]
        added = [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=defaults[name]) for name in shared
        ]
        # `**options` stays, since the factory itself explains a name that is no option.
        vars(factory)["__signature__"] = signature.replace(parameters=[*named, *added, rest])
        lines = "\n".join(f"{name}: {MEANINGS[name]}" for name in shared)
        text = inspect.getdoc(factory) or ""
        factory.__doc__ = f"{text}\n\nShared options:\n{textwrap.indent(lines, '    ')}{_ENDING}"
        return factory

    return decorate
