import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.wals.plain import CONTRIB, contrib_matrix, contrib_model, factors, fit, ratings, read

WALS = ifn.WALSMatrixFactorization


def quiet(folder):
    return ifn.RunConfig(folder, save_summary_steps=0)


def rewrite(folder, header=(), **arrays):
    """Change some of a checkpoint's header and arrays. None removes an array."""
    with np.load(folder / "wals.npz") as archive:
        arrays = {**archive, **arrays}
    text = json.dumps(json.loads(arrays["header"].tobytes()) | dict(header))
    arrays["header"] = np.frombuffer(text.encode(), np.uint8)
    np.savez(folder / "wals.npz", **{name: x for name, x in arrays.items() if x is not None})


def id_stream(ids):
    table, sink = pa.table({"id": ids}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


@pytest.mark.parametrize("solver", ["exact", "cg"])
@pytest.mark.parametrize("pause", [1, 3])
def test_resuming_equals_one_run(tmp_path, solver, pause):
    data = read(ratings())
    fit(data, solver=solver, max_sweeps=pause, model_dir=tmp_path, num_row_shards=3)
    resumed = fit(data, solver=solver, max_sweeps=6, config=ifn.RunConfig(tmp_path))
    expected = factors(fit(data, solver=solver, max_sweeps=6))
    np.testing.assert_array_equal(factors(resumed), expected)


def test_load_knows_that_the_columns_were_given(tmp_path):
    data, options = read(ratings()), {"solver": "cg", "col_init": np.eye(40, 4) + 0.1}
    fit(data, max_sweeps=1, config=quiet(tmp_path), **options)
    resumed = WALS.load(tmp_path, max_sweeps=2, config=quiet(None)).fit(data)
    np.testing.assert_array_equal(factors(resumed), factors(fit(data, max_sweeps=2, **options)))


def test_a_sweep_begun_out_of_order_solves_each_row_once():
    case = CONTRIB[0]
    data, model = ifn.wals_input_fn(contrib_matrix(case)), contrib_model(case)

    def two_rows():
        kept = [at for at, (row, _) in enumerate(case["indices"]) if row in (2, 6)]
        indices, values = (np.array(case[name])[kept] for name in ("indices", "values"))
        return {WALS.INPUT_ROWS: tf.SparseTensor(indices, values, case["shape"])}

    model.fit(two_rows, steps=1).fit(data)
    pd.testing.assert_frame_equal(model.history, contrib_model(case).fit(data).history, rtol=1e-4)
    assert model.get_variable_value("global_step") == 1 + case["max_sweeps"]


@pytest.mark.parametrize("left_out", ["u0000", "u0001"])
def test_a_sweep_begun_on_some_ids_goes_on_by_id(tmp_path, left_out):
    table = ratings()
    start = fit(read(table), max_sweeps=2, config=quiet(tmp_path))
    first, second = (read(table[table["user"] != x], batch_size=7) for x in ("u0000", left_out))
    WALS.load(tmp_path, max_sweeps=3, config=quiet(None)).fit(first, steps=1)
    model = WALS.load(tmp_path, config=quiet(None)).fit(second)
    expected = fit(second, col_init=start.get_col_factors(), max_sweeps=1)
    rows = model.get_row_factors()[0][read(table).row_ids != left_out]
    np.testing.assert_array_equal(rows, expected.get_row_factors()[0])
    assert model.history["loss"][3] == pytest.approx(expected.history["loss"][1], rel=1e-4)


def test_a_version_1_file_in_mid_sweep_resumes(tmp_path):
    """The file is `contrib_model(CONTRIB[1])` after 6 steps of 2 rows. Never write it again."""
    shutil.copy(Path(__file__).with_name("version-1-mid-sweep.npz"), tmp_path / "wals.npz")
    case, model = CONTRIB[1], WALS.load(tmp_path, config=quiet(None))
    data = ifn.wals_input_fn(contrib_matrix(case), batch_size=2)
    model, expected = model.fit(data), contrib_model(case).fit(data)
    np.testing.assert_allclose(factors(model), factors(expected), rtol=1e-4, atol=1e-4)
    pd.testing.assert_frame_equal(model.history, expected.history, rtol=1e-4)
    assert model.get_variable_value("global_step") == expected.get_variable_value("global_step")
    assert model.get_variable_names() == expected.get_variable_names()


def test_additions_to_the_format_are_ignored(tmp_path):
    model = fit(read(ratings()), config=quiet(tmp_path))
    rewrite(tmp_path, {"options": {"seed": 0, "later": 1}, "later": 1}, later=np.zeros(2))
    np.testing.assert_array_equal(factors(WALS.load(tmp_path)), factors(model))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"history": None}, "lacks 'history'"),
        ({"history": np.zeros(4)}, "history is float64"),
        ({"done": np.zeros(29, bool), "sums": np.zeros(3)}, "done is bool"),
        ({"completed_sweeps": np.int64(-1)}, "at least 0"),
        ({"col_factors_shard_0": np.zeros((40, 5), "f")}, "col_factors is float32"),
        ({"row_factors_shard_0": np.full((30, 4), np.nan, "f")}, "not finite"),
        ({"row_weights": np.ones(29)}, "row_weights has shape"),
        ({"col_ids": id_stream([1, 0, *range(2, 40)])}, "do not ascend"),
        ({"col_ids": id_stream(pa.array([], pa.int64()))}, ""),
        ({"header": {"regularization": "1"}}, "must be a number"),
    ],
)
def test_contents_that_do_not_fit_are_refused(tmp_path, changes, message):
    fit(read(ratings()), config=quiet(tmp_path))
    rewrite(tmp_path, **changes)
    with pytest.raises(ifn.InputError, match=f"is damaged.*{message}"):
        WALS.load(tmp_path)


