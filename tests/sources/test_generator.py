import itertools
import sqlite3
import threading

import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import batches, ids, rows, run_python


def of(*examples, **options):
    return ifn.generator_input_fn(lambda: iter(examples), shuffle=False, **options)


def counting(count):
    return lambda: ({"id": i} for i in range(count))


def test_batches_run_across_epochs():
    fn = ifn.generator_input_fn(counting(5), batch_size=2, num_epochs=2, shuffle=False)
    assert ids(fn()) == [[0, 1], [2, 3], [4, 0], [1, 2], [3, 4]]
    assert ids(fn.replace(remainder="drop")()) == [[0, 1], [2, 3]] * 2


def test_target_keys():
    example = {"a": np.ones(2), "b": 2, "c": "x"}
    assert batches(of(example, target_key="b")()) == [({"a": [[1, 1]], "c": [b"x"]}, [2])]
    assert batches(of(example, target_key=["b"])())[0][1] == [2]
    assert batches(of(example, target_key=["b", "c"])())[0][1] == {"b": [2], "c": [b"x"]}


def test_features_are_sorted_and_labels_are_in_the_order_asked_for():
    features, labels = next(iter(of(dict.fromkeys("zyba", 1), target_key=["y", "b"])()))
    assert (list(features), list(labels)) == (["a", "z"], ["y", "b"])


def test_shuffle_may_be_none_or_a_number_as_it_could_be():
    orders = [rows(ifn.generator_input_fn(counting(20), shuffle=s))["id"] for s in (None, 0, 1)]
    assert orders[0] == orders[1] == sorted(orders[2]) != orders[2]


def test_an_endless_input_has_a_static_batch_dimension():
    fn = of({"x": 1}, {"x": 2}, {"x": 3}, batch_size=2, num_epochs=None)
    assert fn.element_spec["x"].shape == [2]
    assert batches(fn().take(3)) == [{"x": [1, 2]}, {"x": [3, 1]}, {"x": [2, 3]}]


def test_a_pad_value_that_the_column_cannot_hold_is_refused():
    with pytest.raises(ifn.InputError, match="'x' is uint8, and cannot hold -1"):
        of({"x": np.zeros(2, np.uint8)}, {"x": np.zeros(1, np.uint8)}, pad_value=-1)()


def test_pad_value_pads_every_dimension_to_the_largest_in_the_batch():
    examples = [{"v": [7] * n, "m": np.ones((n, 3 - n)), "w": ["a"] * n} for n in (1, 2, 1)]
    first, second = batches(of(*examples, batch_size=2, pad_value=-1)())
    assert first["v"] == [[7, -1], [7, 7]]
    assert first["m"] == [[[1, 1], [-1, -1]], [[1, -1], [1, -1]]]
    assert first["w"] == [[b"a", b""], [b"a", b"a"]]
    assert second["v"] == [[7]]
    assert rows(of(*examples, ragged="ragged"))["v"] == [[7], [7, 7], [7]]
    message = r"'m' has the shape \(2, 1\) at row 1 .*\nPass ragged=\{'m': 'padded'\}.* pad_value=0"
    with pytest.raises(ifn.InputError, match=message):
        of(*examples)


def test_a_refilled_dict_array_and_list_keep_each_examples_values():
    def refill():
        example = {"id": 0, "array": np.zeros(2), "list": [0]}
        for i in range(40):
            example["id"] = example["array"][:] = example["list"][0] = i
            yield example

    found = rows(ifn.generator_input_fn(refill, shuffle=False))
    assert found["id"] == [a[0] for a in found["array"]] == [a[0] for a in found["list"]]
    assert found["id"] == list(range(40))


