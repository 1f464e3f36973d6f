"""The batches of a Python reader: transformed, held to one set of specs, and split for labels.

A reader makes its own batches, so there is no plan, shuffle or shard here. TensorFlow must know the
types and shapes before the first batch. They come from the user's `spec`, or else from a peek at
the first batch, which the reader keeps for its next pass. Every later batch is checked against
them. `sources/reader.py` calls the reader and reads ahead.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Mapping

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.pipeline.columns.casts import convert, dtype_name
from inputfns.pipeline.columns.layout import ArraySpec
from inputfns.pipeline.options import Names, Transform
from inputfns.pipeline.steps.function import names_rng, run_transform
from inputfns.sources.reader import END, Reader, as_arrays, field_name
from inputfns.support.arguments import whole_number
from inputfns.support.casts import BadValue
from inputfns.support.nests import (
    KeyPath,
    Nest,
    dotted,
    flatten,
    flatten_with_paths,
    map_with_paths,
    pack_like,
)
from inputfns.support.threads import NOT_READY
from inputfns.support.user_warnings import warn

_OPTIONS = ("label", "spec", "prefetch", "transform")


@dataclasses.dataclass(eq=False)
class ReaderPipeline:
    """A reader with its options. It takes the place of a `Pipeline` in `reader_input_fn`."""

    reader: Reader
    label: Names | None
    spec: Nest
    """The user's `tf.TensorSpec`s, or None."""
    prefetch: int
    transform: Transform | None
    maps: tuple[Transform, ...] = ()

    def __post_init__(self) -> None:
        if self.transform is not None and not callable(self.transform):
            raise ArgumentTypeError(f"transform must be a function, not {self.transform!r}.")
        self.name, self.prefetch = self.reader.name, whole_number("prefetch", self.prefetch, 0)
        self.lone_label = self.label if isinstance(self.label, str) else ""
        if self.spec is not None:
            _split_labels(self.read_specs, self.label)  # raises if either is wrong

    def replace(self, options: Mapping[str, Nest]) -> ReaderPipeline:
        for name in options.keys() - _OPTIONS:
            raise ArgumentTypeError(
                f"a reader makes its own batches, so it has no option {name!r}, only "
                f"{listed(_OPTIONS)}."
            )
        return dataclasses.replace(self, **options)

    def mapped(self, function: Transform) -> ReaderPipeline:
        if names_rng(function):
            raise InputError(
                "a reader has no seed, epoch or step from which an rng could follow.",
                "Make a numpy.random.Generator of your own, outside the function.",
            )
        return dataclasses.replace(self, maps=(*self.maps, function))

    @functools.cached_property
    def read_specs(self) -> Nest:
        """The `ArraySpec`s of a batch as the reader and the transform leave it."""
        if self.spec is not None:
            return map_with_paths(_declared_spec, self.spec)
        first = self.reader.peek()
        if first is END:
            raise InputError(
                "the reader raised StopIteration before its first batch, from which the types and "
                "shapes are learned.",
                "Check its data, or pass spec=.",
            )
        first = self._transformed(first)
        if not flatten(first):
            raise InputError(f"the reader returned {first!r}, which holds no array.")
        # The first dimension may differ from batch to batch. A scalar has none.
        return map_with_paths(
            lambda _, a: ArraySpec(a.dtype, (None, *a.shape[1:])[: a.ndim]), first
        )

    @property
    def specs(self) -> Nest:
        """The `ArraySpec`s of a batch as it is delivered."""
        return _split_labels(self.read_specs, self.label)

    def packer(self) -> Callable[[Iterable[object]], Nest]:
        """Return a function that makes a batch of what `flat_batches` yields."""
        specs, label = self.read_specs, self.label
        _split_labels(specs, label)  # raises now, and not in the function
        return lambda arrays: _split_labels(pack_like(specs, arrays), label)

    def _transformed(self, batch: Nest) -> Nest:
        for function in filter(None, (self.transform, *self.maps)):
            batch = as_arrays(run_transform(function, batch))
        return batch

    def unchecked_batches(self, peek: bool = False) -> Generator[Nest, None, None]:
        """Yield the transformed batches, and NOT_READY while the reader takes long.

        With `peek`, the reader keeps them for its next pass.
        """
        if peek:
            batches = (self.reader.peek(index) for index in itertools.count())
        else:
            batches = self.reader.batches(self.prefetch)
        with contextlib.closing(batches):
            for batch in batches:
                if batch is END:
                    return
                yield batch if batch is NOT_READY else self._transformed(batch)

    def flat_batches(self, peek: bool = False) -> Generator[list[np.ndarray], None, None]:
        """Yield each batch's arrays, checked against `read_specs` and in their order.

        It yields NOT_READY while the reader takes long.
        """
        checks = {
            path: _ArrayCheck(path, spec, self.spec is not None)
            for path, spec in flatten_with_paths(self.read_specs)
        }
        count = 0
        with contextlib.closing(self.unchecked_batches(peek)) as batches:
            for batch in batches:
                if batch is NOT_READY:
                    yield NOT_READY
                    continue
                count += 1
                found = dict(flatten_with_paths(batch))
                if found.keys() != checks.keys():
                    raise InputError(
                        f"the reader's batch {count:,} has the fields {listed(map(dotted, found))}"
                        f", where {listed(map(dotted, checks))} are expected.",
                        "Return the same fields each time.",
                    )
                yield [check(found[path], count) for path, check in checks.items()]
        if not count:
            warn(f"the reader {self.name} has no batches left.")

    def batches(self, peek: bool = False) -> Generator[Nest, None, None]:
        pack = self.packer()
        with contextlib.closing(self.flat_batches(peek)) as batches:
            yield from (pack(arrays) for arrays in batches if arrays is not NOT_READY)


