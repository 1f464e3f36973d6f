"""A `map` as TensorFlow ops: the function itself, traced on tensors, or else its twin.

A *twin* is the function that a user passes as `serving=`, to do the map's work with TensorFlow's
ops. Neither is taken on trust. When the preprocessing is built, the ops are run on a sample of the
real rows that reach this step, and must give what the function gives in Python. Only the twin of a
map that draws random numbers is not compared.

The function sees null text as empty text, and cannot return a null. So nulls are tracked beside it:
text that is made from null text is null, unless the sample shows that in Python it is not. A null
in any other column that the function needs fails the request.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.columns import nullable, ops
from inputfns.pipeline.columns.encoding import null_id_of
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import by_column
from inputfns.pipeline.steps.base import Chain
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.pipeline.steps.map import Map
from inputfns.serving.steps import ServedStep, Values
from inputfns.serving.values import (
    AnyTensor,
    Value,
    array_specs,
    arrays_of,
    blanks,
    conformed,
    null_flags,
    on_flat,
    parts_of,
    row_count,
    tensor_of,
    tf_dtype,
    without_nulls,
)
from inputfns.support.nests import dotted, flatten_with_paths
from inputfns.tensors.graph_utils import PYTHON_OPS, ancestors
from inputfns.tensors.tables import evaluated

_SAMPLED_CHUNKS, _ROWS_OF_A_CHUNK, _ROWS_WITH_A_NULL = 4, 128, 8
_UNKNOWN_TEXT = b"an unknown value"
_REMEDY = (
    "Give that map serving=, a function that does the same with TensorFlow's ops. "
    "If only training needs the map, pass serving=False."
)


class SkippedMap(ServedStep):
    """A map that only training needs. A request's columns pass it unchanged."""

    def __init__(self, step: Map, wanted: Collection[str]) -> None:
        super().__init__(step, wanted)
        # Each wanted column must already be there before the map, in the same type and shape.
        types_before = {field.name: (field.dtype, field.dims) for field in step.before.fields}
        for field in step.fields:
            if field.name in wanted and types_before.get(field.name) != (field.dtype, field.dims):
                raise InputError(
                    f"{step.title} has serving=False, but the features need its {field.name!r}.",
                    "Give it a twin with serving=, or serve an input that lacks that column.",
                )


