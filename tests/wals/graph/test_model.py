"""WALSModel against contrib's recorded figures and a dense solve, alone and on a cluster."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.wals.graph import numpy_ops
from tests.estimator.cluster_support import free_cluster
from tests.helpers import ROOT
from tests.wals import plain
from tests.wals.model_support import (
    CASES,
    SHARDED,
    build,
    close,
    constant,
    part,
    prepare,
    refused,
    start,
    v1,
    whole,
)


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("caches", "transposed"),
    [((True, True), False), ((False, False), True), ((True, False), True), ((False, True), False)],
)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_contribs_figures(case, caches, transposed):
    model, expected, fed = build(case, caches), case["expected"], v1.sparse_placeholder(tf.float32)
    rows, cols = (
        model.update_row_factors(fed, transposed),
        model.update_col_factors(fed, transposed),
    )
    projections = [model.project_row_factors(fed, transposed, w) for w in (None, [0.5, 3.0])]
    with start(model) as session:
        prepare(session, model, "row")
        two = {fed: part(case, 0, [4, 1], transposed)}
        (unweighted, weighted), losses = session.run([projections, rows[2:]], two)
        close(unweighted, expected["project_rows_4_1"])
        close(weighted, expected["project_rows_4_1_weighted"])
        close(losses, expected["losses_rows_4_1"])
        close(whole(session, model.row_factors), np.concatenate(case["row_init"]))

        sides = [("row", rows, model.row_factors), ("col", cols, model.col_factors)]
        for axis, (side, update, shards) in enumerate(sides):
            prepare(session, model, side)
            new, _, *losses = session.run(update, {fed: part(case, axis, None, transposed)})
            close(new, expected[f"{side}_factors"])
            close(whole(session, shards), new)
            close(losses, expected[f"{side}_losses"])
        for axis in (0, 1, 0):
            side, update, _ = sides[axis]
            prepare(session, model, side)
            for kept in np.array_split(np.arange(case["shape"][axis])[::-1], 3):
                session.run(update[1], {fed: part(case, axis, kept, transposed)})
        close(whole(session, model.row_factors), expected["fit_row_factors"])
        close(whole(session, model.col_factors), expected["fit_col_factors"])


def test_column_projection_equals_a_dense_solve():
    model, matrix = build(), part(SHARDED)
    stored, values = np.zeros((2, 7, 9))
    stored[tuple(matrix.indices.T)], values[tuple(matrix.indices.T)] = 1, matrix.values
    weights = 0.1 + 2 * stored.T * np.concatenate(SHARDED["row_weights"])
    unseen = tf.SparseTensor(matrix.indices + np.array([0, 100]), matrix.values, [7, 109])
    order = list(dict.fromkeys(matrix.indices[:, 1]))
    with start(model) as session:
        prepare(session, model, "col")
        close(
            session.run(model.project_col_factors(unseen, projection_weights=2)),
            plain.solve(values.T, weights, np.concatenate(SHARDED["row_init"]), 0.05)[order],
        )


@pytest.mark.parametrize("scoped", [False, True])
def test_names_and_shard_sizes(scoped):
    ifn.WALSModel(7, 9, 3, num_row_shards=3, use_scoped_vars=scoped)
    expected = {"row_gramian": [3, 3], "col_gramian": [3, 3]}
    for side, sizes in {"row": [3, 2, 2], "col": [9]}.items():
        for kind, rest in {f"{side}_factors": [3], f"{side}_weights": []}.items():
            scope = f"{kind}/" * scoped
            expected |= {f"{scope}{kind}_shard_{i}": [n, *rest] for i, n in enumerate(sizes)}
    assert {each.op.name: each.shape.as_list() for each in v1.global_variables()} == expected
    assert {each.op.name for each in v1.trainable_variables()} == set(expected)


def test_a_checkpoint_of_contribs_restores_and_trains_on():
    """TensorFlow 1.15.5 saved its WALSModel of this case after one row sweep."""
    model = build(row_init="random", col_init="random", row_weights=1, col_weights=1)
    with v1.Session() as session:
        v1.train.Saver().restore(session, str(Path(__file__).with_name("contrib_model")))
        session.run(model.worker_init)
        prepare(session, model, "col")
        new = session.run(model.update_col_factors(constant(SHARDED, 1)))[0]
    close(new, SHARDED["expected"]["col_factors"])


def test_tensors_as_weights_and_coefficients_and_a_function_as_the_start():
    fed = v1.placeholder_with_default(SHARDED["regularization"], [])
    model = build(
        regularization=fed,
        unobserved_weight=tf.constant(SHARDED["unobserved_weight"]),
        row_weights=[tf.constant(shard) for shard in SHARDED["row_weights"]],
        col_init=lambda: tf.concat(SHARDED["col_init"], 0),
    )
    update = model.update_row_factors(constant(SHARDED))
    with start(model) as session:
        prepare(session, model, "row")
        new, _, *losses = session.run(update)
        close(new, SHARDED["expected"]["row_factors"])
        close(losses, SHARDED["expected"]["row_losses"])
        with refused(match="regularization must be finite and not negative"):
            session.run(update, {fed: -1})
    with refused(match="col_weights holds a negative weight"):
        start(build(col_weights=-tf.ones([9])))


def test_random_start_is_standard_normal_and_not_in_the_graph(graph):
    model = ifn.WALSModel(100_000, 10, 8, num_row_shards=2)
    assert graph.as_graph_def().ByteSize() < 100_000
    with start(model) as session:
        first, second = session.run(model.row_factors)
    np.testing.assert_allclose(
        [first.mean(), first.std(), np.mean(first * second)], [0, 1, 0], 0, 0.02
    )


def test_tensor_start_and_scatter_update():
    model = ifn.WALSModel(4, 2, 1, row_init=tf.ones([4, 1]), num_row_shards=2)
    write = model.scatter_update(
        model.row_factors, [3, 0], [[7.0], [8.0]], lambda i: (i // 2, i % 2)
    )
    with start(model) as session:
        session.run(write)
        assert whole(session, model.row_factors).ravel().tolist() == [8, 1, 1, 7]


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_several_threads_and_several_ops_at_once(cached):
    model = build(caches=(cached, cached))
    updates = [model.update_row_factors(constant(SHARDED, 0, [row])) for row in range(7)]
    with start(model) as session, ThreadPoolExecutor(6) as pool:
        prepare(session, model, "row")
        for results in pool.map(lambda _: session.run(updates), range(12)):
            close([each[0][0] for each in results], SHARDED["expected"]["row_factors"])
            close(np.mean([each[2:] for each in results], 0), SHARDED["expected"]["row_losses"])
        close(whole(session, model.row_factors), SHARDED["expected"]["row_factors"])


def test_an_update_reads_only_its_columns_and_computes_no_loss(monkeypatch):
    seen, solver = [], numpy_ops.Solver
    monkeypatch.setattr(numpy_ops, "Solver", lambda v, *rest: seen.append(v) or solver(v, *rest))
    monkeypatch.setattr(numpy_ops, "squared_errors", None)
    model = ifn.WALSModel(50_000, 50_000, 4, num_col_shards=2)
    update = model.update_row_factors(tf.SparseTensor([[3, 5], [3, 40_000]], [1, 2], [50_000] * 2))
    options, record = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
    with start(model) as session:
        prepare(session, model, "row")
        session.run(update[1], options=options, run_metadata=record)
        np.testing.assert_array_equal(seen, [whole(session, model.col_factors)[[5, 40_000]]])
    nodes = [node for device in record.step_stats.dev_stats for node in device.node_stats]
    shapes = [output.tensor_description.shape for node in nodes for output in node.output]
    assert max(axis.size for shape in shapes for axis in shape.dim) < 10


@pytest.mark.parametrize("cached", [True, False])
def test_forgotten_preparation_is_refused(cached):
    model = build(caches=(cached, cached))
    rows, cols = (
        model.update_row_factors(constant(SHARDED)),
        model.update_col_factors(constant(SHARDED)),
    )
    with start(model) as session:
        for _ in range(2):
            for op in (rows[1], model.initialize_row_update_op):
                with refused(match="Run row_update_prep_gramian_op"):
                    session.run(op)
            session.run(model.row_update_prep_gramian_op)
            if cached:
                with refused(match="Run initialize_row_update_op on every worker"):
                    session.run(rows[1])
                session.run(model.initialize_row_update_op)
            session.run(rows[1])
            prepare(session, model, "col")
            session.run(cols[1])


@pytest.mark.parametrize(
    ("indices", "values", "shape", "message"),
    [
        ([[1, 2], [1, 2]], [1, 2], [7, 9], r"pair \(1, 2\) is duplicated"),
        ([[1, 2]], [np.nan], [7, 9], r"is nan at \(1, 2\)"),
        ([[7, 2]], [1], [7, 9], r"at \(7, 2\), outside"),
        ([[1, -1]], [1], [7, 9], r"at \(1, -1\), outside"),
        ([[1, 2]], [1], [9, 7], "Change transpose_input"),
        ([[1, 2]], [1, 2], [7, 9], "1 indices and 2 values"),
    ],
)
def test_bad_entries_are_named_and_change_nothing(indices, values, shape, message):
    model, fed = build(), v1.sparse_placeholder(tf.float32)
    update = model.update_row_factors(fed)[1]
    with start(model) as session:
        prepare(session, model, "row")
        with refused(match=message):
            session.run(update, {fed: (indices, values, shape)})
        close(whole(session, model.row_factors), np.concatenate(SHARDED["row_init"]))


def test_bad_projection_weights_and_factors():
    model, two = build(), constant(SHARDED, 0, [4, 1])
    with start(model) as session:
        prepare(session, model, "row")
        for weights, message in [([1, 2, 3], r"has shape \(3,\)"), (-1, "not negative")]:
            with refused(match=f"projection_weights.*{message}"):
                session.run(model.project_row_factors(two, projection_weights=weights))
        session.run(model.col_factors[0].assign(np.full((3, 3), np.nan, np.float32)))
        prepare(session, model, "row")
        with refused(match="fixed factors hold NaN"):
            session.run(model.project_row_factors(two))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_rows": 2**31 - 1, "n_components": 5000}, "would take .* GiB"),
        ({"input_cols": 2**40}, "raw ids"),
        ({"row_weights": None}, "both be None"),
        ({"col_weights": -1}, "col_weights"),
        ({"row_init": np.ones((3, 7))}, "row_init has shape"),
        ({"num_row_shards": 0}, "num_row_shards"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.WALSModel(**{"input_rows": 7, "input_cols": 9, "n_components": 3, **options})


def test_eager_mode_and_dense_input_are_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ifn.InputError, match=r"tf\.Graph"):
        pool.submit(build).result()  # Another thread is outside this test's graph.
    with pytest.raises(ifn.InputError, match=r"must be a tf\.SparseTensor"):
        build().update_row_factors(tf.ones([7, 9]))


@pytest.mark.parametrize("cached", [True, False])
def test_empty_batch(cached):
    model = build(caches=(cached, cached))
    with start(model) as session:
        prepare(session, model, "row")
        new, _, loss, _, weights = session.run(model.update_row_factors(constant(SHARDED, 0, [])))
    assert (new.shape, loss, weights) == ((0, 3), 0, 0)


def test_batches_of_wals_input_fn_under_a_cond():
    data = plain.read(plain.ratings(), batch_size=10)
    starts = [np.random.default_rng(0).normal(size=(size, 4)) for size in data.shape]
    model = ifn.WALSModel(*data.shape, 4, 0.1, 0.5, *starts)
    (features, _), by_row = data(), v1.placeholder(tf.bool, [])
    names = ifn.WALSMatrixFactorization
    update = tf.cond(
        by_row,
        lambda: model.update_row_factors(features[names.INPUT_ROWS])[1],
        lambda: model.update_col_factors(features[names.INPUT_COLS], True)[1],
    )
    with start(model) as session:
        for side in ("row", "col"):
            prepare(session, model, side)
            for _ in range(4):
                session.run(update, {by_row: side == "row"})
        found = whole(session, model.row_factors + model.col_factors)
    fitted = plain.fit(data, row_init=starts[0], col_init=starts[1], max_sweeps=2)
    close(found, plain.factors(fitted))


def test_singular_systems_have_finite_answers():
    v1.set_random_seed(0)
    model, eye = ifn.WALSModel(10, 10, 15), tf.sparse.eye(10)
    with start(model) as session:
        for side in ("row", "col"):
            prepare(session, model, side)
            assert np.isfinite(session.run(getattr(model, f"update_{side}_factors")(eye))[0]).all()


@pytest.mark.slow
def test_monitored_session_resumes_from_its_checkpoint(tmp_path):
    for axis, side in enumerate(["row", "col"]):
        with tf.Graph().as_default():
            step = v1.train.get_or_create_global_step().assign_add(1)
            model = build()
            update = getattr(model, f"update_{side}_factors")(constant(SHARDED, axis))
            with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as session:
                prepare(session, model, side)
                close(session.run(update)[0], SHARDED["expected"][f"{side}_factors"])
                session.run(step)
    assert not [name for name, _ in tf.train.list_variables(str(tmp_path)) if "cache" in name]


@pytest.fixture(scope="module")
def cluster():
    spec = tf.train.ClusterSpec(free_cluster(ps=2, worker=2))
    return spec, [tf.distribute.Server(spec, job, i) for job in ("worker", "ps") for i in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_two_workers_and_two_parameter_servers(cluster, cached):
    spec, servers = cluster
    workers = []
    for task in (0, 1):
        device = f"/job:worker/task:{task}"
        setter = v1.train.replica_device_setter(cluster=spec, worker_device=device)
        with tf.Graph().as_default() as graph, v1.device(setter):
            model = build(caches=(cached, cached))
            updates = {
                "row": model.update_row_factors(constant(SHARDED, 0, range(task, 7, 2))),
                "col": model.update_col_factors(constant(SHARDED, 1, range(task, 9, 2))),
            }
            for shards in (model.row_factors, model.col_factors):
                assert {each.device for each in shards} == {"/job:ps/task:0", "/job:ps/task:1"}
            assert {each.device for each in v1.local_variables()} == ({device} if cached else set())
            calls = {op.device for op in graph.get_operations() if op.type == "PyFunc"}
            assert calls == {f"{device}/device:CPU:0"}
            session = v1.train.MonitoredTrainingSession(servers[task].target, is_chief=task == 0)
        workers.append((session, model, updates))
    chief, shared, _ = workers[0]
    for side in ["row", "col", "row", "col", "row"]:
        chief.run(getattr(shared, f"{side}_update_prep_gramian_op"))
        for session, model, updates in workers:
            if cached:
                with refused(match="caches are empty, or older"):
                    session.run(updates[side][1])
            session.run(getattr(model, f"initialize_{side}_update_op"))
            session.run(updates[side][1])
    close(whole(chief, shared.row_factors), SHARDED["expected"]["fit_row_factors"])
    close(whole(chief, shared.col_factors), SHARDED["expected"]["fit_col_factors"])
    for session, _, _ in workers:
        session.close()


LARGE = """
import re, numpy as np, tensorflow as tf, inputfns as ifn
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
rows = np.repeat(np.arange(210_000), 5)
indices = np.stack([rows, np.arange(len(rows)) * 7919 % 44_000], axis=1)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    model = ifn.WALSModel(210_000, 44_000, 150, regularization=1.0)
    fed = tf.compat.v1.sparse_placeholder(tf.float32)
    update = model.update_row_factors(fed)
    before = peak()
    session.run(model.initialize_op)
    for op in (model.row_update_prep_gramian_op, model.initialize_row_update_op):
        session.run(op)
    new = session.run(update, {fed: (indices, np.ones(len(rows)), (210_000, 44_000))})[0]
assert new.shape == (210_000, 150) and new.any(axis=1).all()
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_one_large_batch_needs_little_memory():
    kibibytes = int(subprocess.check_output([sys.executable, "-c", LARGE], cwd=ROOT))
    assert kibibytes < 2**20


def test_the_sum_of_weights_needs_no_gramian():
    with tf.Graph().as_default():
        model = ifn.WALSModel(2, 3, 1, 0.5, row_weights=[1, 2], col_weights=[1, 10, 100])
        *_, total = model.update_row_factors(tf.SparseTensor([[1, 0], [1, 2]], [1.0, 1.0], [2, 3]))
        with start(model) as session:
            assert session.run(total) == 0.5 * 6 + 2 * (2 + 200)
