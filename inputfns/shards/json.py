"""JSON records, with pandas' choice of the columns that hold dates.

The parser is that of `json_input_fn`. pandas also takes numbers for dates if their column has a
name such as "created_at", and guesses their unit from their size. All shards must make the same
guess, so it goes by the least and greatest numbers of the whole column.
"""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.shards.text import Key, TextReader
from inputfns.sources.text.json import JsonFormat, JsonProfile
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths

# The nanoseconds in each unit, from the largest unit to the smallest.
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# A column with a number up to this is not taken for dates by its name alone.
_YEAR_SECONDS = 365 * 86400

_Extremes = dict[str, list[float]]
"""The least and greatest numbers of the columns that may be dates."""


class PandasJsonFormat(JsonFormat):
    """The format of `json_input_fn`, whose messages name the arguments of `read_json`."""

    dtypes_name, columns_name = "dtype", "usecols"


class JsonReader(TextReader[JsonProfile, _Extremes]):
    """Reads JSON by pandas' rules. A block's summary is its `_Extremes`."""

    def __init__(
        self,
        format: JsonFormat,
        paths: Paths,
        filesystem: FileSystem | None,
        usecols: Sequence[str] | None,
        dates: Sequence[Key],
        dates_by_name: bool,
        unit: str | None,
    ) -> None:
        """`dates` are the columns that `convert_dates` lists, and `unit` is `date_unit`.

        With `dates_by_name`, a name such as "created_at" also marks a column as dates.
        """
        super().__init__(format, paths, filesystem)
        self._usecols, self._dates, self._by_name, self._unit = usecols, dates, dates_by_name, unit

    def _summarize(self, batch: pa.RecordBatch) -> _Extremes:
        return {
            name: list(pc.min_max(values).as_py().values())
            for name, values in zip(batch.schema.names, batch.columns, strict=True)
            if self._is_date(name) and _is_number(values.type) and values.null_count < len(values)
        }

    def _is_date(self, name: str) -> bool:
        text = name.lower()
        is_named = text.endswith(("_at", "_time")) or text.startswith("timestamp")
        is_named = is_named or text in ("modified", "date", "datetime")
        return name in self._dates or (self._by_name and is_named)

    def _select(self, summaries: Sequence[_Extremes]) -> None:
        """Merge the blocks' extremes, check the arguments that name columns, and set the labels."""
        self._extremes: _Extremes = {}
        for name, ends in (item for each in summaries for item in each.items()):
            ends = [*ends, *self._extremes.get(name, ())]
            self._extremes[name] = [min(ends), max(ends)]
        stored = [name for file in self._profiles for name in file.schema.names]
        names = dict.fromkeys([*stored, *self._partitions.names])
        for argument, keys in (("convert_dates", self._dates), ("usecols", self._usecols or ())):
            for key in (key for key in keys if key not in names):
                problem = f"{argument} has {key!r}, which {self.name} lacks."
                raise InputError(problem, suggest(key, names))
        self._labels = {n: n for n in names if self._usecols is None or n in self._usecols}

    def _finish(self, name: str, array: pa.Array) -> pa.Array:
        """Return the numbers in a column of dates as timestamps, and any other column as it is.

        The numbers count from 1970. Unless `date_unit` gives the unit, it is the largest in which
        the whole column fits int64 nanoseconds. So 1,700,000,000 is in seconds, and
        1,700,000,000,000 in milliseconds. The whole column stays numbers if it fits no unit, or if
        `dtype` asks for a type other than dates. So it does if its least number is at most
        `_YEAR_SECONDS`, unless `convert_dates` names it.
        """
        ends, asked = self._extremes.get(name), self._asked.get(name)
        if not ends or not _is_number(array.type) or (asked is not None and asked.kind != "M"):
            return array
        if min(ends) <= _YEAR_SECONDS and name not in self._dates:
            return array
        for unit, scale in NANOSECONDS.items():
            if self._unit in (None, unit) and max(map(abs, ends)) * scale < 2**63:
                if pa.types.is_floating(array.type):
                    array, unit = pc.round(pc.multiply(array, scale)), "ns"
                return array.cast(pa.int64()).cast(pa.timestamp(unit))
        return array


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)
