"""WALSMatrixFactorization on hand-written input_fns."""

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.wals.plain import CONTRIB, contrib_matrix, contrib_model, factors

WALS = ifn.WALSMatrixFactorization
every_case = pytest.mark.parametrize("case", CONTRIB, ids=lambda case: case["name"])
CASE = CONTRIB[1]


def sparse(case, side=0, rows=None):
    indices, values = np.array(case["indices"]), np.array(case["values"], np.float32)
    order = slice(None, None, 1 - 2 * side)
    indices, shape = indices[:, order], case["shape"][order]
    if rows is not None:
        kept = np.concatenate([np.flatnonzero(indices[:, 0] == row) for row in rows])
        indices, values = indices[kept], values[kept]
    return tf.SparseTensor(indices, values, shape)


def whole(case):
    return lambda: ({WALS.INPUT_ROWS: sparse(case), WALS.INPUT_COLS: sparse(case, 1)}, None)


def batched(case, size=2, epochs=None, shuffle=False, renumber=False):
    def side(number):
        tensor = tf.sparse.reorder(sparse(case, number))
        rows = tf.data.Dataset.range(case["shape"][number])
        rows = tf.data.Dataset.zip((rows, tf.data.Dataset.from_tensor_slices(tensor)))
        return (rows.shuffle(20, seed=0) if shuffle else rows).repeat(epochs).batch(size).map(place)

    def place(rows, batch):
        at = batch.indices[:, 0]
        indices = tf.stack([at if renumber else tf.gather(rows, at), batch.indices[:, 1]], 1)
        return tf.SparseTensor(indices, batch.values, batch.dense_shape)

    return lambda: tf.data.Dataset.zip({WALS.INPUT_ROWS: side(0), WALS.INPUT_COLS: side(1)})


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_fitted(model, case):
    expected = case["expected"]
    assert_close(factors(model), expected["fit_row_factors"] + expected["fit_col_factors"])
    assert model.get_variable_value(WALS.COMPLETED_SWEEPS) == expected["fit_completed_sweeps"]


@every_case
def test_whole_matrices_match_contrib(case):
    model = contrib_model(case).fit(input_fn=whole(case))
    assert_fitted(model, case)
    expected = [case["expected"][f"{side}_losses"] for side in ("row", "col")]
    assert_close(model.history["loss"][:2], [error + penalty for error, penalty, _ in expected])
    assert_close(model.history["rwse"][:2], [(error / sum) ** 0.5 for error, _, sum in expected])


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"size": 5, "epochs": 1}])
def test_batches_match_contrib(options):
    assert_fitted(contrib_model(CASE).fit(input_fn=batched(CASE, **options)), CASE)


def test_a_called_wals_input_fn_is_such_an_input():
    data = ifn.wals_input_fn(contrib_matrix(CASE), batch_size=3)
    assert_fitted(contrib_model(CASE).fit(input_fn=lambda: data()), CASE)


def test_steps_count_batches_and_a_sweep_goes_on_in_another_process(tmp_path):
    config = ifn.RunConfig(tmp_path, save_summary_steps=0, save_checkpoints_steps=3)
    first = contrib_model(CASE, config=config).fit(input_fn=batched(CASE), steps=2)
    (rows, _), start = first.get_row_factors(), CASE["row_init"]
    assert_close(rows, CASE["expected"]["row_factors"][:4])
    assert_close(first.get_row_factors()[1], start[1])
    second = contrib_model(CASE, config=config).fit(input_fn=batched(CASE), max_steps=6)
    assert second.get_variable_value("global_step") == 6
    assert second.get_variable_value(WALS.COMPLETED_SWEEPS) == 1
    assert_fitted(contrib_model(CASE, config=config).fit(input_fn=batched(CASE)), CASE)


def test_without_a_limit_training_ends_with_the_input():
    model = contrib_model(CASE, max_sweeps=None)
    assert len(model.fit(input_fn=batched(CASE, size=9, epochs=4)).history) == 4
    assert 2 < len(contrib_model(CASE, max_sweeps=None).fit(input_fn=whole(CASE)).history) <= 40


