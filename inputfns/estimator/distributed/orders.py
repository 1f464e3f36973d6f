"""Digests of the orders that the trainers of a cluster take their shards of.

Trainers exchange no rows. Each works out the same order and takes its own shard of it, which is
right only if all have the same rows and settings. `ClusterHook.require_the_chiefs_data` compares
these digests to make sure.
"""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from inputfns.input_fn import built_in, pipeline_of
from inputfns.storage.file import short_digest

# The settings in an order's record that trainers need not agree on.
_MAY_DIFFER = ("the global batch", "remainder")


def shared_orders(graph: tf.Graph) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the name of each sharded input of the graph, with a digest of each of its aspects.

    An aspect is one thing that decides the order, such as the rows or the seed. Its key is worded
    so that an error can quote it. A digest has 60 bits, to fit the shared table's int64. It is
    above 0, because that table gives 0 for a key that was never written.

    An input without a pipeline, such as a reader's, has no planned order and is left out.
    """
    for fn, assignment in built_in(graph):
        pipeline = pipeline_of(fn)
        if pipeline is not None and assignment.workers > 1:
            record = pipeline.order_record(assignment)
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
            # 15 hexadecimal digits are 60 bits.
            yield pipeline.name, {key: int(each[:15], 16) + 1 for key, each in digests.items()}
