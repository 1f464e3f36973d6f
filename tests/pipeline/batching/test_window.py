"""Rows of any type come out of a window as they went in, also by way of the store."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

from inputfns.pipeline.batching import chunks
from inputfns.pipeline.batching.dictionaries import SharedDictionaries
from inputfns.pipeline.batching.window import Window, WindowMaker
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec, fields_of
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.row_mask import RowMask
from inputfns.store.entries import MemorySegment, filled
from inputfns.store.store import Store

TEXT, PLENTY = pa.large_binary(), 1 << 24
COLUMNS = [
    pa.array([b"", b"a", b"b\0c" * 100, b"d", b""], TEXT),
    pa.array([[b"a", b"bc"], [], [b""], [b"d"], []], pa.large_list(TEXT)),
    pa.array([[b"a", b"bc"], [b"", b""]] * 2 + [[b"d", b"e"]], pa.list_(TEXT, 2)),
    pa.array([[True], [], [False, True], [True], []], pa.large_list(pa.bool_())),
    pa.array([[], [1], [2, 3], [], list(range(90))], pa.large_list(pa.int16())),
    pa.array([[]] * 5, pa.large_list(pa.float32())),
    pa.array([[[1], []], [[], []]] * 2 + [[[2, 3], [4]]], pa.list_(pa.large_list(pa.int8()), 2)),
]


def maker_for(column):
    schema = pa.schema({"id": pa.int64(), "cells": column.type})
    fields = fields_of(schema, {}, {})
    return WindowMaker(fields, [ColumnGroup(fields, [0, 1], schema)], SharedDictionaries(fields, 0))


def window_of(column, maker):
    """The parts come out of turn."""
    window, [group] = Window(maker, len(column), PLENTY), maker.groups
    for start, stop in (3, len(column)), (1, 3), (0, 1):
        group.pack([np.arange(start, stop)], window.tables(group, start, stop - start))
        window.put_varying(1, start, column[start:stop])
    window.finish()
    return window


@pytest.mark.parametrize("rows", [range(5), range(1, 4), np.array([4, 0, 2, 2])], ids=str)
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_rows_stay_whole_and_aligned(column, rows):
    window = window_of(column, maker_for(column))
    ids, cells = window.take(rows)
    assert ids.tolist() == list(rows)
    assert cells.equals(column.take(ids))
    assert window.varying_sizes(rows).tolist() == ops.row_sizes(cells).tolist()


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_the_next_window_spoils_no_rows_that_were_handed_out(column):
    column = column.take(np.arange(150_000) % 5)  # So many rows are worth recycling.
    maker, backwards = maker_for(column), column[::-1]
    earlier = window_of(column, maker).take(range(1, 5))
    later = window_of(backwards, maker).take(range(1, 5))
    for (ids, cells), expected in (earlier, column), (later, backwards):
        assert ids.tolist() == [1, 2, 3, 4]
        assert cells.equals(expected.take(ids))


@pytest.mark.parametrize("rows", [range(5), range(2, 4), np.array([0, 2, 4])], ids=str)
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_rows_come_back_from_the_store_as_they_were(column, rows):
    maker = maker_for(column)
    [group], window = maker.groups, Window(maker, len(rows), PLENTY)
    parts = [[np.arange(start, stop), column[start:stop]] for start, stop in [(0, 3), (3, 5)]]

    def fill(write):
        writer = chunks.PieceWriter(write, group)
        for part in parts:
            writer.add(part)
        return writer.index

    entry = filled(fill, MemorySegment)
    chunks.read_rows(entry, group, rows, window, 0, None)
    window.finish()
    ids, cells = window.take(range(len(rows)))
    assert ids.tolist() == list(rows)
    assert cells.equals(column.take(ids))


kinds = st.tuples(
    st.sampled_from(["?", "i1", "f2", "f4", "f4", "f4", "i8", "c16"]),
    st.sampled_from([(), (), (), (0,), (3,), (2, 20)]),
)


@given(
    st.lists(kinds, min_size=1, max_size=4), st.sampled_from([1, 13]), st.integers(1, 3), st.data()
)
def test_numbers_of_any_types_survive_as_records(kinds, copies, group_count, data):
    random, rows = np.random.default_rng(0), data.draw(st.sampled_from([1, 7, 256, 300]))
    columns = [(99 * random.random((rows, *shape))).astype(kind) for kind, shape in kinds * copies]
    fields = [FieldSpec(f"c{n}", (), each.shape[1:], each.dtype) for n, each in enumerate(columns)]
    schema = pa.schema({field.column: pa.null() for field in fields})
    members = filter(len, np.array_split(np.arange(len(fields)), group_count))
    groups = [ColumnGroup(fields, each.tolist(), schema) for each in members]
    window = Window(WindowMaker(fields, groups, SharedDictionaries(fields, 0)), rows, PLENTY)
    for group in groups:
        group.pack([columns[at] for at in group.indices], window.tables(group, 0, rows))
    window.finish()
    for chosen in range(rows), random.permutation(rows):
        for found, column in zip(window.take(chosen), columns, strict=True):
            np.testing.assert_array_equal(found, column[chosen], strict=True)


@given(st.sampled_from([9, 40_000]), st.sampled_from([0.0001, 0.5, 1]), st.data())
def test_a_mask_finds_its_kept_rows(rows, share, data):
    is_kept = np.random.default_rng(0).random(rows) < share
    is_kept[data.draw(st.integers(0, rows - 1))] = True
    mask, kept = RowMask(is_kept, Store()), np.flatnonzero(is_kept)
    start = data.draw(st.integers(0, mask.count - 1))
    stop = data.draw(st.integers(start + 1, mask.count))
    assert list(mask.positions(range(start, stop))) == kept[start:stop].tolist()
    assert list(mask.positions(np.arange(start, stop, 3))) == kept[start:stop:3].tolist()
    assert mask.kept_between(start, stop).tolist() == np.flatnonzero(is_kept[start:stop]).tolist()


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_the_size_of_a_row_is_what_it_adds_to_a_column(column):
    sizes = [ops.size_of(column[at : at + 1]) - ops.size_of(column[:0]) for at in range(5)]
    assert ops.row_sizes(column[1:]).tolist() == sizes[1:]
    assert ops.row_sizes(column, np.array([4, 0])).tolist() == [sizes[4], sizes[0]]
