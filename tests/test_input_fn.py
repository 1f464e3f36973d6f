import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, ids, rows, run_python, write


@pytest.fixture
def path(tmp_path):
    columns = {
        "id": np.arange(10),
        "x": np.arange(10, dtype=np.float32),
        "even": np.arange(10) % 2 == 0,
        "name": [f"ñ{i}" for i in range(10)],
    }
    return write(tmp_path / "t.parquet", columns, row_group_size=3)


def test_numbers_booleans_and_text_keep_their_values_and_static_shapes(path):
    fn = ifn.parquet_input_fn(path, batch_size=4)
    assert fn().element_spec == fn.element_spec
    assert fn.element_spec == {
        "id": tf.TensorSpec([None], tf.int64),
        "x": tf.TensorSpec([None], tf.float32),
        "even": tf.TensorSpec([None], tf.bool),
        "name": tf.TensorSpec([None], tf.string),
    }
    assert batches(fn())[2] == {
        "id": [8, 9],
        "x": [8.0, 9.0],
        "even": [True, False],
        "name": ["ñ8".encode(), "ñ9".encode()],
    }


def test_the_forms_of_label(path):
    fn = ifn.parquet_input_fn(path, columns=["x"], batch_size=2)
    assert batches(fn())[0] == {"x": [0, 1]}
    assert batches(fn.replace(label="id")())[0] == ({"x": [0, 1]}, [0, 1])
    assert batches(fn.replace(label=["id"])())[0] == ({"x": [0, 1]}, {"id": [0, 1]})
    assert set(ifn.parquet_input_fn(path, label="id").element_spec[0]) == {"x", "even", "name"}


@pytest.mark.parametrize(
    ("remainder", "expected"),
    [
        ("keep", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]] * 2),
        ("drop", [[0, 1, 2, 3], [4, 5, 6, 7]] * 2),
        ("pad", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 8, 8]] * 2),
        ("carry", [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3, 4, 5], [6, 7, 8, 9]]),
    ],
)
def test_remainders(path, remainder, expected):
    fn = ifn.parquet_input_fn(path, batch_size=4, num_epochs=2, remainder=remainder)
    assert ids(fn()) == expected
    assert fn().cardinality() == len(expected)
    assert fn.element_spec["id"].shape[0] == (4 if remainder in ("drop", "pad") else None)


def test_an_endless_input_says_so(path):
    dataset = ifn.parquet_input_fn(path, batch_size=10, num_epochs=None)()
    assert dataset.cardinality() == tf.data.INFINITE_CARDINALITY
    assert ids(dataset.take(30)) == [list(range(10))] * 30


def test_a_graph_and_a_function_give_what_eager_gives(path):
    fn = ifn.parquet_input_fn(path, columns=["id"], batch_size=4, shuffle=True)
    eager = ids(fn())
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        batch = tf.compat.v1.data.make_one_shot_iterator(fn()).get_next()["id"]
        assert [session.run(batch).tolist() for _ in range(3)] == eager
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(batch)

    @tf.function
    def total():
        return fn().reduce(np.int64(0), lambda sum, batch: sum + tf.reduce_sum(batch["id"]))

    assert [int(total()), int(total())] == [45, 45]


def test_iterating_again_goes_on_to_the_next_epoch_and_forgets_start_step(path):
    fn = ifn.parquet_input_fn(path, batch_size=4, shuffle=True)
    both = ids(fn.replace(num_epochs=2)())
    dataset = fn.replace(start_step=1)()
    assert ids(dataset) + ids(dataset) == both[1:]
    assert both[:3] != both[3:]


