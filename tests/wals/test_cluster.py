"""WALSMatrixFactorization on a Dask cluster."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, LocalCluster, WorkerPlugin

import inputfns as ifn
from inputfns.shards import Shards
from inputfns.wals.cluster.blocks import remote_sides
from inputfns.wals.inputs.input_fn import matrix_of
from tests.wals.plain import factors, fit, ratings, read

TINY = 1 << 13  # It gives blocks of 128 rows.


def assert_same(model, expected):
    np.testing.assert_allclose(factors(model), factors(expected), atol=1e-4)
    pd.testing.assert_frame_equal(model.history, expected.history, rtol=1e-4)


def messy():
    table = ratings(500, 300, 0.01).assign(w=lambda frame: frame["item"] % 7)
    return pd.concat([table, table[::9].assign(stars=1.0)]).sample(frac=1, random_state=0)


@pytest.mark.parametrize("kind", ["parquet", "shards"])
def test_workers_build_the_blocks_and_match_one_process(client, tmp_path, monkeypatch, kind):
    options = {"weight": "w", "duplicates": "last", "memory_budget": TINY}
    settings = {
        "col_weights": np.arange(messy()["item"].nunique()) % 5,
        "regularization_exponent": 0.5,
    }
    expected = fit(read(messy(), **options), 20, **settings)
    messy().to_parquet(tmp_path / "a.parquet", row_group_size=50)
    with monkeypatch.context() as patch:
        # This process must build nothing.
        patch.delattr("inputfns.wals.matrices.matrix.bucket_sort")
        patch.delattr("inputfns.wals.matrices.matrix.both_sides")
        data = read(tmp_path if kind == "parquet" else Shards.from_pandas(messy(), 3), **options)
        model = fit(data, 20, client=client, **settings)
    assert_same(model, expected)
    assert model.evaluate(data) == pytest.approx(expected.evaluate(read(messy(), **options)))


def test_data_of_this_process_is_sent(client):
    matrix = scipy.sparse.random(50, 20, density=0.2, random_state=0)
    options = {"regularization_coeff": 0.5, "max_sweeps": 4, "client": client}
    model = ifn.WALSMatrixFactorization(50, 20, 4, **options)
    assert_same(model.fit(ifn.wals_input_fn(matrix)), fit(ifn.wals_input_fn(matrix)))


def test_a_checkpoint_in_mid_sweep_moves_to_a_cluster(client, tmp_path):
    config = ifn.RunConfig(tmp_path, save_summary_steps=0)
    model = ifn.WALSMatrixFactorization(30, 40, 4, 0.1, 0.5, max_sweeps=4, config=config)
    model.fit(read(ratings(), batch_size=7), steps=6)
    model = model.load(tmp_path, client=client, config=config).fit(read(ratings()))
    assert_same(model, fit(read(ratings())))


def test_blocks_stay_on_their_workers(client):
    client.amm.stop()  # It drops spare copies by the clock.
    data = read(ratings(500, 500, 0.01), memory_budget=TINY)
    fit(data, client=client, max_sweeps=2)
    sides = remote_sides(matrix_of(data, "data"), client, 4)
    blocks = [each.block for side in sides for each in side.blocks]
    client.replicate(blocks[:2])  # Such copies must not displace other blocks.
    before = {key: set(workers) for key, workers in client.who_has(blocks).items()}
    fit(data, client=client, max_sweeps=6)
    assert {key: set(workers) for key, workers in client.who_has(blocks).items()} == before
    assert len(set.union(*(before[future.key] for future in blocks[2:]))) == 2


def test_shards_agree_on_ids_of_which_only_one_has_the_largest(client):
    users = np.array([1, 2, 3, 2**63], np.uint64)
    table = pd.DataFrame({"user": users, "item": list("abab"), "stars": 1.0})
    assert read(Shards.from_pandas(table, 2)).row_ids.tolist() == users.tolist()


def test_errors_name_their_cause(client):
    with pytest.raises(ifn.InputError, match=r"the pair \('u0.*is duplicated"):
        fit(read(Shards.from_pandas(messy(), 3)), client=client)
    with pytest.raises(ifn.InputError, match="'stars' is null or NaN at row 0 of shard 1"):
        read(Shards.from_pandas([ratings(), ratings().assign(stars=np.nan)]))
    with pytest.raises(ifn.InputError, match="without batch_size"):
        fit(read(ratings(), batch_size=2), client=client)
    with pytest.raises(ifn.InputError, match=r"distributed\.Client"):
        fit(read(ratings()), client="tcp://127.0.0.1:8786")


class DieInMidSweep(WorkerPlugin):
    """The first worker to begin its sixth block kills itself."""

    def __init__(self, witness):
        self.witness, self.begun = witness, 0

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith("_solve"):
            self.begun += 1
            if self.begun == 6 and not self.witness.exists():
                self.witness.touch()
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "shards"])
def test_a_worker_killed_in_mid_sweep_changes_nothing(tmp_path, kind):
    table = ratings(60, 50)
    expected = fit(read(table), 20, max_sweeps=6)
    table.to_parquet(tmp_path / "a.parquet", row_group_size=200)
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **local) as cluster, Client(cluster) as client:
        client.register_plugin(DieInMidSweep(tmp_path / "died"))
        data = tmp_path / "a.parquet" if kind == "parquet" else Shards.from_pandas(table, 3)
        model = fit(read(data, memory_budget=TINY), 20, max_sweeps=6, client=client)
    assert (tmp_path / "died").exists()
    assert_same(model, expected)
