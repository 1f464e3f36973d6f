"""Splits, filters, maps, vocabularies, weights, buckets and mixes, composed at random."""

import dataclasses
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups, sources_with
from tests.helpers import batches

LANES, OTHER = 4, 10_000
WORDS = ifn.Vocabulary(["w1", "w0"])
RECIPE_SOURCES = sources_with(is_counted=True, holds_lists=True, holds_nulls=True)


def table(rows, first=0):
    ids = np.arange(first, first + rows)
    return pa.table(
        {
            "id": ids,
            "user": ids // 3,
            "word": [None if i % 5 == 4 else f"w{i % 3}" for i in ids],
            "w": (ids % 4) / 2,
            "x": pa.array(ids * 0.5, mask=ids % 11 == 3),
            "clicks": [[int(i)] * (i * 7 % 6) for i in ids],
        }
    )


def with_draw(columns, rng):
    return columns | {"draw": rng.integers(1 << 40, size=len(columns["id"]))}


def with_twice(columns):
    return columns | {"twice": 2 * columns["id"]}


@dataclasses.dataclass
class Recipe:
    source: str
    rows: int
    options: dict
    calls: list
    other_rows: int
    weights: list

    def build(self, folder):
        """Return the input, and the ids that an epoch must hold of its first source."""
        fn = self._prepared(table(self.rows), Path(folder, "first"))
        kept = {i for i in range(self.rows) if i % 11 != 3 or self.options["nulls"]["x"] == 0}
        if self.other_rows:
            others = [
                self._prepared(table(self.other_rows, OTHER * n), Path(folder, f"other{n}"))
                for n in range(1, len(self.weights))
            ]
            fn = ifn.mix([fn, *others], self.weights)
        for call in self.calls:
            if call == "filter":
                fn, kept = fn.filter([("w", "!=", 1)]), {i for i in kept if i % 4 != 2}
            elif call.startswith("split"):
                fn, rest = fn.split([0.8, 0.2], by="user" if "user" in call else None, seed=1)
                rest = rest.replace(remainder="pad", num_epochs=1, lanes=None)
                kept -= {row["id"] for step in steps_of([rest]) for row in step}
            else:
                fn = fn.map(with_draw if call == "draw" else with_twice)
        return fn, kept

    def _prepared(self, data, folder):
        files = [row_groups(data[:20], 13), row_groups(data[20:], 13)]
        options = self.options | {"encode": {"word": WORDS}, "remainder": "pad", "shard": True}
        return SOURCES[self.source](files, folder, **options)


recipes = st.builds(
    Recipe,
    source=st.sampled_from(RECIPE_SOURCES),
    rows=st.sampled_from([90, 101, 700]),
    options=st.fixed_dictionaries(
        {
            "shuffle": st.booleans(),
            "seed": st.integers(0, 2),
            "num_epochs": st.integers(1, 2),
            "memory_budget": st.sampled_from([2000, 1 << 20]),
            "nulls": st.sampled_from([{"x": 0}, {"x": ifn.DROP}]),
            "weight": st.sampled_from([None, "w"]),
            "bucket_by": st.sampled_from([None, "clicks"]),
            "ragged": st.sampled_from([None, {"clicks": ifn.Padded(3, -1, keep="last")}]),
        }
    ),
    calls=st.lists(
        st.sampled_from(["filter", "split", "split by user", "draw", "twice"]), unique=True
    ),
    other_rows=st.sampled_from([0, 0, 40, 150]),
    weights=st.sampled_from([[1, 1], [7, 3], [0.5, 0.23, 0.27]]),
)


def steps_of(fns):
    """Return each step's rows over all shards, without filler and by id."""
    steps = []
    for parts in zip(*(fn.as_numpy_iterator() for fn in fns), strict=True):
        rows = []
        for batch in parts:
            assert len(batch["id"])
            cells = zip(
                *([np.asarray(c).tolist() for c in each] for each in batch.values()), strict=True
            )
            own = [dict(zip(batch, row, strict=True)) for row in cells]
            is_weighted = "w" not in batch
            rows += [row for row in own if not is_filler(row.get(ifn.WEIGHT, 1), is_weighted)]
        steps.append(sorted(rows, key=lambda row: (row["id"], row.get("draw"))))
    return steps


def is_filler(weight, is_weighted):
    return np.signbit(weight) if is_weighted else weight == 0


