"""Each case makes a mistake, finds the remedy in the message, and then follows it."""

import errno
import functools
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tensorflow as tf
from pyarrow import fs

import inputfns as ifn
from inputfns.support.spill import SpillFile
from tests.helpers import refused, write

pytestmark = pytest.mark.slow

A = np.array([1, 2])
FRAME = pd.DataFrame({"a": A})
REVERSED = FRAME["a"][::-1]
EXAMPLES = [{"a": 1}, {"a": 2}]
SPEC = {"a": tf.TensorSpec([None], tf.int64)}
HUGE = pa.array([1, 2, 2**63], pa.uint64())


def values(fn):
    """Return the column 'a' of one pass, without labels and without filler."""
    found = []
    for batch in fn.as_numpy_iterator():
        features = batch[0] if isinstance(batch, tuple) else batch
        found += features["a"][features.get(ifn.WEIGHT, np.ones(len(features["a"]))) > 0].tolist()
    return found


def table(data=None, **options):
    return ifn.arrow_input_fn(pa.table({"a": A} if data is None else data), **options)


def arrays(x, y=None, shuffle=False, **options):
    return ifn.numpy_input_fn(x, y, shuffle=shuffle, **options)


def frame(x=FRAME, y=None, **options):
    return ifn.pandas_input_fn(x, y, shuffle=False, **options)


def generator(examples=EXAMPLES, **options):
    return ifn.generator_input_fn(lambda: examples, shuffle=False, **options)


def reader(*batches, **options):
    return ifn.reader_input_fn(iter(batches).__next__, **options)


# A part of the remedy, a factory, and its wrong and its right arguments.
OPTIONS = [
    ("Pass only one", table, {"resume": True, "start_step": 1}, {"start_step": 0}),
    ("pass label=None", table, {"label": []}, {"label": None}),
    ("Name a column", table, {"label": []}, {"label": ["a"], "columns": ["a"]}),
    ("Did you mean 'batch_size'", table, {"batchsize": 1}, {"batch_size": 1}),
    ("Use columns", table, {"usecols": ["a"]}, {"columns": ["a"]}),
    (
        "Use label",
        functools.partial(table, {"a": A, "y": A}),
        {"label_name": "y"},
        {"label": "y"},
    ),
    ("Did you mean 'pad'", table, {"remainder": "padded"}, {"remainder": "pad"}),
    ("Change lanes", table, {"lanes": 2, "batch_size": 3}, {"lanes": 3, "batch_size": 3}),
    ("or batch_size", table, {"lanes": 2, "batch_size": 3}, {"lanes": 2, "batch_size": 4}),
    ("Lower batch_size", table, {"remainder": "drop"}, {"remainder": "drop", "batch_size": 2}),
    ("remainder='pad'", table, {"remainder": "drop"}, {"remainder": "pad"}),
    ("and columns=[...]", table, {"columns": []}, {"columns": ["a"]}),
    (
        "Rename that column",
        functools.partial(table, remainder="pad"),
        {"data": {"a": A, ifn.WEIGHT: A}},
        {"data": {"a": A, "own_weight": A}},
    ),
    (
        "Did you mean 'twice'",
        functools.partial(table, transform=lambda given: {**given, "twice": 2 * given["a"]}),
        {"label": "twise"},
        {"label": "twice"},
    ),
]

