"""Each case makes a mistake, finds the remedy in the error, and then follows it."""

import json
import os
import pickle
import re
from csv import QUOTE_NONNUMERIC
from pathlib import Path

import dask
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from distributed import Client

from inputfns.shards import Shards, read_csv, read_json, read_parquet
from tests.helpers import refused

FRAME = pd.DataFrame({"a": [1, 2], "key": ["x", "y"]})
RANKED = pd.CategoricalDtype(["x", "y"], True)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def each(function):
    """Return two shards of one row, with the function applied to each."""
    return Shards.from_pandas(FRAME, 2).transform_shard(function)


def saved(shards, path="saved"):
    shards.to_parquet(path)
    return read_parquet(path)


def as_csv():
    FRAME.to_csv("t.csv", index=False)
    return Path("t.csv")


def keyed(*keys):
    return each(lambda frame: frame.assign(key=[keys[frame.index[0]]]))


CASES = {
    "Shards.from_pandas()": (lambda: Shards([FRAME]), lambda: Shards.from_pandas([FRAME])),
    "Call split()": (
        lambda: each(lambda f: (f, f)).repartition(1),
        lambda: each(lambda f: (f, f)).split()[0].repartition(1),
    ),
    "with empty frames": (
        lambda: each(lambda f: [f] * f.a.item()).split()[0],
        lambda: each(lambda f: [f, f if f.a.item() == 2 else f[:0]]).split()[0],
    ),
    "frame.reset_index()": (
        lambda: each(lambda f: f.set_index("a")).partition_by("a"),
        lambda: each(lambda f: f.set_index("a").reset_index()).partition_by("a", 1),
    ),
    "Name at least one column": (
        lambda: each(lambda f: f).partition_by([], 1),
        lambda: each(lambda f: f).partition_by(["a"], 1),
    ),
    "Rename them": (
        lambda: each(lambda f: f.set_axis(["a", "a"], axis=1)).partition_by("a", 1),
        lambda: each(lambda f: f.set_axis(["a", "b"], axis=1)).partition_by("a", 1),
    ),
    "Use numbers, text or dates": (
        lambda: keyed([1], [2]).partition_by("key", 1),
        lambda: keyed("1", "2").partition_by("key", 1),
    ),
    "frame.reindex(": (
        lambda: each(pd.get_dummies).repartition(1),
        lambda: each(
            lambda f: pd.get_dummies(f).reindex(columns=["a", "key_x", "key_y"], fill_value=0)
        ).repartition(1),
    ),
    "one pd.CategoricalDtype": (
        lambda: each(lambda f: f.assign(key=pd.Categorical(f.key, ordered=True))).repartition(1),
        lambda: each(lambda f: f.astype({"key": RANKED})).repartition(1),
    ),
    "what collect() returns": (
        lambda: pickle.dumps(each(lambda f: f)),
        lambda: Shards.from_pandas(pickle.loads(pickle.dumps(each(lambda f: f).collect()))),
    ),
    "Write both with one type": (lambda: saved(keyed(1, "2")), lambda: saved(keyed("1", "2"))),
    "one name and one type": (
        lambda: saved(keyed(1, "2").repartition(1)),
        lambda: saved(keyed("1", "2").repartition(1)),
    ),
    "name a new one": (
        lambda: saved(each(lambda f: f), as_csv()),
        lambda: saved(each(lambda f: f), "new"),
    ),
    "such as 'int32'": (
        lambda: read_csv(as_csv(), dtype={"a": "whole"}),
        lambda: read_csv(as_csv(), dtype={"a": "int32"}),
    ),
}


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_works(remedy):
    mistaken, mended = CASES[remedy]
    with refused(remedy):
        mistaken().collect()
    assert pd.concat(mended().collect()).a.tolist() == [1, 2]


def text(content="a,key\n1,x\n2,y\n", name="t.csv"):
    Path(name).write_text(content)
    return name


def csv(content="a,key\n1,x\n2,y\n"):
    return lambda **options: read_csv(text(content), **options)


def records(**options):
    return read_json(text(FRAME.to_json(orient="records"), "t.json"), **options)


def parquet(**options):
    FRAME.to_parquet("t.parquet")
    return read_parquet("t.parquet", **options)


NO_HEADER = csv("1,x\n2,y\n")

