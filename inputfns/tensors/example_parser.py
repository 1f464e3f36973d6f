"""Turns many `tf.train.Example`s into Arrow columns, with one call of TensorFlow's parser.

It runs in a Session of its own. That works on any thread, in eager and in graph mode, and leaves
the program free to set up its devices and strategies later.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import ForkedError, InputError, suggest
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.layout import ListDefault
from inputfns.sources.base import RowLocation
from inputfns.sources.tfrecord.records import Records
from inputfns.sources.tfrecord.source import Sample
from inputfns.store.entries import digest_of_parts
from inputfns.support.casts import first_failure
from inputfns.support.threads import ForkSafeLock
from inputfns.tensors import example_types
from inputfns.tensors.example_types import Feature, Seen, dims_of

_Run = Callable[[Records], list[np.ndarray]]
# What TensorFlow's parser raises for a bad record. Its message may quote bytes of the record that
# are no UTF-8, which gives the second error.
FAILURES = (tf.errors.InvalidArgumentError, UnicodeDecodeError)


# The id of the first process to parse. A fork inherits it, and so can tell that it is one.
_parsing_process: int | None = None


def require_tensorflows_threads() -> None:
    """Raise in a fork of a process that has parsed, where TensorFlow would wait for ever.

    Call it before each parse. The first call notes this process as the one that has the threads.
    """
    global _parsing_process
    _parsing_process = _parsing_process or os.getpid()
    if _parsing_process != os.getpid():
        raise ForkedError(
            "TFRecords cannot be parsed in this process, which was forked after TensorFlow had "
            "started its threads.",
            "Start child processes with multiprocessing.get_context('spawn'), or fork before "
            "anything is read.",
        )


def list_defaults(features: Mapping[str, Feature] | None) -> dict[str, ListDefault]:
    """Return, by column, the form in which `tf.io.parse_example` would give its lists.

    Only the features that it makes sparse or padded are in the result.
    """
    defaults = {}
    for key, feature in (features or {}).items():
        if isinstance(feature, tf.io.VarLenFeature):
            defaults[key] = ListDefault("sparse")
        elif isinstance(feature, tf.io.FixedLenSequenceFeature):
            defaults[key] = ListDefault("padded", feature.default_value)
    return defaults


class ExampleParser:
    """Parses records into the columns of `schema`. Any thread may call it.

    Every feature is parsed as ragged, and given its shape here. So when a record has the wrong
    number of values, the error can name that record.

    Args:
        features: The spec of each column, or None to infer them all from the sample.
        sample: Serialized records from all over the data. Even with `features`, they tell which
            columns are feature lists, and which are missing.

    Attributes:
        schema: The columns, from `features` or else inferred from the sample.
        problems: An error for each inferred column that has several types.
        warnings: Messages for each column that no sampled record has, and that has no default.
        has_feature_lists: Whether any column is in the `feature_lists` of a `SequenceExample`.
        digest: A digest of all the settings that the parsed rows depend on.
    """

    def __init__(self, features: Mapping[str, Feature] | None, sample: Sample) -> None:
        wanted = None if features is None else set(map(_stored_key, features, features.values()))
        seen = example_types.survey(sample, wanted)
        self._is_inferred, self.problems = features is None, dict[str, InputError]()
        if features is None:
            features, self.problems = example_types.inferred(seen)
        self._features = features
        self._lists = _feature_lists(features, seen)  # The columns that are feature lists.
        self.has_feature_lists = bool(self._lists)
        self.schema = pa.schema(
            {key: example_types.arrow_type(f, key in self._lists) for key, f in features.items()}
        )
        self._defaults = {key: _default(key, each) for key, each in features.items()}
        self.warnings = {
            key: [f"no sampled record has the feature {stored!r}. {suggest(stored, seen)}"]
            for key, each in features.items()
            if seen and (stored := _stored_key(key, each)) not in seen and not self._defaults[key]
        }
        self._runs: dict[tuple[str, ...], _Run] = {}  # `parse` adds one for each list of columns.
        self._lock = ForkSafeLock()
        self.digest = digest_of_parts(
            [(field.name, str(field.type)) for field in self.schema],
            self._is_inferred,
            sorted(self._lists),
            [getattr(each, "partitions", None) for each in features.values()],
            [_stored_key(key, each) for key, each in features.items()],
            [default and default.to_pylist() for default in self._defaults.values()],
        )

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_runs": {}}

    def require_no_other_feature(self, found: Records, location: RowLocation) -> None:
        """Raise if one of the records in `found` has a feature that the sample lacked.

        This does nothing if the user gave the features. `location` names the records in the
        message.
        """
        if not self._is_inferred or example_types.keys_in(found) <= self._features.keys():
            return
        for index, record in enumerate(found):
            for key, dtype, *_ in example_types.stored_features(record, location.at(index)):
                if key not in self._features:
                    raise InputError(
                        f"{location.at(index)} has the feature {key!r}, which none of the sampled "
                        "records has.",
                        f"To read it, pass features= with {key!r}: "
                        f"tf.io.RaggedFeature(tf.{dtype.name}). To leave it out, name the others "
                        "in columns=[...].",
                        path=location.path,
                    )

    def stored_as(self, column: str) -> tuple[str, pa.Array | None]:
        """Return a column's key in the records, and the one row that is its default, if any."""
        return _stored_key(column, self._features[column]), self._defaults[column]

    def parse(
        self, found: Records, columns: Sequence[str], location: RowLocation
    ) -> pa.RecordBatch:
        """Return these columns of the records, or raise an error that names a record at fault.

        Each list of columns gets a Session of its own, which is built on first use.
        """
        require_tensorflows_threads()
        with self._lock:
            if (key := tuple(columns)) not in self._runs:
                self._runs[key] = _session_run(
                    {each: self._features[each] for each in key}, self._lists
                )
            run = self._runs[key]
        try:
            results = iter(run(found))
        except FAILURES as error:
            culprit = first_failure(run, found, FAILURES)
            record = next(iter(found[culprit : culprit + 1]))
            raise self._misfit(record, columns, location.at(culprit)) from error
        arrays = [self._column(column, results, location) for column in columns]
        return pa.RecordBatch.from_arrays(arrays, list(columns))

    def _column(self, name: str, results: Iterator[np.ndarray], location: RowLocation) -> pa.Array:
        """Take one feature's row splits and values from `results`, and return them as a column.

        A record that lacks a feature of fixed shape gets the default, or else a null. With the
        shape `[2]`, the values 1, 2, 3, 4 and the splits `[0, 2, 2, 4]` give three rows: `[1, 2]`,
        the default, and `[3, 4]`.
        """
        feature = self._features[name]
        dims = dims_of(feature, name in self._lists)
        splits = [next(results) for _ in range(_split_count(feature) + (name in self._lists))]
        if feature.dtype == tf.string:
            buffers = [None, pa.py_buffer(ends := next(results)), pa.py_buffer(next(results)[0])]
            values = pa.Array.from_buffers(pa.binary(), len(ends) - 1, buffers)
        else:
            kind, numbers = pa.from_numpy_dtype(feature.dtype.name), next(results)
            values = pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(numbers)])
        if isinstance(feature, tf.io.RaggedFeature):
            return _nested(values, dims, splits)
        if name in self._lists:
            return self._steps(name, values, splits, location)
        size, is_fixed = math.prod(filter(None, dims)), None not in dims
        # The usual case: every record has exactly `size` values.
        if is_fixed and splits[0].tobytes() == _even_splits(len(splits[0]), size):
            return _nested(values, dims, [])
        counts = np.diff(splits[0])
        # Raise for the first record with a wrong count. To have no values at all is allowed.
        for bad in np.flatnonzero((counts != size) * counts if is_fixed else counts % size)[:1]:
            wanted = f"{size:,}" if is_fixed else f"a multiple of {size:,}"
            reason = "as in the sampled records" if self._is_inferred else "as features= says"
            raise InputError(
                f"feature {name!r} has {counts[bad]:,} values in {location.at(bad)}, not {wanted} "
                f"{reason}.",
                f"For any number of values, pass features= with {name!r}: "
                f"tf.io.RaggedFeature(tf.{feature.dtype.name}).",
                path=location.path,
            )
        column = _nested(values, dims, [splits[0] // size])
        if not is_fixed:
            return column
        # `column` has rows only for the records that have the feature. The others take the default,
        # which is put after its last row.
        default = self._defaults[name] or pa.nulls(1, column.type)
        rows = np.where(counts, splits[0][:-1] // size, len(column))
        return pa.concat_arrays([column, default]).take(rows)

    def _steps(
        self, name: str, values: pa.Array, splits: list[np.ndarray], location: RowLocation
    ) -> pa.Array:
        """Return the column of a feature list, whose *steps* are the items of its sequence.

        `splits[0]` cuts the steps into records, and `splits[1]` cuts the values into steps.
        """
        feature = self._features[name]
        dims, counts = dims_of(feature, is_list=True), np.diff(splits[1])
        if None in dims[1:]:
            return _nested(values, dims, splits)
        size = math.prod(filter(None, dims))
        for step in np.flatnonzero(counts != size)[:1]:
            where = location.at(int(np.searchsorted(splits[0], step, side="right")) - 1)
            raise InputError(
                f"feature list {name!r} has a step of {counts[step]:,} values in {where}, not "
                f"{size:,}.",
                f"For any number of values, pass features= with {name!r}: "
                f"tf.io.RaggedFeature(tf.{feature.dtype.name}).",
                path=location.path,
            )
        return _nested(values, dims, splits[:1])

    def _misfit(self, record: bytes, columns: Sequence[str], where: str) -> InputError:
        """Return the error for a record that TensorFlow refused. `where` names the record.

        If no feature has the wrong type, the record is taken not to fit the partitions of a
        RaggedFeature. If it is no Example at all, that error is raised here.
        """
        wanted = {
            _stored_key(key, self._features[key]): self._features[key].dtype for key in columns
        }
        for key, dtype, *_ in example_types.stored_features(record, where):
            if wanted.get(key, dtype) != dtype:
                return InputError(
                    f"feature {key!r} is {dtype.name} in {where}, not {wanted[key].name}.",
                    "Give the stored type in features=, write all records with one type, or leave "
                    "it out with columns=[...].",
                )
        return InputError(
            f"{where} does not fit the partitions that features= gives.",
            "Mend the record, or give a tf.io.RaggedFeature without partitions.",
        )


def _feature_lists(features: Mapping[str, Feature], seen: Mapping[str, Seen]) -> set[str]:
    """Return the columns that are feature lists.

    Among SequenceExamples, so is a FixedLenSequenceFeature that no sampled record has.
    """
    has_lists, list_columns = any(each.is_list for each in seen.values()), set()
    for key, feature in features.items():
        if sampled := seen.get(_stored_key(key, feature)):
            is_list = sampled.is_list
        else:
            is_list = has_lists and isinstance(feature, tf.io.FixedLenSequenceFeature)
        if is_list:
            list_columns.add(key)
    return list_columns


def _stored_key(column: str, feature: Feature) -> str:
    """Return a column's key in the records: a RaggedFeature's `value_key`, or else its own name."""
    return getattr(feature, "value_key", None) or column


def _default(key: str, feature: Feature) -> pa.Array | None:
    """Return the one row that stands for an absent feature, or None if it has no such default."""
    if not isinstance(feature, tf.io.FixedLenFeature) or feature.default_value is None:
        return None
    dims = dims_of(feature)
    try:
        with tf.Graph().as_default():
            tensor = tf.convert_to_tensor(tf.get_static_value(feature.default_value), feature.dtype)
            cells = np.asarray(tf.get_static_value(tensor)).reshape(math.prod(filter(None, dims)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the default_value of feature {key!r} is no {feature.dtype.name} of shape {dims}.",
            "Give one that is.",
        ) from error
    return _nested(pa.array(cells), dims, [])


def _nested(values: pa.Array, dims: Sequence[int | None], splits: list[np.ndarray]) -> pa.Array:
    """Give flat values their shape. `splits` has the offsets of each dimension that varies.

    The values 1 to 6 with the dims `[None, 2]` and the splits `[[0, 1, 3]]` give two rows,
    `[[1, 2]]` and `[[3, 4], [5, 6]]`.
    """
    offsets = reversed(splits)
    for size in reversed(dims):
        if size is None:
            values = pa.ListArray.from_arrays(next(offsets), values)
        else:
            values = pa.FixedSizeListArray.from_arrays(values, size)
    return values


@functools.lru_cache(16)
def _even_splits(count: int, size: int) -> bytes:
    """Return the bytes of `count` row splits, if every record has `size` values.

    Bytes compare without releasing the GIL, which another thread would then take.
    """
    return (np.arange(count, dtype=np.int32) * size).tobytes()


def _split_count(feature: Feature) -> int:
    """Return how many arrays of row splits a feature has. A fixed one is parsed with one too."""
    return max(dims_of(feature).count(None), 1)


def _session_run(features: Mapping[str, Feature], lists: Container[str]) -> _Run:
    """Build a Session, and return a function that parses records with it.

    The function returns a flat list of arrays: for each feature in turn, the row splits of each
    dimension that varies, and then the values. Text values take two arrays, which are Arrow's
    layout: their offsets, and all their bytes as one string. `lists` names the feature lists.
    """
    specs = {
        key: each._replace(row_splits_dtype=tf.int32, validate=True)
        if isinstance(each, tf.io.RaggedFeature)
        else tf.io.RaggedFeature(each.dtype, row_splits_dtype=tf.int32)
        for key, each in features.items()
    }
    with tf.Graph().as_default() as graph:
        data = tf.compat.v1.placeholder(tf.string, [])
        starts, sizes = (tf.compat.v1.placeholder(tf.int64, [None]) for _ in range(2))
        records = tf.strings.substr(data, starts, sizes)
        if in_lists := {key: spec for key, spec in specs.items() if key in lists}:
            in_context = {key: spec for key, spec in specs.items() if key not in lists}
            context, steps, _ = tf.io.parse_sequence_example(records, in_context, in_lists)
            parsed = context | steps
        else:
            parsed = tf.io.parse_example(records, specs)
        fetches = []
        for key, spec in specs.items():
            levels = zip(parsed[key].nested_row_splits, dims_of(spec, key in lists), strict=False)
            fetches += [splits for splits, size in levels if size is None]
            values = tf.reshape(parsed[key].flat_values, [-1])
            if spec.dtype == tf.string:
                fetches.append(tf.pad(tf.cumsum(tf.strings.length(values)), [[1, 0]]))
                values = tf.strings.reduce_join(values, keepdims=True)
            fetches.append(values)
        # A fetch costs more than a small array does, so those of one dtype are joined.
        groups = ops.group_indices([each.dtype for each in fetches], 1)
        joined = [tf.concat([fetches[index] for index in group], 0) for group in groups]
        lengths = tf.stack([tf.size(each) for each in fetches])
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        inter_op_parallelism_threads=-1,  # on the caller's thread
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    session = tf.compat.v1.Session(graph=graph, config=config)

    def run(found: Records) -> list[np.ndarray]:
        feeds = {data: found.data, starts: found.starts, sizes: found.sizes}
        counts, *arrays = session.run([lengths, *joined], feeds)
        counts, results = counts.tolist(), {}
        for group, array in zip(groups, arrays, strict=True):
            for index in group:
                results[index], array = array[: counts[index]], array[counts[index] :]
        return [results[index] for index in range(len(counts))]

    return run
