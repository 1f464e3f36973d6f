import json
import pickle
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.pipeline.columns import decode, encoding
from inputfns.store import budget
from tests.helpers import batches, run_python, write

TEXTS = st.sampled_from(["", "a", "a\0", "b", "é", "a" * 8, "a" * 9, "long " * 9, None])
INTEGERS = st.sampled_from([0, 1, -1, 7, 2**63 - 1, -(2**63), None])


def delivered(fn, name):
    return [np.asarray(cell).tolist() for batch in fn.as_numpy_iterator() for cell in batch[name]]


@settings(max_examples=40)
@given(st.data(), st.booleans(), st.integers(1, 3), st.sampled_from([None, 2]), st.booleans())
def test_counts_and_ids_are_those_of_plain_python(data, is_text, min_count, max_size, spills):
    values, kind = (TEXTS, pa.string()) if is_text else (INTEGERS, pa.int64())
    rows = data.draw(
        st.lists(st.tuples(values, st.none() | st.lists(values, max_size=3)), min_size=1)
    )
    one, many = zip(*rows, strict=True)
    table = pa.table({"one": pa.array(one, kind), "many": pa.array(many, pa.list_(kind))})
    least = mock.patch.object(budget, "LEAST_BYTES", 1)
    with tempfile.TemporaryDirectory() as folder, least:
        fn = ifn.parquet_input_fn(write(Path(folder, "t"), table, 4), batch_size=3)
        counted = fn.replace(memory_budget=1) if spills else fn
        found = ifn.vocabularies(counted, ["one", "many"], min_count=min_count, max_size=max_size)
        ids = {}
        for name, flat in ("one", one), ("many", [v for each in many for v in each or ()]):
            counts = Counter(value for value in flat if value is not None)
            kept = sorted(
                (v for v in counts if counts[v] >= min_count), key=lambda v: (-counts[v], v)
            )
            kept = kept[:max_size]
            assert (found[name].values.tolist(), len(found[name])) == (kept, len(kept) + 1)
            assert found[name].counts.tolist() == [counts[value] for value in kept]
            ids[name] = {value: number for number, value in enumerate(kept, 1)}
        fn = fn.replace(encode=found)
        assert delivered(fn, "one") == [ids["one"].get(value, 0) for value in one]
        assert delivered(fn, "many") == [[ids["many"].get(v, 0) for v in row or ()] for row in many]
        present = [value for value in one if value is not None]
        looked_up = found["one"].lookup(tf.constant(present, tf.string if is_text else tf.int64))
        assert looked_up.numpy().tolist() == [ids["one"].get(value, 0) for value in present]


def test_a_dictionary_is_looked_up_once_and_no_string_is_delivered(tmp_path):
    path = write(tmp_path / "t", {"s": [f"w{i % 50}" for i in range(400_000)]}, 200_000)
    words = ifn.Vocabulary([f"w{i}" for i in range(50)])
    fn = ifn.parquet_input_fn(path, encode={"s": words}, batch_size=9999, memory_budget=2 << 20)
    with mock.patch.object(decode, "ids_of", wraps=encoding.ids_of) as lookups:
        assert delivered(fn, "s") == [i % 50 + 1 for i in range(400_000)]
    assert [len(call.args[1]) for call in lookups.call_args_list] == [50, 50]
    assert fn.element_spec == {"s": tf.TensorSpec([None], tf.int64)}


def test_texts_with_one_hash_are_told_apart():
    def poor_hash(values, seed=0):
        return np.array([len(v) * bool(seed) for v in values.to_pylist()], np.uint64)

    fn = ifn.arrow_input_fn(pa.table({"s": ["a", "b", "cc"]}))
    with mock.patch.object(encoding, "hash_values", poor_hash):
        assert delivered(fn.replace(encode={"s": ifn.Vocabulary(["cc", "a"])}), "s") == [2, 0, 1]


def test_a_fill_and_a_cast_come_first_and_a_transform_gets_ids():
    fn = ifn.arrow_input_fn(
        pa.table({"n": [None, 7, None]}), nulls={"n": "?"}, dtypes={"n": "string"}
    )
    words = ifn.vocabularies(fn, "n")
    assert words["n"].values.tolist() == ["?", "7"]
    fn = fn.replace(encode=words).map(lambda columns: {"n": 10 * columns["n"]})
    assert delivered(fn, "n") == [10, 20, 10]
    assert ifn.vocabularies(fn, "n") == words