# A part of the remedy, a call that gives shards, and its wrong and its right arguments.
ARGUMENTS = [
    ("Did you mean 'a'", csv(), {"usecols": ["A"]}, {"usecols": ["a"]}),
    ("Give a position from 0 to 1", csv(), {"usecols": [2]}, {"usecols": [0]}),
    ("Pick at least one", csv(), {"usecols": str.isupper}, {"usecols": str.islower}),
    ("Name each column", NO_HEADER, {"names": ["a"]}, {"names": ["a", "key"]}),
    ("each one in usecols", NO_HEADER, {"names": ["a"]}, {"names": ["a"], "usecols": [0]}),
    ("or pass sep=", csv("1:x\n2:y\n"), {"names": ["a", "b"]}, {"names": ["a", "b"], "sep": ":"}),
    ("Give each column its own", NO_HEADER, {"names": ["a", "a"]}, {"names": ["a", "b"]}),
    ("Pass only one of them", csv(), {"sep": ",", "delimiter": ","}, {"delimiter": ","}),
    ("dtype=", csv(), {"quoting": QUOTE_NONNUMERIC}, {"dtype": {"a": float}}),
    ("as it is written", csv("a , key\n1 , x\n2 , y\n"), {"sep": r"\s*,\s*"}, {"sep": ","}),
    ("a backslash before", csv("a;|,key\n1;|,x\n2;|,y\n"), {"sep": ";|,"}, {"sep": r";\|,"}),
    ("Did you mean 'usecols'", csv(), {"usecol": ["a"]}, {"usecols": ["a"]}),
    ("Did you mean 'key'", csv(), {"dtype": {"kye": str}}, {"dtype": {"key": str}}),
    ("Did you mean 'key'", csv(), {"index_col": "kye"}, {"index_col": "key"}),
    ("such as 'Int64'", csv("a,b\n1,0\n2,\n"), {"dtype": {"b": int}}, {"dtype": {"b": "Int64"}}),
    ("such as 'Int64'", csv("a,b\n1,0\n2,300\n"), {"dtype": "int8"}, {"dtype": "Int64"}),
    ("such as 'float64'", csv("a,b\n1,0\n2,0.5\n"), {"dtype": int}, {"dtype": "float64"}),
    ("such as 'string'", csv(), {"dtype": {"key": "period[D]"}}, {"dtype": {"key": "string"}}),
    ("Did you mean 'a'", records, {"usecols": ["A"]}, {"usecols": ["a"]}),
    ("Name at least one", parquet, {"columns": []}, {"columns": ["a"]}),
    ("None for all", parquet, {"columns": []}, {"columns": None}),
    ("End it with `return frame`", each, {"function": lambda f: None}, {"function": lambda f: f}),
    (
        "Return one from transform_shard",
        lambda function: each(function).repartition(1),
        {"function": lambda frame: frame.a},
        {"function": lambda frame: frame.a.to_frame()},
    ),
    (
        "Return one from transform_shard",
        lambda function: each(function).split()[0],
        {"function": lambda frame: frame},
        {"function": lambda frame: (frame, frame[:0])},
    ),
    (
        "Did you mean 'key'",
        lambda column: each(lambda frame: frame).partition_by(column, 1),
        {"column": "kye"},
        {"column": "key"},
    ),
    (
        "one type in every shard",
        lambda other: keyed(2**53 + 1, other).repartition(1),
        {"other": 1.0},
        {"other": 1},
    ),
]


def column_a(shards):
    return pd.concat(shards.collect())["a"].tolist()


@pytest.mark.parametrize(
    ("remedy", "call", "wrong", "right"), ARGUMENTS, ids=[c[0] for c in ARGUMENTS]
)
@pytest.mark.slow
def test_the_right_argument_gives_the_rows(remedy, call, wrong, right):
    with refused(remedy):
        call(**wrong).collect()
    assert column_a(call(**right)) == [1, 2]


@pytest.mark.slow
def test_each_way_to_do_without_an_argument_of_pandas():
    path = text("a\n1\n2\n")
    with refused(
        "in transform_shard, or call pandas.read_csv on each file with Shards([dask.delayed("
    ):
        read_csv(path, converters={"a": float})
    assert column_a(read_csv(path).transform_shard(pd.DataFrame.astype, float)) == [1, 2]
    assert column_a(Shards([dask.delayed(pd.read_csv)(path, converters={"a": float})])) == [1, 2]


@pytest.mark.slow
def test_transform_shard_and_collect_do_what_shards_themselves_do_not():
    shards = Shards.from_pandas(pd.DataFrame({"a": [3, 4]}), 2)
    for remedy, mistake in [
        ("To pick rows or columns, use transform_shard", lambda: shards[["a"]]),
        ("Use transform_shard() or collect()", lambda: list(shards)),
        ("transform_shard(lambda frame: frame[frame['a'] > 3])", lambda: shards["a"] > 3),
    ]:
        with refused(remedy):
            mistake()
    assert column_a(shards.transform_shard(lambda frame: frame[frame["a"] > 3])) == [4]