COLUMNS = [
    (
        "Did you mean 'age'",
        functools.partial(table, {"a": A, "age": [None, 1]}),
        {"nulls": {"agee": 0}},
        {"nulls": {"age": 0}},
    ),
    (
        "Use astype first",
        functools.partial(arrays, dtypes={"a": "float32"}),
        {"x": {"a": A.astype(complex)}},
        {"x": {"a": A.astype(complex).real.astype("float32")}},
    ),
    (
        "a fill of that type",
        functools.partial(table, {"a": [1, None]}),
        {"nulls": {"a": "2"}},
        {"nulls": {"a": 2}},
    ),
    (
        "dtypes={'b': 'float64'}",
        functools.partial(table, {"a": A, "b": [1, None]}, nulls={"b": 0.5}),
        {},
        {"dtypes": {"b": "float64"}},
    ),
    (
        "a type that holds it, with dtypes={'b'",
        functools.partial(table, {"a": A, "b": [1, 300]}),
        {"dtypes": {"b": "int8"}},
        {"dtypes": {"b": "int16"}},
    ),
    (
        "dtypes={'b': 'float32'}",
        functools.partial(table, {"a": A, "b": [[], []]}),
        {},
        {"dtypes": {"b": "float32"}},
    ),
    (
        "Leave it out with columns=[...], or give it one",
        functools.partial(table, {"a": A, "b": pa.nulls(2)}),
        {},
        {"columns": ["a"]},
    ),
    (
        "Leave it out with columns=",
        functools.partial(table, {"a": A, "b": [{}, {}]}),
        {},
        {"columns": ["a"]},
    ),
    ("pc.field(name)", table, {"filters": pc.field(0) > 0}, {"filters": pc.field("a") > 0}),
    ("a is int64", table, {"filters": [("a", ">", "0")]}, {"filters": [("a", ">", 0)]}),
    (
        "pa.scalar(1, 'uint64')",
        functools.partial(table, {"a": HUGE}),
        {"filters": pc.field("a") < 3},
        {"filters": pc.field("a") < pa.scalar(3, "uint64")},
    ),
    (
        "Leave rows out with filter",
        functools.partial(table, {"a": [1, 2, 3]}),
        {"transform": lambda given: {"a": given["a"][given["a"] < 3]}},
        {"filters": [("a", "<", 3)]},
    ),
    (
        "have the function return no None",
        table,
        {"transform": lambda given: {**given, "b": [0, None]}},
        {"transform": lambda given: {**given, "b": [0, 0]}},
    ),
]

IN_MEMORY = [
    ("shuffle=False", functools.partial(arrays, {"a": A}), {"shuffle": None}, {"shuffle": False}),
    (
        "Use numpy_input_fn",
        lambda factory: factory({"a": A}),
        {"factory": frame},
        {"factory": arrays},
    ),
    (
        "Use pandas_input_fn",
        lambda factory: factory(FRAME),
        {"factory": arrays},
        {"factory": frame},
    ),
    ("pd.Series(y, index=x.index)", frame, {"y": A}, {"y": pd.Series(A, index=FRAME.index)}),
    ("with label=", frame, {"y": A}, {"x": FRAME.assign(y=A), "label": "y"}),
    ("y.loc[x.index]", frame, {"y": REVERSED}, {"y": REVERSED.loc[FRAME.index]}),
    (
        "another target_column",
        functools.partial(frame, FRAME.assign(target=0), FRAME["a"]),
        {},
        {"target_column": "y"},
    ),
    ("an array for each key", arrays, {"x": {}}, {"x": {"a": A}}),
    ("Rename one", functools.partial(arrays, {"a": A}), {"y": {"a": A}}, {"y": {"b": A}}),
    (
        "Pass only one",
        functools.partial(arrays, {"a": A, "b": A}, label="b"),
        {"y": A},
        {},
    ),
]

STREAMS = [
    (
        "rows out in the generator",
        generator,
        {"examples": [*EXAMPLES, {"a": 3}], "filters": [("a", "<", 3)]},
        {"examples": EXAMPLES},
    ),
    ("Did you mean 'a'", generator, {"columns": ["A"]}, {"columns": ["a"]}),
    (
        "such as tf.TensorSpec([None, 3], tf.float32)",
        functools.partial(reader, {"a": A}),
        {"spec": {"a": tf.TensorSpec(None, tf.int64)}},
        {"spec": SPEC},
    ),
    ("Leave it out", functools.partial(reader, ({"a": A}, A)), {"label": "y"}, {}),
    (
        "Did you mean 'label'",
        functools.partial(reader, {"a": A, "label": A}),
        {"label": "lable"},
        {"label": "label"},
    ),
    (
        "the same fields each time",
        lambda key: reader({"a": A[:1]}, {key: A[1:]}),
        {"key": "b"},
        {"key": "a"},
    ),
    (
        "a spec= that allows for it",
        functools.partial(reader, {"a": A[:1], "b": [[0]]}, {"a": A[1:], "b": [[0.5, 1]]}),
        {},
        {"spec": {**SPEC, "b": tf.TensorSpec([None, None])}},
    ),
]
CASES = OPTIONS + COLUMNS + IN_MEMORY + STREAMS


