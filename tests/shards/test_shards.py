"""Operations on shards, in this process and on a cluster."""

import functools
import os
import pickle
import subprocess
import sys
import traceback

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.shards import Shards, frames
from inputfns.shards.source import ShardsSource
from inputfns.sources.base import scan
from tests.helpers import ROOT, batches

FRAME = pd.DataFrame({"id": range(60), "key": [f"k{n % 7}" for n in range(60)]})


@pytest.fixture(params=["here", pytest.param("cluster", marks=pytest.mark.slow)])
def shards(request):
    if request.param == "cluster":
        request.getfixturevalue("client")
    return Shards.from_pandas(FRAME, 3)


def ids(shards):
    return pd.concat(shards.collect()).id.tolist()


def indexed(shards):
    return shards.transform_shard(lambda f: f.set_index("id"))


def test_nothing_runs_until_asked_and_cache_runs_once(shards, tmp_path):
    def note(frame, folder, *, step):
        (folder / os.urandom(8).hex()).touch()
        return frame.assign(id=frame.id + step)

    moved = shards.transform_shard(note, tmp_path, step=1)
    moved.repartition(2).partition_by("key").random_split([1, 1])
    assert moved.num_partitions() == 3
    assert not os.listdir(tmp_path)
    assert ids(moved.cache()) == ids(moved) == list(range(1, 61))
    assert len(os.listdir(tmp_path)) == 3


def test_changes_in_place_reach_no_other_pass(shards):
    def spoil(frame):
        frame.loc[:, "id"] += 1
        frame.cell.iloc[0].append(1)
        return frame

    held = shards.transform_shard(lambda f: f.assign(cell=[[] for _ in f.id])).cache()
    spoil(held.collect()[0])
    for _ in range(2):
        first = held.transform_shard(spoil).collect()[0]
        assert (first.id[0], first.cell[0]) == (1, [1])


def test_a_failure_names_the_shard_and_keeps_its_traceback(shards):
    def fragile(frame):
        return frame["nope"] if 25 in frame.index else frame

    with pytest.raises(ifn.InputError, match="fragile failed on shard 1 with KeyError") as caught:
        len(shards.transform_shard(fragile))
    assert isinstance(caught.value.__cause__, KeyError)
    assert "in fragile" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.transform_shard(lambda f: None).collect(), "returned None for shard"),
        (lambda s: len(s.transform_shard(lambda f: (f, f))), r"Call split\(\)"),
        (lambda s: s.split(), "needs a list or tuple"),
        (lambda s: s.transform_shard(lambda f: [f] * (1 + f.index[0])).split(), "has 21"),
        (lambda s: s["ky"].unique(), "Did you mean 'key'"),
        (lambda s: s.random_split([1]), "two or more"),
        (lambda s: s.repartition(0), "at least 1"),
        (lambda s: s[s["id"] > 3], "in transform_shard"),
        (lambda s: s[s["id"] == 3], "in transform_shard"),
        (lambda s: s[FRAME.id > 3], "use transform_shard"),
        (lambda s: ifn.shards_input_fn(s, label="ky"), "the sharded data has no column 'ky'"),
        (lambda s: indexed(s)["id"].unique(), "'id' is the index.*\\n.*reset_index"),
        (
            lambda s: ifn.shards_input_fn(indexed(s), label="id"),
            "'id' is the index.*\\n.*reset_index",
        ),
        (list, "cannot be looped over"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ifn.InputError, match=message):
        mistake(Shards.from_pandas(FRAME, 3))


def unseeded_halves(shards):
    return shards.transform_shard(lambda f: [(g := f.sample(frac=1))[:10], g[10:]]).split()


def test_an_unseeded_split_does_not_leak(shards):
    train, test = unseeded_halves(shards)
    assert sorted(ids(train) + ids(test)) == list(range(60))
    train, test = shards.transform_shard(lambda f: f.sample(frac=1)).random_split([1, 1])
    assert sorted(ids(train) + ids(test)) == list(range(60))


