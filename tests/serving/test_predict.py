import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups
from tests.helpers import refused, run_python, write
from tests.serving.served_models import Summing, awkward_table, offline, summing_estimator

FILLS = {"Unit price": -1.0, "count": 7, "day": "2020-01-01"}
WORDS = {"word": ifn.Vocabulary(["W1", "W2"])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "t.parquet", awkward_table(), 5)


@pytest.fixture(scope="module")
def fn(path):
    columns = ["Unit price", "count", "word", "day", "tags"]
    return ifn.parquet_input_fn(path, columns=columns, nulls=FILLS, batch_size=4).encode(WORDS)


@pytest.fixture(scope="module")
def served(fn, tmp_path_factory):
    return fn.preprocessing().export(Summing(), tmp_path_factory.mktemp("served"))


@pytest.mark.parametrize("kind", ["keras", "estimator", "export"])
def test_each_row_comes_once_in_order_beside_its_raw_keys(fn, served, kind, tmp_path):
    model = {"keras": Summing, "export": lambda: served}.get(
        kind, lambda: summing_estimator(tmp_path)
    )()
    training = fn.replace(shuffle=True, num_epochs=None, remainder="pad", shard=(1, 2), label="id")
    found = ifn.predict(model, training, keep=["id", "word", "day"])
    keys = awkward_table().select(["id", "word", "day"]).to_pandas()
    pd.testing.assert_frame_equal(found.drop(columns="prediction"), keys, check_dtype=False)
    assert np.allclose(found["prediction"], offline(fn))


@pytest.mark.parametrize("source", SOURCES)
def test_every_source(source, tmp_path):
    table = pa.table({"n": range(7), "x": np.arange(7) / 2})
    fn = SOURCES[source]([row_groups(table, 3)], tmp_path, batch_size=2)
    found = ifn.predict(Summing(), fn, keep="n")
    assert found["n"].tolist() == list(range(7))
    assert np.allclose(found["prediction"], offline(fn.dataset))


def test_keys_follow_their_rows_through_filters_joins_and_windows(path, served):
    fn = ifn.parquet_input_fn(path, columns=["item", "word"]).filter(lambda c: c["item"] != 1)
    fn = fn.join(pd.DataFrame({"item": [0, 1, 2], "brand": list("abc")}), "item", missing="drop")
    fn = fn.encode(WORDS | {"brand": ifn.Vocabulary(["c"])})
    noisy = fn.map(lambda c, rng: c | {"item": c["item"] + rng.integers(9)}, serving=False)
    found = ifn.predict(Summing(), noisy, keep=["id", "brand"])
    assert found["id"].tolist() == [f"row {n}" for n in range(23) if n % 6 in (0, 2)]
    assert found["brand"].tolist() == ["a", "c"] * 4
    assert np.allclose(found["prediction"], offline(fn))
    assert ifn.predict(served, fn, keep="id")["id"].tolist() == found["id"].tolist()
    windows = ifn.parquet_input_fn(path, columns=["item", "id"]).windows(4, by="item")
    assert ifn.predict(Summing(), windows, keep="id")["id"][0].tolist()[-1] == "row 18"
    with refused("Encode it after"):
        ifn.predict(Summing(), fn.windows(2, by="word"), keep="word")


def test_the_folder_appears_only_when_whole(fn, tmp_path):
    def failing(columns):
        return columns if columns["count"].max() < 20 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        ifn.predict(Summing(), fn.map(failing), tmp_path / "out")
    assert not list(tmp_path.iterdir())
    assert ifn.predict(Summing(), fn, tmp_path / "out", keep="id") == str(tmp_path / "out")
    assert np.allclose(pd.read_parquet(tmp_path / "out")["prediction"], offline(fn))
    with refused("Name a new folder"):
        ifn.predict(Summing(), fn, tmp_path / "out")


