"""An export gives the offline predictions for every row, through each of its signatures."""

import json
import os
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import refused, run_python, serialized
from tests.serving.served_models import Summing, awkward_table, offline, summing_estimator

ITEMS = pd.DataFrame({"item": [4, 2, 0, 1], "size": [0.5, 1.5, 2.5, 3.5], "brand": list("xyxz")})
FILLS = {"Unit price": -1.0, "count": 7, "day": "2020-01-01"}


def lowered(columns):
    return columns | {"word": [word and word.lower() for word in columns["word"]]}


def doubled(columns):
    return columns | {"double": columns["count"] * 2}


def joined(fn):
    fn = fn.join(ITEMS, on="item", missing={"size": 0})
    return fn.encode({"brand": ifn.Vocabulary(["x", "y"])})


STEPS = {
    "traced": lambda fn: fn.map(doubled),
    "twin": lambda fn: fn.map(lowered, serving=lambda c: c | {"word": tf.strings.lower(c["word"])}),
    "join": joined,
    "standardize": lambda fn: fn.map(
        ifn.standardize(ifn.column_stats(fn), ["Unit price", "count"])
    ),
    "filter": lambda fn: fn.filter(lambda c: c["item"] >= 0),
    "cache": lambda fn: fn.cache(),
}


def chain(steps, buckets=3, ragged=None):
    fn = ifn.arrow_input_fn(
        awkward_table(), label="id", nulls=FILLS, dtypes={"day": "D", "Unit price": "float32"}
    )
    for name in steps:
        fn = STEPS[name](fn)
    words = ifn.vocabularies(fn, ["word", "tags"], max_size=3, hash_buckets=buckets, reserved=["-"])
    return fn.encode(words).replace(ragged=ragged or ifn.Padded(3, keep="last"))


def examples_of(table, times=lambda day: (day - day.replace(1970, 1, 1)).days):
    rows = ({k: v for k, v in row.items() if v not in (None, [])} for row in table.to_pylist())
    return [serialized({k: times(v) if k == "day" else v for k, v in row.items()}) for row in rows]


def plain_request(table):
    """Return the rows whose only nulls are floats, and the request for them."""
    frame = table.to_pandas().dropna(subset=["count", "word", "day"])
    request = {name: frame[name].tolist() for name in ("word", "item")}
    request["Unit_price"] = frame["Unit price"].tolist()
    request["count"] = frame["count"].astype(int).tolist()
    request["day"] = pd.to_datetime(frame["day"]).to_numpy("datetime64[D]").astype(int).tolist()
    request["tags"] = [[*tags, *[""] * (4 - len(tags))] for tags in frame["tags"]]
    request["tags_lengths"] = frame["tags"].map(len).tolist()
    return frame.index.tolist(), request


CLIENT = """
    import json, sys
    sys.modules["inputfns"] = None
    import tensorflow as tf

    signatures, answers = tf.saved_model.load(sys.argv[1]).signatures, {}
    for name, request in json.loads(sys.argv[2]).items():
        specs = signatures[name].structured_input_signature[1]
        if "examples" in request:
            request["examples"] = list(map(bytes.fromhex, request["examples"]))
        tensors = {key: tf.constant(request[key], spec.dtype) for key, spec in specs.items()}
        answers[name] = signatures[name](**tensors)["prediction"].numpy().tolist()
    print(json.dumps(answers))
"""


@pytest.mark.parametrize("kind", ["keras", pytest.param("estimator", marks=pytest.mark.slow)])
def test_it_answers_in_a_process_without_inputfns(tmp_path, kind):
    fn, table = chain(STEPS), awkward_table()
    model = Summing() if kind == "keras" else summing_estimator(tmp_path / "model")
    folder = fn.preprocessing().export(model, tmp_path / "served")
    rows, request = plain_request(table)
    requests = {
        "serving_default": request,
        "iso_times": request | {"day": [str(table["day"][row]) for row in rows]},
        "examples": {"examples": [each.hex() for each in examples_of(table)]},
        "examples_iso_times": {"examples": [each.hex() for each in examples_of(table, str)]},
    }
    result = run_python(CLIENT, folder, json.dumps(requests))
    assert result.returncode == 0, result.stderr
    expected = offline(fn)
    for name, answer in json.loads(result.stdout).items():
        assert np.allclose(answer, expected if "examples" in name else expected[rows], atol=1e-5)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    steps=st.lists(st.sampled_from(list(STEPS)), unique=True),
    buckets=st.sampled_from([0, 5]),
    ragged=st.sampled_from(["ragged", "padded", "sparse", ifn.Padded(2), ifn.Padded(6, 2, "last")]),
)
def test_a_random_chain_is_served_as_it_was_read(steps, buckets, ragged):
    fn, table = chain(steps, buckets, ragged), awkward_table()
    expected, (rows, request) = offline(fn), plain_request(table)
    with tempfile.TemporaryDirectory() as base:
        folder = fn.preprocessing().export(Summing(), base)
        loaded = tf.saved_model.load(folder)
        assert np.allclose(
            ifn.predict(folder, ifn.arrow_input_fn(table))["prediction"], expected, atol=1e-5
        )
    answer = loaded.signatures["examples"](examples=tf.constant(examples_of(table)))
    assert np.allclose(answer["prediction"], expected, atol=1e-5)
    signature = loaded.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    answer = signature(
        **{key: tf.constant(request[key], spec.dtype) for key, spec in specs.items()}
    )
    assert np.allclose(answer["prediction"], expected[rows], atol=1e-5)


