"""Each case makes a mistake, finds the remedy in the error, and then follows it."""

import pickle
from pathlib import Path

import pandas as pd
import pytest

import inputfns as ifn
from inputfns.shards import Shards, read_csv, read_parquet

FRAME = pd.DataFrame({"a": [1, 2], "key": ["x", "y"]})
RANKED = pd.CategoricalDtype(["x", "y"], True)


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
def test_the_remedy_works(tmp_path, monkeypatch, remedy):
    monkeypatch.chdir(tmp_path)
    mistaken, mended = CASES[remedy]
    with pytest.raises(ifn.InputError) as caught:
        mistaken().collect()
    assert remedy in caught.value.remedy
    assert pd.concat(mended().collect()).a.tolist() == [1, 2]
