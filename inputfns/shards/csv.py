"""Delimited text, with pandas' names for columns and pandas' missing values."""

from __future__ import annotations

import bisect
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.shards.frames import column_mismatch
from inputfns.shards.text import Block, Span, Survey, TextReader
from inputfns.sources.arrays import TEXT
from inputfns.sources.text import numbers
from inputfns.sources.text.cells import MISSING
from inputfns.sources.text.csv import CsvFormat, CsvRows
from inputfns.sources.text.decoding import count_lines, utf8_blocks, utf8_from
from inputfns.sources.text.dialect import Dialect
from inputfns.sources.text.records import whole_lines
from inputfns.sources.text.type_inference import Findings
from inputfns.storage.file import File
from inputfns.storage.listing import Paths

_NULL_IN_TEXT = sorted(MISSING - {"Null", "NaT", "\\N"} | {"NaN", "nan", "-NaN", "-nan"})


class _Heading(NamedTuple):
    label: Any
    place: int
    is_wanted: bool


@dataclasses.dataclass
class _CsvSurvey(Survey):
    headings: dict[str, _Heading] = dataclasses.field(default_factory=dict)
    literal: set[str] = dataclasses.field(default_factory=set)
    """Columns with a cell such as NA, which `keep_default_na=False` makes text."""