def test_an_exporter_takes_the_receiver_fn(tmp_path):
    fn, (rows, request) = chain(["join"]), plain_request(awkward_table())
    receiver_fn = fn.preprocessing().serving_input_receiver_fn
    folder = summing_estimator(tmp_path / "model").export_saved_model(tmp_path / "out", receiver_fn)
    loaded = tf.saved_model.load(folder)
    signature = loaded.signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    answer = signature(**{key: tf.constant(request[key], specs[key].dtype) for key in specs})
    assert np.allclose(answer["output"], offline(fn)[rows], atol=1e-5)
    plain = ifn.arrow_input_fn(awkward_table(), columns=["tags", "item"])
    receiver_fn = plain.preprocessing().serving_input_receiver_fn
    folder = summing_estimator(tmp_path / "other").export_saved_model(tmp_path / "out", receiver_fn)
    assert np.allclose(ifn.predict(folder, plain)["output"], offline(plain))


def test_lists_within_windows_and_a_null_without_a_fill(tmp_path):
    raw = ifn.arrow_input_fn(pa.table({"n": [1, 2, 3], "tags": [[1], [], [2, 3]]}))
    for min_length in None, 1:
        fn = raw.map(lambda c: c | {"n": c["n"] * 2}).windows(2, min_length=min_length)
        fn = fn.replace(batch_size=1)
        folder = fn.preprocessing().export(Summing(), tmp_path)
        assert np.allclose(ifn.predict(folder, fn)["prediction"], offline(fn))
    folder = raw.preprocessing().export(Summing(), tmp_path)
    with refused("nulls=") as caught:
        ifn.predict(tmp_path, ifn.arrow_input_fn(pa.table({"n": [1, None], "tags": [[1], None]})))
    assert "row 1 of" in caught.value.problem
    assert "'n" in caught.value.problem


def test_a_model_with_tables_of_its_own_and_named_outputs(tmp_path):
    keras = tf.keras
    word = keras.Input((), dtype="string", name="word")
    ids = keras.layers.StringLookup(vocabulary=["a", "b"])(word)
    fn = ifn.arrow_input_fn(pa.table({"word": ["b", "c"]}))
    folder = fn.preprocessing().export(keras.Model({"word": word}, {"id": ids}), tmp_path)
    assert ifn.predict(folder, fn)["id"].tolist() == [2, 0]


@pytest.mark.slow
def test_tables_of_millions_stay_out_of_the_graph(tmp_path):
    keys = pa.array(np.arange(5_000_000)).cast(pa.string())
    table = pa.table({"key": keys, "value": np.arange(5_000_000)})
    fn = ifn.arrow_input_fn(pa.table({"key": ["4999999", "17"]})).join(table, on="key")
    fn = fn.encode({"key": ifn.Vocabulary(keys)})
    folder = fn.preprocessing().export(Summing(), tmp_path)
    assert os.path.getsize(f"{folder}/saved_model.pb") < 1_000_000
    assert np.allclose(ifn.predict(folder, fn)["prediction"], offline(fn))


def test_any_column_gets_a_name_that_a_signature_takes(tmp_path):
    names = {"class": "class_", "a b": "a_b", "C_D": "C_D", "1st": "x1st", "é": "ue9"}
    fn = ifn.arrow_input_fn(pa.table({name: [at] for at, name in enumerate(names)}))
    folder = fn.preprocessing().export(Summing(), tmp_path)
    specs = tf.saved_model.load(folder).signatures["serving_default"].structured_input_signature[1]
    assert set(specs) == set(names.values())
    assert np.allclose(ifn.predict(folder, fn)["prediction"], offline(fn))
