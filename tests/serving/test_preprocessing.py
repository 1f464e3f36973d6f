"""`preprocessing()` gives the features that the input gives."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import batches, refused

WORDS = ifn.Vocabulary(["b", "a"])


def input_of(options=None, **columns):
    return ifn.arrow_input_fn(pa.table(columns), **options or {})


def plain(features):
    def as_lists(tensor):
        tensor = tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor
        return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()

    return tf.nest.map_structure(as_lists, features)


def test_it_asks_only_for_what_the_features_need():
    fn = input_of(x=[1.0, 2], n=[3, 4], y=[0, 1], w=[1, 2], flag=[True, True], item=["a", "b"])
    fn = fn.join(pd.DataFrame({"item": ["a", "b"], "bonus": [1, 2]}), on="item")
    fn = fn.filter(lambda c: c["flag"])
    fn = fn.map(lambda c: {"sum": c["x"] * 2, "y": c["y"] + c["bonus"] + c["n"], "w": c["w"]})
    preprocessing = fn.replace(label="y", weight="w").split([0.5, 0.5])[0].preprocessing()
    assert preprocessing.spec == {"x": tf.TensorSpec([None], tf.float64)}
    assert plain(preprocessing({"x": [4], "other": [1]})) == {"sum": [8.0]}


def test_fills_and_casts():
    dtypes = {"x": "float32", "n": "int8", "text": "int32", "code": "string"}
    options = {"dtypes": dtypes, "nulls": {"x": 0.1, "n": -1}}
    preprocessing = input_of(options, x=[1.5], n=[2.0], text=["3"], code=[4]).preprocessing()
    raw = {"x": [np.nan, 1], "n": [np.nan, 5], "text": ["7", "8"], "code": [9, 10]}
    expected = {"x": [np.float32(0.1), 1], "n": [-1, 5], "text": [7, 8], "code": [b"9", b"10"]}
    assert plain(preprocessing(raw)) == expected
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'n.*no int8"):
        preprocessing(raw | {"n": [0.5, 1]})


@pytest.mark.parametrize(
    "form", ["ragged", "padded", "sparse", ifn.Padded(2), ifn.Padded(2, 9, keep="last")], ids=str
)
def test_every_form_of_lists(form):
    lists = [["a", "b", "new"], [], ["b"]]
    fn = input_of(c=lists).encode({"c": WORDS}).replace(ragged=form)
    assert plain(fn.preprocessing()({"c": lists})) == plain(next(iter(fn())))


@settings(max_examples=30)
@given(
    time=st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)),
    minutes=st.sampled_from([None, 0, 330, -480]),
    unit=st.sampled_from(["D", "h", "s", "ms", "us", "ns"]),
)
def test_times_come_as_numbers_or_as_iso_text(time, minutes, unit):
    if minutes is not None:
        time = time.replace(tzinfo=datetime.timezone(datetime.timedelta(minutes=minutes)))
    fn = input_of({"dtypes": {"t": f"datetime64[{unit}]"}}, t=[time])
    [expected], preprocessing = batches(fn()), fn.preprocessing()
    for given_as in expected["t"], [time.isoformat()], [str(time).replace("+00:00", "Z")]:
        assert plain(preprocessing({"t": given_as})) == expected


@pytest.mark.parametrize(
    "text", ["2023-02-29", "31/05/2024", "2024-05-31T24:00", "2024-05-31T09:30-25:00"]
)
def test_a_bad_time_fails_the_request(text):
    preprocessing = input_of(t=[datetime.date(2024, 2, 29)]).preprocessing()
    assert plain(preprocessing({"t": ["2024-02-29"]})) == {"t": [19782 * 86400 * 10**6]}
    with pytest.raises(tf.errors.InvalidArgumentError, match=text):
        preprocessing({"t": [text]})


def test_a_key_that_a_join_lacks_gets_its_fills_or_fails():
    table = pa.table({"shop": [1, 1], "item": ["a", "b"], "p": [1.5, 2.5], "tags": [["x"], []]})
    fn, raw = input_of(shop=[1], item=["a"]), {"shop": [1, 1, 2], "item": ["b", "a", "a"]}
    filled = fn.join(table, ["shop", "item"], missing={"p": 0, "tags": ""}).preprocessing()(raw)
    assert plain(filled)["p"] == [2.5, 1.5, 0]
    assert plain(filled)["tags"] == [[], [b"x"], []]
    for missing in "error", "drop":
        with pytest.raises(tf.errors.InvalidArgumentError, match="no row for"):
            fn.join(table, ["shop", "item"], missing=missing).preprocessing()(raw)


@pytest.mark.parametrize("min_length", [None, 1])
def test_a_request_for_windows_is_one_window(min_length):
    raw = input_of(user=["a"] * 3, t=[1, 2, 3], x=[1.0, 2, 4], c=["a", "b", "z"])
    cut = {"by": "user", "order_by": "t", "min_length": min_length}
    fn = raw.map(lambda c: c | {"x": c["x"] * 2}).encode({"c": WORDS}).windows(2, **cut)
    request = next(iter(raw.windows(2, **cut)()))
    assert plain(fn.preprocessing()(request)) == plain(next(iter(fn())))


def logarithm(columns):
    return {"x": np.log1p(columns["x"])}


@pytest.mark.parametrize(
    ("function", "twin", "message"),
    [
        (logarithm, None, r"map\(logarithm\).* fails on tensors"),
        (logarithm, lambda c: {"x": tf.math.log(c["x"])}, r"twin that gives .* column 'x'"),
        (logarithm, lambda c: {"z": c["x"]}, "lacks 'x'"),
        (logarithm, lambda c: {"x": tf.numpy_function(np.log1p, [c["x"]], tf.float64)}, "Python"),
        (lambda c, rng: c, None, "draws from rng"),
        (lambda c: {"x": c["x"] - c["x"][0]}, None, "column 'x'"),
        (lambda c: {"z": c["x"]}, False, "features need its 'z'"),
    ],
)
def test_a_map_that_cannot_be_served_is_named(function, twin, message):
    with refused("serving=") as caught:
        input_of(x=[1.0, 2, 3]).map(function, serving=twin).preprocessing()
    assert caught.match(message)


def test_a_twin_is_tried_on_unknown_values_and_on_nulls():
    fn = input_of(c=["a", "b"] * 50 + [None])

    def is_a(columns):
        return {"is_a": np.array([each == "a" for each in columns["c"]])}

    for wrong in "^b$", "^(b|an .*)$":
        with refused("serving="):
            twin = lambda c, wrong=wrong: {"is_a": ~tf.strings.regex_full_match(c["c"], wrong)}  # noqa: E731
            fn.map(is_a, serving=twin).preprocessing()
    assert fn.map(is_a, serving=lambda c: {"is_a": c["c"] == "a"}).preprocessing().spec


def test_a_twin_a_training_map_and_a_mix():
    fn = input_of(x=[1.0, 2]).map(lambda c, rng: {"x": c["x"] + rng.random()}, serving=False)
    fn = fn.map(logarithm, serving=lambda c: {"x": tf.math.log1p(c["x"])})
    mixed = ifn.mix([fn, input_of(x=[5.0])], [1, 1])
    assert plain(mixed.preprocessing()({"x": [0]})) == {"x": [0]}


def test_a_flat_map_is_served_only_from_its_rows_on():
    def words(columns):
        return {"word": [word for line in columns["line"] for word in line.split()]}

    with refused("serving=False"):
        input_of(line=["a b"]).flat_map(words).preprocessing()
    fn = input_of(line=["a b"]).flat_map(words, serving=False).encode({"word": WORDS})
    assert plain(fn.preprocessing()({"word": ["a"]})) == {"word": [2]}


def test_it_takes_keras_inputs_structs_and_data_frames():
    fn = input_of(c=["a"], user=[{"age": 3.0}]).encode({"c": WORDS})
    preprocessing, keras = fn.preprocessing(), tf.keras
    assert plain(preprocessing({"c": ["b"], "user": {"age": [1]}}))["user"] == {"age": [1]}
    assert plain(preprocessing(pd.DataFrame({"c": ["b"], "user.age": [1]})))["c"] == [1]
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)
        for name, spec in preprocessing.spec.items()
    }
    model = keras.Model(inputs, preprocessing(inputs)["c"])
    raw = {"c": tf.constant(["a"]), "user.age": tf.constant([1.0], tf.float64)}
    assert model(raw).numpy().tolist() == [2]
    for bad, message in (
        ({"c": ["a"]}, "lacks 'user.age'"),
        (raw | {"c": [1]}, "'c' .*does not fit"),
    ):
        with pytest.raises(ifn.InputError, match=message):
            preprocessing(bad)


def test_standardize_has_an_inverse():
    fn = input_of(x=[10.0, 20, 60])
    scale = ifn.standardize(ifn.column_stats(fn))
    scaled = fn.map(scale).preprocessing()({"x": [10.0, 35.0]})
    for each in scaled, {"x": scaled["x"].numpy()[None]}:
        assert np.allclose(scale.inverse(each)["x"], [10, 35])
    with refused("'x': predictions"):
        scale.inverse(scaled["x"])


def test_text_that_is_no_truth_value_fails_the_request():
    preprocessing = input_of({"dtypes": {"b": "bool"}}, b=["true", "0"]).preprocessing()
    assert plain(preprocessing({"b": ["TRUE", "false"]})) == {"b": [True, False]}
    with pytest.raises(tf.errors.InvalidArgumentError, match="'b' holds a value that is no bool"):
        preprocessing({"b": ["yes"]})