class CsvReader(TextReader[_CsvSurvey]):
    """A block's hint is the line that starts at its offset."""

    _format: CsvFormat

    def __init__(
        self,
        paths: Paths,
        names: Sequence[Any] | None,
        usecols: Any,
        parse_dates: Sequence[Any],
        keep_default_na: bool,
        filesystem: Any,
        **settings: Any,
    ) -> None:
        self._given, self._usecols = names, usecols
        self._dates, self._keeps_default_na = parse_dates, keep_default_na
        format = CsvFormat(names=names and list(map(str, names)), **settings)
        super().__init__(format, paths, filesystem)

    def survey(self, file: File) -> _CsvSurvey:
        return self._format.first_that_reads(lambda format: self._survey(file, format))

    def _survey(self, file: File, format: CsvFormat) -> _CsvSurvey:
        survey = _CsvSurvey()
        starts: list[tuple[int, int]] = []  # the line and the offset of each block of whole lines
        unlisted = pa.array(sorted(MISSING - set(self._format.spelling.na_values)), pa.string())

        def blocks() -> Iterator[bytes]:
            line, offset = 1, 0
            text = utf8_blocks(file, self._format.encoding, survey.bookmarks)
            for block in whole_lines(text, file.name):
                starts.append((line, offset))
                line, offset = line + count_lines(block), offset + len(block)
                yield block

        def naming(dialect: Dialect, name: str) -> tuple[list[str], set[str]]:
            survey.headings = self._headings_of(dialect, name)
            names = list(survey.headings)
            header = () if self._given else dialect.header or ()
            return names, {each for each, text in zip(names, header, strict=False) if not text}

        def keep(rows: CsvRows) -> None:
            columns, first, count = rows.cells.columns, int(rows.lines[0]), len(rows.lines)
            line, offset = starts[bisect.bisect_right(starts, first, key=lambda s: s[0]) - 1]
            text = sum(pc.sum(pc.binary_length(each)).as_py() or 0 for each in columns)
            survey.blocks.append(Block(offset, text + count * len(columns), first, count, line))
            if not self._keeps_default_na:
                for name, cells in zip(rows.cells.schema.names, columns, strict=True):
                    if pc.is_in(pc.utf8_trim_whitespace(cells.fill_null("")), unlisted).true_count:
                        survey.literal.add(name)

        survey.findings = format.parse_lines(blocks(), file.name, keep, naming)
        survey.filled.update({name: each.count for name, each in survey.findings.columns.items()})
        return survey

    def _headings_of(self, dialect: Dialect, file: str) -> dict[str, _Heading]:
        labels, usecols = self._file_labels(dialect, file), self._usecols
        if usecols is None or callable(usecols):
            wanted = [usecols is None or bool(usecols(label)) for label in labels]
        else:
            keys = range(len(labels)) if isinstance(usecols[0], int) else labels
            wanted = [key in usecols for key in keys]
            for key in usecols:
                if key not in keys and (isinstance(key, int) or self._given):
                    raise InputError(
                        f"usecols has {key!r}, but {file} has no such column when split at "
                        f"{dialect.sep!r}.",
                        suggest(key, keys),
                    )
        return {str(label): _Heading(label, at, wanted[at]) for at, label in enumerate(labels)}

    def _file_labels(self, dialect: Dialect, file: str) -> list[Any]:
        given, usecols, width = self._given, self._usecols, dialect.width
        if given and len(given) == width:
            return list(given)
        if given and isinstance(usecols, list) and len(usecols) == len(given):
            places = sorted(usecols) if isinstance(usecols[0], int) else range(len(given))
            named = dict(zip(places, given, strict=True))
            return [named.get(place, f"Unnamed: {place}") for place in range(width)]
        if given:
            raise InputError(
                f"names has {len(given):,} entries, but {file} has {width:,} when split at "
                f"{dialect.sep!r}.",
                "Name each column, or each one in usecols, or pass sep=.",
            )
        if dialect.header is None:
            return list(range(width))
        labels: dict[str, None] = {}
        for place, text in enumerate(dialect.header):
            label, copies = text or f"Unnamed: {place}", 0
            while label in labels or (copies and label in dialect.header):
                copies += 1
                label = f"{text}.{copies}"
            labels[label] = None
        return list(labels)

    def _merge(self, surveys: Sequence[_CsvSurvey]) -> None:
        self._literal = set().union(*(each.literal for each in surveys))
        self._layouts = [(each.findings.dialect, each.headings) for each in surveys]
        self._headings = {k: v for each in surveys for k, v in each.headings.items()}
        self._labels = {k: v.label for k, v in self._headings.items() if v.is_wanted}
        usecols = self._usecols
        for name in self._partitions.names:
            if usecols is None or (usecols(name) if callable(usecols) else name in usecols):
                self._labels.setdefault(name, name)
        if not self._headings:
            return
        labels = [key for keys in self._keys().values() for key in keys]
        for argument, keys in (("usecols", usecols), ("parse_dates", self._dates)):
            for key in keys if isinstance(keys, list) else ():
                if key not in labels:
                    raise InputError(
                        f"{argument} has {key!r}, which {self._name} lacks. "
                        + suggest(key, self._headings)
                    )
        if not self._labels:
            raise InputError(f"usecols picks no column of {self._name}.", "Pick at least one.")
        if mismatch := column_mismatch(
            (file.name, [name for name in self._labels if name in each.headings or name in folders])
            for file, each, folders in zip(self.files, surveys, self._constants, strict=True)
            if each.blocks
        ):
            warnings.warn(
                f"{mismatch}, so they are missing in its rows. If these are different tables, "
                "read each by its own path or glob; or pick the shared columns with usecols=[...].",
                stacklevel=1,
            )

    def _keys(self) -> dict[str, list[Any]]:
        return super()._keys() | {k: [v.label, v.place] for k, v in self._headings.items()}

    def settle(self, surveys: Sequence[_CsvSurvey], asked: Mapping[Any, Any]) -> None:
        super().settle(surveys, asked)
        keys = [*asked, *(self._usecols if isinstance(self._usecols, list) else ()), *self._dates]
        if self._columns.header_doubt and not any(isinstance(key, str) for key in keys):
            warnings.warn(self._columns.header_doubt, stacklevel=1)

    def _is_date(self, name: str) -> bool:
        heading = self._headings.get(name)
        return heading is not None and (
            heading.label in self._dates or heading.place in self._dates
        )

    def _presumed(self, name: str, files: Sequence[Findings]) -> np.dtype | None:
        if self._is_date(name):
            return np.dtype("M8[us]")
        return TEXT if name in self._literal else super()._presumed(name, files)

    def _span(self, span: Span) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        file, first = self.files[span.file], span.blocks[0]
        dialect, headings = self._layouts[span.file]
        places = {name: headings[name].place for name in self._labels if name in headings}
        text = utf8_from(file, span.bookmark, first.offset)
        for cells, lines in self._format.cells_from(
            text, file.name, dialect, first.hint, first.line
        ):
            values = {name: self._values(name, cells[at], file) for name, at in places.items()}
            yield pa.record_batch(values), lines

    def _values(self, name: str, cells: pa.Array, file: File) -> pa.Array:
        conversion = self._columns.verdicts[name].conversion(file.name)
        spelling = self._format.spelling
        if conversion.reading is None and conversion.type == pa.string():
            trim = self._dtypes[name] is None  # also for dates that stay text
            values = dataclasses.replace(conversion, trim=trim).apply(cells, spelling)
            if self._keeps_default_na:
                return pc.if_else(pc.is_in(values, pa.array(_NULL_IN_TEXT)), None, values)
            if "" in spelling.na_values:
                return values
            is_blank = pc.equal(pc.utf8_trim_whitespace(cells.fill_null("")), "")
            return pc.if_else(is_blank, cells.fill_null(""), values)
        return numbers.without(conversion.apply(cells, spelling), spelling.na_values)
