"""Each case prepares rows in a way that is refused, and then does what the message says."""

import functools
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, refused, rows, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

WORDS, LISTS = ifn.Vocabulary(["b", "a"]), [[1, 2], [3]]


def table(columns, /, **options):
    return ifn.arrow_input_fn(pa.table(columns), **options)


def generator(examples, **options):
    return ifn.generator_input_fn(lambda: examples, shuffle=False, **options)


def reader(*ids):
    return ifn.reader_input_fn(iter([{"id": np.array([each])} for each in ids]).__next__)


# A part of the remedy, the columns, the wrong options, the change to them, and the rows then.
OPTIONS = [
    (
        "Give inputfns.Vocabulary(values)",
        {"s": ["a", "b"]},
        {"encode": {"s": ["b", "a"]}},
        {"encode": {"s": WORDS}},
        {"s": [2, 1]},
    ),
    (
        "what inputfns.vocabularies returns",
        {"s": ["a", "b", "b"]},
        {"encode": {"s": {"b": 1}}},
        {"encode": ifn.vocabularies(table({"s": ["a", "b", "b"]}), ["s"])},
        {"s": [2, 1, 1]},
    ),
    (
        "Did you mean 'word'",
        {"word": ["a"]},
        {"encode": {"wrd": WORDS}},
        {"encode": {"word": WORDS}},
        {"word": [2]},
    ),
    (
        "as text, with dtypes={'n': 'string'}",
        {"n": [7, 8]},
        {"encode": {"n": ifn.Vocabulary(["8", "7"])}},
        {"dtypes": {"n": "string"}},
        {"n": [2, 1]},
    ),
    (
        "as integers, with dtypes={'n': 'int64'}",
        {"n": ["7", "8"]},
        {"encode": {"n": ifn.Vocabulary([8, 7])}},
        {"dtypes": {"n": "int64"}},
        {"n": [2, 1]},
    ),
    (
        "Cast it with dtypes={'n': 'int64'}",
        {"n": [7.0, 8.0, None]},
        {"encode": {"n": ifn.Vocabulary([8, 7])}},
        {"dtypes": {"n": "int64"}},
        {"n": [2, 1, 0]},
    ),
    (
        "or 'string'",
        {"n": [7.0, 0.5]},
        {"encode": {"n": ifn.Vocabulary(["0.5", "7"])}},
        {"dtypes": {"n": "string"}},
        {"n": [2, 1]},
    ),
    (
        "dtypes={'x': 'float32'}. To train on it, also fill it, as in nulls={'x': 0.0}",
        {"x": pa.nulls(2)},
        {},
        {"dtypes": {"x": "float32"}, "nulls": {"x": 0.0}},
        {"x": [0, 0]},
    ),
    (
        "nulls={'x': 0} to fill it (a null list becomes empty), beside the fills of any other",
        {"x": [[1, None], None], "y": [None, 2]},
        {"nulls": {"y": 9}},
        {"nulls": {"y": 9, "x": 0}},
        {"x": [[1, 0], []], "y": [9, 2]},
    ),
    ("or nulls='drop'", {"x": [[1, None], None, [2]]}, {}, {"nulls": "drop"}, {"x": [[2]]}),
    (
        "Pass nulls={'x': 0}. It fills",
        {"x": [[1, None], None]},
        {"nulls": {"x": []}},
        {"nulls": {"x": 0}},
        {"x": [[1, 0], []]},
    ),
    (
        "Pass nulls={'x': ''}. It fills",
        {"x": [["a", None], None]},
        {"nulls": {"x": []}},
        {"nulls": {"x": ""}},
        {"x": [[b"a", b""], []]},
    ),
    (
        "Did you mean 'age'",
        {"age": [None, 1]},
        {"nulls": {"agee": ifn.DROP}},
        {"nulls": {"age": ifn.DROP}},
        {"age": [1]},
    ),
    (
        "Did you mean 'count'",
        {"id": [1], "count": [3]},
        {"weight": "cuont"},
        {"weight": "count"},
        {"id": [1], ifn.WEIGHT: [3]},
    ),
    (
        "Name another",
        {"x": LISTS, "n": [2, 1]},
        {"weight": "x"},
        {"weight": "n"},
        {"x": LISTS, ifn.WEIGHT: [2, 1]},
    ),
    (
        "Did you mean 'clicks'",
        {"clicks": LISTS},
        {"bucket_by": "click"},
        {"bucket_by": "clicks"},
        {"clicks": LISTS[::-1]},
    ),
    (
        "Name a column that does",
        {"id": [1, 2], "x": LISTS},
        {"bucket_by": "id"},
        {"bucket_by": "x"},
        {"id": [2, 1], "x": LISTS[::-1]},
    ),
    ("leave bucket_by out", {"n": [2, 1]}, {"bucket_by": "n"}, {"bucket_by": None}, {"n": [2, 1]}),
    (
        "Did you mean 'clicks'",
        {"clicks": LISTS},
        {"ragged": {"click": ifn.Padded(2)}},
        {"ragged": {"clicks": ifn.Padded(2)}},
        {"clicks": [[1, 2], [3, 0]]},
    ),
    (
        "Leave it out",
        {"id": [1, 2], "x": LISTS},
        {"ragged": {"id": ifn.Padded(1), "x": ifn.Padded(1)}},
        {"ragged": {"x": ifn.Padded(1)}},
        {"id": [1, 2], "x": [[1], [3]]},
    ),
    (
        "Give a value of that type",
        {"x": [["a"]]},
        {"encode": {"x": WORDS}, "ragged": ifn.Padded(2, "<pad>")},
        {"ragged": ifn.Padded(2, -1)},
        {"x": [[2, -1]]},
    ),
    (
        "of that type, or none",
        {"x": [["a"]]},
        {"encode": {"x": WORDS}, "ragged": ifn.Padded(2, "<pad>")},
        {"ragged": ifn.Padded(2)},
        {"x": [[2, 0]]},
    ),
]