def _declared_spec(path: KeyPath, spec: Nest) -> ArraySpec:
    tf = sys.modules.get("tensorflow")  # Whoever has a TensorSpec has imported it.
    if tf is None or not isinstance(spec, tf.TensorSpec) or spec.shape.rank is None:
        raise ArgumentTypeError(
            f"spec gives {spec!r} for {field_name(path)}.",
            "Give a tf.TensorSpec of known rank, such as tf.TensorSpec([None, 3], tf.float32).",
        )
    return ArraySpec(np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape.as_list()))


def _split_labels(batch: Nest, label: Names | None) -> Nest:
    """Return `(features, labels)`, or the batch as it is if there is no `label`.

    One key gives the labels as they are, and a list of keys gives a dict. It also splits specs.
    """
    if label is None:
        return batch
    if not isinstance(batch, Mapping):
        raise InputError("label= names a key, but the reader's batch is no dict.", "Leave it out.")
    keys = list(label) if isinstance(label, (list, tuple)) else [label]
    for key in keys:
        if key not in batch:
            raise InputError(f"the reader's batch has no key {key!r}.", suggest(key, batch))
    features = {key: value for key, value in batch.items() if key not in keys}
    is_many = isinstance(label, (list, tuple))
    return features, {key: batch[key] for key in keys} if is_many else batch[label]


class _ArrayCheck:
    """Checks one array of each batch against its spec.

    If the user declared the spec, numbers of another type are cast where their values fit.
    """

    def __init__(self, path: KeyPath, spec: ArraySpec, is_declared: bool) -> None:
        self._name, self._spec, self._is_declared = field_name(path), spec, is_declared
        self._last_shape: tuple[int, ...] | None = None

    def __call__(self, array: np.ndarray, count: int) -> np.ndarray:
        """Return the array in the spec's type, or raise. `count` numbers the batch in messages."""
        shape, dtype = self._spec.shape, self._spec.dtype
        if array.shape != self._last_shape:
            sizes = zip(shape, array.shape, strict=False)
            if array.ndim != len(shape) or any(want not in (None, got) for want, got in sizes):
                raise self._error(count, f"shape {array.shape}", shape)
            self._last_shape = array.shape
        if array.dtype == dtype:
            return array
        if not array.size:  # An empty array has no value that could be of the wrong type.
            return array.astype(dtype)
        if self._is_declared and array.dtype.kind in "biuf" and dtype.kind != "O":
            try:
                return convert(pa.array(array.reshape(-1)), dtype, "us").reshape(array.shape)
            except BadValue as bad:
                raise self._error(count, f"the value {bad.value}", dtype) from None
        raise self._error(count, f"dtype {dtype_name(array.dtype)}", dtype_name(dtype))

    def _error(self, count: int, actual: str, expected: object) -> InputError:
        reason = "spec" if self._is_declared else "the first batch"
        return InputError(
            f"{self._name} has {actual} in batch {count:,}, where {expected} is expected from "
            f"{reason}.",
            "Return the same each time, or pass a spec= that allows for it.",
        )
