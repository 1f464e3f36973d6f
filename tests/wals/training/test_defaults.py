"""What a fit does with the least that it is told."""

import fcntl
import shutil

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import inputfns as ifn
from tests.helpers import ROOT, run_python
from tests.wals.plain import factors, fit, ratings, read

TABLE = ratings()


def test_without_a_limit_it_ends_when_it_has_converged():
    losses = fit(read(TABLE), 1, max_sweeps=None).history["loss"]
    assert len(losses) < 40 and losses.iloc[-3] / losses.iloc[-1] < 1.002
    assert (
        len(
            fit(read(TABLE), 30, max_sweeps=None, regularization_coeff=1e-2, solver="exact").history
        )
        == 40
    )


def test_a_partial_fit_on_an_unchanged_history_changes_little():
    model = fit(read(TABLE), max_sweeps=None, tolerance=1e-5)
    before = factors(model)
    with pytest.warns(ifn.InputWarning, match="update_rows"):
        model.partial_fit(read(TABLE[TABLE["user"] == "u0003"]), steps=2)
    assert np.abs(factors(model) - before).max() < 0.02


def test_projections_take_the_models_weights():
    model = fit(data := read(TABLE), row_weights=49, max_sweeps=5)
    np.testing.assert_allclose(
        list(model.get_projections(data)), model.get_row_factors()[0], atol=1e-3
    )


@pytest.mark.parametrize("budget", [1 << 28, 1 << 13])
def test_damping_takes_the_logarithm_of_the_summed_counts(budget):
    log = TABLE.loc[TABLE.index.repeat(TABLE["stars"].astype(int))]
    options = {"value": None, "memory_budget": budget}
    expected = fit(read(TABLE.assign(w=np.log2(1 + TABLE["stars"])), weight="w", **options))
    for data in (
        read(log, duplicates="count", damping="log", **options),
        read(TABLE, weight="stars", damping="log", **options),
    ):
        np.testing.assert_allclose(factors(fit(data)), factors(expected), atol=1e-4)


def test_validation_on_a_seeded_sample_of_rows():
    table = ratings(200)
    train, test = read(table[table.index % 5 > 0]), read(table[::5])

    def history(seed=0, **options):
        model = ifn.WALSMatrixFactorization(*train.shape, 2, 0.1, 1, max_sweeps=2, seed=seed)
        return model.fit(train, validation=test, **options).history

    pd.testing.assert_frame_equal(history(validation_rows=500), history())
    pd.testing.assert_frame_equal(history(validation_rows=7), history(validation_rows=7))
    rate = history(validation_rows=7)["hit_rate"][2]
    assert rate * 7 == pytest.approx(round(rate * 7)) and rate != history()["hit_rate"][2]


@pytest.mark.slow
def test_a_client_that_is_not_the_default_on_an_idle_adaptive_cluster(tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=0, **local) as cluster:
        cluster.adapt(maximum=1)
        with Client(cluster, set_as_default=False) as client:
            model = fit(read(tmp_path / "t.parquet"), client=client)
            np.testing.assert_allclose(factors(model), factors(fit(read(TABLE))), atol=1e-4)


@pytest.mark.slow
def test_a_change_to_any_kernel_file_renews_the_cache(tmp_path):
    shutil.copytree(ROOT / "inputfns", tmp_path / "inputfns", ignore=lambda *_: ["__pycache__"])
    (script := tmp_path / "run.py").write_text(
        "from inputfns.wals.kernels.dense import round_to_halves as kernel\n"
        "import numpy as np\n"
        "kernel(np.ones((1, 1), 'f'), np.ones((1, 1), 'H'))\n"
        "print(len(kernel.stats.cache_hits))"
    )
    hits = [run_python(script).stdout.strip() for _ in range(2)]
    with (tmp_path / "inputfns/wals/kernels/simd.py").open("a") as file:
        file.write("# changed\n")
    assert [*hits, run_python(script).stdout.strip()] == ["0", "1", "0"]


def test_a_fit_locks_a_file_since_a_folders_lock_stays_on_one_host(tmp_path):
    def try_the_lock(*_):
        with (tmp_path / ".wals.lock").open("r+") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        tried.append(True)

    tried, data = [], read(TABLE)
    model = ifn.WALSMatrixFactorization(*data.shape, 2, max_sweeps=2, model_dir=tmp_path)
    model.fit(data, callback=try_the_lock)
    assert tried