def test_random_split_follows_only_from_seed_and_position(shards):
    draws = np.random.default_rng(5).random(60)
    for cut in (shards, shards.repartition(7)):
        most, rest = cut.random_split([3, 1], seed=5)
        assert ids(most) == np.flatnonzero(draws < 0.75).tolist()
        assert ids(rest) == np.flatnonzero(draws >= 0.75).tolist()


def test_repartition_evens_out_and_keeps_order(shards):
    uneven = shards.transform_shard(lambda f: f[(f.id < 3) | (f.id >= 40)])
    assert list(map(len, uneven.repartition(4).collect())) == [5, 6, 6, 6]
    assert ids(uneven.repartition(25)) == [0, 1, 2, *range(40, 60)]


@pytest.mark.parametrize("other", [1.5, np.uint64(1)])
def test_joining_shards_rounds_no_id(other):
    def beside(number):
        return Shards.from_pandas([pd.DataFrame({"id": [each]}) for each in (number, other)])

    assert beside(2**53).repartition(1).collect()[0].id.iloc[0] == 2**53
    for join in (lambda s: s.repartition(1).collect(), lambda s: s["id"].unique()):
        with pytest.raises(ifn.InputError, match="9007199254740993, which would be rounded"):
            join(beside(2**53 + 1))


def test_partition_by_and_unique(shards):
    parts = shards.partition_by("key", 4).collect()
    assert sum(part.key.nunique() for part in parts) == 7 > max(p.key.nunique() for p in parts)
    assert sorted(pd.concat(parts).id) == list(range(60))
    assert list(shards.repartition(10)["key"].unique()) == list(FRAME.key.unique())


def test_equal_keys_meet_whatever_their_dtype():
    keys = pd.DataFrame({"k": range(20)})
    kinds = [keys.astype(kind) for kind in ("int8", "float64", "Int64", "category", object)]
    parts = Shards.from_pandas(kinds).partition_by("k").collect()
    assert sum(len(set(map(int, part.k))) for part in parts) == 20


def test_shards_with_other_columns_are_not_padded(tmp_path):
    shards = Shards.from_pandas(FRAME[:4], 2).transform_shard(pd.get_dummies)
    joins = shards.repartition(1), shards.partition_by("id", 1)
    for join in (*(each.collect for each in joins), lambda: shards.to_parquet(tmp_path)):
        with pytest.raises(ifn.InputError, match=r"shard 1 lacks .*'key_k0'.*which shard 0 has"):
            join()


def test_categories_survive_repartitioning():
    shards = Shards.from_pandas(FRAME[:4], 2).transform_shard(pd.DataFrame.astype, "category")
    for joined in (shards.repartition(1), shards.partition_by("id", 1)):
        pd.testing.assert_frame_equal(joined.collect()[0], FRAME[:4].astype("category"))
    ranked = shards.transform_shard(lambda f: f.assign(key=f.key.cat.as_ordered()))
    with pytest.raises(ifn.InputError, match="'key' has other ordered categories in shard 0"):
        ranked.repartition(1).collect()


def test_to_dask_and_back():
    frame = FRAME.assign(cell=[[n] for n in range(60)])
    back = Shards.from_dask(Shards.from_pandas(frame, 3).to_dask())
    pd.testing.assert_frame_equal(pd.concat(back.collect()), frame)


def test_a_random_function_feeds_each_row_once(shards):
    mixed = shards.transform_shard(lambda f: f.sample(frac=1)).partition_by("key")
    fn = ifn.shards_input_fn(mixed.transform_shard(lambda f: f.sample(frac=1)), shuffle=True)
    copies = [fn.replace(shard=(0, 2)), pickle.loads(pickle.dumps(fn)).replace(shard=(1, 2))]
    assert sorted(n for each in copies for b in batches(each()) for n in b["id"]) == [*range(60)]


def test_batches_have_one_schema(shards):
    parts = [FRAME[:0], FRAME[:2], pd.DataFrame({"id": [0.5, np.nan]})]
    found = dask.compute(*ShardsSource(Shards.from_pandas(parts)).worker_batches(["id"]))
    assert [batch["id"].to_pylist() for _, batch in found] == [[], [0, 1], [0.5, None]]
    assert {batch.schema.types[0] for _, batch in found} == {pa.float64()}
    assert found[2][0].at(1) == "row 1 of shard 2"


