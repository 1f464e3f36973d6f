"""`InputFn`: what every factory returns, with its public methods.

An input is a recipe, and is never changed: `map`, `filter`, `replace` and the like each return a
new one. There are two kinds. `RowsInputFn` wraps a `Pipeline`, which makes batches of rows and can
plan, shard and resume them. `ReaderInputFn` wraps a Python function that makes its own batches, and
so supports few of the methods. A method that needs rows first calls `rows_pipeline`, which refuses
a reader with a remedy.

A Dataset is built in two stages. `_assignment` works out which shard the caller reads and at which
training step it begins, and `_dataset` builds the batches for that. TensorFlow is imported only
when tensors are asked for.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline import callers, numpy_batches
from inputfns.pipeline.assembly import assembled
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.batch_iterator import Batches, BatchIterator
from inputfns.pipeline.callers import Config, check_batch_size
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.options import (
    Filters,
    Names,
    Options,
    Recipe,
    ReplaceOptions,
    SplitPart,
    checked_vocabularies,
    column_names,
    one_name,
    worker_count,
)
from inputfns.pipeline.positions.growth import Steps, continued, following, of_pass_at
from inputfns.pipeline.positions.record import new_record, opened_state, state_of
from inputfns.pipeline.reader import ReaderPipeline
from inputfns.pipeline.report.coverage import describe_pipeline, describe_reader
from inputfns.pipeline.report.description import Description
from inputfns.pipeline.report.head import first_rows
from inputfns.pipeline.report.profile import Profile, profile_of
from inputfns.pipeline.steps.base import Step
from inputfns.pipeline.steps.cache import Cache
from inputfns.pipeline.steps.encode import Encode, replaced
from inputfns.pipeline.steps.filter import Filter
from inputfns.pipeline.steps.flat_map import FlatMap
from inputfns.pipeline.steps.join import Join, SideTable
from inputfns.pipeline.steps.map import Map
from inputfns.pipeline.steps.windows import Windows, WindowShape
from inputfns.sources.arrow.choice import arrow_source
from inputfns.sources.by_suffix import kind_of, source_of
from inputfns.support.arguments import fractions_of, not_negative, one_of, whole_number
from inputfns.support.nests import Nest
from inputfns.support.threads import T
from inputfns.support.user_warnings import note_call
from inputfns.support.versioned_json import JsonObject

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
    import torch
    from tensorflow.distribute import InputContext
    from typing_extensions import Unpack

    from inputfns.serving.preprocessing import Preprocessing

# The inputs whose Datasets each graph holds, in the order in which they were built.
_built: weakref.WeakKeyDictionary[tf.Graph, list[tuple[InputFn, Assignment]]] = (
    weakref.WeakKeyDictionary()
)


def built_in(graph: tf.Graph) -> list[tuple[InputFn, Assignment]]:
    """Return the list of the inputs that were built in a graph, each with its assignment.

    `InputFn.dataset` appends to it. So an Estimator finds its inputs even where a user's own
    input_fn has wrapped them.
    """
    return _built.setdefault(graph, [])


class InputFn(abc.ABC):
    """A recipe for batches. Call it for a `tf.data.Dataset`, or pass it as an `input_fn`.

    It is made by the factories, such as `parquet_input_fn`, and pickles if its data does.
    """

    # Whether a call in a TensorFlow 1 graph returns the next batch's tensors, and not a Dataset.
    _tensors_in_graph = False

    def __call__(
        self,
        input_context: InputContext | None = None,
        mode: str | None = None,
        config: Config | None = None,
        params: object = None,
    ) -> Any:
        """Build a fresh Dataset, as `dataset` does.

        In a TensorFlow 1 graph, the input_fns of `numpy_input_fn`, `pandas_input_fn` and
        `generator_input_fn` return the next batch's tensors instead, as the originals did, unless
        a strategy gives an `input_context`.

        Args:
            input_context: A `tf.distribute.InputContext`, which names the shard.
            mode: An Estimator's mode. Only training is sharded by `config`.
            config: An Estimator's `RunConfig`, which names the shard and the checkpoint.
            params: It does not change the batches. `TPUEstimator` requires the argument, and you
                get a warning if it names another batch size than the input's.

        Returns:
            A `tf.data.Dataset` of batches, or the tensors of the next batch.

        Raises:
            InputError: In the same cases as `dataset`.
        """
        import tensorflow as tf

        if (pipeline := pipeline_of(self)) is not None:
            check_batch_size(pipeline.options, config, params)
        dataset = self.dataset(input_context, mode, config)
        in_graph = not tf.executing_eagerly() and not tf.inside_function()
        if self._tensors_in_graph and in_graph and input_context is None:
            return tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        return dataset

    def dataset(
        self,
        input_context: InputContext | None = None,
        mode: str | None = None,
        config: Config | None = None,
    ) -> tf.data.Dataset:
        """Build a fresh Dataset. Each time it is iterated, it goes on to the next epoch's order.

        Args:
            input_context: A `tf.distribute.InputContext`, which names the shard.
            mode: An Estimator's mode. Only training is sharded by `config`.
            config: An Estimator's `RunConfig`, which names the shard and the checkpoint.

        Returns:
            A `tf.data.Dataset` of this shard's batches.

        Raises:
            InputError: If the rows cannot be shared among the workers under these options, or if
                `resume=True` cannot go on from the checkpoint.
        """
        import tensorflow as tf

        built = [] if tf.executing_eagerly() else built_in(tf.compat.v1.get_default_graph())
        assignment = self._assignment(input_context, mode, config, len(built))
        built.append((self, assignment))
        return self._dataset(assignment)

    def for_keras(
        self, input_context: InputContext | None = None, *, resume_from: keras.Model | None = None
    ) -> tf.data.Dataset:
        """Build a Dataset for Keras. With `weight` or `remainder="pad"`, the weights come third.

        Under "pad" they are scaled up a little, so that Keras's mean loss is that of the real rows.

        Args:
            input_context: A `tf.distribute.InputContext`, which names the shard.
            resume_from: The model that it trains. Every iterator then begins at the step that the
                model's optimizer has reached. `inputfns.fit` resumes more models, and checks more.

        Returns:
            A `tf.data.Dataset` for the model's `fit`, `evaluate` or `predict`.

        Raises:
            InputError: If `resume_from` cannot tell where to begin: for a reader, for a generator
                that ends, beside `start_step`, or if the model's optimizer does not count batches.
        """
        assignment = dataclasses.replace(
            self._assignment(input_context, None, None, 0), for_keras=True
        )
        pipeline = pipeline_of(self)
        is_padded_stream = (
            pipeline and pipeline.options.remainder == "pad" and not pipeline.plan(assignment)
        )
        if is_padded_stream and assignment.workers * assignment.replicas == 1:
            # A stream has no plan, so the right scale for its weights is not known. A lone replica
            # can do without filler, and gets a short last batch.
            return self.replace(remainder="keep").for_keras(input_context, resume_from=resume_from)
        if resume_from is None:
            return self._dataset(assignment)
        from inputfns.tensors.datasets import resuming_dataset

        remedy = "Have the reader itself go on from model.optimizer.iterations."
        return resuming_dataset(rows_pipeline(self, "resume_from", remedy), assignment, resume_from)

    def for_torch(self) -> torch.utils.data.IterableDataset:
        """Return a dataset of whole batches, for `DataLoader(..., batch_size=None)`.

        Under `torch.distributed` it reads this rank's shard, so call it after `init_process_group`.
        Each pass has a new order, and torchdata's `StatefulDataLoader` resumes it exactly.

        Returns:
            A `torch.utils.data.IterableDataset`, with the method `set_epoch`.

        Raises:
            InputError: For a reader, which makes its own batches.
        """
        from inputfns.frameworks.torch_dataset import TorchBatches

        remedy = "Iterate over fn.as_numpy_iterator()."
        return TorchBatches(rows_pipeline(self, "for_torch", remedy), restored_record(self))

    def preprocessing(self) -> Preprocessing:
        """Return the conversion of raw columns into this input's features, as TensorFlow ops.

        Labels, weights, filters and splits are left out. A mix gives that of its first input.

        Returns:
            A `Preprocessing`. Call it on raw tensors, or export a model behind it.

        Raises:
            InputError: If a step cannot be served, or gives other values as ops than in Python.
        """
        from inputfns.serving.preprocessing import Preprocessing

        return Preprocessing(rows_pipeline(self, "preprocessing", "Export the model as it is."))

    def state(self, step: int) -> dict[str, Any]:
        """Return a position, as a small dict for JSON. Save it together with the model.

        Args:
            step: How many training steps have been taken since the run began, through all restarts
                and all passes over one Dataset.

        Returns:
            The step, and a record of the files and options. Pass it to `restore`.

        Raises:
            InputError: For a reader, which has no position.
        """
        raise _has_no_position()

    def restore(self, state: dict[str, Any]) -> InputFn:
        """Return the input from a saved position on.

        Args:
            state: What `state`, or an iterator's `state_dict`, returned.

        Returns:
            A new `InputFn`, whose first batch is the one after the saved position.

        Raises:
            InputError: If the files or the options have changed so that rows would be lost or
                repeated. Files may have been added: they join at the next epoch.
        """
        raise _has_no_position()

    @abc.abstractmethod
    def _batches(self) -> Batches:
        """Return the first pass as NumPy arrays."""

    def as_numpy_iterator(self) -> BatchIterator:
        """Yield the batches of `fn()` as NumPy arrays, without TensorFlow.

        Text comes as an object array of `str`, and lists as an object array of arrays unless they
        are padded. Each call begins at the first epoch, or at `start_step`. Closing or dropping
        the generator ends its threads and workers. Once it has raised, so does every later `next`.
        Its `state_dict()` and `load_state_dict(state)` save and restore its position.

        Returns:
            An iterator over the batches of one pass.
        """
        return BatchIterator(self._batches())

    @abc.abstractmethod
    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first `n` rows as they are delivered, with a column for each tensor.

        It uses up no row: a reader's batches are kept for the next pass.

        Args:
            n: How many rows.

        Returns:
            A DataFrame of at most `n` rows.
        """

    @abc.abstractmethod
    def describe(self, steps: int | None = None) -> Description:
        """Return the tensors' types and shapes, and how much of the data training would use.

        Args:
            steps: How many training steps to cover, from `start_step` on. By default, the whole
                run.

        Returns:
            A `Description`, which prints as a report.
        """

    def profile(self, seconds: float = 3.0) -> Profile:
        """Measure where this input's time goes, by stage and by step of the chain.

        Any step that runs once is run first, if it has not been. Making tensors is measured only
        if TensorFlow has been imported. The times are
        scaled to all the rows, or to a million if the rows are not counted.

        Args:
            seconds: About how long to measure.

        Returns:
            A `Profile`, with a `table` of the stages and `advice` on what would help most.

        Raises:
            InputError: For a reader, since measuring would use up its batches.
        """
        remedy = "Time one call of the reader. To hide its time behind training, pass prefetch=2."
        rows_pipeline(self, "profile", remedy)
        one_epoch = self.replace(resume=False, start_step=0, num_epochs=1, lanes=None)
        pipeline, as_tensors = rows_pipeline(one_epoch, "profile", remedy), None
        if "tensorflow" in sys.modules and sys.modules["tensorflow"].executing_eagerly():
            from inputfns.tensors.blocks import replayed

            as_tensors = functools.partial(replayed, pipeline)
        return profile_of(pipeline, not_negative("seconds", seconds), as_tensors)

    @abc.abstractmethod
    def replace(self, **options: Unpack[ReplaceOptions]) -> InputFn:
        """Return an input_fn of the same data with these options changed.

        A new `filters` or `transform` takes the old one's place. The steps, filters and splits that
        methods have added stay. A factory's own arguments, such as `sep`, cannot be changed.

        `encode` gives the input's one encode step new vocabularies, or adds such a step at the end.

        Args:
            **options: New values for any of the options that the factories share.

        Returns:
            A new `InputFn`. This one is not changed.

        Raises:
            InputError: If a name is no option, or a value does not fit the data.
        """

    def filter(self, filters: Filters | Callable[[Nest], object]) -> InputFn:
        """Return an input with fewer rows.

        Args:
            filters: A function from a dict of NumPy columns, as they are at this point of the
                chain, to True or False for each row. It is run once. Or else tuples or an
                expression, as for the option `filters`, which test the stored values before all
                steps.

        Returns:
            A new `InputFn` of the rows that pass.

        Raises:
            InputError: If a tuple filter names a column that a step makes, or no row is left.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> fn.filter(lambda columns: columns["x"] > 1).num_rows
            2
        """
        rows_pipeline(self, "filter", "Leave the rows out in the reader.")
        if callable(filters):
            return self._then(Filter, function=filters)
        return self._changed(lambda options: options.with_filter(filters))

    def map(
        self,
        function: Callable[..., Nest],
        *,
        workers: int = 0,
        serving: Callable[[Nest], Nest] | Literal[False] | None = None,
    ) -> InputFn:
        """Return an input whose rows go through this function, in every epoch.

        Args:
            function: From a dict of NumPy columns to another, of the same rows. If it has an
                argument `rng`, it is called for each batch, with a `numpy.random.Generator`. The
                draws follow from the seed. They are new in each epoch, and the same after a resume.
            workers: How many processes run it. With 0, a thread of this process does.
            serving: What `preprocessing` does in its place. By default it calls the function on
                tensors. Pass a twin that does the same with TensorFlow's ops, or False if only
                training needs the map.

        Returns:
            A new `InputFn`, with the columns that the function returns.

        Raises:
            InputError: If the function gives other rows than it got, or values that no tensor can
                hold.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> fn.map(lambda columns: {"x": 2 * columns["x"]}).head()["x"].tolist()
            [2, 4, 6]
        """
        if serving is not False and serving is not None:
            _function("serving, unless it is False,", serving)
        function, workers = _function("map", function), worker_count(workers)
        return self._then(Map, function=function, workers=workers, serving=serving)

    def flat_map(
        self, function: Callable[[Nest], Nest], *, workers: int = 0, serving: bool | None = None
    ) -> InputFn:
        """Return an input of the rows that a function makes, which may be more or fewer.

        It is run once, when the rows or their number are first needed, and must be deterministic.

        Args:
            function: From a dict of NumPy columns to another, of any number of rows. It gets some
                thousands of rows at a time. Where those chunks end depends only on the data.
            workers: How many processes run it. With 0, this process does.
            serving: False if a served model is to be sent the rows that the function makes.

        Returns:
            A new `InputFn`, with the rows and columns that the function returns.

        Raises:
            InputError: If the function's columns differ in length, or no row is left.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> fn.flat_map(lambda columns: {"x": columns["x"].repeat(2)}).num_rows
            6
        """
        rows_pipeline(self, "flat_map", "Make the rows in the reader.")
        function, workers = _function("flat_map", function), worker_count(workers)
        return self._then(FlatMap, function=function, workers=workers, serving=serving)

    def encode(self, vocabularies: Mapping[Any, Encoder]) -> InputFn:
        """Return an input with ids in place of values. Only the later steps see the ids.

        Args:
            vocabularies: A `Vocabulary` for each column, as `inputfns.vocabularies` returns them.

        Returns:
            A new `InputFn`, in which those columns hold int64 ids.

        Raises:
            InputError: If a column does not exist, or is of another type than its vocabulary.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> fn.encode({"x": ifn.Vocabulary([3, 1])}).head()["x"].tolist()
            [2, 0, 1]
        """
        rows_pipeline(self, "encode", "Look the ids up in the reader, or in a map.")
        return self._then(Encode, vocabularies=checked_vocabularies(vocabularies))

    def cache(self, key: str | None = None) -> InputFn:
        """Return an input that runs the steps so far once, in place of in every epoch.

        On a generator that ends, it gives an input whose rows are counted, so every option works.

        Args:
            key: Keeps the result in `cache_dir` for later runs, until the key, the data or the code
                of the steps changes. Change it when something else does, such as a tokenizer's
                file.

        Returns:
            A new `InputFn` of the same rows.

        Raises:
            InputError: If a map with `rng` comes before it.
        """
        rows_pipeline(self, "cache", "Write the reader as a generator, for generator_input_fn.")
        return self._then(Cache, key=None if key is None else str(key))

    def join(
        self,
        table: object,
        on: Names,
        *,
        missing: Literal["error", "drop"] | Mapping[Any, object] = "error",
    ) -> InputFn:
        """Return an input in which each row also has the columns of the table's row with its key.

        Args:
            table: A DataFrame, an Arrow table, a path or an input. It is read now, and held in
                memory. No key may be in it twice.
            on: The key's column, or several. They have the same names on both sides.
            missing: What becomes of a row whose key is null or not in the table: an "error", or
                "drop", or a dict with a fill for each of the table's columns.

        Returns:
            A new `InputFn`, with the table's other columns added.

        Raises:
            InputError: If the table has a key twice, or a column that the input has too.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> prices = pd.DataFrame({"x": [3, 1], "price": [0.5, 2.0]})
            >>> fn.join(prices, on="x", missing="drop").head()["price"].tolist()
            [2.0, 0.5]
        """
        rows_pipeline(self, "join", "Look the rows up in the reader, or in a map.")
        keys = [str(name) for name in column_names("on", on)]
        if isinstance(missing, Mapping):
            fills = {str(name): fill for name, fill in missing.items()}
            return self._then(Join, table=SideTable(_side_chain(table), keys, fills), missing=fills)
        one_of("missing, unless it is a dict,", missing, ("error", "drop"))
        return self._then(Join, table=SideTable(_side_chain(table), keys, None), missing=missing)

    def windows(
        self,
        length: int,
        *,
        by: Names | None = None,
        order_by: Names | None = None,
        stride: int = 1,
        min_length: int | None = None,
    ) -> InputFn:
        """Return an input with an example for each stretch of `length` rows of one group.

        The columns of `by` stay as they are, and each other column gains a first dimension.

        Args:
            length: The rows in a window.
            by: The column or columns that tell the groups. No window has rows of two.
            order_by: The column or columns by which a group is sorted. Ties keep their order.
            stride: How many rows each window is ahead of the one before.
            min_length: Lets a group's first rows end shorter windows, of this many rows at least.
                The columns are then ragged.

        Returns:
            A new `InputFn`, in which each row is one window.

        Raises:
            InputError: If no group has enough rows, or a generator has not been cached.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": [1, 2, 3]})])
            >>> next(fn.windows(2).as_numpy_iterator())["x"].tolist()
            [[1, 2], [2, 3]]
        """
        rows_pipeline(self, "windows", "Cut the windows in the reader.")
        shape = WindowShape.checked(length, stride, min_length)
        return self._then(
            Windows, shape=shape, by=_names("by", by), order_by=_names("order_by", order_by)
        )

    def _then(self, step: Callable[..., Step], **arguments: object) -> InputFn:
        """Return an input with one more step, which `step(chain, **arguments)` makes."""
        rows_pipeline(self, f"the step {step.__name__}", "Do its work in the reader.")
        return self._changed(lambda options: options.with_step(Recipe(step, arguments)))

    def split(
        self,
        fractions: Sequence[float],
        *,
        by: Hashable | None = None,
        seed: int = 0,
        compare: Literal["values", "stored"] | None = None,
    ) -> list[InputFn]:
        """Return disjoint inputs that together hold every row.

        Args:
            fractions: Each part's share. They sum to 1.
            by: A stored column. A row's part then follows from its value alone, and so stays as
                data is added. Without it, rows are drawn at random.
            seed: A different seed gives a different split.
            compare: Needed if `by` holds dates as text, or UUIDs as bytes. With "values", such a
                date gets the same part as a real date, and such a UUID the same as its text. With
                "stored", the part follows from the text or the bytes as they are.

        Returns:
            An `InputFn` for each fraction, in the same order.

        Raises:
            InputError: If the fractions do not sum to 1, or a part has no rows.

        Examples:
            >>> fn = ifn.shards_input_fn([pd.DataFrame({"x": range(10)})])
            >>> [part.num_rows for part in fn.split([0.8, 0.2])]
            [8, 2]
        """
        rows_pipeline(self, "split", "Write a reader for each part.")
        borders = np.cumsum([0, *fractions_of("fractions", fractions)]).clip(max=1).tolist()
        column, seed = one_name("by", by), whole_number("seed", seed, 0)
        how = compare and one_of("compare", compare, ("values", "stored"))
        # The fractions 0.8 and 0.2 give the ranges from 0 to 0.8 and from 0.8 to 1. The last ends
        # at exactly 1, however the sum was rounded.
        parts = []
        for number, (low, high) in enumerate(itertools.pairwise([*borders[:-1], 1.0])):
            part = SplitPart(column, seed, low, high, how)
            parts.append(self._changed(functools.partial(Options.with_split, part=part), number))
        return parts

    def _changed(self, change: Callable[[Options], Options], part: int | None = None) -> InputFn:
        """Return an input of the same data, whose options `change` makes from the present ones.

        If the result is a part of a split, `part` is its number, and an empty part is an error.
        """
        pipeline = rows_pipeline(self, "this", "").changed(change)
        if part is not None and pipeline.inputs[0].start.num_rows == 0:
            raise InputError(
                f"part {part} of the split of {pipeline.name} has no rows.",
                "Give it a larger fraction, split by a column with more distinct values, or try "
                "another seed.",
            )
        return RowsInputFn(pipeline, self._tensors_in_graph, restored_record(self))

    @property
    def num_rows(self) -> int | None:
        """The rows in one epoch, over all shards. None for a stream."""
        return None

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps that this shard takes in one epoch. None for a stream."""
        return None

    @property
    def skipped(self) -> pd.DataFrame:
        """What `skip_errors` leaves out: the `path`, `place` and `problem` of each part."""
        pipeline = pipeline_of(self)
        inputs = [] if pipeline is None else pipeline.inputs
        entries = dict.fromkeys(entry[:3] for each in inputs for entry in each.start.skipped)
        return pd.DataFrame(list(entries), columns=["path", "place", "problem"])

    @functools.cached_property
    def element_spec(self) -> Nest:
        """The type and static shape of each tensor in a batch."""
        import tensorflow as tf

        with tf.Graph().as_default():
            return self._dataset(None).element_spec

    def _assignment(
        self, context: InputContext | None, mode: str | None, config: Config | None, position: int
    ) -> Assignment:
        """Return which shard the caller reads, and at which training step it begins.

        `position` counts the inputs that were built before this one in the same graph.
        """
        return Assignment()

    @abc.abstractmethod
    def _dataset(self, assignment: Assignment | None) -> tf.data.Dataset:
        """Return an assignment's batches, or for None a Dataset that only shows their types."""