@pytest.mark.parametrize(
    ("remedy", "columns", "wrong", "change", "expected"), OPTIONS, ids=[c[0] for c in OPTIONS]
)
def test_the_changed_options_give_the_rows(remedy, columns, wrong, change, expected):
    with refused(remedy):
        rows(table(columns, **wrong))
    assert rows(table(columns, **wrong | change)) == expected


def test_each_way_to_mean_drop_works():
    make = functools.partial(table, {"s": ["a", None]})
    with pytest.raises(ifn.InputError, match=r"pass nulls='drop', .* give it as b'drop'"):
        make(nulls={"s": "drop"})
    assert rows(make(nulls="drop")) == {"s": [b"a"]}
    assert rows(make(nulls={"s": b"drop"})) == {"s": [b"a", b"drop"]}


def test_a_generator_drops_by_a_key_that_it_reads():
    examples, nulls = [{"id": 1, "x": 5}, {"id": 2, "x": None}], {"x": ifn.DROP}
    with refused("Add it to columns, or leave those rows out in the generator"):
        generator(examples, columns=["id"], nulls=nulls)
    assert rows(generator(examples, columns=["id", "x"], nulls=nulls)) == {"id": [1], "x": [5]}
    assert rows(generator(examples[:1], columns=["id"])) == {"id": [1]}


def test_a_map_makes_a_weight():
    fn = table({"x": LISTS})
    with refused("make one with .map"):
        fn.replace(weight="x")
    fn = fn.map(lambda columns: columns | {"n": [len(each) for each in columns["x"]]})
    assert rows(fn.replace(weight="n")) == {"x": LISTS, ifn.WEIGHT: [2, 1]}


def test_a_map_returns_no_negative_weights():
    fn = table({"id": [1, 2], "w": [1, 3]}, weight="w")
    with refused("If a step makes the weights, have it return no such ones"):
        rows(fn.map(lambda columns: columns | {"w": columns["w"] - 2}))
    clipped = fn.map(lambda columns: columns | {"w": (columns["w"] - 2).clip(0)})
    assert rows(clipped) == {"id": [1, 2], ifn.WEIGHT: [0, 1]}


def test_a_function_takes_the_labels_in_its_one_argument():
    fn = table({"x": [1, 2], "y": [3, 4]}, label="y")
    with refused("Take one argument, which holds the labels too"):
        fn.map(lambda features, labels: (features, -labels))
    negated = fn.map(lambda columns: columns | {"y": -columns["y"]})
    assert batches(negated()) == [({"x": [1, 2]}, [-3, -4])]


def test_map_gives_the_rng_that_transform_does_not():
    def with_noise(columns, rng):
        return {"x": columns["x"] + rng.uniform(0.1, 0.9, len(columns["x"]))}

    with refused("Only fn.map(...) also gives an rng"):
        table({"x": [1, 2]}, transform=with_noise)
    first, second = rows(table({"x": [1, 2]}).map(with_noise))["x"]
    assert 1 < first < 2 < second < 3


