"""The tables that the input benchmarks read. Each is seeded."""

from __future__ import annotations

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ROW_GROUP = 100_000


def narrow(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    return pa.table(
        {
            "user": random.integers(0, 1_000_000, rows),
            "item": random.integers(0, 50_000, rows),
            "rating": random.integers(1, 6, rows).astype(np.float32),
        }
    )


def wide(rows: int, columns: int = 40) -> pa.Table:
    random = np.random.default_rng(0)
    return pa.table({f"x{i}": random.standard_normal(rows, np.float32) for i in range(columns)})


def clicks(rows: int) -> pa.Table:
    """A label, 13 floats, and 26 short strings of 10 to 100,000 values that follow Zipf's law."""
    random = np.random.default_rng(0)
    table = wide(rows, 13).add_column(0, "label", pa.array(random.integers(0, 2, rows)))
    for number, count in enumerate(np.geomspace(10, 100_000, 26).astype(int)):
        words = pa.array([f"{each:08x}" for each in random.integers(0, 1 << 32, count)])
        odds = np.arange(1, count + 1) ** -1.1
        table = table.append_column(
            f"c{number}", words.take(random.choice(count, rows, p=odds / odds.sum()))
        )
    return table


def _lists(rows: int, most: int, top: int) -> pa.ListArray:
    random = np.random.default_rng(0)
    offsets = np.r_[0, np.cumsum(random.integers(1, most, rows))].astype(np.int32)
    return pa.ListArray.from_arrays(offsets, random.integers(0, top, offsets[-1]))


def _labels(rows: int) -> np.ndarray:
    return np.random.default_rng(1).integers(0, 10, rows)


def text(rows: int) -> pa.Table:
    """Sentences of about 70 bytes, and a label."""
    numbers = _lists(rows, 20, 30_000)
    words = pa.array([f"w{number}" for number in range(30_000)]).take(numbers.values)
    sentences = pc.binary_join(pa.ListArray.from_arrays(numbers.offsets, words), " ")
    return pa.table({"text": sentences, "label": _labels(rows)})


def ragged(rows: int) -> pa.Table:
    """Lists of about 20 token numbers, and a label."""
    return pa.table({"tokens": _lists(rows, 40, 30_000), "label": _labels(rows)})


def vectors(rows: int) -> pa.Table:
    """Vectors of 784 floats, and a label."""
    values = np.random.default_rng(0).random(rows * 784, np.float32)
    return pa.table(
        {"pixels": pa.FixedSizeListArray.from_arrays(values, 784), "label": _labels(rows)}
    )


# By name: the table, its rows, and the rows in a row group. None is pyarrow's default, 1,048,576.
LARGE = {
    "40 columns, small row groups": (wide, 10_000_000, ROW_GROUP),
    "40 columns": (wide, 10_000_000, None),
    "200 columns": (functools.partial(wide, columns=200), 2_000_000, None),
    "click log": (clicks, 5_000_000, None),
}