@pytest.mark.parametrize("make", [whole, batched, lambda case: batched(case, 1, epochs=1)])
def test_training_ends_though_a_row_has_no_entries(make):
    case = {"shape": [3, 3], "indices": [[0, 0], [2, 2]], "values": [1, 1]}
    model = WALS(3, 3, 2, row_init=np.ones((3, 2)), max_sweeps=4).fit(input_fn=make(case))
    assert factors(model).any(axis=1).tolist() == [True, False, True] * 2


@every_case
def test_projections_and_losses_match_contrib(case):
    # One sweep leaves the columns at their start, and neither figure reads the stored rows.
    model, expected = contrib_model(case).fit(input_fn=whole(case), steps=1), case["expected"]

    def rows(**more):
        return lambda: {WALS.INPUT_ROWS: sparse(case, 0, [4, 1]), WALS.PROJECT_ROW: True, **more}

    assert_close(list(model.get_projections(rows())), expected["project_rows_4_1"])
    weighted = model.predict(input_fn=rows(projection_weights=[0.5, 3.0]))
    assert_close([each["projection"] for each in weighted], expected["project_rows_4_1_weighted"])
    error, penalty, weights = expected["losses_rows_4_1"]
    results = model.evaluate(input_fn=rows(), steps=1)
    assert_close([results["loss"], results[WALS.RWSE]], [error + penalty, (error / weights) ** 0.5])
    columns = model.evaluate(lambda: {WALS.INPUT_COLS: sparse(case, 1), WALS.PROJECT_ROW: False})
    assert_close(columns["loss"], sum(expected["col_losses"][:2]))


@pytest.mark.parametrize("options", [{"size": 1}, {"size": 4, "shuffle": True}, {"epochs": 1}])
def test_evaluation_takes_each_row_once(options):
    model = contrib_model(CASE).fit(input_fn=whole(CASE), steps=1)
    results = model.evaluate(batched(CASE, **options))
    assert results == pytest.approx(model.evaluate(ifn.wals_input_fn(contrib_matrix(CASE))))
    assert_close(results["loss"], sum(CASE["expected"]["row_losses"][:2]))


def test_batches_numbered_from_zero_are_noticed():
    with (
        pytest.warns(UserWarning, match="true number"),
        pytest.raises(ifn.InputError, match="never came in"),
    ):
        contrib_model(CASE).fit(input_fn=batched(CASE, renumber=True))
    with pytest.warns(UserWarning, match="true number"):
        contrib_model(CASE).fit(input_fn=whole(CASE)).evaluate(batched(CASE, renumber=True))


def entries(indices, values):
    return tf.SparseTensor(indices, values, [7, 9])


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (lambda: sparse(CASE), "Return a dict"),
        (lambda: {WALS.INPUT_ROWS: tf.ones([7, 9])}, "is dense"),
        (lambda: {WALS.INPUT_ROWS: sparse(CASE)}, "gives no 'input_cols'"),
        (lambda: dict.fromkeys(["input_rows", "input_cols"], sparse(CASE)), "transposed"),
        (lambda: {WALS.INPUT_ROWS: entries([[1, 2], [1, 2]], [1, 3])}, r"\(1, 2\) is duplicated"),
        (lambda: {WALS.INPUT_ROWS: entries([[1, 2], [1, 0], [1, 2]], [1] * 3)}, "duplicated"),
        (lambda: {WALS.INPUT_ROWS: entries([[1, 2]], [np.nan])}, r"nan at \(1, 2\)"),
        (lambda: {WALS.INPUT_ROWS: entries(np.empty((0, 2), int), [])}, "no entries"),
    ],
)
def test_bad_tensors_are_named(features, message):
    with pytest.raises(ifn.InputError, match=message):
        contrib_model(CASE).fit(input_fn=features)