def test_a_map_with_an_rng_returns_the_same_columns_for_each_step():
    def flagged(columns, rng):
        return columns | {"is_large": columns["id"] > 20}

    def flagged_if_any(columns, rng):
        return flagged(columns, rng) if columns["id"].max() > 20 else columns

    fn = table({"id": range(40)}, batch_size=1)
    with pytest.raises(ifn.InputError, match="for some batches than for others") as caught:
        rows(fn.map(flagged_if_any))
    assert caught.value.remedy == "Return the same columns each time."
    assert rows(fn.map(flagged))["is_large"] == [False] * 21 + [True] * 19


def test_standardize_takes_the_stats_of_an_input():
    fn = table({"x": [1.0, 3.0]})
    with refused("input_fn.map(standardize(column_stats(input_fn)))"):
        ifn.standardize(fn)
    assert rows(fn.map(ifn.standardize(ifn.column_stats(fn)))) == {"x": [-1, 1]}


USERS = {"id": range(20), "user": [0, 1] * 10, "shop": [1] * 20, "tags": [[1]] * 20}
HALVES = {"fractions": [0.5, 0.5]}

# A part of the remedy, and the wrong and the right arguments of `split`.
SPLITS = [
    ("such as [0.9, 0.1]", {"fractions": [90, 10]}, {"fractions": [0.9, 0.1]}),
    ("Leave out what should get no rows", {"fractions": [0.5, 0.5, 0]}, HALVES),
    ("a larger fraction", {"fractions": [0.99, 0.01]}, {"fractions": [0.9, 0.1]}),
    ("a column with more distinct values", HALVES | {"by": "shop"}, HALVES | {"by": "id"}),
    ("try another seed", HALVES | {"by": "user", "seed": 0}, HALVES | {"by": "user", "seed": 4}),
    ("Did you mean 'id'", HALVES | {"by": "ids"}, HALVES | {"by": "id"}),
    ("Name a column of ids", HALVES | {"by": "tags"}, HALVES | {"by": "id"}),
]


@pytest.mark.parametrize(("remedy", "wrong", "right"), SPLITS, ids=[c[0] for c in SPLITS])
def test_the_changed_split_shares_out_every_row(remedy, wrong, right):
    with refused(remedy):
        table(USERS).split(**wrong)
    first, second = (rows(part)["id"] for part in table(USERS).split(**right))
    assert first and second and sorted(first + second) == list(range(20))


