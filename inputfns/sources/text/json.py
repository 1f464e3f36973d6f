"""The format of JSON Lines, or of an array of records.

`json_records` cuts the text into blocks of whole records. Arrow parses each block, and Python's
`json` takes over for a block that Arrow refuses or might round. JSON has types of its own, so only
strings are examined further, to see whether they are dates.

A column whose values fit no one type does not stop the parse. It is stored as text, and is an error
only if it is selected and `dtypes` does not settle it.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as pajson

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.text.cells import ColumnProfile, FileProfile, TypeInferrer, ValueOptions
from inputfns.sources.text.decoding import arrow_reader
from inputfns.sources.text.format import (
    Encoding,
    ParsedBlock,
    StoredBatches,
    T,
    TextFormat,
    stray_error,
)
from inputfns.sources.text.json_lines import has_a_record_a_line, sound_lines
from inputfns.sources.text.json_records import BadRecord, JsonRecords, invalid, record_blocks
from inputfns.sources.text.type_inference import InferredColumns
from inputfns.store.plain_data import storable

_MOST_GROWTH = 3  # A block's columns are stored whole if they take at most this times its text.
_LONG_WHOLE = re.compile(rb"[:,\[]\s*-?[0-9]{16,}\s*[,\]}]")  # one that float64 may round
_HALF_PAIR = re.compile(r"[\ud800-\udfff]")  # half of a surrogate pair, which UTF-8 cannot hold


@storable
class JsonProfile(FileProfile):
    """A file's profile, with the types that JSON's own values have."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.schema = pa.schema([])
        self.conflicts: dict[str, InputError] = {}  # between the types of two blocks
        self.mixed: dict[str, tuple[str, int]] = {}  # a value that fits no type, and its line
        self.nested: set[str] = set()  # the columns with a list or an object
        self.unsigned: set[str] = set()  # the columns with a number that only uint64 holds
        self.is_array = False
        self.may_be_table = False  # It is one object, with lists that could be rows or columns.


