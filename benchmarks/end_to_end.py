"""Training steps a second of the NCF example, from shuffled Parquet and on one constant batch.

Ids are few, so that a step is short and the input's cost shows.
"""

from __future__ import annotations

import functools
import runpy
import tempfile
from pathlib import Path

import harness
import loops
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tables
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1
EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[1] / "docs/examples/ncf.py"))
USERS, ITEMS, BATCH = 6040, 3706, 1280  # MovieLens 1M's, and the example's batch.


def ratings(rows: int) -> pa.Table:
    random, tops = np.random.default_rng(0), {"user": USERS, "item": ITEMS}
    tops["label"] = EXAMPLE["CLASSES"]
    return pa.table({name: random.integers(0, top, rows, np.int32) for name, top in tops.items()})


def model_fn(features, labels, mode):
    """Copy the example's graph into this one, with the input in place of its placeholders."""
    with tf.Graph().as_default():
        model = EXAMPLE["NCF"](USERS, ITEMS)
        exported = v1.train.export_meta_graph(collection_list=["variables", "trainable_variables"])
    names = [each.name for each in (model.user, model.item, model.label)]
    inputs = dict(zip(names, (features["user"], features["item"], labels), strict=True))
    v1.train.import_meta_graph(exported, import_scope="ncf", input_map=inputs)
    graph = v1.get_default_graph()
    loss = graph.get_tensor_by_name(f"ncf/{model.loss.name}")
    with tf.control_dependencies([graph.get_operation_by_name(f"ncf/{model.optimizer.name}")]):
        train_op = v1.train.get_global_step().assign_add(1)
    return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)


def steps_a_second(input_fn, steps: int) -> float:
    watch = loops.Stopwatch()
    steps = 2 * loops.WARM_UP if harness.weighing.is_set() else steps
    with tempfile.TemporaryDirectory() as folder:
        ifn.Estimator(model_fn, folder).train(input_fn, hooks=[watch], steps=steps)
    return watch.steps_a_second()


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, steps = harness.Report(args), 60 if args.quick else 1000
    if not report.wants(case := f"NCF end to end, batch {BATCH:,}"):
        return
    table = ratings(steps * BATCH)
    features = {name: table[name][:BATCH].to_numpy() for name in table.column_names}
    labels = features.pop("label")

    def constant() -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors((features, labels)).repeat()

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, path := Path(folder, "ratings.parquet"), tables.ROW_GROUP)
        # Endless, so that the reader is still at work in the last steps.
        ours = ifn.parquet_input_fn(
            path, label="label", batch_size=BATCH, shuffle=True, num_epochs=None
        )
        inputs = {"inputfns, shuffled Parquet": ours, "ceiling: one constant batch": constant}
        contenders = {
            name: functools.partial(steps_a_second, input_fn, steps)
            for name, input_fn in inputs.items()
        }
        report.compare(case, contenders, "steps/s")


if __name__ == "__main__":
    main()
