"""Records of many strings give the same batches, whether parsed before the shuffle or after."""

from unittest import mock

import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.tensors.late_parsing import LateParsing
from tests.helpers import batches, serialized, write_examples

io = tf.io
FEATURES = {
    "id": io.FixedLenFeature([], tf.int64),
    **{name: io.FixedLenFeature([], tf.string) for name in "abc"},
    "word": io.FixedLenFeature([], tf.string, default_value="none"),
    "grid": io.FixedLenFeature([2, 1], tf.float32, default_value=[1.5, 2]),
    "pair": io.FixedLenFeature([2], tf.string),
    "tags": io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
    "seen": io.RaggedFeature(tf.int64, "clicks"),
}


def example(row):
    optional = {"word": "w" * (row % 4), "grid": [row / 2, 1.0], "tags": ["t"] * (row % 3 + 1)}
    texts = {name: f"{name}{row}\0" for name in "abc"} | {"pair": ["p", f"{row:0200}"]}
    return {"id": row, "clicks": list(range(row % 5))} | texts | (optional if row % 2 else {})


def written(folder, changes):
    for name, rows in {"a": range(170), "b": range(170, 301)}.items():
        records = [example(row) | changes.get(row, {}) for row in rows]
        write_examples(
            folder / name, [{k: v for k, v in r.items() if v is not None} for r in records]
        )
    return folder


def parsed_early(fn):
    with mock.patch.object(LateParsing, "of", return_value=None):
        return fn()


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {
            "shuffle": st.booleans(),
            "memory_budget": st.sampled_from([100_000, 1 << 28]),
            "remainder": st.sampled_from(["pad", "keep", "carry"]),
            "shard": st.sampled_from([(0, 1), (1, 2)]),
            "start_step": st.integers(0, 3),
            "label": st.sampled_from([None, "id"]),
        }
    )
)
def test_the_batches_are_the_same(tmp_path_factory, options):
    folder = written(tmp_path_factory.mktemp("data"), {})
    fn = ifn.tfrecord_input_fn(folder, FEATURES, batch_size=32, num_epochs=2, **options)
    with mock.patch.object(LateParsing, "_columns", side_effect=AssertionError):
        late, early = fn(), parsed_early(fn)
        assert LateParsing.of(fn._pipeline)
        assert late.element_spec == early.element_spec
        assert batches(late) == batches(early)


def test_a_block_that_only_our_parser_takes_comes_whole_in_a_graph(tmp_path):
    empty = tf.train.Example.FromString(serialized(example(200)))
    empty.features.feature["word"].bytes_list.SetInParent()  # We take it for missing.
    write_examples(written(tmp_path, {}) / "c", [empty.SerializeToString()])
    fn = ifn.tfrecord_input_fn(tmp_path, FEATURES, batch_size=302, shuffle=True)
    [expected] = batches(parsed_early(fn))
    spy = mock.patch.object(
        LateParsing, "_columns", autospec=True, side_effect=LateParsing._columns
    )
    with spy as fallback, tf.Graph().as_default(), tf.compat.v1.Session() as session:
        found = session.run(tf.compat.v1.data.make_one_shot_iterator(fn()).get_next())
    assert fallback.called
    assert found.pop("seen").to_list() == expected.pop("seen")
    assert {name: each.tolist() for name, each in found.items()} == expected


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"a": None}, "null"), ({"b": 7}, "is int64"), ({"pair": ["p"]}, "has 1 values")],
)
def test_a_misfit_names_its_record(tmp_path, change, problem):
    fn = ifn.tfrecord_input_fn(written(tmp_path, {203: change}), FEATURES, shuffle=True)
    with pytest.raises(ifn.InputError, match=f"{problem}.* record 33 of {tmp_path / 'b'}"):
        batches(fn())


def test_what_needs_the_values_parses_early(tmp_path):
    fn = ifn.tfrecord_input_fn(written(tmp_path, {}), FEATURES)
    changed = [
        fn.replace(dtypes={"id": "float32"}),
        fn.replace(nulls={"a": ""}),
        fn.replace(weight="id"),
        fn.replace(bucket_by="seen"),
        fn.replace(ragged={"seen": ifn.Padded(2)}),
        fn.replace(columns=["id", "a"]),
        fn.filter([("id", ">", 3)]),
        fn.map(lambda batch: batch),
    ]
    assert not any(LateParsing.of(each._pipeline) for each in changed)