def test_keras_knows_the_length_and_predicts_each_row(path):
    fn = ifn.parquet_input_fn(path, columns=["x"], label="id", batch_size=4, shuffle=True)
    x = tf.keras.Input((1,), name="x")
    model = tf.keras.Model({"x": x}, tf.keras.layers.Dense(1)(x))
    model.compile("sgd", "mse")
    history = model.fit(fn(), epochs=3, verbose=0, shuffle=False)
    assert int(model.optimizer.iterations.numpy()) == 9
    assert history.history["loss"][-1] < history.history["loss"][0]
    assert len(model.predict(fn(), verbose=0)) == 10
    padded = fn.replace(remainder="pad", shuffle=False)
    weights = pytest.approx([1.2, 1.2, 0, 0])  # Ten real rows stand for twelve.
    assert batches(padded.for_keras())[2] == ({"x": [8, 9, 8, 8]}, [8, 9, 8, 8], weights)
    model.fit(padded.for_keras(), verbose=0, shuffle=False)
    assert int(model.optimizer.iterations.numpy()) == 12


def test_start_step_shortens_only_the_first_pass_for_keras(path):
    dataset = ifn.parquet_input_fn(path, batch_size=4, start_step=1).for_keras()
    assert [sum(1 for _ in dataset) for _ in range(3)] == [2, 3, 3]


def test_the_estimator_predicts_no_filler_and_misses_a_label_clearly(path, tmp_path):
    def model_fn(features, labels, mode):
        loss = None if mode == ifn.ModeKeys.PREDICT else tf.reduce_sum(labels)
        return ifn.EstimatorSpec(mode, predictions={"id": features["id"]}, loss=loss)

    fn = ifn.parquet_input_fn(path, batch_size=4, remainder="pad")
    estimator = ifn.Estimator(model_fn, tmp_path / "model")
    with pytest.warns(UserWarning, match="untrained"):
        assert [row["id"] for row in estimator.predict(fn)] == list(range(10))
    with pytest.raises(ifn.InputError, match="label="):
        estimator.train(fn)


def test_batches_that_are_all_held_keep_their_values(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": np.arange(400_000)}, row_group_size=20_000)
    for shuffle in (False, True):
        fn = ifn.parquet_input_fn(path, batch_size=1024, shuffle=shuffle, memory_budget=1 << 20)
        held = [batch["id"] for batch in fn()]
        assert np.array_equal(np.sort(np.concatenate(held)), np.arange(400_000))


def test_an_iterator_outlives_its_input_fn_and_dataset():
    iterator = iter(ifn.pandas_input_fn(pd.DataFrame({"id": [1, 2]}), shuffle=False)())
    assert next(iterator)["id"].numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "whole number"),
        ({"num_epochs": 0}, "num_epochs"),
        ({"columns": ["nmae"]}, "no column 'nmae'.\nDid you mean 'name'"),
        ({"label": "ID"}, "Did you mean 'id'"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"shard": (2, 2)}, "index from 0"),
        ({"shuffle": "yes"}, "True or False"),
        ({"remainder": "padded"}, "Did you mean 'pad'"),
        ({"nulls": 0}, "nulls must be"),
        ({"nulls": {"X": 0}}, "Did you mean 'x'"),
        ({"dtypes": {"x": "flaot"}}, "no tensor type"),
        ({"remainder": "drop"}, "would drop all 10 rows"),
        ({"resume": True, "start_step": 2}, "only one"),
    ],
)
def test_bad_arguments_are_refused_at_once(path, options, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.parquet_input_fn(path, **options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file matches .*nothing\.parquet") as raised:
        ifn.parquet_input_fn(tmp_path / "nothing.parquet")
    assert isinstance(raised.value, ifn.InputError)


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_names_file_column_row_and_remedy(tmp_path, statistics):
    prices = [1.0] * 1204 + [None]
    path = write(tmp_path / "part-3.parquet", {"price": prices}, 500, write_statistics=statistics)
    message = r"'price' is null at row 1,204 of .*part-3.parquet.\nPass nulls=\{'price': 0.0\}"
    with pytest.raises(ifn.InputError, match=message):
        rows(ifn.parquet_input_fn(path, shuffle=True))


def test_importing_the_package_loads_nothing_heavy():
    done = run_python(
        "import sys, inputfns; print({'tensorflow', 'numba', 'dask', 'pandas'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "set()"
