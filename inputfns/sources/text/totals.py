"""Notices a row of totals at the end of delimited text, which would pass for data."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.text import numbers
from inputfns.sources.text.cells import NUMBERS
from inputfns.sources.text.records import Lines
from inputfns.sources.text.type_inference import Findings

_LABEL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal)\b\s*:?")
_MOST_NOTES = 5
_LEAST_TERMS = 3  # two numbers often add up to a third by chance


class Total(NamedTuple):
    column: str
    """The column of its label. Declaring that as text keeps the row."""
    message: str
    is_certain: bool


def find(cells: pa.RecordBatch, lines: Lines, findings: Findings, skipfooter: int) -> Total | None:
    """Look at the last row of a file's last block, or at the last one above some notes."""
    if not any(each.fits[mark] for each in findings.columns.values() for mark in NUMBERS):
        return None
    for notes in range(min(_MOST_NOTES + 1, len(cells))):
        row = len(cells) - 1 - notes
        [written] = cells.slice(row, 1).to_pylist()
        texts = {name: (text or "").strip() for name, text in written.items()}
        column, label = next(((k, v) for k, v in texts.items() if v), ("", ""))
        first = next(iter(texts))
        if _LABEL.fullmatch(label) and pc.equal(cells[column], cells[column][row]).true_count == 1:
            sign, is_certain = f"starts with {label!r}", True
        elif column == first and sum(map(bool, texts.values())) == 1:
            continue  # a note, such as the table's source
        elif (column != first or _LABEL.match(label)) and (summed := _summed(cells[: row + 1])):
            column, is_certain = first, False
            sign = f"has {texts[summed]!r} in column {summed!r}, the sum of the rows above"
        else:
            return None
        message = (
            f"line {lines[row]:,} of {findings.name} {sign}, so it looks like a row of totals. "
            f"Pass skipfooter={skipfooter + notes + 1} to leave it out, or "
            f"dtypes={{{column!r}: 'string'}} to keep it as data."
        )
        return Total(column, message, is_certain)
    return None


def _summed(cells: pa.RecordBatch) -> str | None:
    """Return a column that ends with its own sum. Only a file of one block can show that."""
    for name, column in zip(cells.schema.names, cells.columns, strict=True):
        values = numbers.try_cast(column, pa.float64())
        if values is None or not (last := values[-1].as_py()):
            continue
        terms = values[:-1]
        is_enough = pc.not_equal(terms, 0).true_count >= _LEAST_TERMS
        if is_enough and math.isclose(pc.sum(terms).as_py(), last):
            return name
    return None