def test_a_split_goes_by_the_field_of_a_struct_that_is_offered():
    fn = table({"id": range(20), "user": [{"id": number // 2} for number in range(20)]})
    with refused("'user.id'"):
        fn.split([0.5, 0.5], by="user")
    first, second = (set(rows(part)["user"]["id"]) for part in fn.split([0.5, 0.5], by="user.id"))
    assert sorted([*first, *second]) == list(range(10))


def test_a_generator_s_rows_are_split_and_mixed_from_a_frame_or_a_file(tmp_path):
    examples, other = [{"id": number} for number in range(4)], table({"id": [9]})
    with refused("call .cache() on it first. If not, leave the rows out in the generator"):
        generator(examples).split([0.5, 0.5])
    first, second = (rows(part)["id"] for part in generator(examples).cache().split([0.5, 0.5]))
    assert sorted(first + second) == [0, 1, 2, 3]
    assert [rows(generator(examples[at::2]))["id"] for at in (0, 1)] == [[0, 2], [1, 3]]
    for stream in generator(examples), reader(0, 1, 2, 3):
        with refused("Put its rows in a DataFrame or a file, and mix that"):
            ifn.mix([stream, other], [1, 1])
    path = write(tmp_path / "t.parquet", pa.Table.from_pylist(examples))
    frame = pd.DataFrame(examples)
    for fn in ifn.pandas_input_fn(frame, shuffle=False), ifn.parquet_input_fn(path):
        first, second = (rows(part)["id"] for part in fn.split([0.5, 0.5]))
        assert (len(first), sorted(first + second)) == (2, [0, 1, 2, 3])
        assert rows(ifn.mix([fn, other], [1, 1]))["id"] == [0, 9, 1, 9, 2, 9, 3, 9]


def test_a_reader_filters_and_splits_for_itself():
    with refused("Leave the rows out in the reader"):
        reader(1, 2, 3).filter([("id", "<", 3)])
    with refused("Write a reader for each part"):
        reader(1, 2, 3).split([0.5, 0.5])
    assert [rows(reader(1, 2))["id"], rows(reader(3))["id"]] == [[1, 2], [3]]


def test_a_reader_s_map_draws_from_a_generator_of_its_own():
    def with_draw(columns, rng):
        return columns | {"draw": rng.integers(1 << 40, size=1)}

    with refused("a numpy.random.Generator of your own, outside the function"):
        reader(1, 2, 3).map(with_draw)
    own = np.random.default_rng(0)
    found = rows(reader(1, 2, 3).map(functools.partial(with_draw, rng=own)))
    assert (found["id"], len(set(found["draw"]))) == ([1, 2, 3], 3)


FIRST = functools.partial(table, {"a": [1, 2], "b": [1, 1]})
NUMBERS = ifn.Vocabulary([1, 2, 3])

# An option that the remedy names, its value in the first input, and the other input's columns.
ALIKE = [
    ("columns", ["a"], {"a": [3], "b": [1]}),
    ("label", "b", {"a": [3], "b": [1]}),
    ("weight", "b", {"a": [3], "b": [1]}),
    ("dtypes", {"a": "int64"}, {"a": [3.0], "b": [1]}),
    ("encode", {"a": NUMBERS}, {"a": [3], "b": [1]}),
]


def mixed(first, other, weights=(1, 1)):
    return ifn.mix([first, other], weights).head(9)["a"].tolist()


@pytest.mark.parametrize(("option", "value", "columns"), ALIKE, ids=[c[0] for c in ALIKE])
def test_an_option_makes_the_inputs_of_a_mix_alike(option, value, columns):
    with refused(f"{option}="):
        mixed(FIRST(**{option: value}), table(columns))
    assert mixed(FIRST(**{option: value}), table(columns, **{option: value})) == [1, 3, 2, 3]


def test_a_map_makes_the_inputs_of_a_mix_alike():
    with refused("or map"):
        mixed(FIRST(), other := table({"a": [3]}))
    assert mixed(FIRST(), other.map(lambda given: given | {"b": given["a"]})) == [1, 3, 2, 3]


def test_a_mix_takes_inputs_with_rows_and_a_weight_for_each():
    other, empty = table({"a": [3], "b": [1]}), FIRST(filters=[("a", ">", 2)])
    with refused("without calling it"):
        mixed(FIRST(), other())
    with refused("Give one weight for each"):
        mixed(FIRST(), other, [1])
    with refused("Leave out what should get no rows"):
        ifn.mix([FIRST(), other, FIRST()], [1, 1, 0])
    with refused("Check its data and filters, or leave it out"):
        ifn.mix([FIRST(), other, empty], [1, 1, 1])
    assert mixed(FIRST(), other) == [1, 3, 2, 3]
    assert mixed(FIRST(), empty.replace(filters=[("a", ">", 1)])) == [1, 2, 2, 2]


@pytest.mark.parametrize(("weight", "batch_size"), [(1e-3, 1), (1e-6, 1000)])
def test_a_rare_input_gets_rows_with_a_higher_weight_or_batch_size(weight, batch_size):
    def endless(weight, batch_size):
        first = table({"a": np.zeros(100_000, int)}, batch_size=batch_size, num_epochs=None)
        return ifn.mix([first, table({"a": [1]})], [1, weight]).as_numpy_iterator()

    with refused("Raise that weight, or batch_size"):
        endless(1e-6, 1)
    assert any(batch["a"].any() for batch in itertools.islice(endless(weight, batch_size), 4096))


# A part of the remedy, the wrong and the right values, and the last of those as a tensor.
VALUES = [
    ("such as sorted(values)", {"b", "a"}, sorted({"b", "a"}), "b"),
    ("Give only texts", ["a", None, "b"], ["a", "b"], "b"),
    ("or only integers", [1.0, 2.0], [1, 2], 2),
    ("Give the values as text", np.uint64([1, 2**63]), ["1", str(2**63)], str(2**63)),
    ("Give each value once", ["a", "b", "a"], ["a", "b"], "b"),
]


@pytest.mark.parametrize(("remedy", "wrong", "right", "last"), VALUES, ids=[c[0] for c in VALUES])
def test_the_changed_values_make_a_vocabulary(remedy, wrong, right, last):
    with refused(remedy):
        ifn.Vocabulary(wrong)
    assert ifn.Vocabulary(right).lookup(tf.constant([last])).numpy().tolist() == [2]


def test_ids_beyond_int64_are_encoded_as_text():
    huge = np.uint64([2**63, 1])
    with refused("Give the values as text"):
        ifn.Vocabulary(huge)
    encode = {"id": ifn.Vocabulary(huge.astype(str))}
    with refused("dtypes={'id': 'string'}"):
        table({"id": huge}, encode=encode)
    assert rows(table({"id": huge}, encode=encode, dtypes={"id": "string"})) == {"id": [1, 2]}


def test_a_vocabulary_is_saved_to_a_file_and_loaded_from_it(tmp_path):
    (text := tmp_path / "words.txt").write_text("b\na\n")
    for unfit in text / "words.parquet", tmp_path:
        with refused("Give the path of a file, in a place that can be written"):
            WORDS.save(unfit)
    WORDS.save(path := tmp_path / "words.parquet")
    with refused("For a file, use Vocabulary.load(path)"):
        ifn.Vocabulary(path)
    for other in text, write(tmp_path / "table.parquet", {"value": ["b", "a"]}):
        with refused("the file that Vocabulary.save wrote, or make one with Vocabulary(values)"):
            ifn.Vocabulary.load(other)
    assert ifn.Vocabulary.load(path) == ifn.Vocabulary(text.read_text().split()) == WORDS


def test_vocabularies_counts_a_column_of_an_input_that_is_not_a_reader():
    fn = table({"shop": [7, 8, 8]})
    with refused("without calling it"):
        ifn.vocabularies(fn(), ["shop"])
    with refused("Did you mean 'shop'"):
        ifn.vocabularies(fn, ["shops"])
    assert ifn.vocabularies(fn, ["shop"])["shop"].values.tolist() == [8, 7]
    with refused("Count its values yourself, for Vocabulary(values)"):
        ifn.vocabularies(reader(7, 8, 8), ["id"])
    counted = ifn.Vocabulary(pd.Series(rows(reader(7, 8, 8))["id"]).value_counts().index)
    assert batches(reader(7, 8)().map(lambda batch: counted.lookup(batch["id"]))) == [[2], [1]]


def test_lookup_takes_a_tensor_of_the_dtype_that_it_names():
    texts, numbers, given = ifn.Vocabulary(["8", "7"]), ifn.Vocabulary([8, 7]), tf.constant([7.0])
    with refused("dtype 'int64'"):
        numbers.lookup(given)
    given = tf.cast(given, "int64")
    assert numbers.lookup(given).numpy().tolist() == [2]
    with refused("dtype 'string'"):
        texts.lookup(given)
    assert texts.lookup(tf.strings.as_string(given)).numpy().tolist() == [2]


BAD_WEIGHTS = [[1.0, bad, 3.0] for bad in (-1, np.nan, np.inf, 1e39)] + [[1, -1, 3]]


@pytest.mark.parametrize("weights", [*BAD_WEIGHTS, np.float32([1, np.inf, 3])], ids=str)
def test_a_bad_weight_is_skipped_by_the_filter_that_is_offered(weights):
    fn = table({"id": [1, 2, 3], "w": weights}, weight="w")
    with refused("Skip such rows with .filter([('w', '>=', 0), ('w', '<', 1e38)])"):
        rows(fn)
    assert rows(fn.filter([("w", ">=", 0), ("w", "<", 1e38)])) == {"id": [1, 3], ifn.WEIGHT: [1, 3]}


@pytest.mark.parametrize("weights", BAD_WEIGHTS, ids=str)
def test_a_bad_weight_is_mended_by_a_map(weights):
    def mended(columns):
        is_good = (columns["w"] >= 0) & (columns["w"] < 1e38)
        return columns | {"w": np.where(is_good, columns["w"], 0)}

    fn = table({"id": [1, 2, 3], "w": weights}, weight="w")
    with refused("or mend them with .map"):
        rows(fn)
    assert rows(fn.map(mended)) == {"id": [1, 2, 3], ifn.WEIGHT: [1, 0, 3]}


def test_a_renamed_column_makes_way_for_the_weight():
    with refused("Rename that column"):
        table({ifn.WEIGHT: [7], "w": [2]}, weight="w")
    assert rows(table({"own": [7], "w": [2]}, weight="w")) == {"own": [7], ifn.WEIGHT: [2]}


@pytest.mark.parametrize("ragged", [ifn.Padded(2), {"x": ifn.Padded(2)}], ids=["all", "named"])
def test_lists_within_lists_are_padded_in_each_batch(ragged):
    columns = {"x": [[[1, 2], [3]], [[4]]]}
    with refused("Pass ragged={'x': 'padded'}"):
        table(columns, ragged=ragged)
    padded = table(columns, ragged={"x": "padded"})
    assert rows(padded) == {"x": [[[1, 2], [3, 0]], [[4, 0], [0, 0]]]}


def test_a_damaged_vocabulary_is_made_again(tmp_path):
    WORDS.save(path := tmp_path / "words.parquet")
    whole = path.read_bytes()
    path.write_bytes(whole[:4] + bytes(20) + whole[24:])
    with refused("the file that Vocabulary.save wrote, or make one with Vocabulary(values)"):
        ifn.Vocabulary.load(path)
    ifn.Vocabulary(["b", "a"]).save(path)
    assert ifn.Vocabulary.load(path) == WORDS