def test_shards_feed_wals():
    shards = Shards.from_pandas(FRAME, 3)
    assert ifn.wals_input_fn(shards, row="id", col="key").shape == (60, 7)


def run(program):
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_only_what_is_needed_is_loaded():
    program = """
import sys, pandas, inputfns
print(inputfns.shards.scheduling.active_client(), "distributed" in sys.modules)
inputfns.shards.Shards.from_pandas(pandas.DataFrame({"a": [1]})).cache().collect()
print("tensorflow" in sys.modules)
"""
    assert run(program).split() == ["None", "False", "False"]


@pytest.mark.slow
def test_memory_does_not_follow_the_data():
    program = """
import dask, numpy as np, pandas as pd, psutil
from inputfns.shards import Shards, source
dask.config.set(num_workers=2)
make = dask.delayed(lambda n: pd.DataFrame({"a": np.arange(1 << 20) + n}))
before = psutil.Process().memory_info().rss
halves = Shards([make(n) for n in range(128)]).transform_shard(lambda f: (f[:9], f[9:])).split()
held = source.ShardsSource(halves[1])
print(psutil.Process().memory_info().rss - before)
"""
    assert int(run(program)) < 300 << 20  # of 1 GiB


@pytest.mark.slow
def test_lost_workers_give_the_same_rows_or_an_error():
    from distributed import Client, LocalCluster

    start = functools.partial(LocalCluster, host="127.0.0.1", dashboard_address=None)
    with start(n_workers=2, threads_per_worker=1) as cluster, Client(cluster) as client:
        shards = Shards.from_pandas(FRAME, 3)
        _, steady = shards.transform_shard(lambda f: (f[:10], f[10:])).split()
        _, random = unseeded_halves(shards)
        source = ShardsSource(shards.transform_shard(lambda f: f.sample(frac=1)))
        before = ids(steady)
        client.restart_workers(list(client.nthreads()))
        assert ids(steady) == before
        for read in (random.collect, lambda: list(scan(source, ["id"]))):
            with pytest.raises(ifn.InputError, match="was lost with its worker"):
                read()
    with pytest.raises(ifn.InputError, match="now closed"):
        steady.collect()


def test_head_runs_only_the_shards_that_it_needs(tmp_path):
    def late_rows(frame):
        (tmp_path / str(frame["id"].iloc[0])).touch()
        return frame[frame["id"] >= 7]

    shards = Shards.from_pandas(FRAME, 12).transform_shard(late_rows)
    pd.testing.assert_frame_equal(shards.head(), FRAME[7:12])
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == [0, 5, 10]
    pd.testing.assert_frame_equal(shards.head(0), FRAME[:0])
    pd.testing.assert_frame_equal(shards.head(1000), FRAME[7:])


def test_the_repr_says_what_is_known_and_runs_nothing(tmp_path):
    def fails(frame):
        raise AssertionError

    assert repr(Shards.from_pandas(FRAME, 3)) == (
        "<Shards: from_pandas(...); 3 partitions; 60 rows; columns 'id', 'key'>"
    )
    FRAME.to_csv(path := tmp_path / "a.csv", index=False)
    shards = ifn.shards.read_csv(path)
    assert repr(shards.transform_shard(fails).partition_by("id")) == (
        f"<Shards: read_csv({path}).transform_shard(fails).partition_by('id'); head() shows rows>"
    )
    shards.head()
    assert repr(shards).endswith("a.csv); 1 partition; 60 rows; columns 'id', 'key'>")


def test_a_named_index_counts_in_a_shard_s_digest():
    one, other = (pd.DataFrame({"a": [1, 2]}, index) for index in ([0, 1], [1, 0]))
    assert frames.digest(one) == frames.digest(other)
    assert frames.digest(one.rename_axis("id")) != frames.digest(other.rename_axis("id"))
