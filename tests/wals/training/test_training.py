import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inputfns as ifn
from inputfns.wals.training import checkpoint, loop
from tests.helpers import ROOT
from tests.wals.plain import factors, fit, ratings, read

WALS = ifn.WALSMatrixFactorization
both = pytest.mark.parametrize("solver", ["exact", "cg"])


def quiet(folder, **settings):
    return ifn.RunConfig(folder, save_summary_steps=0, **settings)


@both
@pytest.mark.parametrize("sweeps", [1, 4])
def test_the_history_is_the_objective(solver, sweeps):
    table = ratings().assign(w=lambda frame: frame["item"] % 7)
    options = {"row_weights": 2, "regularization_exponent": 0.5, "max_sweeps": sweeps}
    model = fit(read(table, weight="w"), 20, solver=solver, **options)
    values, extra = (table.pivot(index="user", columns="item", values=v) for v in ("stars", "w"))
    stored, weights = values.notna().to_numpy(), 0.1 + 2 * extra.fillna(0).to_numpy()
    (u,), (v,) = model.get_row_factors(), model.get_col_factors()
    error = np.sum(weights * (values.fillna(0).to_numpy() - u @ v.T) ** 2)
    scales = np.sqrt(np.r_[stored.sum(1) + 0.1 * 40, stored.sum(0) + 0.1 * 30])
    loss = error + 0.5 * np.sum(scales * np.sum(factors(model) ** 2, axis=1))
    expected = [loss, np.sqrt(error / weights.sum())]
    np.testing.assert_allclose(model.history.loc[sweeps], expected, rtol=2e-4)
    assert model.get_variable_value(WALS.LOSS) == model.history["loss"][sweeps]


def test_training_stops_at_the_tolerance():
    loss = fit(read(ratings()), max_sweeps=None, tolerance=1e-3).history["loss"].to_numpy()
    gains = 1 - loss[2:] / loss[:-2]
    assert gains[-1] <= 1e-3 < gains[:-1].min()


@both
def test_batches_are_steps_and_change_no_factor(solver, tmp_path):
    data, model = read(ratings(), batch_size=7), WALS(30, 40, 4, 0.1, 0.5, solver=solver)
    for _ in range(11):  # A sweep of each side has 5 + 6 batches.
        model.fit(input_fn=data, steps=2)
    expected = fit(read(ratings()), solver=solver)
    np.testing.assert_array_equal(factors(model), factors(expected))
    pd.testing.assert_frame_equal(model.history, expected.history, rtol=1e-6)
    with pytest.raises(ifn.InputError, match="not both"):
        model.fit(input_fn=data, steps=1, max_steps=30)


