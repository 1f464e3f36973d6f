"""The `InputFn` of every source whose rows we batch ourselves."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import tensorflow as tf

from inputfns.pipeline.base import Pipeline, Run
from inputfns.pipeline.report.coverage import describe_pipeline
from inputfns.pipeline.report.description import Column, Description
from inputfns.tensors.blocks import batches_of
from inputfns.tensors.callers import run_for
from inputfns.tensors.input_fn import InputFn, with_our_options
from inputfns.tensors.resume import from_checkpoint


class RowsInputFn(InputFn):
    def __init__(self, pipeline: Pipeline, tensors_in_graph: bool = False) -> None:
        self._pipeline = pipeline
        self._tensors_in_graph = tensors_in_graph
        options = pipeline.options
        # Lanes that do not divide one batch may divide that of the workers who will call.
        fit = options.shard is not True or options.batch_size % (options.lanes or 1) == 0
        self._own_run = dataclasses.replace(run_for(options, None, None, None), in_lanes=fit)
        pipeline.plan(self._own_run)  # raises if the options cannot work

    def replace(self, **options: Any) -> InputFn:
        pipeline = self._pipeline.with_options(self._pipeline.options.replace(**options))
        return RowsInputFn(pipeline, self._tensors_in_graph)

    @property
    def num_rows(self) -> int | None:
        return self._pipeline.num_rows

    @property
    def steps_per_epoch(self) -> int | None:
        plan = self._pipeline.plan(self._own_run)
        return None if plan is None else plan.steps_per_epoch

    def _describe(self, columns: list[Column], steps: int | None) -> Description:
        if label := self._pipeline.options.lone_label:
            columns = [
                each._replace(name=label) if each.name == "(label)" else each for each in columns
            ]
        return describe_pipeline(self._pipeline, self._own_run, columns, steps)

    def _run(self, input_context: Any, mode: str | None, config: Any, position: int) -> Run:
        run = run_for(self._pipeline.options, input_context, mode, config)
        self._pipeline.plan(run)  # raises before anything is recorded
        run = from_checkpoint(self._pipeline, run, mode, config, position)
        self._pipeline.check(run)
        return run

    def _elements(self, run: Run, for_keras: bool) -> tf.data.Dataset:
        return batches_of(self._pipeline, run, self._pipeline.layout.element(for_keras))

    def _build(self, run: Run, for_keras: bool) -> tf.data.Dataset:
        dataset, plan = self._elements(run, for_keras), self._pipeline.plan(run)
        length = None
        if self._pipeline.options.num_epochs is None:
            length = tf.data.INFINITE_CARDINALITY
        elif not run.start_step:  # or else the first pass is shorter, and no one length is true
            length = plan and plan.total_steps and plan.total_steps * run.replicas
        elif for_keras:
            warnings.warn(
                "Keras takes the length of the first pass, which start_step shortens, for that of "
                "every epoch. For more than one, use num_epochs=None and fit(steps_per_epoch=...).",
                stacklevel=3,
            )
        if length is not None:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
        return with_our_options(dataset, sharded=run.workers > 1)

    def __repr__(self) -> str:
        rows = "a stream" if self.num_rows is None else f"{self.num_rows:,} rows"
        return f"<InputFn: {rows} from {self._pipeline.name}>"


def pipeline_of(input_fn: object) -> Pipeline | None:
    """Return the feed behind an input_fn. A reader and a user's own function have none."""
    return input_fn._pipeline if isinstance(input_fn, RowsInputFn) else None