def test_a_column_that_a_map_adds_is_counted_and_encoded_there():
    def tokenize(columns):
        return {"tokens": [text.split() for text in columns["text"]]}

    fn = ifn.arrow_input_fn(pa.table({"text": ["b a", "b", "c b a"]})).map(tokenize)
    fn = fn.replace(encode=ifn.vocabularies(fn, ["tokens"], min_count=2))
    fn = fn.map(lambda columns: columns | {"sum": [ids.sum() for ids in columns["tokens"]]})
    assert batches(fn()) == [{"tokens": [[1, 2], [1], [0, 1, 2]], "sum": [3, 1, 3]}]


@pytest.mark.parametrize("values", [["b", "a"], [b"\xff", b"a"], [5, -2], []])
def test_a_vocabulary_is_saved_loaded_and_pickled_whole(tmp_path, values):
    made = [ifn.Vocabulary(values), ifn.Vocabulary(pd.Series(values, dtype=object))]
    if values:
        made += ifn.vocabularies(
            ifn.arrow_input_fn(pa.table({"v": values[:1] + values})), "v"
        ).values()
    for each in made:
        each.save(tmp_path / "new" / "v.parquet")
        each.lookup(tf.constant(values))
        for copy in (
            ifn.Vocabulary.load(tmp_path / "new" / "v.parquet"),
            pickle.loads(pickle.dumps(each)),
        ):
            assert copy == made[0] and copy.values.tolist() == values
            assert np.array_equal(copy.counts, each.counts)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["v.parquet"]


def test_version_1_opens_and_other_files_are_refused(tmp_path):
    def stored(version):
        table = pa.table({"value": pa.array(["a"], pa.large_utf8()), "count": [3]})
        metadata = version and {"inputfns.vocabulary": json.dumps({"version": version})}
        pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "v")
        return ifn.Vocabulary.load(tmp_path / "v")

    assert stored(1) == ifn.Vocabulary(["a"])
    for version, message in (3, "newer inputfns"), (None, "not a saved Vocabulary"):
        with pytest.raises(ifn.InputError, match=message):
            stored(version)
    (tmp_path / "v").write_text("a\nb\n")
    with pytest.raises(ifn.InputError, match="damaged"):
        ifn.Vocabulary.load(tmp_path / "v")
    with pytest.raises(ifn.InputError, match="cannot write"):
        ifn.Vocabulary([1]).save(tmp_path / "v" / "inside a file")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b", "a"], "repeats 'a'"),
        (["a", None], "null"),
        ([0.5], "only integers"),
        ({"a", "b"}, "fixed order"),
        ("words.parquet", "Vocabulary.load"),
        (np.array([2**63], np.uint64), "does not fit int64"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.Vocabulary(values)


def test_an_unknown_column_or_one_of_floats_is_refused():
    fn = ifn.arrow_input_fn(pa.table({"shop": [1.0]}))
    with pytest.raises(ifn.InputError, match="Did you mean 'shop'"):
        ifn.vocabularies(fn, ["shops"])
    with pytest.raises(ifn.InputError, match=r"dtypes=\{'shop': 'int64'\}"):
        ifn.vocabularies(fn, ["shop"])
    assert len(ifn.vocabularies(fn.replace(dtypes={"shop": "int64"}), ["shop"])["shop"]) == 2


def test_lookup_keeps_the_form_of_a_tensor_and_refuses_another_type():
    lookup, ragged = ifn.Vocabulary(["a", "b"]).lookup, tf.ragged.constant([["b", "c"], []])
    assert lookup(ragged).to_list() == tf.function(lookup)(ragged).to_list() == [[2, 0], []]
    assert lookup(ragged.to_sparse()).values.numpy().tolist() == [2, 0]
    assert lookup([["a"], ["b"]]).numpy().tolist() == [[1], [2]]
    with pytest.raises(ifn.InputError, match="holds text, but the tensor is int32"):
        lookup([1])


SERVE = """
    import json, sys
    sys.modules["inputfns"] = None
    import tensorflow as tf

    request = {"city": tf.constant(["b", "new", "a"]), "x": tf.constant([1.0, 4.0, 0.1])}
    for folder in sys.argv[1:]:
        served = tf.saved_model.load(folder)
        answer = served.signatures["serving_default"](**request)
        print("ANSWER", json.dumps({key: each.numpy().tolist() for key, each in answer.items()}))
"""


@pytest.mark.slow
def test_exports_give_the_inputs_values_in_a_process_without_inputfns(tmp_path):
    table = pa.table({"city": ["b", "new", "a"], "x": np.float32([1, 4, 0.1])})
    fn = ifn.arrow_input_fn(table, encode={"city": (cities := ifn.Vocabulary(["a", "b"]))})
    fn = fn.map(scale := ifn.standardize(ifn.column_stats(fn)))
    [expected] = batches(fn())
    assert expected["city"] == [2, 0, 1]

    def prepared(raw):
        return scale({"city": cities.lookup(raw["city"]), "x": raw["x"]})

    def model_fn(features, mode):
        step = tf.compat.v1.train.get_global_step()
        return ifn.EstimatorSpec(mode, features, tf.constant(0.0), step.assign_add(1))

    def receiver():
        kinds = {"city": tf.string, "x": tf.float32}
        raw = {name: tf.compat.v1.placeholder(kind, [None]) for name, kind in kinds.items()}
        return ifn.export.ServingInputReceiver(prepared(raw), raw)

    estimator = ifn.Estimator(model_fn, tmp_path / "run").train(fn, steps=1)
    folders = [estimator.export_saved_model(tmp_path / "estimator", receiver).decode()]
    kinds = {"city": "string", "x": "float32"}
    raw = {name: tf.keras.Input((), dtype=kind, name=name) for name, kind in kinds.items()}
    model = tf.keras.Model(raw, prepared(raw))
    model.export(f"{tmp_path}/keras")
    folders.append(tmp_path / "keras")
    done = run_python(SERVE, *folders)
    answers = [line[7:] for line in done.stdout.splitlines() if line.startswith("ANSWER")]
    assert list(map(json.loads, answers)) == [expected] * len(folders), done.stderr


def test_ids_run_through_the_reserved_the_null_the_buckets_and_the_values():
    fn = ifn.arrow_input_fn(pa.table({"c": ["a", "a", "b", "<pad>", None, "rare"]}))
    words = ifn.vocabularies(fn, ["c"], max_size=2, hash_buckets=3, reserved=["<pad>"])
    assert (len(words["c"]), words["c"].values.tolist()) == (7, ["a", "b"])
    *known, unknown = next(fn.encode(words).as_numpy_iterator())["c"]
    assert known == [5, 5, 6, 0, 1]
    assert unknown in (2, 3, 4)


@settings(max_examples=25)
@given(
    values=st.lists(st.text(max_size=20), min_size=1)
    | st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1),
    buckets=st.integers(0, 1000),
    reserved=st.sampled_from([(), ("<pad>",), (-7, "<s>")]),
)
def test_lookup_gives_the_ids_of_encode_with_buckets_too(values, buckets, reserved):
    known = [each for each in dict.fromkeys(values[::2]) if each not in reserved]
    words = ifn.Vocabulary(known, hash_buckets=buckets, reserved=reserved)
    values = values + [each for each in reserved if type(each) is type(values[0])]
    fn = ifn.arrow_input_fn(pa.table({"c": values}), batch_size=len(values)).encode({"c": words})
    ids = next(fn.as_numpy_iterator())["c"]
    tensor = tf.constant(values, tf.string if isinstance(values[0], str) else tf.int64)
    assert words.lookup(tensor).numpy().tolist() == ids.tolist()
    assert 0 <= ids.min() <= ids.max() < len(words)


