"""`as_numpy_iterator`, `head` and `describe` agree with the Dataset, and need no TensorFlow."""

import gc
import inspect

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import our_threads, run_python, write

TABLE = pa.table(
    {
        "id": range(7),
        "word": [f"é{i % 3}" for i in range(7)],
        "raw": [bytes([255, i]) for i in range(7)],
        "pair": pa.array([[i, -i] for i in range(7)], pa.list_(pa.float32(), 2)),
        "clicks": [list(range(i % 4)) for i in range(7)],
        "tags": [["a"] * (i % 3) for i in range(7)],
        "pages": [[[i] * j for j in range(i % 3)] for i in range(7)],
        "points": pa.array(
            [[[i, 1]] * (i % 2) for i in range(7)], pa.list_(pa.list_(pa.int8(), 2))
        ),
        "place": [{"town": "x", "zip": i} for i in range(7)],
    }
)


def as_lists(values):
    """Return nested lists, with text as bytes."""
    if isinstance(values, (np.ndarray, list)):
        return [as_lists(each) for each in values]
    return values.encode() if isinstance(values, str) else values


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.fixed_dictionaries(
        {
            "label": st.sampled_from([None, "id", ["id", "tags"]]),
            "batch_size": st.integers(1, 4),
            "remainder": st.sampled_from(["keep", "drop", "pad", "carry"]),
            "shuffle": st.booleans(),
            "start_step": st.integers(0, 1),
        }
    ),
    st.sampled_from([{}, {"ragged": "padded"}, {"pad_value": -1}, {"pad_value": "?"}]),
)
def test_batches_are_those_of_the_dataset(options, lists):
    fn = ifn.arrow_input_fn(TABLE, num_epochs=2, **options, **lists)
    for arrays, tensors in zip(fn.as_numpy_iterator(), fn(), strict=True):
        tf.nest.assert_same_structure(arrays, tensors, expand_composites=False)
        for array, tensor in zip(*map(tf.nest.flatten, (arrays, tensors)), strict=True):
            if isinstance(tensor, tf.RaggedTensor):
                assert as_lists(array) == tensor.to_list()
            else:
                assert (array.shape, array.dtype) == (tensor.shape, tensor.numpy().dtype)
                assert as_lists(array) == as_lists(tensor.numpy())


@pytest.mark.parametrize("remainder", ["keep", "pad"])
@pytest.mark.parametrize("ragged", ["ragged", "padded", "sparse"])
def test_describe_gives_the_types_and_shapes_of_the_dataset(ragged, remainder):
    fn = ifn.arrow_input_fn(TABLE.drop_columns("place"), ragged=ragged, remainder=remainder)
    forms = {tf.RaggedTensorSpec: "ragged ", tf.SparseTensorSpec: "sparse ", tf.TensorSpec: ""}
    assert fn.describe().columns == [
        (name, "feature", forms[type(spec)] + spec.dtype.name, tuple(spec.shape))
        for name, spec in fn.element_spec.items()
    ]


def test_text_and_lists_come_as_a_transform_gets_them():
    given_to_transform = {}
    fn = ifn.arrow_input_fn(TABLE, transform=lambda c: given_to_transform.update(c) or c)
    [batch] = fn.replace(transform=None).as_numpy_iterator()
    assert (batch["word"][1], batch["raw"][1]) == ("é1", b"\xff\x01")
    assert repr(batch) == repr(given_to_transform)


def test_a_batch_may_be_changed_and_the_users_data_stays():
    x = np.arange(6.0)
    for batch in ifn.numpy_input_fn(x, batch_size=2, shuffle=False).as_numpy_iterator():
        batch[:] = -1
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


def test_it_is_a_generator_as_keras_demands_and_its_threads_end_with_it():
    fn = ifn.arrow_input_fn(TABLE, num_epochs=None)
    closed, dropped = fn.as_numpy_iterator(), fn.as_numpy_iterator()
    assert inspect.isgenerator(closed)
    next(closed), next(dropped)
    assert our_threads()
    closed.close()
    del dropped
    gc.collect()
    assert not our_threads()


def test_bad_data_raises_its_own_error():
    fn = ifn.arrow_input_fn(pa.table({"x": [1, 300]}), dtypes={"x": "int8"})
    with pytest.raises(ifn.InputError, match="holds 300 at row 1"):
        list(fn.as_numpy_iterator())