class ServedMap(ServedStep):
    """A map that is traced once and checked. Requests then run that same traced function.

    Attributes:
        function: The twin, or else the map's own function.
        _given: All the fields that the function gets.
        _made: The fields of its result that are wanted.
        _concrete: The traced `_on_arrays`, from the given columns' arrays to the made columns'.
        _sources: For each made column, the given columns that it depends on.
        _keeps_nulls: The made columns of text that are null where their `_null_sources` are.
    """

    step: Map

    def __init__(self, step: Map, wanted: Collection[str]) -> None:
        super().__init__(step, wanted)
        self.function = step.serving or step.function
        if step.rng_number is not None and not step.serving:
            raise self._refusal("draws from rng, and a served model must not")
        self._given = list(step.before.fields)
        self._made = [field for field in step.fields if field.name in wanted]
        self._sources = self._traced()
        self.needed = {name for names in self._sources.values() for name in names}
        self._keeps_nulls = {field.name for field in self._made if field.is_string}
        if step.rng_number is None:  # The twin of a random map does something else on purpose.
            self._check()

    def _refusal(self, problem: str) -> InputError:
        remedy = _REMEDY if self.step.kind == "map" else f"Make it a call of fn.map. {_REMEDY}"
        if self.step.serving:
            remedy = "Mend the function in serving=, so that it returns all that the map does."
        return InputError(f"{self.step.title} cannot be served: it {problem}.", remedy)

    def _call(self, tensors: Sequence[AnyTensor]) -> list[AnyTensor]:
        """Call the function on a tensor for each given field, and return one for each made."""
        naming, by_name = self.step.before.naming, by_column(self._given, tensors)
        result = self.function({naming.given_as(name): each for name, each in by_name.items()})
        found, made = {dotted(path): each for path, each in flatten_with_paths(result)}, []
        for field in self._made:
            if field.name not in found:
                raise ValueError(f"its result lacks {field.name!r}")
            tensor = found[field.name]
            if not isinstance(tensor, (tf.Tensor, tf.RaggedTensor)):
                raise ValueError(f"its {field.name!r} is no tensor")
            made.append(conformed(tf.cast(tensor, tf_dtype(field)), field.dims))
        return made

    def _on_arrays(self, *arrays: tf.Tensor) -> list[list[tf.Tensor]]:
        """Do as `_call` does, with each column as its arrays. This is the function to trace."""
        remaining = iter(arrays)
        made = self._call([tensor_of(remaining, field.dims) for field in self._given])
        return [parts_of(each, field.dims) for each, field in zip(made, self._made, strict=True)]

    def _traced(self) -> dict[str, list[str]]:
        """Trace the function into `_concrete`, and return the given columns behind each made one.

        Those are read off the graph. For `{"area": c["width"] * c["height"]}`, the output's
        ancestors include two inputs, so "area" depends on "width" and "height".
        """
        specs = [(field.name, spec) for field in self._given for spec in array_specs(field)]
        try:
            function = tf.function(self._on_arrays, autograph=False)
            self._concrete = function.get_concrete_function(*(spec for _, spec in specs))
        except Exception as error:
            reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
            whose = "has a twin that fails" if self.step.serving else "fails"
            raise self._refusal(f"{whose} on tensors ({reason:.300})") from error
        graph, sources = self._concrete.graph, {}
        # The bodies of loops, branches and inner functions are in the graph's library.
        nested_op_types = (
            node.op for each in graph.as_graph_def().library.function for node in each.node_def
        )
        outputs = iter(graph.outputs)
        for field in self._made:
            upstream = ancestors(next(outputs).op for _ in array_specs(field))
            if set(PYTHON_OPS).intersection([*(op.type for op in upstream), *nested_op_types]):
                raise self._refusal("calls Python, which a SavedModel cannot hold")
            pairs = zip(specs, graph.inputs, strict=False)
            sources[field.name] = list(
                {name: 0 for (name, _), each in pairs if each.op in upstream}
            )
        return sources

    def __call__(self, values: Values) -> Values:
        """Return the made columns.

        A request lacks the given columns on which no made one depends. The function gets zeros,
        empty text or empty lists for them.
        """
        rows, tensors = row_count(next(iter(values.values())).tensor), []
        for field in self._given:
            if field.name not in self.needed:
                tensors.append(blanks(field, rows))
            elif field.is_string:
                tensors.append(values[field.name].tensor)
            else:
                tensors.append(without_nulls(values[field.name], field.name))
        pairs = zip(tensors, self._given, strict=True)
        # These are the very ops that were checked, in whatever kind of graph they now run.
        made = self._concrete(*(part for each, f in pairs for part in parts_of(each, f.dims)))
        return {
            field.name: Value(tensor_of(iter(parts), field.dims), self._nulls(field, values))
            for field, parts in zip(self._made, made, strict=True)
        }

    def _null_sources(self, made: FieldSpec) -> list[FieldSpec]:
        """Return the given fields whose nulls a made column inherits.

        Those are the text columns of its own shape that it depends on. A ragged column inherits
        only if its one source is the column of the same name, since other lists may have other
        lengths.
        """
        names = self._sources[made.name] if made.name in self._keeps_nulls else ()
        sources = [
            f for f in self._given if f.name in names and f.is_string and f.dims == made.dims
        ]
        return [f for f in sources if None not in f.dims or names == [made.name]]

    def _nulls(self, field: FieldSpec, values: Values) -> AnyTensor | None:
        """Return flags that are set where any source of this made column is null, or None."""
        nulls = None
        for flags in (values[source.name].nulls for source in self._null_sources(field)):
            if flags is not None:
                nulls = flags if nulls is None else on_flat(tf.logical_or, nulls, flags)
        return nulls

    def _check(self) -> None:
        """Raise unless the ops give the same values as Python does, on a sample of the rows.

        One made-up row joins the sample, unless the function fails on it in Python. It has text
        that training never saw, as a request may.

        The check also learns which made columns inherit nulls. If Python gives a value where one of
        a column's `_null_sources` is null, that column is taken out of `_keeps_nulls`.
        """
        sample = _sample(self.step.before)
        expected = self._in_python(sample)
        with contextlib.suppress(Exception):  # A function may rightly fail on a made-up value.
            made_up = _with_unknown_values(sample, self.step.before)
            both = nullable.concatenated([expected, self._in_python(made_up)])
            sample, expected = Chunk(nullable.concatenated([sample.columns, made_up.columns])), both
        by_name = dict(zip((field.name for field in self.step.fields), expected, strict=True))
        for field in self._made:
            is_null = null_flags(by_name[field.name], field)
            if (self._inherited_nulls(field, sample, is_null.shape) & ~is_null).any():
                self._keeps_nulls.discard(field.name)
        # A row alone must give what it gives among others, as it will in a request.
        for start, stop in (0, sample.rows), (sample.rows // 2, sample.rows // 2 + 1):
            rows = sample.between(start, stop)
            arrays = [
                a for pair in zip(rows.columns, self._given, strict=True) for a in arrays_of(*pair)
            ]
            try:
                results = iter(evaluated(self._concrete, arrays))
            except tf.errors.OpError as error:
                raise self._refusal(f"fails on real rows ({error.message[-300:]})") from error
            for field in self._made:
                found = [next(results) for _ in array_specs(field)]
                self._compare(field, rows, by_name[field.name][start:stop], found)

    def _in_python(self, chunk: Chunk) -> ops.Columns:
        """Return the columns that the map itself gives for these rows, as in training."""
        return self.step.columns_of(chunk, *self.step.results_for(chunk))

    def _inherited_nulls(
        self, field: FieldSpec, chunk: Chunk, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return in NumPy, for a chunk of given rows, the flags that `_nulls` makes as ops.

        `field` is the made column, and `shape` is that of its innermost values and so of the flags.
        """
        flags = np.zeros(shape, bool)
        for source in self._null_sources(field):
            source_flags = null_flags(chunk.columns[self._given.index(source)], source)
            flags |= source_flags if source_flags.shape == shape else False
        return flags

    def _compare(
        self, field: FieldSpec, given: Chunk, column: ops.Column, found: list[np.ndarray]
    ) -> None:
        """Raise unless the arrays `found` by the ops match Python's `column` for the `given` rows.

        The shapes and the nulls must be the same, and the other values must be close.
        """
        values, *splits = arrays_of(column, field)
        whose = "has a twin that gives" if self.step.serving else "gives"
        if values.shape != found[0].shape or not all(map(np.array_equal, splits, found[1:])):
            raise self._refusal(f"{whose} column {field.name!r} another shape on tensors")
        is_null = null_flags(column, field)
        is_same = _are_close(values, found[0]) | is_null
        is_same &= is_null == self._inherited_nulls(field, given, is_null.shape)
        if not is_same.all():
            bad = np.unravel_index(np.argmin(is_same), is_same.shape)
            raise self._refusal(
                f"{whose} {_shown(found[0][bad])} for column {field.name!r} on tensors, where the "
                f"input has {'a null' if is_null[bad] else _shown(values[bad])}"
            )


def _shown(value: Any) -> str:
    return f"{value.item() if isinstance(value, np.generic) else value!r:.80}"


def _are_close(expected: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Return whether each value is as expected: nearly so for floats, and exactly for the rest.

    A float may be off by 1 part in 10,000, or more in a type of low precision, of its own size plus
    the column's median size. So among values near 100, a 0 may come out as 0.005.
    """
    if expected.dtype.kind not in "fc":
        return np.asarray(expected == found)
    tolerance = max(1e-4, 4 * float(np.finfo(expected.dtype).eps))
    sizes = np.abs(expected[np.isfinite(expected)])
    median_size = float(np.median(sizes)) if sizes.size else 0.0
    return np.isclose(found, expected, tolerance, tolerance * median_size + 1e-7, equal_nan=True)


def _sample(chain: Chain) -> Chunk:
    """Return up to 128 evenly spaced rows from each of the first 4 chunks, and rows with nulls.

    Each chunk adds, for each column, its first 8 rows that have a null there.
    """
    parts = []
    with contextlib.closing(chain.chunks(stores=False)) as chunks:
        for chunk in itertools.islice(chunks, _SAMPLED_CHUNKS):
            rows = [np.arange(0, chunk.rows, chunk.rows // _ROWS_OF_A_CHUNK + 1)]
            for column, field in zip(chunk.columns, chain.fields, strict=True):
                rows.append(np.flatnonzero(nullable.null_rows(column, field))[:_ROWS_WITH_A_NULL])
            parts.append(ops.gather(chunk.columns, np.unique(np.concatenate(rows))))
    return Chunk(nullable.concatenated(parts)) if parts else chain.sample()


def _with_unknown_values(sample: Chunk, chain: Chain) -> Chunk:
    """Return the sample's first row, with values that a request may hold but training did not.

    Each column of single texts gets a made-up text. Each encoded column of a fixed shape gets the
    null's id, which is also that of an unknown value unless there are hash buckets.
    """
    row = sample.between(0, 1).columns
    for index, field in enumerate(chain.fields):
        if field.is_string and not field.dims:
            row[index] = pa.array([_UNKNOWN_TEXT], pa.large_binary())
        elif field.name in chain.id_columns and field.is_array:
            row[index] = np.full_like(row[index], null_id_of(chain.vocabularies[field.name]))
    return Chunk(row)