class RowsInputFn(InputFn):
    """The input of every source whose rows we batch ourselves, which is any but a reader.

    Attributes:
        _own_run: The assignment that follows from the options alone, without a caller's context or
            config. `num_rows`, `head`, `describe` and `state` answer for it.
        _restored: The resume record to go on from, if `restore` made this input or its parent.
    """

    def __init__(
        self, pipeline: Pipeline, tensors_in_graph: bool = False, restored: JsonObject | None = None
    ) -> None:
        """Check that the options can work, and that they fit the saved position if there is one.

        `restored` is the resume record from a saved state. That state's step is already in the
        pipeline, as the option `start_step`.
        """
        self._pipeline = pipeline
        self._tensors_in_graph = tensors_in_graph
        options = pipeline.options
        # With shard=True the number of workers is not known yet. Lanes that do not divide one
        # worker's batch may still divide the global batch, so here they are ignored, not refused.
        lanes_fit = options.shard is not True or options.batch_size % (options.lanes or 1) == 0
        assignment = callers.assignment_for(options, None, None, None)
        self._own_run = dataclasses.replace(assignment, in_lanes=lanes_fit)
        if self._has_been_run:
            pipeline.plan(self._own_run)  # raises if the options cannot work
        self._restored = None
        if restored is not None and options.start_step:
            steps = Steps(options.start_step, options.start_step)
            way_out = "use the input without the state, from the start of the data"
            self._restored = continued(restored, pipeline, self._own_run, steps, way_out)

    @functools.cached_property
    def _record(self) -> JsonObject:
        """The resume record that `state` saves: the restored one, or else that of a new run."""
        return self._restored or new_record(self._pipeline, self._own_run)

    def state(self, step: int) -> dict[str, Any]:
        step, plan = whole_number("step", step, 0), self._pipeline.plan(self._own_run)
        sizes = (None, None) if plan is None else (plan.total_steps, plan.epochs)
        return state_of(of_pass_at(step, self._record, *sizes), step)

    def restore(self, state: dict[str, Any]) -> RowsInputFn:
        record, step = opened_state(state)
        pipeline = self._pipeline.changed(lambda old: old.replace(start_step=step, resume=False))
        return RowsInputFn(pipeline, self._tensors_in_graph, record)

    @property
    def _has_been_run(self) -> bool:
        """Whether every step that runs once has its result, so that planning runs none of them."""
        return all(each.has_been_run for each in self._pipeline.inputs)

    def _batches(self) -> Batches:
        assignment = self._assignment(None, None, None, 0)
        return Batches(
            numpy_batches.batches(self._pipeline, assignment),
            lambda count: self.state(assignment.start_step + count),
            lambda state: self.restore(state)._batches(),
        )

    def head(self, n: int = 5) -> pd.DataFrame:
        pipeline, rows = self._pipeline, whole_number("n", n, 0)
        assignment = dataclasses.replace(self._from_state(self._own_run), is_peek=True)
        batches = numpy_batches.batches(pipeline, assignment, read_ahead=False)
        label, filler = pipeline.lone_label, pipeline.options.filler_weight
        return first_rows(batches, pipeline.specs, rows, label, filler)

    def describe(self, steps: int | None = None) -> Description:
        # If files were added since the state was saved, the run has a part for each set of files.
        # Only the first part is described.
        parts = list(self._pipeline.parts(self._from_state(self._own_run), 0))
        pipeline, assignment, _ = parts[0] if parts else (self._pipeline, self._own_run, 0)
        description = describe_pipeline(pipeline, assignment, _step_count(steps))
        if len(parts) < 2:
            return description
        note = f"these figures end at step {self._record['first_step']:,}, where new files join"
        return dataclasses.replace(description, details={**description.details, "Growth": note})

    def _from_state(self, assignment: Assignment) -> Assignment:
        """Return the assignment with the restored record's order and sets of files, if any.

        Once the data has grown, the record names the step at which the new files join. That step
        was worked out for `_own_run`, so a caller with another number of replicas is refused.
        """
        if self._restored is None:
            return assignment
        default = self._own_run
        if (
            "earlier" in self._restored
            and assignment.workers * assignment.replicas != default.workers
        ):
            raise InputError(
                "the data has grown, and the state does not know how many replicas share a step.",
                "Give each worker's input shard=(index, count), and call it without a context.",
            )
        return following(self._restored, assignment)

    def replace(self, **options: Unpack[ReplaceOptions]) -> InputFn:
        return self._changed(lambda old: replaced(old, options))

    @property
    def num_rows(self) -> int | None:
        plan = self._pipeline.plan(self._own_run)
        return None if plan is None else plan.rows

    @property
    def steps_per_epoch(self) -> int | None:
        plan = self._pipeline.plan(self._own_run)
        return None if plan is None else plan.steps_per_epoch

    def _assignment(
        self, context: InputContext | None, mode: str | None, config: Config | None, position: int
    ) -> Assignment:
        note_call()
        assignment = callers.assignment_for(self._pipeline.options, context, mode, config)
        self._pipeline.plan(assignment)  # raises before anything is recorded
        if callers.is_training(mode) and config and getattr(config, "model_dir", None):
            from inputfns.tensors.resume import from_checkpoint

            assignment = from_checkpoint(self._pipeline, assignment, mode, config, position)
        elif callers.is_training(mode) and self._pipeline.options.resume:
            raise InputError(
                "resume=True needs the Estimator's mode and config, to find its checkpoint.",
                f"{callers.HAND_ON} Without an Estimator, use start_step in its place.",
            )
        self._pipeline.check_data(assignment)
        return self._from_state(assignment)

    def _dataset(self, assignment: Assignment | None) -> tf.data.Dataset:
        from inputfns.tensors.datasets import rows_dataset

        return rows_dataset(self._pipeline, assignment)

    def __repr__(self) -> str:
        rows = "rows that are yet to be counted,"
        if self._has_been_run:
            rows = "a stream" if self.num_rows is None else f"{self.num_rows:,} rows"
        return f"<InputFn: {rows} from {self._pipeline.name}>"


