"""Digests of the orders that the trainers of a cluster take their shards of."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from inputfns.input_fn import built_in, pipeline_of
from inputfns.storage.file import short_digest

_MAY_DIFFER = ("the global batch", "remainder")


def shared_orders(graph: tf.Graph) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the name of each sharded input of the graph, with a number above 0 for each aspect."""
    for fn, run in built_in(graph):
        pipeline = pipeline_of(fn)
        if pipeline is not None and run.workers > 1:
            record = pipeline.order_record(run)
            aspects = {
                "the rows": [
                    list(record["data"].values()),
                    record.get("content"),
                    record["pieces"],
                ],
                **{key: each for key, each in record["settings"].items() if key not in _MAY_DIFFER},
                "the shuffle that the budgets allow": record["mixing"],
            }
            digests = {key: short_digest(repr(value)) for key, value in aspects.items()}
            yield pipeline.name, {key: int(each[:15], 16) + 1 for key, each in digests.items()}
