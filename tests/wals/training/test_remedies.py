"""Each case trains or opens a model in a way that fails, and then follows the remedy."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from distributed import Client, LocalCluster

import inputfns as ifn
from tests.estimator.cluster_support import tf_config
from tests.helpers import refused
from tests.wals.plain import factors, fit, ratings, read

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

WALS = ifn.WALSMatrixFactorization
TABLE = ratings()


@pytest.fixture(scope="module")
def data():
    return read(TABLE)


def sweeps(model):
    return model.get_variable_value(WALS.COMPLETED_SWEEPS)


def test_a_model_is_fitted_and_then_loaded_from_its_local_folder(tmp_path, data):
    with refused("Give a local folder"):
        fit(data, model_dir="memory://model")
    model = WALS(30, 40, 4, max_sweeps=2, model_dir=tmp_path / "model")
    with refused("Call fit first"):
        model.get_row_factors()
    model.fit(data)
    with refused("the model_dir of a fit"):
        WALS.load(tmp_path)
    np.testing.assert_array_equal(factors(WALS.load(tmp_path / "model")), factors(model))


def test_history_stands_in_for_monitors(data):
    model = WALS(30, 40, 4, max_sweeps=2)
    with refused("Read `history`"):
        model.fit(data, monitors=[ifn.LoggingTensorHook(["loss"], 1)])
    assert len(model.fit(data).history["loss"]) == 2


def test_each_way_to_train_a_complete_model_further(tmp_path, data):
    fit(data, model_dir=tmp_path)
    with pytest.warns(UserWarning, match="Raise max_sweeps or max_steps, or choose another"):
        fit(data, model_dir=tmp_path)
    assert sweeps(fit(data, model_dir=tmp_path, max_sweeps=5)) == 5
    assert sweeps(WALS.load(tmp_path, max_sweeps=None).fit(data, max_steps=6)) == 6
    assert sweeps(fit(data, model_dir=tmp_path / "other")) == 4


def test_load_keeps_the_stored_objective(tmp_path, data):
    fit(data, model_dir=tmp_path / "kept")
    shutil.copytree(tmp_path / "kept", tmp_path / "changed")
    with pytest.warns(UserWarning, match=r"open it with WALSMatrixFactorization\.load"):
        fit(data, model_dir=tmp_path / "changed", max_sweeps=6, regularization_coeff=9)
    model = WALS.load(tmp_path / "kept", max_sweeps=6).fit(data)
    np.testing.assert_array_equal(factors(model), factors(fit(data, max_sweeps=6)))


def test_each_way_past_factors_of_other_shapes(tmp_path, data):
    fit(data, 4, model_dir=tmp_path)
    with refused("the stored sizes, as WALSMatrixFactorization.load does, or choose another"):
        fit(data, 5, model_dir=tmp_path)
    assert sweeps(fit(data, 4, model_dir=tmp_path, max_sweeps=5)) == 5
    assert factors(fit(data, 5, model_dir=tmp_path / "other")).shape == (70, 5)


def test_each_way_past_a_damaged_checkpoint(tmp_path, data):
    fit(data, model_dir=tmp_path)
    copy = (path := tmp_path / "wals.npz").read_bytes()
    path.write_bytes(copy[:-100])
    with refused("Restore it from a copy, or choose another model_dir"):
        fit(data, model_dir=tmp_path)
    assert sweeps(fit(data, model_dir=tmp_path / "other")) == 4
    path.write_bytes(copy)
    assert sweeps(fit(data, model_dir=tmp_path, max_sweeps=5)) == 5


def test_a_folder_that_cannot_be_written_is_replaced(tmp_path, data):
    """The superuser may write anywhere, so the answer of the system is mocked."""
    with mock.patch("os.access", lambda path, _: Path(path).name != "locked"):
        with refused("Choose another folder"):
            fit(data, model_dir=tmp_path / "locked")
        fit(data, model_dir=tmp_path / "open")
    assert sweeps(WALS.load(tmp_path / "open")) == 4


def test_the_remedies_of_training_on_dask(monkeypatch, cluster, data):
    expected = factors(fit(data))
    with refused("Pass distributed.Client(cluster or address)"):
        fit(data, client=cluster)
    with Client(cluster) as client:
        with monkeypatch.context() as patch, refused("Unset it and pass a Dask client="):
            patch.setenv(
                "TF_CONFIG", tf_config({"chief": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}, "chief")
            )
            fit(data)
        with refused("without batch_size"):
            fit(read(TABLE, batch_size=2), client=client)
        np.testing.assert_allclose(factors(fit(data, client=client)), expected, atol=1e-4)


def test_a_cluster_trains_once_it_has_a_worker(data):
    settings = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings, threads_per_worker=1) as cluster, Client(cluster) as client:
        minute_passes = mock.patch("distributed.Future.result", side_effect=TimeoutError)
        with minute_passes, refused("Start one"):
            fit(data, client=client)
        cluster.scale(1)
        assert sweeps(fit(data, client=client)) == 4