@pytest.mark.parametrize(
    ("settings", "saved"),
    [
        ({}, [7]),
        ({"save_checkpoints_steps": 3}, [3, 6, 7]),
        ({"save_checkpoints_secs": 1e-9}, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_checkpoints_go_by_the_config(tmp_path, monkeypatch, settings, saved):
    steps, save = [], checkpoint.save

    def watched(folder, saving):
        save(folder, saving)
        steps.append(int(WALS.load(folder).get_variable_value("global_step")))

    monkeypatch.setattr(checkpoint, "save", watched)
    fit(read(ratings()), max_sweeps=7, config=quiet(tmp_path, **settings))
    assert steps == saved


@both
def test_factors_lent_to_the_solver_come_back(solver, monkeypatch, tmp_path):
    expected = factors(fit(read(ratings()), 20, solver=solver))
    monkeypatch.setattr(loop, "_MAX_COPIED_BYTES", 0)
    config = quiet(tmp_path, save_checkpoints_steps=2)
    model = WALS(30, 40, 20, 0.1, 0.5, max_sweeps=4, solver=solver, config=config)
    model.fit(input_fn=read(ratings(), batch_size=7), steps=8)
    model = WALS.load(tmp_path, config=config).fit(input_fn=read(ratings(), batch_size=7))
    np.testing.assert_allclose(factors(model), expected, atol=2e-3)


TRAINER = """
import itertools, os, signal, sys
import inputfns as ifn
from tests.wals.plain import fit, ratings, read
saves = itertools.count(1)
os.fsync = lambda _: next(saves) == 7 and os.kill(os.getpid(), signal.SIGKILL)
config = ifn.RunConfig(sys.argv[1], save_summary_steps=0, save_checkpoints_steps=3)
fit(read(ratings(), batch_size=7), 20, max_sweeps=10, config=config)
"""


@pytest.mark.slow
def test_a_trainer_killed_as_it_saves_resumes_to_the_same_factors(tmp_path):
    data = read(ratings(), batch_size=7)
    expected = fit(data, 20, max_sweeps=10)
    for step in 18, 36:
        process = subprocess.run([sys.executable, "-c", TRAINER, tmp_path], cwd=ROOT)
        assert process.returncode == -signal.SIGKILL
        assert WALS.load(tmp_path).get_variable_value("global_step") == step
        assert len(list(tmp_path.glob("*.tmp"))) == 1
    model = WALS.load(tmp_path, config=quiet(tmp_path)).fit(input_fn=data)
    np.testing.assert_array_equal(factors(model), factors(expected))
    pd.testing.assert_frame_equal(model.history, expected.history)
    assert {path.name for path in tmp_path.iterdir()} <= {"wals.npz", ".wals.lock"}


def test_tensorboard_reads_the_summaries(tmp_path):
    data = read(ratings())
    model = fit(data, model_dir=tmp_path)
    rmse = model.evaluate(data, name="all")["rmse"]
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag, column in ("loss", "loss"), ("root_weighted_squared_error", "rwse"):
        assert [each.step for each in events.Scalars(tag)] == [1, 2, 3, 4]
        assert [each.value for each in events.Scalars(tag)] == pytest.approx(model.history[column])
    assert events.Scalars("completed_sweeps")[-1].value == 4
    (written,) = EventAccumulator(str(tmp_path / "eval_all")).Reload().Scalars("rmse")
    assert written.value == pytest.approx(rmse)


def test_evaluate_and_projections_match_by_id():
    table = ratings()
    model = fit(read(table), max_sweeps=5)
    some = table[table["user"].isin(["u0007", "u0020"])]
    errors = model.score(some["user"], some["item"]) - some["stars"]
    assert model.evaluate(read(some))["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert model.evaluate(read(table))["loss"] == pytest.approx(model.history["loss"][5], 1e-4)
    newcomers = read(some.assign(user="new " + some["user"]))
    projected = list(model.get_projections(newcomers))
    np.testing.assert_allclose(projected, model.get_row_factors()[0][[7, 20]], atol=1e-4)
    with pytest.raises(ifn.InputError, match="unknown row id 'new u0007'"):
        model.evaluate(newcomers)
    mixed = read(
        pd.concat([some, some.assign(user="new")[:1], some[:1].assign(item=-1)]), batch_size=1
    )
    assert model.evaluate(mixed, unknown="skip") == pytest.approx(model.evaluate(read(some)))
    first = model.evaluate(read(table, batch_size=1), steps=1)
    assert first == pytest.approx(model.evaluate(read(table[table["user"] == "u0000"])))


def test_a_transposed_exclude_is_refused():
    table = ratings().assign(user=lambda frame: frame["user"].str[1:].astype(int))
    with pytest.raises(ifn.InputError, match="transposed"):
        fit(read(table)).recommend([0], exclude=read(table, row="item", col="user"))


def test_resuming_under_another_objective_warns(tmp_path):
    fit(read(ratings()), config=quiet(tmp_path))
    with pytest.warns(UserWarning, match="other 'regularization_coeff'\\."):
        fit(read(ratings()), config=quiet(tmp_path), max_sweeps=5, regularization_coeff=2)


def test_load_restores_the_arguments(tmp_path):
    options = {"row_weights": np.arange(30), "regularization_exponent": 0.5, "solver": "cg"}
    fit(read(ratings()), config=quiet(tmp_path), num_col_shards=3, **options)
    model = WALS.load(tmp_path, max_sweeps=6, config=quiet(None)).fit(input_fn=read(ratings()))
    expected = fit(read(ratings()), max_sweeps=6, **options)
    np.testing.assert_array_equal(factors(model), factors(expected))
    assert len(model.get_col_factors()) == 3
    with pytest.raises(FileNotFoundError, match="holds no WALS model"):
        WALS.load(tmp_path / "other")


def test_raw_ids_as_positions_are_refused():
    with pytest.raises(ifn.InputError, match=r"262,144.0 GiB.*\n.*pass the table to wals_input_fn"):
        WALS(2**40, 10, 64)


def test_a_tensorflow_cluster_is_refused(monkeypatch):
    cluster = '{"chief": ["127.0.0.1:2220"], "ps": ["127.0.0.1:2221"]}'
    monkeypatch.setenv(
        "TF_CONFIG", f'{{"cluster": {cluster}, "task": {{"type": "chief", "index": 0}}}}'
    )
    with pytest.raises(ifn.InputError, match="would train a copy"):
        fit(read(ratings()))
