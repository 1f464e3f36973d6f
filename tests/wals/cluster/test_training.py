"""WALSMatrixFactorization on a Dask cluster."""

import shutil

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client

import inputfns as ifn
from inputfns.shards import Shards
from inputfns.wals.cluster import ranking
from inputfns.wals.cluster.blocks import remote_sides
from inputfns.wals.inputs.input_fn import matrix_of
from inputfns.wals.training import archive, loop
from tests.wals.plain import factors, fit, ratings, read

TINY = 1 << 13


def assert_same(model, expected):
    np.testing.assert_allclose(factors(model), factors(expected), atol=1e-4)
    pd.testing.assert_frame_equal(model.history, expected.history, rtol=1e-4)


def messy():
    table = ratings(500, 300, 0.01).assign(w=lambda frame: frame["item"] % 7)
    return pd.concat([table, table[::9].assign(stars=1.0)]).sample(frac=1, random_state=0)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_errors_name_their_cause(client):
    with pytest.raises(ifn.InputError, match=r"the pair \('u0.*is duplicated"):
        fit(read(Shards.from_pandas(messy(), 3)), client=client)
    with pytest.raises(ifn.InputError, match="'stars' is null or NaN at row 0 of shard 1"):
        read(Shards.from_pandas([ratings(), ratings().assign(stars=np.nan)]))
    with pytest.raises(ifn.InputError, match="without batch_size"):
        fit(read(ratings(), batch_size=2), client=client)
    with pytest.raises(ifn.InputError, match=r"distributed\.Client"):
        fit(read(ratings()), client="tcp://127.0.0.1:8786")


def large():
    return ratings(500, 300, 0.03)


@pytest.mark.slow
def test_factors_that_are_turned_in_place_come_out_equal(client, monkeypatch):
    monkeypatch.setattr(loop, "_MAX_COPIED_BYTES", 0)
    model, expected = (fit(read(large()), 24, client=each, max_sweeps=8) for each in (client, None))
    np.testing.assert_array_equal(factors(model), factors(expected))


@pytest.mark.slow
@pytest.mark.parametrize("in_folder", [True, False])
def test_a_refresh_with_validation_matches_one_process(client, tmp_path, in_folder):
    table = large()
    held, train = read(table[::7]), read(table.drop(table.index[::7]), memory_budget=TINY)
    fit(read(table.query("user > 'u0020' and item % 170 > 0")), 20).save(tmp_path / "old")

    def refreshed(client, folder):
        config = ifn.RunConfig(folder, save_checkpoints_steps=3, save_summary_steps=0)
        options = {"warm_start_from": tmp_path / "old", "client": client, "config": config}
        model = ifn.WALSMatrixFactorization(*train.shape, 20, 0.1, 0.5, max_sweeps=12, **options)
        return model.fit(train, validation=held, patience=2)

    model = refreshed(client, tmp_path / "new" if in_folder else None)
    assert_same(model, refreshed(None, None))
    assert model.history["ndcg"].idxmax() < len(model.history)


@pytest.mark.slow
def test_a_part_of_the_ids_and_a_checkpoint_that_workers_cannot_read(client, tmp_path, monkeypatch):
    part = read(large().query("user > 'u0020' and item != 50"))
    fit(read(large())).save(tmp_path)
    config = ifn.RunConfig(tmp_path, save_checkpoints_steps=1, save_summary_steps=0)
    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    expected = ifn.WALSMatrixFactorization.load(copy, max_sweeps=7)
    monkeypatch.setattr(archive, "_identity", lambda descriptor: "another file")
    model = ifn.WALSMatrixFactorization.load(tmp_path, client=client, config=config, max_sweeps=7)
    assert_same(model.fit(part), expected.fit(part))


@pytest.mark.slow
def test_recommending_for_all_runs_on_the_workers(client, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "_BLOCK_SHARE", 1)
    monkeypatch.setattr(ranking, "least_memory", lambda client: 20 * 4 * 110)
    large().to_parquet(tmp_path / "a.parquet")
    data, config = read(tmp_path / "a.parquet"), ifn.RunConfig(tmp_path / "run", None, 0)
    model, stock = fit(data, 20, client=client, config=config), range(0, 3000, 30)
    local = model.load(tmp_path / "run")
    for options in ({"exclude": data}, {"exclude": [large()[::2]], "candidates": stock, "k": 1}):
        model.recommend(**options).to_parquet(tmp_path / str(len(options)))
        got = pd.read_parquet(tmp_path / str(len(options)))
        pd.testing.assert_frame_equal(got, local.recommend(**options))
    assert not any(isinstance(each, np.ndarray) for each in model._store.state.factors)
    assert len(model.recommend(["u0001"])) == 10


@pytest.mark.slow
def test_building_takes_tasks_in_proportion_to_the_data(client, monkeypatch):
    monkeypatch.setattr("inputfns.wals.cluster.blocks.least_memory", lambda client: 1)

    def tasks(parts):
        table = pd.DataFrame({"user": np.arange(128 * parts), "stars": 1.0})
        data = read(Shards.from_pandas(table.assign(item=table["user"]), parts), memory_budget=TINY)
        before = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        assert len(remote_sides(matrix_of(data, "data"), client, 4)[0].blocks) >= parts - 1
        return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) - before

    assert 0 < tasks(32) < 4.5 * tasks(8)


@pytest.mark.slow
def test_what_is_left_once_the_client_is_closed(cluster, tmp_path):
    with Client(cluster) as client:
        model = fit(data := read(ratings()), client=client, model_dir=tmp_path)
        best = model.recommend()
    with pytest.raises(ifn.InputError, match="Client is now closed"):
        best.collect()
    with pytest.raises(ifn.InputError, match=r"client is closed.\nPass an open one, or leave it"):
        fit(data, client=client)
    pd.testing.assert_frame_equal(model.recommend(), fit(data).recommend())