def test_a_mistake_is_named(fn, path, served, tmp_path):
    for call, message in [
        (lambda: ifn.predict(Summing(), fn, keep="idd"), "Did you mean 'id'"),
        (lambda: ifn.predict(served, ifn.arrow_input_fn(awkward_table().drop("day"))), "'day'"),
        (lambda: ifn.predict(tmp_path, fn), "no SavedModel"),
        (lambda: ifn.predict(print, fn), "Keras model or an Estimator"),
        (lambda: ifn.predict(Summing(), ifn.parquet_input_fn(path)), "is null at row"),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            call()


@pytest.mark.slow
def test_the_workers_of_a_cluster_score_the_pieces(fn, path, served, client):
    for data in ifn.parquet_input_fn(path), ifn.arrow_input_fn(awkward_table()):
        found = ifn.predict(served, data, keep="id")
        assert found["id"].tolist() == awkward_table()["id"].to_pylist()
        assert np.allclose(found["prediction"], offline(fn))
    loads = client.run(
        lambda: (
            __import__("inputfns.serving.predicting")
            .serving.predicting._loaded.cache_info()
            .currsize
        )
    )
    assert sum(loads.values()) >= 1


@pytest.mark.slow
def test_a_cluster_keeps_the_columns_that_one_process_keeps(fn, path, served, client):
    ids, stored = awkward_table()["id"].to_pylist(), ifn.parquet_input_fn(path, nulls=FILLS)
    stored = stored.encode(WORDS)
    joined = stored.join(pa.table({"id": ids, "n": range(len(ids))}), "id")
    mapped = stored.map(lambda rows: rows | {"n": np.array([int(each[4:]) for each in rows["id"]])})
    for data in joined, mapped:
        assert ifn.predict(served, data, keep="n")["n"].tolist() == list(range(len(ids)))


MEMORY = """
    import resource, sys
    import numpy as np, pyarrow as pa, pyarrow.parquet as pq, tensorflow as tf
    import inputfns as ifn

    folder, budget = sys.argv[1], 32 << 20
    table = pa.table({"x": np.random.default_rng(0).random(100_000), "key": np.arange(100_000)})
    for name, groups in ("small", 10), ("large", 10 * budget // table.nbytes + 1):
        with pq.ParquetWriter(f"{folder}/{name}.parquet", table.schema) as writer:
            for _ in range(groups):
                writer.write_table(table)
    x = tf.keras.Input((), name="x")
    model = tf.keras.Model({"x": x}, x * 2)
    for name in "small", "large":
        options = {"columns": ["x"], "batch_size": 50_000, "memory_budget": budget}
        fn = ifn.parquet_input_fn(f"{folder}/{name}.parquet", **options)
        ifn.predict(model, fn, f"{folder}/{name}", keep=["key", "x"])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / budget)
"""


@pytest.mark.slow
def test_ten_times_the_budget_streams_in_bounded_memory(tmp_path):
    result = run_python(MEMORY, tmp_path)
    assert result.returncode == 0, result.stderr
    small, large = map(float, result.stdout.split())
    assert large - small < 2


def exported(fn, tmp_path):
    return fn.preprocessing().export(Summing(), tmp_path / "served")


def scores(model, fn):
    return ifn.predict(model, fn)["prediction"].tolist()


def csv(path, text, **options):
    path.write_text(text)
    return ifn.csv_input_fn(path, **options)


@pytest.mark.parametrize("cell", ["1.10", "TRUE", "+44", "2024-01-01", " Oslo"])
def test_text_is_read_as_it_was_for_training(tmp_path, cell):
    fn = csv(tmp_path / "old.csv", f"n,code\n1,{cell}\n2,beta\n", dtypes={"code": "string"})
    fn = fn.encode(ifn.vocabularies(fn, ["code"]))
    new = csv(tmp_path / "new.csv", f"n,code\n1,{cell}\n")
    assert scores(exported(fn, tmp_path), new) == pytest.approx(offline(fn)[:1])


@pytest.mark.parametrize(("quote", "expected"), [("", [1, 1]), ('"', [2, 1])])
def test_a_request_is_trimmed_if_the_file_was(tmp_path, quote, expected):
    fn = csv(tmp_path / "t.csv", f"n,city\n1,{quote} Oslo {quote}\n2,Oslo\n")
    prepare = fn.encode({"city": ifn.Vocabulary(["Oslo", " Oslo "])}).preprocessing()
    assert prepare({"n": [1, 2], "city": [" Oslo ", "Oslo"]})["city"].numpy().tolist() == expected
    assert prepare(pd.DataFrame({"n": [1, 2], "city": [None, "Oslo"]}))["city"][0] == 0


def test_times_and_numbers_are_not_taken_for_each_other(tmp_path):
    dates = csv(tmp_path / "dates.csv", "n,day\n1,2024-01-01\n", dtypes={"day": "D"})
    numbers, served = csv(tmp_path / "n.csv", "n,day\n1,19723\n"), exported(dates, tmp_path)
    with refused("dtypes={'day': 'int64'}"):
        scores(served, numbers)
    assert scores(served, numbers.replace(dtypes={"day": "int64"})) == scores(served, dates)
    with refused("as it was written for training"):
        scores(exported(numbers, tmp_path), ifn.csv_input_fn(tmp_path / "dates.csv"))


def test_gaps_get_the_fills_of_training(tmp_path):
    fn = csv(tmp_path / "t.csv", "n,count\n1,\n2,5\n", nulls={"count": 3})
    served, frame = exported(fn, tmp_path), pd.read_csv(tmp_path / "t.csv")
    assert scores(served, ifn.pandas_input_fn(frame, shuffle=False)) == pytest.approx(offline(fn))
    empty = csv(tmp_path / "empty.csv", "n,count\n1,\n", dtypes={"count": "float32"})
    assert scores(served, empty) == pytest.approx(offline(fn)[:1])


def test_a_map_that_the_export_lacks_is_not_dropped(tmp_path):
    def in_cents(columns):
        return {"x": columns["x"] * 100}

    fn = ifn.shards_input_fn([pd.DataFrame({"x": [1.0, 2.0]})])
    served, expected = exported(fn, tmp_path), pytest.approx(offline(fn.map(in_cents)))
    with refused("make it a flat_map"):
        scores(served, fn.map(in_cents))
    assert scores(served, fn.flat_map(in_cents)) == expected
    assert scores(exported(fn.map(in_cents), tmp_path), fn.map(in_cents)) == expected


def test_a_window_of_another_length_is_refused(tmp_path):
    rows = ifn.shards_input_fn([pd.DataFrame({"x": np.arange(9.0)})])
    fn = rows.map(lambda c: {"x": c["x"] + 1}).windows(4)
    served = exported(fn, tmp_path)
    loaded = tf.saved_model.load(served)
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape_of_x"):
        loaded.signatures["serving_default"](x=tf.zeros([4, 3], tf.float64))
    with refused("windows included"):
        scores(served, rows.windows(3))
    with refused("copy them"):
        ifn.predict(Summing(), fn, keep="x")


def test_a_model_that_gets_other_features_is_explained(tmp_path):
    inputs = {"city": tf.keras.Input((), dtype="int64", name="city")}
    model = tf.keras.Model(inputs, tf.keras.layers.Embedding(3, 1)(inputs["city"]))
    with refused("steps that it had in training"):
        ifn.predict(model, ifn.shards_input_fn([pd.DataFrame({"city": ["Oslo"]})]))
    with refused("steps that it had in training"):
        ifn.shards_input_fn([pd.DataFrame({"n": [1]})]).preprocessing().export(model, tmp_path)


def test_an_exporters_model_finds_columns_by_their_own_names(fn, tmp_path):
    fn = fn.replace(columns=["Unit price", "count"])
    receiver_fn = fn.preprocessing().serving_input_receiver_fn
    served = summing_estimator(tmp_path / "model").export_saved_model(tmp_path / "out", receiver_fn)
    assert np.allclose(ifn.predict(served, fn).iloc[:, 0], offline(fn))
