"""Delimited text, with pandas' labels for columns and pandas' missing values.

The parser is that of `csv_input_fn`, and this module adds the rules of `pandas.read_csv`. The
parser knows a column by its *name*, which is always text. pandas knows it by its *label*, which may
be a number. A column's name is the text of its label.
"""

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

# The cells that pandas takes for missing in a column of text.
_NULL_IN_TEXT = MISSING - {"Null", "NaT", "\\N"} | {"NaN", "nan", "-NaN", "-nan"}


class PandasCsvFormat(CsvFormat):
    """Names each column by the text of pandas' label for it."""

    # Messages name the argument `dtype`. The parser does not keep "NA" as a value in a column of
    # text, since `CsvReader._convert` decides that.
    dtypes_name, na_is_text = "dtype", False
    # `read_csv` sets these two to its `usecols` and its `names`.
    usecols: Usecols = None
    given_labels: list[Key] | None = None

    def column_names(self, dialect: Dialect, file: str) -> tuple[list[str], set[str]]:
        """Return the columns' names, and the set of those whose cell in the header is empty.

        With given `names`, that set is empty. It raises for a position in `usecols` that the file
        lacks, and for a name in `usecols` that is not among the given `names`.
        """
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
        """Return the label that pandas would give each of the file's columns.

        - Given `names` label all columns, or only those in `usecols`. In a file of three columns,
          `names=["x", "y"]` with `usecols=[0, 2]` gives "x", "Unnamed: 1" and "y". If `usecols`
          has names and not positions, the names label the first columns.
        - Without names or a header, the labels are 0, 1, 2 and so on.
        - A header's repeated and empty cells are made distinct: `a,a,` gives "a", "a.1" and
          "Unnamed: 2".
        """
        names, usecols, width = self.given_labels, self.usecols, dialect.width
        if names and len(names) == width:
            return names
        if names and isinstance(usecols, list) and len(usecols) == len(names):
            positions = sorted(usecols) if isinstance(usecols[0], int) else range(len(names))
            named = dict(zip(positions, names, strict=True))
            return [named.get(position, f"Unnamed: {position}") for position in range(width)]
        if names:
            raise InputError(
                f"names has {len(names):,} entries, but {file} has {width:,} when split at "
                f"{dialect.sep!r}.",
                "Name each column, or each one in usecols, or pass sep=.",
            )
        if dialect.header is None:
            return list(range(width))
        labels: dict[Key, None] = {}
        for position, text in enumerate(dialect.header):
            text = text or f"Unnamed: {position}"
            label, copies = text, 0
            while label in labels or (copies and label in dialect.header):
                copies += 1
                label = f"{text}.{copies}"
            labels[label] = None
        return list(labels)


class CsvReader(TextReader[CsvProfile, set[str]]):
    """Reads delimited text by pandas' rules.

    With `keep_default_na=False`, a cell such as NA is no null unless `na_values` lists it, and so
    makes its column text. A block's summary is the set of columns that hold such a cell.
    """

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
        # `_dates` has the labels or positions of the columns to parse as dates. `_usecols` is empty
        # unless `usecols` is a list.
        self._dates, self._keep_default_na = parse_dates, keep_default_na
        self._usecols = format.usecols if isinstance(format.usecols, list) else []

    def _summarize(self, batch: pa.RecordBatch) -> set[str]:
        """Return the columns with a cell such as NA that is to stay text, and not become a null."""
        if self._keep_default_na:
            return set()
        unlisted = pa.array(MISSING.difference(self._format.options.na_values), pa.string())
        return {
            name
            for name, cells in zip(batch.schema.names, batch.columns, strict=True)
            if pc.is_in(pc.utf8_trim_whitespace(cells.fill_null("")), unlisted).true_count
        }

    def _is_wanted(self, label: Key, place: int | None = None) -> bool:
        """Return whether `usecols` picks the column with this label, at the position `place`.

        A column that comes from `key=value` folders has no position.
        """
        usecols = self._format.usecols
        if isinstance(usecols, list):
            return (place if isinstance(usecols[0], int) else label) in usecols
        return usecols is None or bool(usecols(label))

    def _select(self, summaries: Sequence[set[str]]) -> None:
        """Set the labels, check the arguments that name columns, and warn if the files differ."""
        # `_literal` has the columns that must be text, because they hold a cell such as NA.
        self._literal = set().union(*summaries)
        self._stored = {  # by name, the label and position of each column that the files hold
            str(label): (label, position)
            for file in self._profiles
            if file.dialect
            for position, label in enumerate(self._format.labels(file.dialect, file.name))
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
        """Return the keys of each column: its label and, if the files hold it, its position."""
        return {**super()._keys(), **self._stored}

    def _infer(self, files: Sequence[ParsedFile], dtype: Mapping[Hashable, Dtype]) -> None:
        super()._infer(files, dtype)
        # A caller who names a column in an argument has settled any doubt about the header.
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
        """Return the cells as values. In a column of text, pandas' rules decide which are null."""
        inferred = self._columns.inferred[name]
        if inferred.kind or inferred.type != pa.string():
            return inferred.convert(cells, file)
        # Text that `dtype` asks for keeps its spaces. A column that only `_default_type` made text,
        # such as one of dates, is trimmed like any other.
        is_text_by_default = name in self._asked and self._dtypes[name] is None
        values = inferred.convert(trimmed(cells) if is_text_by_default else cells, file)
        if self._keep_default_na:
            return null_if_in(values, _NULL_IN_TEXT)
        if "" in self._format.options.na_values:
            return values
        # Nothing says that a blank cell is missing, so it stays the text that it was.
        cells = cells.cast(pa.string()).fill_null("")
        return pc.if_else(pc.equal(pc.utf8_trim_whitespace(cells), ""), cells, values)