@pytest.mark.slow
def test_random_split_parts_plain_frames():
    with refused("use random_split()"):
        parquet().split()
    parts = parquet().random_split([1, 1])
    assert sorted(value for part in parts for value in column_a(part)) == [1, 2]


@pytest.mark.slow
def test_each_way_past_a_folder_that_holds_other_files():
    Path("saved").mkdir()
    notes = Path(text("kept", "saved/notes.txt"))
    with refused("Remove it, or name another folder"):
        saved(parquet())
    assert column_a(saved(parquet(), "other")) == [1, 2]
    notes.unlink()
    assert column_a(saved(parquet())) == [1, 2]


@pytest.mark.slow
def test_a_path_that_leads_through_a_file_is_mended():
    with refused("Check the path"):
        saved(parquet(), "t.parquet/saved")
    assert column_a(saved(parquet(), "t/saved")) == [1, 2]


@pytest.mark.slow
def test_a_file_whose_pandas_metadata_is_wrong_is_written_again():
    table = pa.Table.from_pandas(FRAME.assign(a=[1, 300]))
    notes = table.schema.pandas_metadata
    notes["columns"][0]["numpy_type"] = "Int8"
    pq.write_table(table.replace_schema_metadata({"pandas": json.dumps(notes)}), "t.parquet")
    with refused("Write the file again"):
        read_parquet("t.parquet").collect()
    pq.write_table(pq.read_table("t.parquet").replace_schema_metadata(), "t.parquet")
    assert column_a(read_parquet("t.parquet")) == [1, 300]


@pytest.mark.slow
def test_shards_are_saved_where_the_workers_write_too(client, tmp_path):
    """/proc/self/cwd is another folder in each process, as a local disk is on each machine."""
    Path("own/saved").mkdir(parents=True)
    Path("saved").mkdir()
    before = client.run(os.getcwd)
    client.run(os.chdir, tmp_path / "own")
    try:
        with refused("a folder that all share"):
            saved(each(lambda frame: frame), "/proc/self/cwd/saved")
        assert column_a(saved(each(lambda frame: frame), tmp_path / "saved")) == [1, 2]
    finally:
        client.run(os.chdir, before.popitem()[1])


@pytest.mark.slow
def test_each_way_to_keep_shards_past_their_client(cluster):
    with Client(cluster):
        stored = each(lambda frame: frame).cache()
        stored.to_parquet("saved")
    with refused("Make them again, or next time save them with to_parquet()"):
        stored.collect()
    assert column_a(each(lambda frame: frame).cache()) == [1, 2]
    assert column_a(read_parquet("saved")) == [1, 2]


@pytest.mark.slow
def test_each_way_to_keep_a_random_split_past_a_lost_worker(client):
    def halves(shards):
        return shards.transform_shard(lambda frame: (frame[:25], frame[25:])).split()[0]

    def shuffled(seed):
        shards = Shards.from_pandas(pd.DataFrame({"a": range(50)}), 1)
        return shards.transform_shard(lambda frame: frame.sample(frac=1, random_state=seed))

    unseeded, *steady = map(halves, [shuffled(None), shuffled(0), saved(shuffled(None))])
    before = list(map(column_a, steady))
    client.restart_workers(list(client.nthreads()))
    with refused("give random functions a seed, or save their result with to_parquet()"):
        unseeded.collect()
    assert list(map(column_a, steady)) == before


@pytest.mark.slow
@pytest.mark.filterwarnings("error::inputfns.InputWarning")
@pytest.mark.parametrize(
    ("remedy", "content", "options", "first_column"),
    [
        ("header=True", "label,text\nbad,Late\n", {"header": True}, ["bad"]),
        ("header=False", "good,Early\nbad,Late\n", {"header": False}, ["good", "bad"]),
        ("dtype={'a': 'string'}", "a\n1\n25000k\n", {"dtype": {"a": "string"}}, ["1", "25000k"]),
    ],
)
def test_the_argument_ends_the_warning(remedy, content, options, first_column):
    with pytest.warns(UserWarning, match=re.escape(remedy)):
        csv(content)().collect()
    assert pd.concat(csv(content)(**options).collect()).iloc[:, 0].tolist() == first_column
