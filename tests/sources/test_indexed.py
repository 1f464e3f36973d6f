"""indexed_input_fn without workers: the forms of examples, the order, and what is read."""

import collections
import itertools
import sqlite3
import threading
import time

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st
from PIL import Image

import inputfns as ifn
from inputfns.support.sending import pickled_for_workers
from tests.helpers import batches, rows
from tests.sources.holding import Holding


class Examples:
    def __init__(self, count, make=lambda i: {"id": i}):
        self.count, self.make, self.asked = count, make, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        assert type(index) is int
        self.asked.append(index)
        return self.make(index)


def of(count, make, **options):
    return ifn.indexed_input_fn(Examples(count, make), **options)


def ids(fn):
    return [batch["id"].tolist() for batch in fn.as_numpy_iterator()]


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda i: (np.full(2, i), i + 5), ([[0, 0], [1, 1]], [5, 6])),
        (lambda i: ({"a": i}, {"b": str(i)}), ({"a": [0, 1]}, {"b": [b"0", b"1"]})),
        (lambda i: ({"y": i}, -i), ({"y": [0, 1]}, [0, -1])),
        (lambda i: (np.float32(i),), [0, 1]),
        (lambda i: Pair(i, i / 2), {"a": [0, 1], "b": [0, 0.5]}),
        (lambda i: (Image.new("L", (2, 1), i), tf.constant(i)), ([[[0, 0]], [[1, 1]]], [0, 1])),
    ],
)
def test_forms_of_an_example(make, expected):
    assert batches(of(2, make)()) == [expected]


def test_arrays_keep_their_type_and_a_refilled_one_its_values():
    buffer = np.zeros((2, 3), np.uint8)
    fn = of(40, lambda i: buffer.fill(i) or {"image": buffer})
    assert fn.element_spec == {"image": tf.TensorSpec([None, 2, 3], tf.uint8)}
    assert [image[1][2] for image in rows(fn)["image"]] == list(range(40))


@settings(max_examples=25)
@given(
    count=st.integers(1, 60),
    batch_size=st.integers(1, 9),
    shards=st.integers(1, 3),
    start_step=st.integers(0, 12),
    shuffle=st.booleans(),
    remainder=st.sampled_from(["keep", "pad", "drop"]),
    filtered=st.booleans(),
)
def test_the_order_is_that_of_arrays(count, shards, filtered, **options):
    count = max(count, options["batch_size"] * shards * (options["remainder"] == "drop") * 2, 6)
    options |= {"shard": (shards - 1, shards), "num_epochs": 3, "seed": 5}
    found = ifn.indexed_input_fn(Examples(count), **options)
    expected = ifn.numpy_input_fn({"id": np.arange(count)}, **options)
    if not filtered:
        assert ids(found) == ids(expected)
        return
    kept = ifn.numpy_input_fn({"id": np.arange(2, count)}, **options)
    assert ids(found.filter([("id", ">=", 2)])) == ids(kept)


def test_a_shard_asks_only_for_its_rows_and_a_resume_for_no_earlier_one():
    examples = Examples(1000)
    fn = ifn.indexed_input_fn(examples, batch_size=10, shuffle=True, shard=(1, 4))
    assert examples.asked == list(range(16))
    examples.asked.clear()
    whole = ids(fn)
    assert examples.asked == list(itertools.chain(*whole))
    assert len(examples.asked) == 250
    examples.asked.clear()
    assert ids(fn.replace(start_step=20)) == whole[20:]
    assert examples.asked == list(itertools.chain(*whole[20:]))


def test_a_billion_examples_start_at_once():
    examples = Examples(10**9)
    fn = ifn.indexed_input_fn(examples, batch_size=100, shuffle=True, start_step=5_000_000)
    first = next(fn.as_numpy_iterator())["id"]
    assert np.ptp(first) > 8 * 10**8
    assert len(examples.asked) < 10**6


