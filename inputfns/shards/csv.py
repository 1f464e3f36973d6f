"""Delimited text, with pandas' labels for columns and pandas' missing values."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.shards.dtypes import Dtype
from inputfns.shards.frames import column_mismatch
from inputfns.shards.text import Key, TextReader
from inputfns.sources.arrays import TEXT
from inputfns.sources.text.cells import MISSING, null_if_in
from inputfns.sources.text.csv import CsvFormat, CsvProfile
from inputfns.sources.text.dialect import Dialect
from inputfns.sources.text.parsed import ParsedFile
from inputfns.sources.text.type_inference import trimmed
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths
from inputfns.support.user_warnings import warn

Usecols = list[Key] | Callable[[Key], bool] | None

_NULL_IN_TEXT = MISSING - {"Null", "NaT", "\\N"} | {"NaN", "nan", "-NaN", "-nan"}


class PandasCsvFormat(CsvFormat):
    """Names each column by the text of pandas' label for it."""

    dtypes_name, na_is_text = "dtype", False
    usecols: Usecols = None
    given_labels: list[Key] | None = None

    def column_names(self, dialect: Dialect, file: str) -> tuple[list[str], set[str]]:
        labels = self.labels(dialect, file)
        for key in self.usecols if isinstance(self.usecols, list) else ():
            keys = range(len(labels)) if isinstance(key, int) else labels
            if key not in keys and (isinstance(key, int) or self.given_labels):
                raise InputError(
                    f"usecols has {key!r}, but {file} has no such column when split at "
                    f"{dialect.sep!r}.",
                    f"Give a position from 0 to {len(keys) - 1}."
                    if isinstance(key, int)
                    else suggest(key, keys),
                )
        names, header = list(map(str, labels)), () if self.given_labels else dialect.header or ()
        return names, {name for name, text in zip(names, header, strict=False) if not text}

    def labels(self, dialect: Dialect, file: str) -> list[Key]:
        given, usecols, width = self.given_labels, self.usecols, dialect.width
        if given and len(given) == width:
            return given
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
        labels: dict[Key, None] = {}
        for place, text in enumerate(dialect.header):
            label, copies = text or f"Unnamed: {place}", 0
            while label in labels or (copies and label in dialect.header):
                copies += 1
                label = f"{text}.{copies}"
            labels[label] = None
        return list(labels)


class CsvReader(TextReader[CsvProfile, set[str]]):
    """A block's summary is the columns that are text because they hold a cell such as NA."""

    _format: PandasCsvFormat

    def __init__(
        self,
        format: PandasCsvFormat,
        paths: Paths,
        filesystem: FileSystem | None,
        parse_dates: list[Key],
        keep_default_na: bool,
    ) -> None:
        super().__init__(format, paths, filesystem)
        self._dates, self._keep_default_na = parse_dates, keep_default_na
        self._usecols = format.usecols if isinstance(format.usecols, list) else []

    def _summarize(self, batch: pa.RecordBatch) -> set[str]:
        if self._keep_default_na:
            return set()
        unlisted = pa.array(MISSING.difference(self._format.options.na_values), pa.string())
        return {
            name
            for name, cells in zip(batch.schema.names, batch.columns, strict=True)
            if pc.is_in(pc.utf8_trim_whitespace(cells.fill_null("")), unlisted).true_count
        }

    def _is_wanted(self, label: Key, place: int | None = None) -> bool:
        usecols = self._format.usecols
        if isinstance(usecols, list):
            return (place if isinstance(usecols[0], int) else label) in usecols
        return usecols is None or bool(usecols(label))

    def _select(self, summaries: Sequence[set[str]]) -> None:
        self._literal = set().union(*summaries)
        self._stored = {  # the label and the place of each column that the files hold
            str(label): (label, place)
            for file in self._profiles
            if file.dialect
            for place, label in enumerate(self._format.labels(file.dialect, file.name))
        }
        self._labels = {name: key[0] for name, key in self._stored.items() if self._is_wanted(*key)}
        for name in filter(self._is_wanted, self._partitions.names):
            self._labels.setdefault(name, name)
        if not self._stored:
            return
        known = {key for keys in self._keys().values() for key in keys}
        for argument, keys in (("usecols", self._usecols), ("parse_dates", self._dates)):
            for key in (key for key in keys if key not in known):
                problem = f"{argument} has {key!r}, which {self.name} lacks."
                raise InputError(problem, suggest(key, self._stored))
        if not self._labels:
            raise InputError(f"usecols picks no column of {self.name}.", "Pick at least one.")
        if mismatch := column_mismatch(
            (file.name, [name for name in self._labels if name in file.columns or name in folders])
            for file, folders, rows in zip(self._profiles, self._constants, self._rows, strict=True)
            if rows
        ):
            warn(
                f"{mismatch}, so they are missing in its rows. If these are different tables, "
                "read each by its own path or glob; or pick the shared columns with usecols=[...]."
            )

    def _keys(self) -> dict[str, Sequence[Key]]:
        return {**super()._keys(), **self._stored}

    def _infer(self, files: Sequence[ParsedFile], dtype: Mapping[Hashable, Dtype]) -> None:
        super()._infer(files, dtype)
        names_a_column = any(isinstance(key, str) for key in [*dtype, *self._usecols, *self._dates])
        if self._columns.header_warning and not names_a_column:
            warn(self._columns.header_warning)

    def _is_date(self, name: str) -> bool:
        return any(key in self._dates for key in self._stored.get(name, ()))

    def _default_type(self, name: str) -> np.dtype | None:
        if self._is_date(name):
            return np.dtype("M8[us]")
        return TEXT if name in self._literal else super()._default_type(name)

    def _convert(self, name: str, cells: pa.Array, file: str) -> pa.Array:
        inferred = self._columns.inferred[name]
        if inferred.kind or inferred.type != pa.string():
            return inferred.convert(cells, file)
        is_text_by_default = name in self._asked and self._dtypes[name] is None
        values = inferred.convert(trimmed(cells) if is_text_by_default else cells, file)
        if self._keep_default_na:
            return null_if_in(values, _NULL_IN_TEXT)
        if "" in self._format.options.na_values:
            return values
        cells = cells.cast(pa.string()).fill_null("")
        return pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells), ""), cells, values)