class JsonFormat(TextFormat[JsonProfile]):
    suffixes = (".json", ".jsonl", ".ndjson")

    def __init__(self, encoding: Encoding = None, dayfirst: bool | None = None) -> None:
        super().__init__(encoding, ValueOptions(self.dtypes_name, dayfirst, only_dates=True))
        self._leave_out = f"or leave it out with {self.columns_name}=[...]."

    def parse(
        self,
        read: Callable[[], Iterator[bytes]],
        file: str,
        keep: Callable[[ParsedBlock], T],
        skip_errors: int | None,
    ) -> tuple[JsonProfile, list[T]]:
        """Parse one file. See `TextFormat.parse`.

        A damaged line spoils the count of brackets after it. So the file is then parsed a second
        time, with such lines blanked. That is possible only for JSON Lines.
        """

        def check(text: bytes, line: int) -> None:
            for records in record_blocks([text], file, line):
                _parsed(records, JsonProfile(file))

        skips = SkipList(skip_errors)
        try:
            return self._parse(read(), file, keep)
        except BadRecord as error:
            if skip_errors is None or not has_a_record_a_line(read(), file, check):
                raise
            if not skip_errors:
                skips.add(Skipped.of(error, file))  # It raises, and names the option.
        profile, kept = self._parse(sound_lines(read(), file, check, skips), file, keep)
        profile.skipped = skips.entries
        return profile, kept

    def _parse(
        self, text: Iterator[bytes], file: str, keep: Callable[[ParsedBlock], T]
    ) -> tuple[JsonProfile, list[T]]:
        """Make one attempt at a file, and unify the schemas of its blocks in the profile."""
        profile, kept = JsonProfile(file), []

        def block_schemas() -> Iterator[tuple[str, pa.Schema]]:
            for block in self._blocks(text, profile):
                kept.append(keep(block))
                yield f"{file} (from line {block.lines[0]:,})", block.batch.schema

        profile.schema, profile.conflicts = schemas.unify(block_schemas())
        return profile, kept

    def _blocks(self, text: Iterator[bytes], profile: JsonProfile) -> Iterator[ParsedBlock]:
        """Yield a file's blocks, and fill in its `profile` on the way.

        After the last block, it raises if the file is a single object that holds a whole table.
        """
        count = 0
        for records in record_blocks(text, profile.name):
            batch, rows = _parsed(records, profile), len(records.lines)
            inferrer = TypeInferrer(profile, self.options, records.lines)
            for name, values in zip(batch.schema.names, batch.columns, strict=True):
                column = profile.columns.setdefault(name, ColumnProfile())
                if values.type == pa.string():
                    inferrer.examine(name, values)
                    continue
                column.count += rows - values.null_count
                if pa.types.is_nested(values.type):
                    profile.nested.add(name)
                elif values.type == pa.uint64():
                    profile.unsigned.add(name)
            schemas.check_width(len(profile.columns), profile.name)
            count, profile.is_array = count + rows, records.in_array
            yield ParsedBlock(
                records.lines, len(records.text), batch, _to_store(batch, records.text)
            )
        if count == 1 and not profile.is_array:
            profile.may_be_table = _may_be_table(batch)
            if _is_frame(batch.schema):
                raise InputError(
                    f"{profile.name} is one object that seems to hold a whole table, as pandas' "
                    "to_json() writes by default.",
                    "Write it with to_json(orient='records'), or put the object in [ ] if it is a "
                    "single row.",
                )

    def load(
        self,
        parsed: StoredBatches,
        stored: Sequence[int],
        names: Sequence[str],
        types: InferredColumns,
    ) -> dict[str, pa.Array]:
        """Return those of the named columns that a stored block has.

        If one of them was too large to store (see `_to_store`), the block's text is parsed again.
        """
        batch = parsed.batch(stored[0], names)
        if stored[1:] and batch.num_columns < len(names):
            [sparse] = parsed.batch(stored[1]).to_pylist()
            if len(held := set(sparse["names"]).intersection(names)) > batch.num_columns:
                [records] = record_blocks([sparse["text"]], "")
                batch = _parsed(records, JsonProfile("")).select(list(held))
        return dict(zip(batch.schema.names, batch.columns, strict=True))

    def infer(self, files: Sequence[JsonProfile], asked: Mapping[str, np.dtype]) -> InferredColumns:
        """Return the columns' types: JSON's own, unified, with dates found among the strings.

        A column of mixed types, within a block or between blocks or files, gets an error. It is
        read as text instead if `asked` gives it a type and it holds no lists or objects.
        """
        schema, conflicts = schemas.unify((file.name, file.schema) for file in files)
        nested = set().union(*(file.nested for file in files))
        mixed: dict[str, InputError] = {}
        for file in reversed(files):
            conflicts |= file.conflicts
            mixed |= {name: self._mixed(name, file) for name in file.mixed}
        remedy = f"Write both with one type, {self._leave_out}"
        mixed = {name: InputError(each.problem, remedy) for name, each in conflicts.items()} | mixed
        types = dict(zip(schema.names, schema.types, strict=True))
        unsigned = set().union(*(file.unsigned for file in files))
        types |= {name: pa.uint64() for name in unsigned if types[name] == pa.int64()}
        declared = {name: pa.string() for name in mixed if name in asked and name not in nested}
        texts = [name for name in types if types[name] == pa.string() and name not in mixed]
        columns = InferredColumns(texts, files, self.options, asked)
        columns.types = types | declared | columns.types  # The pipeline casts a declared column.
        columns.problems |= {name: error for name, error in mixed.items() if name not in declared}
        if files and all(file.may_be_table for file in files):
            columns.warn(
                f"{files[0].name} is one object, so it is read as one row, though its lists could "
                "be a table. Write one object for each row, or put it in [ ] if one row is right."
            )
        return columns

    def strays(self, files: Sequence[JsonProfile]) -> list[InputError]:
        """Return an error for each file that seems to be a server's complaint.

        That is one object, with none of the keys of the files that have several rows.
        """

        def rows(file: JsonProfile) -> int:
            return max((column.count for column in file.columns.values()), default=0)

        tables = [file for file in files if rows(file) > 1]
        known = {name for file in tables for name in file.columns}
        return [
            stray_error(file.name, tables[0].name, list(file.columns))
            for file in files
            if tables and rows(file) == 1 and known.isdisjoint(file.columns)
        ]

    def _mixed(self, name: str, file: JsonProfile) -> InputError:
        """Return the error for a column of this file that holds a value of no fitting type."""
        value, line = file.mixed[name]
        reason = "and no one type holds that and its other values exactly"
        as_text = f"pass {self.options.declaring(name)}"
        if _HALF_PAIR.search(value):
            reason, as_text = "which holds half of a character", f"{as_text} to read that as ?"
        shown = value[:80].encode(errors="backslashreplace").decode()
        return InputError(
            f"column {name!r} is {shown} at line {line:,} of {file.name}, {reason}.",
            "Mend the value, " + f"{as_text}, " * (name not in file.nested) + self._leave_out,
            path=file.name,
        )