def test_version_2_keeps_its_ids_and_its_hash(tmp_path):
    record = {"version": 2, "hash_buckets": 1000, "reserved": ["<pad>"]}
    table = pa.table(
        {"value": ["a"], "count": [3]}, metadata={"inputfns.vocabulary": json.dumps(record)}
    )
    pq.write_table(table, tmp_path / "v")
    words = ifn.Vocabulary.load(tmp_path / "v")
    assert words.lookup(["<pad>", "a", "new", "a text of many bytes"]).numpy().tolist() == [
        0,
        1002,
        527,
        271,
    ]
    words.save(tmp_path / "again")
    assert ifn.Vocabulary.load(tmp_path / "again") == words != ifn.Vocabulary(["a"])


def test_extend_keeps_every_id_and_appends_up_to_max_size():
    def counted(values, **arguments):
        return ifn.vocabularies(ifn.arrow_input_fn(pa.table({"c": values})), ["c"], **arguments)

    first = counted(["b", "b", "a"], reserved=["<pad>"])
    later = counted(["d", "d", "d", "c", "c", "e", "a"], extend=first, max_size=4)["c"]
    assert (later.values.tolist(), later.reserved) == (["b", "a", "d", "c"], ("<pad>",))
    assert counted(["z"], extend=first, max_size=1)["c"] == first["c"]
    with pytest.raises(ifn.InputError, match="would move the ids"):
        counted(["z"], extend=first, hash_buckets=2)