def test_a_version_1_file_opens(tmp_path):
    shutil.copy(Path(__file__).with_name("version-1.npz"), tmp_path / "wals.npz")
    model = ifn.WALSMatrixFactorization(2, 3, 1, model_dir=tmp_path)
    assert model.score(["a", "b"], [7, 2**53 + 1]).tolist() == [3, 10]
    loaded = ifn.WALSMatrixFactorization.load(tmp_path)
    assert loaded.score(["b"], [2**53 + 1]).tolist() == [10]
    assert loaded.evaluate(read(ratings()[:1].assign(user="a", item=7, stars=4)))["rmse"] == 1


def test_a_failed_fit_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    fit(read(ratings()), model_dir=tmp_path)
    before = (tmp_path / "wals.npz").read_bytes()
    with pytest.raises(ifn.InputError, match="overflowed"):
        fit(read(ratings().assign(stars=1e30)), max_sweeps=8, model_dir=tmp_path)
    with pytest.raises(ifn.InputError, match="holds factors of shapes"):
        fit(read(ratings()), 5, max_sweeps=8, model_dir=tmp_path)

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        fit(read(ratings()), max_sweeps=8, model_dir=tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("*wals*")] == [before]


def test_a_newer_or_damaged_file_is_refused(tmp_path):
    data, path = read(ratings()), tmp_path / "wals.npz"
    fit(data, model_dir=tmp_path)
    whole = path.read_bytes()
    for damaged in b"", whole[:-100], whole[:300] + b"rust" + whole[304:]:
        path.write_bytes(damaged)
        with pytest.raises(ifn.InputError, match="damaged"):
            fit(data, model_dir=tmp_path)
    header = json.dumps({"format": "inputfns.wals", "version": 3}).encode()
    np.savez(path, header=np.frombuffer(header, np.uint8))
    with pytest.raises(ifn.InputError, match="written by a newer inputfns"):
        fit(data, model_dir=tmp_path)