class ReaderInputFn(InputFn):
    """The input of a Python reader, which makes its own batches: one call for each step."""

    def __init__(self, pipeline: ReaderPipeline) -> None:
        self._pipeline = pipeline

    def _batches(self) -> Batches:
        return Batches(self._pipeline.batches(), self.state, lambda s: self.restore(s)._batches())

    def head(self, n: int = 5) -> pd.DataFrame:
        pipeline, rows = self._pipeline, whole_number("n", n, 0)
        return first_rows(pipeline.batches(peek=True), pipeline.specs, rows, pipeline.lone_label)

    def describe(self, steps: int | None = None) -> Description:
        return describe_reader(self._pipeline.specs, _step_count(steps))

    def replace(self, **options: Unpack[ReplaceOptions]) -> InputFn:
        return ReaderInputFn(self._pipeline.replace(options))

    def map(
        self,
        function: Callable[..., Nest],
        *,
        workers: int = 0,
        serving: Callable[[Nest], Nest] | Literal[False] | None = None,
    ) -> InputFn:
        if worker_count(workers):
            remedy = "Pass workers=0, or read single examples with indexed_input_fn."
            rows_pipeline(self, "map with workers", remedy)
        return ReaderInputFn(self._pipeline.mapped(_function("map", function)))

    def _dataset(self, assignment: Assignment | None) -> tf.data.Dataset:
        from inputfns.tensors.datasets import reader_dataset

        return reader_dataset(self._pipeline)

    def __repr__(self) -> str:
        return f"<InputFn: a stream from {self._pipeline.name}>"