def test_an_exception_names_its_example_after_the_earlier_batches():
    found = []
    with pytest.raises(ZeroDivisionError) as caught:
        found.extend(of(99, lambda i: {"id": 1 // (i - 70)}, batch_size=10).as_numpy_iterator())
    assert "It was raised on reading example 70." in str(caught.getrepr())
    assert len(found) <= 7


def test_arrays_of_unequal_shape_are_padded_as_the_error_says():
    examples = Examples(40, lambda i: {"tokens": np.ones(1 + (i == 30), np.int32)})
    with pytest.raises(ifn.InputError, match=r"row 30 .*\nPass ragged=\{'tokens': 'padded'\}"):
        rows(ifn.indexed_input_fn(examples))
    fn = ifn.indexed_input_fn(examples, ragged={"tokens": "padded"}, batch_size=2)
    assert rows(fn)["tokens"][29:32] == [[1], [1, 1], [1, 0]]


def stop(i):
    return {"a": next(iter([i][: 20 - i if i < 20 else 0]))}


@pytest.mark.parametrize(
    ("make", "message", "mended"),
    [
        (
            lambda i: {"a": 1, "b": 2} if i != 20 else {"a": 1},
            r"example 20 has the keys 'a', but.*\nReturn the same keys each time; None marks",
            lambda i: {"a": 1, "b": 2 if i != 20 else None},
        ),
        (
            lambda i: {"a": "many" if i == 20 else i},
            r"(?s)'a' .*row 20 .*None marks",
            lambda i: {"a": None if i == 20 else i},
        ),
        (
            lambda i: (i, i, i),
            r"example 0 is a tuple of 3.\nReturn a dict",
            lambda i: {"a": i, "b": i, "c": i},
        ),
        (
            lambda i: None if i == 20 else {"a": i},
            r"example 20 is None.\nReturn a dict",
            lambda i: {"a": i},
        ),
    ],
)
def test_examples_at_fault_are_named_and_read_once_mended(make, message, mended):
    with pytest.raises(ifn.InputError, match=message):
        rows(of(30, make))
    assert len(rows(of(30, mended, nulls="drop"))["a"]) >= 29


def test_stop_iteration_does_not_end_the_data():
    with pytest.raises(ifn.InputError, match=r"example 20 raised StopIteration.*\nHave len\(\)"):
        rows(of(30, stop))
    assert rows(of(20, stop))["a"] == list(range(20))


def test_what_is_not_indexed_is_sent_to_its_factory():
    frame = pd.DataFrame({"a": [1, 2]})
    with pytest.raises(TypeError, match="Use pandas_input_fn"):
        ifn.indexed_input_fn(frame)
    assert rows(ifn.pandas_input_fn(frame, shuffle=False)) == {"a": [1, 2]}

    def generate():
        yield {"a": 1}

    with pytest.raises(TypeError, match="use generator_input_fn"):
        ifn.indexed_input_fn(generate())
    assert rows(ifn.generator_input_fn(generate)) == {"a": [1]}
    with pytest.raises(ifn.InputError, match="no examples"):
        ifn.indexed_input_fn([])


def test_labels_are_given_once():
    pairs = [({"a": 1, "b": 2}, 3)]
    with pytest.raises(ifn.InputError, match="Leave label= out"):
        ifn.indexed_input_fn(pairs, label="a")
    assert batches(ifn.indexed_input_fn(pairs, columns=["b"])()) == [({"b": [2]}, [3])]


def test_the_steps_to_a_training_set_work_on_examples():
    fn = of(200, lambda i: {"id": i, "word": "ab"[i % 2]})
    train, test = fn.split([0.8, 0.2], by="id")
    assert sorted(itertools.chain(*ids(train), *ids(test))) == list(range(200))
    assert fn.head(20)["id"].tolist() == list(range(20))
    encoded = fn.replace(encode=ifn.vocabularies(fn, ["word"]))
    assert len(set(rows(encoded)["word"])) == 2


def test_a_grey_image_among_coloured_ones_is_not_told_to_pad():
    images = [Image.new("L" if index == 30 else "RGB", (4, 4)) for index in range(40)]
    with pytest.raises(ifn.InputError, match=r"row 30 .*\n.*convert\('RGB'\) and resize do.$"):
        rows(ifn.indexed_input_fn(images))
    assert (
        len(rows(ifn.indexed_input_fn([{"x": each.convert("RGB")} for each in images]))["x"]) == 40
    )


def values_of(fn):
    return [value for batch in fn.as_numpy_iterator() for value in batch["x"]]


def test_workers_may_not_all_draw_from_copies_of_one_generator():
    examples = Holding(np.random.default_rng(), lambda rng, index: rng.random())
    assert len(set(values_of(ifn.indexed_input_fn(examples)))) == 40
    with pytest.raises(ifn.InputError, match="argument rng"):
        values_of(ifn.indexed_input_fn(examples, workers=2))


def test_a_memory_map_is_opened_again_by_its_path(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1_000_000))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[5::3]
    examples = Holding(mapped, lambda array, index: [array[index], array.flags.owndata])
    assert len(pickled_for_workers(examples.__getitem__, 2)) < 10_000
    found = values_of(ifn.indexed_input_fn(examples, workers=2))
    assert np.array_equal(found, [[5 + 3 * index, False] for index in range(40)])


def test_one_thread_makes_all_calls_so_sqlite_works():
    def read(held, index):
        held[:] = held or [sqlite3.connect(":memory:")]
        return held[0].execute("select ?", [index]).fetchone()[0]

    fn = ifn.indexed_input_fn(Holding([], read), batch_size=7)
    assert values_of(fn) == sorted(values_of(fn.replace(shuffle=True))) == list(range(40))
    assert values_of(fn.filter([("x", "<", 2)])) == [0, 1]


def test_an_object_with_slots_is_read_on_one_thread_too():
    threads = set()

    class Slotted:
        __slots__ = ()

        def __len__(self):
            return 40

        def __getitem__(self, index):
            threads.add(threading.current_thread())
            return {"x": index}

    fn = ifn.indexed_input_fn(Slotted(), batch_size=7)
    assert values_of(fn) == sorted(values_of(fn.replace(shuffle=True))) == list(range(40))
    assert len(threads) == 1


def test_a_filter_takes_a_chunk_of_only_nulls():
    def slow_after_the_first(values, index):
        time.sleep(0.05 * bool(index))
        return values[index]

    fn = ifn.indexed_input_fn(Holding([None, "a", "b"], slow_after_the_first, 3), workers=1)
    assert values_of(fn.filter([("x", "in", ["a"])])) == ["a"]
