"""Random chains give the examples that the same steps give in pandas, and keep the guarantees."""

import collections
import functools
import tempfile

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import assume, given, settings, strategies as st

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups
from tests.pipeline.steps.examples import examples_of, steps_of

LANES, GLOBAL_BATCH = 4, 12
ITEMS = pd.DataFrame({"item": [5, 3, 1, 0, 2], "price": [2.5, 1.5, 0.5, 0.0, 1.0]})  # 4 is missing
WORDS = ["w2", "w0"]


def log(rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "user": random.integers(0, 4, rows),
            "time": random.integers(0, 9, rows),  # There are many ties.
            "item": random.integers(0, 6, rows),
            "word": [f"w{n}" for n in random.integers(0, 3, rows)],
        }
    )


# Each step is a pair of functions: one for an input, and one for a DataFrame.


def mapped():
    def on_both(columns):
        return {**columns, "id": columns["id"] * 2 + 1}

    return lambda fn: fn.map(on_both), lambda frame: pd.DataFrame(on_both(frame))


def filtered(modulus):
    def is_kept(columns):
        return (columns["id"] + columns["time"]) % modulus > 0

    return lambda fn: fn.filter(is_kept), lambda frame: frame[is_kept(frame)]


def flat_mapped(most):
    def repeated(columns):
        counts = (np.asarray(columns["id"]) + 1) % most
        return {name: np.repeat(np.asarray(values), counts) for name, values in columns.items()}

    return lambda fn: fn.flat_map(repeated), lambda frame: pd.DataFrame(repeated(frame))


def cached():
    return lambda fn: fn.cache(), lambda frame: frame


def encoded():
    def ids(frame):
        return frame.assign(word=[{"w2": 1, "w0": 2}.get(word, 0) for word in frame["word"]])

    return lambda fn: fn.encode({"word": ifn.Vocabulary(WORDS)}), ids


def joined(missing):
    def merged(frame):
        frame = frame.merge(ITEMS, on="item", how="left")
        return frame.dropna() if missing == "drop" else frame.fillna(missing)

    return lambda fn: fn.join(ITEMS, on="item", missing=missing), merged


def windowed(length, stride, is_ragged, by, order_by):
    least = 1 if is_ragged else length

    def windows(frame):
        keys = [name for name in (by, order_by) if name]
        frame = frame.sort_values(keys, kind="stable") if keys else frame
        found = []
        for _, group in frame.groupby(by) if by else [(None, frame)]:
            for end in range(least, len(group) + 1):
                if (end - length) % stride == 0:
                    window = group[max(end - length, 0) : end].to_dict("list")
                    found.append(window | ({by: window[by][0]} if by else {}))
        return pd.DataFrame(found)

    arguments = {"stride": stride, "min_length": least if is_ragged else None}
    return lambda fn: fn.windows(length, by=by, order_by=order_by, **arguments), windows


def last_of_window():
    def on_both(columns):
        return {**columns, "last": np.array([ids[-1] for ids in columns["id"]], np.int64)}

    return lambda fn: fn.map(on_both), lambda frame: pd.DataFrame(on_both(frame))


def odd_windows():
    def is_kept(columns):
        return np.array([sum(times) % 2 == 1 for times in columns["time"]], bool)

    return lambda fn: fn.filter(is_kept), lambda frame: frame[is_kept(frame)]


@st.composite
def chains(draw):
    any_number = st.one_of(
        st.builds(mapped),
        st.builds(filtered, st.integers(2, 5)),
        st.builds(flat_mapped, st.integers(3, 4)),
        st.builds(cached),
    )
    steps = draw(st.lists(any_number, max_size=3))
    at_most_once = st.builds(encoded), st.builds(joined, st.sampled_from(["drop", {"price": -1}]))
    for step in at_most_once:
        if draw(st.booleans()):
            steps.insert(draw(st.integers(0, len(steps))), draw(step))
    if draw(st.booleans()):
        sizes = st.integers(1, 4), st.integers(1, 3), st.booleans()
        keys = st.sampled_from([None, "user"]), st.sampled_from([None, "time"])
        steps.append(draw(st.builds(windowed, *sizes, *keys)))
        afterwards = st.sampled_from([last_of_window(), odd_windows(), cached()])
        steps += draw(st.lists(afterwards, max_size=2))
    return steps


def counted(examples):
    return collections.Counter(repr(sorted(example.items())) for example in examples)


def global_steps(fn, workers, start_step=0):
    """Return the examples of all workers for each step, once all have taken as many steps."""
    options = {"batch_size": GLOBAL_BATCH // workers, "start_step": start_step}
    shards = [steps_of(fn.replace(shard=(worker, workers), **options)) for worker in range(workers)]
    real = (
        [example for batch in step for example in batch if example[ifn.WEIGHT]]
        for step in zip(*shards, strict=True)
    )
    return list(map(counted, real))


@settings(max_examples=60)
@given(
    steps=chains(),
    rows=st.integers(20, 90),
    source=st.sampled_from(["parquet", "csv", "arrow_table", "indexed", "pandas"]),
    budget=st.sampled_from([2000, 1 << 26]),
    data=st.data(),
)
def test_a_chain_gives_what_pandas_gives(steps, rows, source, budget, data):
    frames = [log(rows, rows)]
    for _, on_frame in steps:
        frames.append(on_frame(frames[-1]))
        assume(len(frames[-1]))
    table, expected = pa.Table.from_pandas(frames[0]), frames[-1].to_dict("records")
    with tempfile.TemporaryDirectory() as folder:
        files = [row_groups(table[:13], 5), row_groups(table[13:], 17)]
        start = SOURCES[source](files, folder, memory_budget=budget)
        fn = functools.reduce(lambda fn, step: step[0](fn), steps, start)
        assert examples_of(fn) == expected
        details = fn.describe().details
        for number, frame in enumerate(frames[1:], 1):
            assert f", {len(frame):,} row" in details[f"Step {number} of the chain"]

        fn = fn.replace(shuffle=True, num_epochs=2, lanes=LANES, remainder="pad")
        alone = global_steps(fn, 1)
        weighed = counted(example | {ifn.WEIGHT: 1.0} for example in expected)
        for epoch in alone[: len(alone) // 2], alone[len(alone) // 2 :]:
            assert sum(epoch, collections.Counter()) == weighed
        first = data.draw(st.integers(0, len(alone) - 1))
        assert global_steps(fn, data.draw(st.sampled_from([2, 4])), first) == alone[first:]