def shards(fn, workers, **options):
    options |= {"lanes": LANES, "batch_size": 8 // workers}
    return [fn.replace(shard=(index, workers), **options) for index in range(workers)]


def check_values(row, recipe):
    number, clicks = row["id"], [row["id"]] * (row["id"] * 7 % 6)
    assert row["word"] == (0 if number % 5 == 4 else [2, 1, 0][number % 3])
    assert row["clicks"] == ([*clicks, -1, -1, -1][:3] if recipe.options["ragged"] else clicks)
    assert row.get("w", row.get(ifn.WEIGHT)) == number % 4 / 2
    assert row.get("twice") == (2 * number if "twice" in recipe.calls else None)


def check_each_row_comes_once_and_a_run_resumes(recipe, remainder, choose_step):
    """`choose_step` gets the number of steps, and returns the one at which to resume."""
    with tempfile.TemporaryDirectory() as folder:
        fn, kept = recipe.build(folder)
        steps = steps_of(shards(fn, 1, remainder=remainder))
        rows = [row for step in steps for row in step]
        for row in rows:
            check_values(row, recipe)
        counts, epochs = Counter(row["id"] for row in rows), recipe.options["num_epochs"]
        first = {number: count for number, count in counts.items() if number < OTHER}
        if remainder == "drop":
            assert first.keys() <= kept and max(first.values()) <= epochs
            assert sum(first.values()) > epochs * (len(kept) - 8)
        else:
            assert first == dict.fromkeys(kept, epochs)
        for other in 1, 2:
            own = [count for number, count in counts.items() if number // OTHER == other]
            assert max(own, default=0) - min(own, default=0) <= 1
        draws = [row["draw"] for row in rows if "draw" in row]
        assert len(set(draws)) == len(draws)
        for workers in 1, 2, 4:
            step = choose_step(len(steps))
            assert (
                steps_of(shards(fn, workers, remainder=remainder, start_step=step)) == steps[step:]
            )


@pytest.mark.slow
@settings(max_examples=10)
@given(recipes, st.sampled_from(["keep", "pad", "carry", "drop"]), st.data())
def test_any_recipe_gives_each_row_once_and_resumes_on_any_workers(recipe, remainder, data):
    def choose_step(steps):
        return data.draw(st.integers(0, steps))

    check_each_row_comes_once_and_a_run_resumes(recipe, remainder, choose_step)


@pytest.mark.slow
@pytest.mark.parametrize("source", RECIPE_SOURCES)
def test_every_source_takes_a_recipe_of_all_the_steps(source):
    """The random recipes are too few to reach every source."""
    options = {
        "shuffle": True,
        "num_epochs": 2,
        "memory_budget": 2000,
        "nulls": {"x": ifn.DROP},
        "weight": "w",
        "bucket_by": "clicks",
        "ragged": None,
    }
    calls = ["filter", "split by user", "draw", "twice"]
    recipe = Recipe(source, 90, options, calls, other_rows=40, weights=[7, 3])
    check_each_row_comes_once_and_a_run_resumes(recipe, "keep", lambda steps: steps // 2)


@settings(max_examples=4)
@given(recipes)
def test_any_recipe_gives_the_same_eagerly_in_a_graph_and_as_numpy(recipe):
    with tempfile.TemporaryDirectory() as folder:
        fn = recipe.build(folder)[0].replace(batch_size=32)
        expected = [
            {key: [np.asarray(cell).tolist() for cell in each] for key, each in batch.items()}
            for batch in fn.as_numpy_iterator()
        ]
        assert batches(fn()) == expected
        assert fn().cardinality() == len(expected) == fn.describe().steps
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            batch = tf.compat.v1.data.make_one_shot_iterator(fn.dataset()).get_next()
            assert [session.run(batch["id"]).tolist() for _ in expected] == [
                each["id"] for each in expected
            ]


@pytest.mark.parametrize("bucket_by", [None, "clicks"])
@pytest.mark.parametrize("remainder", ["keep", "pad", "carry"])
def test_a_generator_takes_the_same_steps_but_for_splits_and_mixes(remainder, bucket_by):
    def examples():
        for row in table(601, 1).to_pylist():
            yield row | {"clicks": np.array(row["clicks"], int)}

    options = {"weight": "w", "ragged": {"clicks": ifn.Padded(3, -1)}, "bucket_by": bucket_by}
    fn = ifn.generator_input_fn(examples, nulls={"x": ifn.DROP}, encode={"word": WORDS}, **options)
    fn = fn.map(with_draw).replace(remainder=remainder, num_epochs=2)
    steps = steps_of(shards(fn, 1))
    rows = [row for step in steps for row in step]
    assert Counter(row["id"] for row in rows) == {i: 2 for i in range(1, 602) if i % 11 != 3}
    assert len({row["draw"] for row in rows}) == len(rows)
    for row in rows:
        check_values(row, Recipe("", 0, options, [], 0, []))
    assert steps_of(shards(fn, 2, start_step=70)) == steps[70:]
    assert ifn.vocabularies(fn, "word")["word"].values.tolist() == sorted(
        ["w0", "w1", "w2"],
        key=lambda w: -sum(f"w{r['id'] % 3}" == w for r in rows if r["id"] % 5 < 4),
    )
    for call, why in [
        (lambda: fn.split([0.5, 0.5]), "not counted"),
        (lambda: fn.filter([("id", ">", 1)]), "cannot be filtered"),
        (lambda: ifn.mix([fn, fn], [1, 1]), "cache"),
    ]:
        with pytest.raises(ifn.InputError, match=why):
            call()


def test_a_reader_takes_maps_and_says_why_not_of_the_rest():
    fn = ifn.reader_input_fn(lambda: {"id": np.arange(2)}, transform=lambda b: {"id": b["id"] + 1})
    assert next(fn.map(with_twice).as_numpy_iterator())["twice"].tolist() == [2, 4]
    for call in (
        lambda: fn.map(with_draw),
        lambda: fn.filter([("id", ">", 1)]),
        lambda: fn.split([0.5, 0.5]),
        lambda: fn.replace(weight="id"),
        lambda: fn.for_keras(resume_from=tf.keras.Model()),
        lambda: ifn.mix([fn], [1]),
        lambda: ifn.vocabularies(fn, ["id"]),
    ):
        with pytest.raises(ifn.InputError, match="a reader"):
            call()


def ids_of(fn):
    return [number for batch in fn.as_numpy_iterator() for number in batch["id"].tolist()]


def test_replace_changes_its_option_and_keeps_what_the_methods_added():
    fn = ifn.arrow_input_fn(table(40), columns=["id"], filters=[("id", "<", 20)])
    train, test = fn.filter([("id", ">=", 10)]).map(with_twice).split([0.5, 0.5])
    assert sorted(ids_of(train) + ids_of(test)) == list(range(10, 20))
    train, test = train.replace(filters=None), test.replace(filters=None)
    assert sorted(ids_of(train) + ids_of(test)) == list(range(10, 40))
    batch = next(train.replace(transform=lambda c: {"id": -c["id"]}).as_numpy_iterator())
    assert batch["twice"].tolist() == [-2 * number for number in ids_of(train)]


def test_each_pass_and_each_map_draws_anew_and_the_seed_decides():
    def again(columns, rng):
        return columns | {"again": rng.integers(1 << 40, size=len(columns["id"]))}

    fn = ifn.arrow_input_fn(table(6), columns=["id"], batch_size=6).map(with_draw).map(again)
    dataset = fn()
    [first], [second] = batches(dataset), batches(dataset)
    assert len({*first["draw"], *first["again"], *second["draw"]}) == 18
    assert batches(fn.replace(num_epochs=2)()) == [first, second]
    assert batches(fn.replace(seed=1)()) != [first]


def test_a_weight_of_zero_is_a_row_and_keras_gets_weights_third(tmp_path):
    fn = ifn.arrow_input_fn(table(6), columns=["id"], label="user", weight="w", batch_size=4)
    assert [each[2] for each in batches(fn.for_keras())] == [[0, 0.5, 1, 1.5], [0, 0.5]]
    fn = fn.replace(remainder="pad")
    assert batches(fn())[1][0] == {"id": [4, 5, 4, 4], ifn.WEIGHT: [0, 0.5, 0, 0]}
    assert fn.head(9)["id"].tolist() == list(range(6))

    def model_fn(features, labels, mode):
        step = tf.compat.v1.train.get_global_step()
        loss = tf.reduce_sum(features[ifn.WEIGHT])
        return ifn.EstimatorSpec(mode, features["id"], loss, step.assign_add(1))

    estimator = ifn.Estimator(model_fn, tmp_path).train(fn)
    assert estimator.last_run.rows == 6
    assert list(estimator.predict(fn)) == list(range(6))


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_a_bad_weight_is_named_and_the_remedy_skips_it(bad):
    fn = ifn.arrow_input_fn(pa.table({"id": [0, 1], "w": [1.0, bad]}), weight="w")
    with pytest.raises(ifn.InputError, match=f"'w' is {bad} at row 1") as caught:
        ids_of(fn)
    assert ".filter([('w', '>=', 0), ('w', '<', 1e38)])" in caught.value.remedy
    assert ids_of(fn.filter([("w", ">=", 0), ("w", "<", 1e38)])) == [0]
    assert ids_of(fn.map(lambda c: c | {"w": np.ones(len(c["w"]))})) == [0, 1]


def test_drop_goes_by_its_own_columns_even_unread_ones():
    fn = ifn.arrow_input_fn(table(12), columns=["id"], weight="x")
    with pytest.raises(ifn.InputError, match="'x' is null at row 3"):
        ids_of(fn)
    assert ids_of(fn.replace(nulls={"x": ifn.DROP})) == [0, 1, 2, *range(4, 12)]
    both = fn.replace(nulls={"x": 1, "word": ifn.DROP})
    assert set(range(12)) - set(ids_of(both)) == {4, 9}
    assert both.describe().details["Excluded"] == "2 rows by DROP in nulls"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "ww"}, "no column 'ww'.\nDid you mean 'w'"),
        ({"weight": "clicks"}, "does not hold one number"),
        ({"weight": ["w"]}, "must name one column"),
        ({"bucket_by": "click"}, "no column.\nDid you mean 'clicks'"),
        ({"bucket_by": "id"}, "holds no lists"),
        ({"ragged": {"click": "padded"}}, "no column.\nDid you mean 'clicks'"),
        ({"ragged": {"id": ifn.Padded(2)}}, "holds no lists"),
        ({"ragged": {"clicks": ifn.Padded(2, "x")}}, "cannot hold 'x'"),
        ({"encode": {"wrd": WORDS}}, "no column.*\nDid you mean 'word'"),
        ({"encode": {"word": ["w0"]}}, "Vocabulary"),
        ({"encode": {"id": WORDS}}, "dtypes={'id': 'string'}"),
        ({"encode": {"x": WORDS}}, "for text or integers"),
        ({"nulls": {"xx": ifn.DROP}}, "no column.\nDid you mean 'x'"),
        ({"nulls": {"clicks": []}}, "nulls={'clicks': 0}"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ifn.InputError, match=message):
        ifn.arrow_input_fn(table(9), **options)


def test_describe_tells_of_every_step():
    fn = ifn.arrow_input_fn(table(40), weight="w", encode={"word": WORDS}, nulls={"x": 0})
    fn = fn.replace(bucket_by="clicks", ragged={"clicks": ifn.Padded(3)}).map(with_draw)
    found = fn.filter([("id", "<", 99)]).split([0.75, 0.25])[0].describe()
    assert found.details["Excluded"] == "10 rows by the split, then 0 rows by the filters"
    assert {"Encoded", "Step 2 of the chain", "Weight", "Buckets"} <= found.details.keys()
    assert ("clicks", "feature", "int64", (None, 3)) in found.columns


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fn: fn.replace(bucket_by="clicks"), "bucket_by was None and is now clicks"),
        (lambda fn: fn.replace(encode={"word": ifn.Vocabulary(["w0", "w1"])}), "vocabulary of"),
        (lambda fn: fn.map(with_draw), "maps with rng"),
        (lambda fn: fn.split([0.5, 0.5])[0], "number of rows"),
        (lambda fn: ifn.mix([fn, fn], [1, 2]), "weights of the mix"),
    ],
)
def test_a_resume_is_refused_after_a_change_to_a_step(tmp_path, change, message):
    fn = ifn.arrow_input_fn(table(40), nulls={"x": 0}, encode={"word": WORDS}, batch_size=4)
    fn, config = fn.replace(resume=True), ifn.RunConfig(model_dir=tmp_path)
    fn(mode="train", config=config)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.train.create_global_step().assign(2))
        tf.compat.v1.train.Saver().save(session, f"{tmp_path}/model.ckpt")
    assert batches(fn(mode="train", config=config))[0]["id"] == [8, 9, 10, 11]
    with pytest.raises(ifn.InputError, match=message):
        change(fn)(mode="train", config=config)


def test_filters_take_dotted_names_and_dates_as_text_and_buckets_a_list_of_structs():
    days = pd.date_range("2024-01-01", periods=3)
    data = {"id": [0, 1, 2], "ts": days, "day": days.date, "in": [{"age": n} for n in (5, 6, 7)]}
    fn = ifn.arrow_input_fn(pa.table(data | {"ev": [[{"a": 1}] * n for n in (3, 1, 2)]}))
    for condition in ("in.age", ">", 5), ("ts", ">", "2024-01-01"), ("day", "!=", "2024-01-01"):
        assert ids_of(fn.filter([condition])) == [1, 2]
    assert ids_of(fn.replace(bucket_by="ev")) == [1, 2, 0]


def test_a_function_of_other_arguments_is_refused():
    fn = ifn.arrow_input_fn(table(3), columns=["id"])
    for call in lambda: fn.map(lambda x, y: x), lambda: fn.replace(transform=with_draw):
        with pytest.raises(ifn.InputError, match=r"Only fn\.map"):
            call()