def _to_store(batch: pa.RecordBatch, text: bytes) -> list[pa.RecordBatch]:
    """Return the batches to store for a block: the batch itself, unless it far outgrows the text.

    Each absent key costs a null, so records with many different keys take far more room as columns
    than as text. So do long lists of one-digit numbers. Then there are two batches. The first has
    the fullest columns, up to the size of the text. The second has the text and all the columns'
    names. `load` parses the text again only when it needs a column that the first batch lacks.
    """
    if batch.nbytes <= _MOST_GROWTH * len(text):
        return [batch]
    fullest_first = np.argsort([column.null_count for column in batch.columns], kind="stable")
    sizes = np.cumsum([batch.column(int(index)).nbytes for index in fullest_first])
    dense = batch.select(fullest_first[sizes <= len(text)].tolist())
    return [dense, pa.record_batch({"text": [text], "names": [batch.schema.names]})]


def _parsed(records: JsonRecords, profile: JsonProfile) -> pa.RecordBatch:
    """Return the records as a batch. Arrow parses them if it can, and else Python does, row by row.

    The slow way names the record at fault, and keeps values that Arrow would refuse or round. A
    column that fits no one type becomes text, and is noted in `profile.mixed`.
    """
    if (batch := _read_fast(records)) is not None:
        return batch
    rows, file = [], profile.name
    spans = itertools.pairwise([*records.starts.tolist(), len(records.text)])
    for (start, end), line in zip(spans, records.lines.tolist(), strict=True):
        try:
            text = records.text[start:end].decode().rstrip(" \t\r\n\x1e")
            rows.append(json.loads(text, object_pairs_hook=_object))
        except json.JSONDecodeError as error:
            raise invalid(error, file, line) from None
        except ValueError as error:
            raise BadRecord(f"line {line:,} of {file}: {error}.", "Mend it.") from None
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = [row.get(name) for row in rows]
        if (array := _exact(values)) is None:
            index = _culprit(values)
            shown = json.dumps(values[index], ensure_ascii=False)
            profile.mixed.setdefault(name, (shown, int(records.lines[index])))
            if any(isinstance(value, (list, dict)) for value in values):
                profile.nested.add(name)
            texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
            array = pa.array([v and v.encode(errors="replace") for v in texts], pa.string())
        columns[name] = array
    return pa.record_batch(columns)


def _is_frame(schema: pa.Schema) -> bool:
    """Tell whether all fields are objects with the same keys, which could be labels of rows.

    pandas writes `{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}` for a table of two rows. If there
    is only one field, its keys must be digits.
    """
    if not schema.names or not all(map(pa.types.is_struct, schema.types)):
        return False
    first, *others = ({field.name for field in kind} for kind in schema.types)
    are_labels = all(keys == first for keys in others) if others else all(map(str.isdigit, first))
    return bool(first) and are_labels