def test_resume_needs_an_estimator_but_head_does_not():
    fn = ifn.arrow_input_fn(TABLE, batch_size=2, resume=True)
    with pytest.raises(ifn.InputError, match="use start_step"):
        fn.as_numpy_iterator()
    assert next(fn.replace(resume=False, start_step=1).as_numpy_iterator())["id"].tolist() == [2, 3]
    assert fn.head(1)["id"].tolist() == [0]


def test_head_holds_the_delivered_rows_without_filler():
    fn = ifn.arrow_input_fn(TABLE, label="id", batch_size=3, shuffle=True, remainder="pad")
    delivered = np.concatenate([labels for _, labels in fn.as_numpy_iterator()])
    head = fn.head()
    assert head["id"].tolist() == delivered[:5].tolist()
    assert list(head) == [*TABLE.column_names[1:-1], "place.town", "place.zip", ifn.WEIGHT, "id"]
    assert [list(each) for each in head["pair"]] == [[i, -i] for i in head["id"]]
    assert [len(each) for each in head["clicks"]] == [i % 4 for i in head["id"]]
    assert sorted(fn.head(100)["id"]) == list(range(7))
    assert list(fn.head(0)) == list(head) and fn.head(0).empty
    assert not our_threads()


def test_the_head_of_a_reader_takes_no_batch_from_it():
    read = iter([{"x": np.arange(i, i + 2), "y": np.ones(2), "day": 3} for i in (0, 2, 4)]).__next__
    fn = ifn.reader_input_fn(read, label="y")
    assert fn.head(3).to_dict("list") == {"x": [0, 1, 2], "day": [3, 3, 3], "y": [1, 1, 1]}
    assert len(fn.head(100)) == 6
    found = [features["x"].tolist() for features, _ in fn.as_numpy_iterator()]
    assert found == [[0, 1], [2, 3], [4, 5]]


def test_a_reader_whose_arrays_differ_in_length_has_no_head():
    fn = ifn.reader_input_fn(lambda: {"nodes": np.ones(2), "edges": np.ones(3)})
    with pytest.raises(ifn.InputError, match=r"next\(fn.as_numpy_iterator\(\)\)"):
        fn.head()
    assert len(next(fn.as_numpy_iterator())["edges"]) == 3


def test_every_factory_works_in_a_process_that_cannot_import_tensorflow(tmp_path):
    write(tmp_path / "t.parquet", {"id": range(50)}, 7)
    program = """
        import os, sys
        sys.modules["tensorflow"] = sys.modules["keras"] = None
        import numpy as np, pandas as pd, pyarrow as pa
        import inputfns as ifn

        os.chdir(sys.argv[1])
        frame = pd.read_parquet("t.parquet")
        frame.to_csv("t.csv", index=False)
        frame.to_json("t.jsonl", orient="records", lines=True)

        def examples():
            yield from frame.to_dict("records")

        def ids(fn):
            return [batch["id"].tolist() for batch in fn.as_numpy_iterator()]

        for fn in (
            ifn.parquet_input_fn("t.parquet"), ifn.csv_input_fn("t.csv"),
            ifn.json_input_fn("t.jsonl"), ifn.arrow_input_fn(pa.table(frame)),
            ifn.shards_input_fn([frame]), ifn.pandas_input_fn(frame, shuffle=False),
            ifn.numpy_input_fn({"id": np.arange(50)}, shuffle=False),
            ifn.generator_input_fn(examples, shuffle=False),
        ):
            assert fn.head(2)["id"].tolist() == [0, 1]
            assert fn.describe().columns[0].dtype == "int64"
            assert ifn.column_stats(fn)["id"].max == ifn.column_stats(fn, steps=1)["id"].max == 49
            fn = fn.replace(shuffle=True, batch_size=4, memory_budget=200)
            first, second = (ids(fn.replace(shard=(index, 2))) for index in range(2))
            assert len(first) == len(second)
            assert sorted(sum(first + second, [])) == list(range(50))
            assert ids(fn.replace(shard=(1, 2), start_step=3)) == second[3:]
        assert ids(ifn.reader_input_fn(iter([frame]).__next__)) == [list(range(50))]
        left_open = ifn.parquet_input_fn("t.parquet", num_epochs=None).as_numpy_iterator()
        next(left_open)
    """
    result = run_python(program, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
