"""`encode`: ids in place of values, from this point of the chain on.

The lookup itself is in `columns/decode.py`. An `encode` that directly follows the source or a
stored result is left to the feed in a pass, so that the store and the shuffle hold ids and not
text.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.encoding import Encoder, summary_of
from inputfns.pipeline.columns.fields import encoded
from inputfns.pipeline.columns.nullable import as_arrow
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.options import Options, Recipe, checked_vocabularies
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.sources.base import RowLocation


class Encode(Step):
    """Replaces the values of some columns by their ids in a vocabulary."""

    only_encodes = True

    def __init__(self, before: Chain, vocabularies: Mapping[str, Encoder]) -> None:
        """A vocabulary of a stored column that `columns` leaves out has no effect."""
        names = [name for name in vocabularies if name.partition(".")[0] not in before.unread_names]
        names = [name for name in names if name not in before.unread_names]
        super().__init__(before, f"encode({', '.join(names)})")
        self.vocabularies = {name: vocabularies[name] for name in names}
        self.takes_nulls, self.fields = names, list(before.fields)
        self._indices = []
        for name in names:
            index, field = self.field(name, "encode")
            if name in before.id_columns:
                raise InputError(
                    f"column {name!r} is encoded twice.",
                    "Encode it once. To give it another vocabulary, use replace(encode=...).",
                )
            _require_in_every_file(before, name)
            self.fields[index] = encoded(field, vocabularies[name])
            self._indices.append(index)
        # In a chunk, each field is a column of its own. These fields decode such a column to ids.
        self._alone = [
            encoded(before.fields[index].alone(), vocabularies[name])
            for index, name in zip(self._indices, names, strict=True)
        ]

    def apply(self, chunk: Chunk) -> Columns:
        """Return the chunk's columns, with ids in those at `_indices`, which `_alone` decode."""
        columns = list(chunk.columns)
        location = chunk.location or RowLocation("a block", range(chunk.rows))
        for index, field in zip(self._indices, self._alone, strict=True):
            values = columns[index]
            values = as_arrow(values) if isinstance(values, np.ndarray) else values
            [columns[index]] = decode(pa.record_batch([values], [field.name]), [field], location)
        return columns

    def settings(self) -> None:
        """Return None, since the resume record lists the vocabularies by column itself."""
        return None

    def content_key(self) -> object:
        return [(name, summary_of(each)) for name, each in self.vocabularies.items()]


def _require_in_every_file(before: Chain, name: str) -> None:
    """Raise if some file lacks the column, unless `nulls` says what is to happen then.

    Such a file's rows are null there. A null needs no fill to be encoded, so a column that was
    renamed in some files would otherwise go unnoticed.
    """
    source, options = before.start.source, before.options
    file = source and source.lacking.get(name)
    if file and name not in options.fills and options.nulls != "drop":
        raise InputError(
            f"{file} has no column {name!r}, so all its rows would get the id of the unknown.",
            f"Rename the column there. If it is rightly absent, pass nulls={{{name!r}: ...}} with "
            "a value that stands for that.",
            path=file,
        )


def replaced(options: Options, changes: Mapping[str, Any]) -> Options:
    """Return the options under `replace(**changes)`, where `encode` may be an option or a step.

    New vocabularies go where the old ones were: into the option, or into the one `encode` step. If
    there were none, they become the option of an input without steps or a transform, and otherwise
    a last step. Empty vocabularies remove the step.
    """
    if "encode" not in changes:
        return options.replace(**changes)
    changes, steps = dict(changes), options.added_steps
    encode_indices = [index for index, recipe in enumerate(steps) if recipe.make is Encode]
    if len(encode_indices) + bool(options.encode) > 1:
        raise InputError(
            "replace(encode=...) cannot tell which of the input's several encode steps is meant.",
            "Build the chain again with the new vocabularies, or add a step with fn.encode(...).",
        )
    if options.encode or not (steps or options.transform):
        return options.replace(**changes)
    vocabularies = checked_vocabularies(changes.pop("encode"))
    index = encode_indices[0] if encode_indices else len(steps)
    new_steps = [Recipe(Encode, {"vocabularies": vocabularies}, waits=True)] if vocabularies else []
    options = dataclasses.replace(
        options, added_steps=(*steps[:index], *new_steps, *steps[index + 1 :])
    )
    return options.replace(**changes)