def _may_be_table(row: pa.RecordBatch) -> bool:
    """Return whether a row holds a list of several objects, or only lists of one length.

    Lists of fewer than two items do not count.
    """
    lists = [column.values for column in row.columns if pa.types.is_list(column.type)]
    lists = [values for values in lists if len(values) > 1]
    is_grid = len(lists) == row.num_columns and len(set(map(len, lists))) == 1
    return is_grid or any(pa.types.is_struct(values.type) for values in lists)


def _read_fast(records: JsonRecords) -> pa.RecordBatch | None:
    """Parse with Arrow, or return None where it fails or may have rounded a whole number."""

    def read(text: bytes, schema: pa.Schema | None) -> pa.Table:
        return pajson.read_json(
            arrow_reader(text),
            pajson.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pajson.ParseOptions(explicit_schema=schema, newlines_in_values=True),
        )

    try:
        table = read(records.text, None)
        schema = pa.schema(schemas.map_type(pa.struct(table.schema), _as_written))
        # Arrow miscounts the nulls that open a list, unless it knows the type beforehand.
        if schema != table.schema or re.search(rb"\[\s*null", records.text):
            table = read(records.text, schema)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    if table.num_rows != len(records.lines) or not table.num_columns:
        return None
    batch = table.combine_chunks().to_batches()[0]
    may_round = any(map(_has_huge_float, batch.columns)) and _LONG_WHOLE.search(records.text)
    return None if may_round else batch


def _as_written(kind: pa.DataType) -> pa.DataType:
    """Undo Arrow's guess that some text is a date: one block cannot tell."""
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_huge_float(array: pa.Array) -> bool:
    """Tell whether the array holds, at any depth, a float that may be a rounded whole number."""
    if pa.types.is_struct(array.type):
        return any(map(_has_huge_float, array.flatten()))
    if pa.types.is_list(array.type):
        return _has_huge_float(array.flatten())
    return array.type == pa.float64() and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return a JSON object as a dict. Raise ValueError for a repeated or unencodable key."""
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is there twice")
    "".join(found).encode()  # half a surrogate pair raises
    return found


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)  # JSON has one kind of number.


def _kinds(value: object, path: tuple[str | None, ...] = ()) -> Iterator[tuple[object, type]]:
    """Yield the path and the kind of a value, and of each value inside it.

    A path is the keys that lead to the value, with None for any item of a list. Nulls are left out.
    """
    if value is not None:
        yield path, _kind(value)
    if isinstance(value, (list, dict)):
        items = value.items() if isinstance(value, dict) else ((None, each) for each in value)
        for key, each in items:
            yield from _kinds(each, (*path, key))


def _exact(values: list[object]) -> pa.Array | None:
    """Return the values as one array, or None if no type holds them all unchanged."""
    kinds = {each for value in values for each in _kinds(value)}
    if len(dict(kinds)) < len(kinds):  # Some path has two kinds.
        return None
    is_whole = all(value is None or type(value) is int for value in values)
    for kind in (None, pa.uint64()) if is_whole else (None,):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(values, kind)
    return None


def _culprit(values: list[object]) -> int:
    """Return the index of the value to blame, among values that fit no one type.

    If they are of several kinds, it is the first of the rarest kind: 2 for `[1, 2, "x", 3]`.
    Otherwise a bisection finds the first value that fits no type together with those before it.
    """
    kinds = list(map(_kind, values))
    counts = Counter(kind for kind in kinds if kind is not type(None))
    if len(counts) > 1:
        return kinds.index(counts.most_common()[-1][0])
    ends = range(1, len(values))
    return bisect.bisect_left(ends, True, key=lambda end: _exact(values[:end]) is None)
