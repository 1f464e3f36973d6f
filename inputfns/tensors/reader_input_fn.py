"""The `InputFn` of a Python reader, which makes its own batches: one call for each step."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.pipeline.base import Run
from inputfns.pipeline.columns.casts import BadValue, convert
from inputfns.pipeline.columns.transform import run_transform
from inputfns.sources.reader import END, Reader, as_arrays, field_name
from inputfns.support.arguments import whole_number
from inputfns.support.nests import flatten_with_paths, pack_like
from inputfns.support.threads import NOT_READY
from inputfns.tensors import bridge
from inputfns.tensors.input_fn import InputFn, with_our_options

Path = tuple[Any, ...]


class ReaderInputFn(InputFn):
    def __init__(
        self, reader: Reader, label: Any, spec: Any, prefetch: int, transform: Any
    ) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentTypeError(f"transform must be a function, not {transform!r}.")
        self._reader, self._label, self._transform = reader, label, transform
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._given_spec = spec
        if spec is not None:
            for path, each in flatten_with_paths(spec):
                if not isinstance(each, tf.TensorSpec) or each.shape.rank is None:
                    raise ArgumentTypeError(
                        f"spec gives {each!r} for {field_name(path)}.",
                        "Give a tf.TensorSpec of known rank, such as tf.TensorSpec([None, 3], "
                        "tf.float32).",
                    )
            self._with_labels(spec)

    def replace(self, **options: Any) -> InputFn:
        own = {
            "label": self._label,
            "spec": self._given_spec,
            "prefetch": self._prefetch,
            "transform": self._transform,
        }
        for name in options.keys() - own.keys():
            raise ArgumentTypeError(
                f"a reader makes its own batches, so it has no option {name!r}, only {listed(own)}."
            )
        return ReaderInputFn(self._reader, **(own | options))

    @functools.cached_property
    def _spec(self) -> Any:
        """Of a batch as the reader and the transform leave it."""
        if self._given_spec is not None:
            return pack_like(
                self._given_spec, (each for _, each in flatten_with_paths(self._given_spec))
            )
        first = self._reader.peek()
        if first is END:
            raise InputError(
                "the reader raised StopIteration before its first batch, from which the types and "
                "shapes are learned.",
                "Check its data, or pass spec=.",
            )
        first = self._transformed(first)
        specs = [
            tf.TensorSpec([None, *array.shape[1:]][: array.ndim], _dtype(array))
            for _, array in flatten_with_paths(first)
        ]
        if not specs:
            raise InputError(f"the reader returned {first!r}, which holds no array.")
        return pack_like(first, iter(specs))

    def _transformed(self, batch: Any) -> Any:
        return (
            batch if self._transform is None else as_arrays(run_transform(self._transform, batch))
        )

    def _with_labels(self, batch: Any) -> Any:
        if self._label is None:
            return batch
        if not isinstance(batch, Mapping):
            raise InputError(
                "label= names a key, but the reader's batch is no dict.", "Leave it out."
            )
        keys = list(self._label) if isinstance(self._label, (list, tuple)) else [self._label]
        for key in keys:
            if key not in batch:
                raise InputError(f"the reader's batch has no key {key!r}.", suggest(key, batch))
        features = {key: value for key, value in batch.items() if key not in keys}
        many = isinstance(self._label, (list, tuple))
        return features, {key: batch[key] for key in keys} if many else batch[self._label]

    def _elements(self, run: Run, for_keras: bool) -> tf.data.Dataset:
        spec = self._spec
        self._with_labels(spec)
        fields = {
            path: _Field(path, each, self._given_spec is not None)
            for path, each in flatten_with_paths(spec)
        }

        def make_pass(number: int, stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
            count = 0
            with contextlib.closing(self._reader.batches(self._prefetch)) as batches:
                for batch in batches:
                    if batch is NOT_READY:
                        yield NOT_READY
                        continue
                    count += 1
                    found = dict(flatten_with_paths(self._transformed(batch)))
                    if found.keys() != fields.keys():
                        raise _other_fields(count, list(fields), list(found))
                    yield [field.checked(found[at], count) for at, field in fields.items()]
            if not count:
                warnings.warn(f"the reader {self._reader.name} has no batches left.", stacklevel=1)

        def build(tensors: Iterator[tf.Tensor]) -> Any:
            item = list(tensors)
            for tensor, field in zip(item, fields.values(), strict=True):
                tensor.set_shape(field.shape)
            return self._with_labels(pack_like(spec, iter(item)))

        blank = [np.empty(0, field.dtype) for field in fields.values()]
        in_step = tf.data.Options()
        in_step.experimental_optimization.map_parallelization = False  # it would read ahead
        dataset = bridge.stream(make_pass, blank, 0, build).with_options(in_step)
        return with_our_options(dataset, sharded=True)

    def __repr__(self) -> str:
        return f"<InputFn: a stream from {self._reader.name}>"


def read_in_python(input_fn: ReaderInputFn) -> tuple[str, Generator[Any, None, None]]:
    """Return the reader's name, and the rest of its batches after the transform, as arrays."""

    def batches() -> Generator[Any, None, None]:
        with contextlib.closing(input_fn._reader.batches(0)) as read:
            yield from (input_fn._transformed(batch) for batch in read if batch is not NOT_READY)

    return input_fn._reader.name, batches()


class _Field:
    """What one array of each batch must be. Under a user's spec, numbers are cast if they fit."""

    def __init__(self, path: Path, spec: tf.TensorSpec, declared: bool) -> None:
        self._name, self._declared = field_name(path), declared
        self.shape, self.dtype = tuple(spec.shape.as_list()), np.dtype(spec.dtype.as_numpy_dtype)
        self._last_shape: tuple[int, ...] | None = None

    def checked(self, array: np.ndarray, count: int) -> np.ndarray:
        if array.shape != self._last_shape:
            sizes = zip(self.shape, array.shape, strict=False)
            if array.ndim != len(self.shape) or any(want not in (None, got) for want, got in sizes):
                raise self._error(count, f"shape {array.shape}", self.shape)
            self._last_shape = array.shape
        if array.dtype == self.dtype:
            return array
        if not array.size:
            return array.astype(self.dtype)
        if self._declared and array.dtype.kind in "biuf" and self.dtype.kind != "O":
            try:
                return convert(pa.array(array.reshape(-1)), self.dtype, "us").reshape(array.shape)
            except BadValue as bad:
                raise self._error(count, f"the value {bad.value}", self.dtype) from None
        raise self._error(
            count, f"dtype {_dtype(array).name}", _dtype(np.empty(0, self.dtype)).name
        )

    def _error(self, count: int, actual: str, expected: object) -> InputError:
        reason = "spec" if self._declared else "the first batch"
        return InputError(
            f"{self._name} has {actual} in batch {count:,}, where {expected} is expected from "
            f"{reason}.",
            "Return the same each time, or pass a spec= that allows for it.",
        )


def _dtype(array: np.ndarray) -> tf.DType:
    return tf.string if array.dtype == object else tf.as_dtype(array.dtype)


def _other_fields(count: int, expected: list[Path], actual: list[Path]) -> InputError:
    names = [listed(".".join(map(str, path)) for path in paths) for paths in (expected, actual)]
    return InputError(
        f"the reader's batch {count:,} has the fields {names[1]}, where {names[0]} are expected.",
        "Return the same fields each time.",
    )
