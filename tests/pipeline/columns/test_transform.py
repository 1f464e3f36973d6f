import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.pipeline.steps.chunks import SAMPLE_ROWS
from tests.helpers import batches, rows, write
from tests.tables import pipeline_of, read


def test_it_may_make_the_label_and_other_shapes(tmp_path):
    def prepare(columns):
        x, words = columns["x"], [text.split() for text in columns["text"]]
        return {"pair": np.stack([x, -x], 1).astype("float32"), "words": words, "y": x > 1}

    path = write(tmp_path / "t.parquet", {"x": [1, 2], "text": ["a b", "c"]})
    fn = ifn.parquet_input_fn(path, label="y", transform=prepare)
    features = {"pair": [[1, -1], [2, -2]], "words": [[b"a", b"b"], [b"c"]]}
    assert batches(fn()) == [(features, [False, True])]
    assert fn.element_spec[0]["pair"] == tf.TensorSpec([None, 2], tf.float32)


def test_changing_the_input_in_place_changes_no_data():
    def double(columns):
        columns["x"] *= 2
        for cell in columns["v"]:
            cell += 1
        return columns

    frame = pd.DataFrame({"x": [1, 2], "v": [[1], [2, 3]]})
    fn = ifn.pandas_input_fn(frame, batch_size=1, num_epochs=20, shuffle=False, transform=double)
    assert rows(fn) == {"x": [2, 4] * 20, "v": [[2], [3, 4]] * 20}
    assert frame.to_dict("list") == {"x": [1, 2], "v": [[1], [2, 3]]}


def test_a_result_that_is_filled_again_keeps_its_values():
    buffer = np.zeros(1000, np.int64)

    def refill(columns):
        buffer[: len(columns["x"])] = columns["x"]
        return {"x": buffer[: len(columns["x"])]}

    frame = pd.DataFrame({"x": range(300)})
    fn = ifn.pandas_input_fn(frame, batch_size=2, shuffle=False, transform=refill)
    assert rows(fn) == {"x": list(range(300))}


def test_it_sees_values_after_nulls_and_dtypes_and_may_return_a_frame():
    def describe(columns):
        return pd.DataFrame(columns).assign(kind=columns["x"].dtype.name)

    found = read({"x": [1, None]}, nulls={"x": 9}, dtypes={"x": "int8"}, transform=describe)
    assert found == {"x": [1, 9], "kind": [b"int8", b"int8"]}


def test_lists_that_are_empty_for_a_long_while():
    tags = [[]] * 40 + [[[b"a"]]] + [[]] * 200
    assert read({"tags": pa.array(tags)}, batch_size=1, transform=dict) == {"tags": tags}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda c: {"x": c["x"][1:]}, "given 3 rows and returned {'x': 2}"),
        (lambda c: None, "must return a dict"),
        (lambda c: {"x": 1.0}, "single value"),
        (lambda c: next(iter(())), "StopIteration"),
    ],
)
def test_a_bad_result_fails_at_once(transform, message):
    with pytest.raises(ifn.InputError, match=message):
        pipeline_of({"x": [1, 2, 3]}, transform=transform)


def test_a_null_in_the_result_is_refused_at_the_end():
    with pytest.raises(ifn.InputError, match="column 'y', which a step adds, is null"):
        read({"x": [1, 2, 3]}, transform=lambda c: {"y": [1, None, 2]})


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (lambda x: {"x": x[:-1]}, "must keep every row"),
        (lambda x: {"x": x[:, None]}, r"shape \(None,\), and now numbers of shape \(None, 1\)"),
        (lambda x: {"x": x.astype(str)}, "and now text"),
        (lambda x: {"x": x, "z": x}, "'z', transform first returned nothing"),
        (lambda x: {"x": x / 2}, r"(?s)holds 0.5.*same type each time"),
    ],
)
def test_a_result_that_changes_later(later, message):
    def transform(columns):
        return columns if len(columns["x"]) == SAMPLE_ROWS else later(columns["x"])

    pipeline = {"x": np.arange(100)}
    with pytest.raises(ifn.InputError, match=message):
        read(pipeline, transform=transform)


def test_lists_that_begin_empty_get_advice_that_works():
    data = {"x": np.arange(20)}
    with pytest.raises(ifn.InputError, match=r"np\.array\(\[\], 'int64'\)"):
        read(data, transform=lambda given: {"l": [[x] * (x > 18) for x in given["x"].tolist()]})

    def typed(given):
        return {"l": [np.array([x] * (x > 18), "int64") for x in given["x"].tolist()]}

    assert read(data, transform=typed)["l"] == [[]] * 19 + [[19]]