def test_a_shuffle_is_a_repeatable_permutation_whatever_the_chunks(monkeypatch):
    fn = ifn.generator_input_fn(counting(5000), batch_size=100, queue_capacity=300)
    order = rows(fn)["id"]
    assert sorted(order) == list(range(5000))
    assert np.abs(np.diff(order)).mean() > 200
    monkeypatch.setattr("inputfns.pipeline.feeds.stream._CHUNK_ROWS", 77)
    assert rows(fn)["id"] == order


def test_shards_take_equal_steps_even_when_the_last_is_too_small():
    fn = ifn.generator_input_fn(counting(5), batch_size=2, shuffle=False)
    assert [ids(fn.replace(shard=(i, 2))()) for i in (0, 1)] == [[[0, 2], [3]], [[1], [4]]]


def test_nulls_and_late_surprises():
    good = [{"x": 1}] * 20
    assert rows(of({"x": np.ma.array([1, -9], mask=[0, 1])}, nulls={"x": 0}))["x"] == [[1, 0]]
    assert rows(of(*good, {"x": None}, nulls={"x": 5}))["x"][-1] == 5
    assert len(rows(of(*good, {"x": None}, nulls="drop"))["x"]) == 20
    assert rows(of(*good, {"x": 0.5}, dtypes={"x": "float32"}))["x"][-1] == 0.5
    for odd, message in [
        ({"x": None}, "'x' is null at row 20"),
        ({"x": 0.5}, "holds 0.5 at row 20"),
        ({"x": [1]}, "shapes"),
        ({"x": 1, "y": 2}, "example 20 has the keys 'x', 'y'"),
        (3, "example 20 is 3"),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            rows(of(*good, odd).replace(memory_budget=32))


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (counting(3)(), {}, TypeError, "x must be generator function"),
        (lambda: np.arange(3), {}, TypeError, r"x\(\) must be generator"),
        (lambda: iter([1]), {}, TypeError, r"x\(\) must yield dict"),
        (counting(3), {"target_key": 3}, TypeError, "target_key must be str"),
        (counting(3), {"target_key": "y"}, KeyError, "not in the yielded dict"),
        (counting(3), {"queue_capacity": None}, TypeError, "queue_capacity"),
        (lambda: iter([{1: 0, "1": 0}]), {}, ValueError, "1 and '1' read alike"),
        (counting(0), {"num_epochs": None}, ValueError, "yields nothing"),
    ],
)
def test_errors_have_the_types_that_they_had(x, options, kind, message):
    with pytest.raises(kind, match=message):
        ifn.generator_input_fn(x, **options)


def test_a_spent_generator_is_an_error_not_an_endless_loop():
    made = counting(3)()
    with pytest.raises(ifn.InputError, match="spent"):
        batches(ifn.generator_input_fn(lambda: made, num_epochs=None)())


def test_a_generator_stays_on_the_thread_that_began_it():
    def from_sqlite():
        connection = sqlite3.connect(":memory:")
        for i in range(50):
            yield {"id": connection.execute("select ?", [i]).fetchone()[0]}

    assert rows(ifn.generator_input_fn(from_sqlite, shuffle=False))["id"] == list(range(50))


def test_an_abandoned_generator_runs_its_finally():
    closed = threading.Event()

    def endless():
        try:
            yield from ({"id": i} for i in itertools.count())
        finally:
            closed.set()

    next(iter(ifn.generator_input_fn(endless)()))
    assert closed.wait(60)


@pytest.mark.slow
def test_exit_with_an_endless_generator_open_is_quiet():
    done = run_python(
        """
        import atexit, sys, threading
        atexit.register(lambda: print([t for t in threading.enumerate() if "inputfns" in t.name]))
        import inputfns as ifn
        def endless():
            try:
                while True:
                    yield {"x": 1}
            finally:
                print("finally")
        iterator = iter(ifn.generator_input_fn(endless)().prefetch(100_000))
        next(iterator)
        print("MARK", file=sys.stderr)
        """
    )
    assert (done.returncode, done.stdout) == (0, "finally\n[]\n")
    assert done.stderr.endswith("MARK\n")
