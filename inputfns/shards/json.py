"""JSON records, with pandas' choice of the columns that hold dates."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.shards.text import Block, Span, Survey, TextReader
from inputfns.sources.text.decoding import utf8_blocks, utf8_from
from inputfns.sources.text.json import JsonFormat, JsonRows
from inputfns.storage.file import File
from inputfns.storage.listing import Paths

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_YEAR = 365 * 86400  # smaller numbers are not taken for dates


@dataclasses.dataclass
class _JsonSurvey(Survey):
    extremes: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    """Each block's least and greatest number, for the columns that may be dates."""


class JsonReader(TextReader[_JsonSurvey]):
    """A block's hint is whether its records lie in an array."""

    _format: JsonFormat

    def __init__(
        self,
        paths: Paths,
        usecols: Sequence[str] | None,
        dates: Sequence[str],
        by_name: bool,
        unit: str | None,
        filesystem: Any,
        **settings: Any,
    ) -> None:
        self._usecols, self._dates, self._by_name, self._unit = usecols, dates, by_name, unit
        super().__init__(JsonFormat(**settings), paths, filesystem)

    def survey(self, file: File) -> _JsonSurvey:
        survey = _JsonSurvey()

        def keep(rows: JsonRows) -> None:
            records, batch = rows
            line, count, size = int(records.lines[0]), len(records.lines), len(records.text)
            survey.blocks.append(Block(records.offset, size, line, count, records.in_array))
            for name, values in zip(batch.schema.names, batch.columns, strict=True):
                survey.filled[name] += count - values.null_count
                if self._is_date(name) and _is_number(values.type) and values.null_count < count:
                    survey.extremes.setdefault(name, []).extend(pc.min_max(values).as_py().values())

        text = utf8_blocks(file, self._format.encoding, survey.bookmarks)
        survey.findings = self._format.parse(text, file.name, keep)
        return survey

    def _is_date(self, name: str) -> bool:
        text = name.lower()
        is_named = text.endswith(("_at", "_time")) or text.startswith("timestamp")
        is_named = is_named or text in ("modified", "date", "datetime")
        return name in self._dates or (self._by_name and is_named)

    def _merge(self, surveys: Sequence[_JsonSurvey]) -> None:
        self._extremes: dict[str, list[float]] = {}
        for each in surveys:
            for name, values in each.extremes.items():
                self._extremes.setdefault(name, []).extend(values)
        stored = [name for each in surveys for name in each.findings.schema.names]
        self._labels = {name: name for name in [*stored, *self._partitions.names]}
        for argument, names in (("convert_dates", self._dates), ("usecols", self._usecols or ())):
            for name in set(names) - self._labels.keys():
                raise InputError(
                    f"{argument} has {name!r}, which {self._name} lacks. "
                    + suggest(name, self._labels)
                )
        if self._usecols is not None:
            self._labels = {name: name for name in self._labels if name in self._usecols}

    def _finished(self, name: str, array: pa.Array) -> pa.Array:
        """Numbers in a column of dates count from 1970, in the largest unit that they all fit."""
        ends, asked = self._extremes.get(name), self._asked.get(name)
        if not ends or not _is_number(array.type) or (asked is not None and asked.kind != "M"):
            return array
        if min(ends) <= _YEAR and name not in self._dates:
            return array
        largest = max(map(abs, ends))
        for unit, scale in NANOSECONDS.items():
            if self._unit in (None, unit) and largest * scale < 2**63:
                if pa.types.is_floating(array.type):
                    array, unit = pc.round(pc.multiply(array, scale)), "ns"
                return array.cast(pa.int64()).cast(pa.timestamp(unit))
        return array

    def _span(self, span: Span) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Parse the very blocks that were surveyed: others might be given other types."""
        file, offset = self.files[span.file], span.blocks[0].offset
        stream, text = utf8_from(file, span.bookmark, offset), b""
        for block in span.blocks:
            while len(text) < block.offset - offset + block.size and (more := next(stream, b"")):
                text += more
            text, offset = text[block.offset - offset :], block.offset
            whole = b"[%b]" % text[: block.size] if block.hint else text[: block.size]
            for records, batch in self._format.rows_of(whole, file.name):
                batch = self._format.converted(batch, self._columns, file.name)
                yield batch, records.lines + block.line - 1


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)
