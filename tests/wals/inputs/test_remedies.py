"""Each case gives WALS an input that is refused, and then follows the error's remedy."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf

import inputfns as ifn
from inputfns.wals import resources
from tests.helpers import refused
from tests.wals.plain import read

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

WALS = ifn.WALSMatrixFactorization
ROWS, COLS = WALS.INPUT_ROWS, WALS.INPUT_COLS
MATRIX = np.float32([[1, 0, 2], [0, 3, 0]])
TABLE = pd.DataFrame({"user": [0, 0, 1], "item": [0, 2, 1], "stars": [1.0, 2.0, 3.0]})
LISTS = TABLE.assign(user=[[0], [0], [1]])
RAW_IDS = TABLE.assign(user=TABLE["user"] * 2**40)


def dense(features):
    return tf.sparse.to_dense(features[ROWS]).numpy().tolist()


def through_input_fn(table, **options):
    return read(ifn.arrow_input_fn(table, transform=dict), **options)


def stream(batches, **options):
    return read(ifn.reader_input_fn(iter(batches).__next__), **options)


COLUMNS = {name: column.to_numpy() for name, column in TABLE.items()}

# A part of the remedy, and a wrong and a right way to make the input.
TABLES = {
    "a SciPy sparse matrix": (
        lambda: ifn.wals_input_fn(MATRIX),
        lambda: ifn.wals_input_fn(scipy.sparse.coo_matrix(MATRIX)),
    ),
    "pass a table of them": (
        lambda: ifn.wals_input_fn(
            scipy.sparse.coo_matrix((RAW_IDS["stars"], (RAW_IDS["user"], RAW_IDS["item"])))
        ),
        lambda: read(RAW_IDS),
    ),
    "one entry of the matrix": (lambda: read(TABLE[:0]), lambda: read(TABLE)),
    "to text or numbers": (lambda: read(LISTS), lambda: read(LISTS.astype({"user": str}))),
    "Did you mean 'stars'": (
        lambda: through_input_fn(TABLE, value="star"),
        lambda: through_input_fn(TABLE, value="stars"),
    ),
    "one id or number in each row": (
        lambda: through_input_fn(LISTS),
        lambda: through_input_fn(LISTS.explode("user").astype({"user": int})),
    ),
    "Give at least one entry.": (lambda: stream([]), lambda: stream([COLUMNS])),
    "End the stream": (
        lambda: stream(itertools.repeat(COLUMNS), memory_budget=99),
        lambda: stream([COLUMNS], memory_budget=99),
    ),
    "each byte allows one row": (
        lambda: stream([COLUMNS], memory_budget=2),
        lambda: stream([COLUMNS], memory_budget=3),
    ),
}


@pytest.mark.parametrize("remedy", TABLES)
def test_the_remedy_gives_the_matrix(remedy):
    mistaken, mended = TABLES[remedy]
    with refused(remedy):
        mistaken()
    assert dense(mended()()[0]) == MATRIX.tolist()


def test_a_glob_chooses_one_kind_of_file(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    TABLE.to_parquet(tmp_path / "b.parquet")
    with refused("'folder/*.csv'"):
        read(tmp_path)
    assert dense(read(tmp_path / "*.csv")()[0]) == MATRIX.tolist()


def test_batches_come_from_dataset_outside_a_graph():
    data = read(TABLE, batch_size=1)
    with refused("Iterate over .dataset()"):
        data()
    assert (
        sum(np.array(dense(batch)) for batch in data.dataset().take(2)).tolist() == MATRIX.tolist()
    )


@pytest.mark.parametrize("model", [ifn.WALSModel, WALS])
def test_wals_input_fn_numbers_raw_ids(model):
    with tf.Graph().as_default():
        with refused("pass the table to wals_input_fn"):
            model(2**40 + 1, 3, 64)
        data = read(RAW_IDS)
        assert data.shape == (2, 3)
        model(*data.shape, 64)


def test_a_lower_dimension_fits_in_memory(monkeypatch):
    monkeypatch.setattr(resources, "memory_bytes", lambda: 1 << 20)
    with refused("lower the dimension"):
        WALS(2, 3, 1 << 20)
    assert WALS(2, 3, 2).fit(read(TABLE), steps=2).get_row_factors()[0].shape == (2, 2)


def tensors(rows=MATRIX, cols=MATRIX.T):
    return {ROWS: tf.sparse.from_dense(rows), COLS: tf.sparse.from_dense(cols)}


def passes(*rows):
    """An endless input whose INPUT_ROWS are these matrices in turn, and then the last for ever."""
    turns = tf.data.Dataset.from_tensor_slices(np.stack(rows))
    return turns.concatenate(turns.skip(len(rows) - 1).repeat()).map(tensors)


def scores(input_fn):
    model = WALS(2, 3, 2, regularization_coeff=1e-4, max_sweeps=6).fit(input_fn)
    return model.get_row_factors()[0] @ model.get_col_factors()[0].T


FIRST_ROW = MATRIX * np.float32([[1], [0]])

# A part of the remedy, and an input_fn that gives it. `tensors` follows each of the remedies.
INPUT_FNS = {
    "Return a dict of sparse tensors": lambda: tensors()[ROWS],
    "as tf.sparse.from_dense does": lambda: {ROWS: MATRIX, COLS: MATRIX.T},
    "its transpose under INPUT_COLS": lambda: {ROWS: tensors()[ROWS]},
    "Give a matrix": lambda: tensors(rows=MATRIX[None]),
    "Check the data of input_fn": lambda: tensors(0 * MATRIX, 0 * MATRIX.T),
    "INPUT_COLS must be the transpose": lambda: tensors(rows=FIRST_ROW),
    "every row in each pass": lambda: passes(MATRIX, FIRST_ROW),
}


@pytest.mark.parametrize("remedy", INPUT_FNS)
def test_a_whole_matrix_and_its_transpose_are_factorized(remedy):
    with refused(remedy):
        scores(INPUT_FNS[remedy])
    np.testing.assert_allclose(scores(tensors), MATRIX, atol=0.01)


def test_wals_input_fn_gives_each_row_whole_and_under_its_true_number():
    def renumbered():
        return passes(FIRST_ROW, np.float32([[0, 3, 0], [0, 0, 0]]))

    with pytest.raises(UserWarning, match="under its true number, as wals_input_fn does"):
        scores(renumbered)
    np.testing.assert_allclose(scores(read(TABLE, batch_size=1).dataset), MATRIX, atol=0.01)


def test_null_ids_are_dropped_by_an_input(tmp_path):
    (path := tmp_path / "clicks.csv").write_text("user,item\nann,1\n,2\nbo,3\n")
    with refused("csv_input_fn(paths, nulls='drop')"):
        ifn.wals_input_fn(path, row="user", col="item")
    data = ifn.wals_input_fn(ifn.csv_input_fn(path, nulls="drop"), row="user", col="item")
    assert (list(data.row_ids), list(data.col_ids)) == (["ann", "bo"], [1, 3])