def pipeline_of(input_fn: object) -> Pipeline | None:
    """Return the pipeline behind an input_fn. A reader has none, nor has a user's own function."""
    return input_fn._pipeline if isinstance(input_fn, RowsInputFn) else None


def as_one_share(input_fn: InputFn, rows_elsewhere: int) -> InputFn:
    """Return a sharded input whose source holds only this worker's share of the rows.

    `rows_elsewhere` is the number of rows that the other workers hold. The plan counts those too,
    so that all workers take the same number of training steps. `from_graph` trains on such inputs.
    """
    return input_fn._changed(
        lambda options: dataclasses.replace(options, added_rows_elsewhere=rows_elsewhere)
    )


def restored_record(input_fn: InputFn) -> JsonObject | None:
    """Return the record that an input goes on from, if `restore` made it."""
    return input_fn._restored if isinstance(input_fn, RowsInputFn) else None


def _has_no_position() -> InputError:
    return InputError(
        "a reader has no position, since it makes its own batches and is read only once.",
        "Have the reader save its own, or write it as a generator for generator_input_fn.",
    )


def reader_of(input_fn: object) -> ReaderPipeline | None:
    return input_fn._pipeline if isinstance(input_fn, ReaderInputFn) else None


def rows_pipeline(input_fn: object, what: str, remedy: str) -> Pipeline:
    """Return the pipeline of an input that we batch ourselves, or raise for anything else.

    `what` names the caller's feature in the error, and `remedy` says what to do with a reader.
    """
    if reader_of(input_fn) is not None:
        raise InputError(
            f"{what} does not work on a reader, which makes its own batches and is read only once.",
            remedy,
        )
    if (pipeline := pipeline_of(input_fn)) is None:
        raise ArgumentTypeError(
            f"{what} needs an InputFn, not {type(input_fn).__name__}.",
            "Pass what a factory such as parquet_input_fn returns, without calling it.",
        )
    return pipeline


def _side_chain(table: object) -> OneInput:
    """Return a chain that reads the table of a join: an input, a path, or data in memory."""
    if isinstance(table, InputFn):
        chain, *others = rows_pipeline(table, "join", "Put its rows in a DataFrame.").inputs
        if others:
            raise InputError("the table of join cannot be a mix.", "Pass one of its inputs.")
        return chain
    if isinstance(table, (str, os.PathLike, list, tuple)):
        source = source_of(table, kind_of(table))
    elif isinstance(table, pd.DataFrame) or hasattr(table, "__arrow_c_stream__"):
        source = arrow_source(table)
    else:
        raise ArgumentTypeError(
            f"the table of join is a {type(table).__name__}.",
            "Pass a DataFrame, an Arrow table, a path or an input.",
        )
    return assembled(TableFeed(source, Options()))


def _function(step: str, function: T) -> T:
    if not callable(function):
        raise ArgumentTypeError(f"{step} needs a function, not {type(function).__name__}.")
    return function


def _names(argument: str, given: Names | None) -> list[str]:
    return [] if given is None else [str(name) for name in column_names(argument, given)]


def _step_count(steps: int | None) -> int | None:
    return None if steps is None else whole_number("steps", steps, 0)
