import numpy as np
import pyarrow as pa
import pytest
from inputfns.pipeline.shuffle.sizing import ColumnGroup
from inputfns.pipeline.shuffle.spilling import RowCache
from inputfns.pipeline.shuffle.window import Window

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import fields_of
from inputfns.pipeline.order.permutations import Permutation

TEXT, PLENTY = pa.large_binary(), 1 << 20
COLUMNS = [
    pa.array([b"", b"a", b"b\0c" * 100, b"d", b""], TEXT),
    pa.array([[b"a", b"bc"], [], [b""], [b"d"], []], pa.large_list(TEXT)),
    pa.array([[b"a", b"bc"], [b"", b""]] * 2 + [[b"d", b"e"]], pa.list_(TEXT, 2)),
    pa.array([[True], [], [False, True], [True], []], pa.large_list(pa.bool_())),
    pa.array([[], [1], [2, 3], [], list(range(90))], pa.large_list(pa.int16())),
    pa.array([[]] * 5, pa.large_list(pa.float32())),
    pa.array([[[1], []], [[], []]] * 2 + [[[2, 3], [4]]], pa.list_(pa.large_list(pa.int8()), 2)),
]


def leaves_for(column):
    return fields_of(pa.schema({"id": pa.int64(), "cells": column.type}), {}, {})


def filled(column, order=None, spent=None):
    """The parts come out of turn."""
    group = ColumnGroup([0, 1], leaves_for(column), 1)
    window = Window(group.fields, {}, 5, PLENTY, order, spent)
    for start, stop in (3, 5), (1, 3), (0, 1):
        window.put(group, start, [np.arange(start, stop), column[start:stop]])
    window.finish(group)
    return window


def joined(parts):
    return ops.join([part.columns for part in parts])


@pytest.mark.parametrize("most_bytes", [1, PLENTY])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_rows_stay_whole_and_aligned(column, most_bytes):
    window, order = filled(column), Permutation(5, (0,))
    assert joined(window.between(0, 5, most_bytes))[1].equals(column)
    taken = window.take(order.between(0, 5), most_bytes)
    for ids, cells in map(joined, [taken, filled(column, order).between(0, 5, most_bytes)]):
        assert ids.tolist() == order.between(0, 5).tolist()
        assert cells.equals(column.take(ids))


@pytest.mark.parametrize("order", [None, Permutation(5, (0,))])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_the_next_window_spoils_no_rows_that_were_handed_out(column, order):
    first, backwards = filled(column, order), column.take([4, 3, 2, 1, 0])
    earlier = joined(first.between(1, 5, PLENTY))
    later = joined(filled(backwards, Permutation(5, (1,)), first).between(0, 5, PLENTY))
    for (ids, cells), expected in (earlier, column), (later, backwards):
        assert cells.equals(expected.take(ids))


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_rows_come_back_from_scratch_space_as_they_were(column):
    cuts = [(0, 1), (1, 3), (3, 4)]
    parts = RowCache(PLENTY, "").put([np.arange(1, 5), column[1:]], cuts)
    for part, (start, stop) in zip(parts, cuts, strict=True):
        ids, cells = part.read(leaves_for(column))
        assert ids.tolist() == list(range(start + 1, stop + 1))
        assert cells.equals(column.take(ids))


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_the_size_of_a_row_is_what_it_adds_to_a_column(column):
    sizes = [ops.size_of(column[at : at + 1]) - ops.size_of(column[:0]) for at in range(5)]
    assert ops.row_sizes(column[1:]).tolist() == sizes[1:]
    assert ops.row_sizes(column, np.array([4, 0])).tolist() == [sizes[4], sizes[0]]