@pytest.mark.parametrize(("remedy", "make", "wrong", "right"), CASES, ids=[c[0] for c in CASES])
def test_the_remedy_gives_the_rows(remedy, make, wrong, right):
    with refused(remedy):
        values(make(**wrong))
    assert values(make(**right)) == [1, 2]


def test_options_are_changed_with_replace():
    with refused("fn.replace(...)"):
        table()({"batch_size": 1})
    assert len(list(table().replace(batch_size=1)())) == 2


def test_a_filesystem_is_given_to_the_factory(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": A})
    folder = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    with refused("Only the factories of files take it"):
        ifn.parquet_input_fn(path).replace(filesystem=folder)
    assert values(ifn.parquet_input_fn(path.name, filesystem=folder)) == [1, 2]


def test_an_endless_input_runs_once_its_filter_keeps_a_row():
    with refused("Check the data, the filters"):
        table(num_epochs=None, filters=[("a", ">", 2)])
    endless = table(num_epochs=None, filters=[("a", ">", 1)])
    assert next(endless.as_numpy_iterator())["a"].tolist() == [2]


def test_padding_gives_each_shard_a_batch():
    with refused("remainder='pad'"):
        table(shard=(0, 3))
    shards = [values(table(shard=(index, 3), remainder="pad")) for index in range(3)]
    assert sorted(np.concatenate(shards)) == [1, 2]


def test_drop_skips_the_nulls_of_one_column():
    data, fill = {"a": [1, 2, 3], "s": ["x", "y", None], "t": [None, 1, 1]}, {"t": 0}
    with refused("'s': inputfns.DROP"):
        table(data, nulls={"s": "drop", **fill})
    assert values(table(data, nulls={"s": ifn.DROP, **fill})) == [1, 2]


def test_a_transform_gives_rows_of_varying_length_as_an_object_array():
    def lists(pack):
        def transform(given):
            return {"a": pack([np.arange(1 + (len(given["a"]) > 50))] * len(given["a"]))}

        return table({"a": np.arange(100)}, transform=transform, ragged="padded")

    with refused("an object array of arrays"):
        values(lists(np.stack))
    assert values(lists(lambda cells: np.fromiter(cells, object))) == [[0, 1]] * 100


def test_a_reader_without_a_batch_takes_its_types_from_spec():
    with refused("pass spec="):
        reader()()
    assert reader(spec=SPEC)().element_spec == SPEC


def test_a_generator_keeps_to_one_kind_of_value():
    with refused("values of one kind"):
        values(generator([{"a": 1}] * 20 + [{"a": [2]}], memory_budget=32))
    assert values(generator([{"a": 1}] * 20 + [{"a": 2}], memory_budget=32)) == [1] * 20 + [2]


def test_a_generator_goes_on_past_start_step_with_more_epochs():
    fn = generator(batch_size=2, start_step=1)
    with pytest.warns(UserWarning, match="Raise num_epochs"):
        assert values(fn) == []
    assert values(fn.replace(num_epochs=2)) == [1, 2]


def test_a_generator_is_shuffled_without_a_disk_that_fails():
    def examples():
        """The first rows are small, so the shuffle holds back more than fits in memory."""
        return ({"a": row, "text": "x" * 10_000 * (row > 99)} for row in range(2000))

    fn = ifn.generator_input_fn(examples, queue_capacity=2000, memory_budget=1 << 20)
    with mock.patch.object(SpillFile, "read", side_effect=OSError(errno.EIO, "I/O error")):
        with refused("disk_budget=0"):
            values(fn)
        assert sorted(values(fn.replace(disk_budget=0))) == list(range(2000))
