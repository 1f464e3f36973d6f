"""JSON Lines, or an array of records. A piece is about a mebibyte of text."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as pajson

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.text.cells import ColumnProfile, Spelling, TypeInferrer
from inputfns.sources.text.decoding import owned
from inputfns.sources.text.format import Columns, TextFormat
from inputfns.sources.text.json_records import Records, invalid, record_blocks
from inputfns.sources.text.source import Piece, TextSource
from inputfns.sources.text.type_inference import Findings, settle

SUFFIXES = (".json", ".jsonl", ".ndjson")
_MOST_GROWTH = 3  # of the text, in scratch space
_LONG_WHOLE = re.compile(rb"[:,\[]\s*-?[0-9]{16,}\s*[,\]}]")
_HALF_PAIR = re.compile(r"[\ud800-\udfff]")
_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "text"}


class JsonRows(NamedTuple):
    records: Records
    batch: pa.RecordBatch
    """Their values, with dates still as text."""


@dataclasses.dataclass
class JsonFindings(Findings):
    schema: pa.Schema = dataclasses.field(default_factory=lambda: pa.schema([]))
    mixed: dict[str, str] = dataclasses.field(default_factory=dict)
    """The error for each column whose values no one type holds."""
    nested: set[str] = dataclasses.field(default_factory=set)
    unsigned: set[str] = dataclasses.field(default_factory=set)
    may_be_table: bool = False
    """It is one object, with lists in it that could be rows or columns."""


class JsonFormat(TextFormat[JsonFindings, JsonRows]):
    suffixes = SUFFIXES

    def __init__(self, *, encoding: str | None = None, dayfirst: bool | None = None) -> None:
        super().__init__(encoding, Spelling(dayfirst=dayfirst, only_dates=True))

    def parse(
        self, text: Iterable[bytes], file: str, keep: Callable[[JsonRows], None]
    ) -> JsonFindings:
        findings = JsonFindings(file)
        findings.schema, conflicts = schemas.unify(self._block_schemas(text, findings, keep))
        findings.mixed = conflicts | findings.mixed
        return findings

    def _block_schemas(
        self, text: Iterable[bytes], findings: JsonFindings, keep: Callable[[JsonRows], None]
    ) -> Iterator[tuple[str, pa.Schema]]:
        file, count, is_frame, names = findings.name, 0, False, set()
        for records in record_blocks(text, file):
            batch = _parsed(records, findings)
            count += len(records.lines)
            is_lone = count == 1 and not records.in_array
            is_frame = is_lone and _is_frame(batch.schema)
            findings.may_be_table = is_lone and _may_be_table(batch)
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                if pa.types.is_nested(column.type):
                    findings.nested.add(name)
                elif column.type == pa.uint64():
                    findings.unsigned.add(name)
                elif column.type == pa.string():
                    evidence = findings.columns.setdefault(name, ColumnProfile())
                    TypeInferrer(evidence, self.spelling, records.lines).examine(column)
            names.update(batch.schema.names)
            schemas.check_width(len(names), file)
            keep(JsonRows(records, batch))
            yield f"{file} (from line {records.lines[0]:,})", batch.schema
        if is_frame:
            raise InputError(
                f"{file} is one object that seems to hold a whole table, as pandas' to_json() "
                "writes by default.",
                "Write it with to_json(orient='records'), or put the object in [ ] if it is a "
                "single row.",
            )

    def rows_of(self, text: bytes, file: str) -> Iterator[JsonRows]:
        """Parse again some records that `parse` has seen. Their lines count from 1."""
        for records in record_blocks([text], file):
            yield JsonRows(records, _parsed(records, JsonFindings(file)))

    def settle(self, files: Sequence[JsonFindings], asked: Mapping[str, np.dtype]) -> Columns:
        stored, mixed = schemas.unify((file.name, file.schema) for file in files)
        for file in reversed(files):
            mixed.update(file.mixed)
        types = dict(zip(stored.names, stored.types, strict=True))
        unsigned = set().union(*(file.unsigned for file in files))
        types.update({name: pa.uint64() for name in unsigned if types[name] == pa.int64()})
        nested = set().union(*(file.nested for file in files))
        declared = [name for name in mixed if name in asked and name not in nested]
        types.update(dict.fromkeys(declared, pa.string()))  # the pipeline casts it from there
        texts = [name for name in types if types[name] == pa.string() and name not in mixed]
        verdicts, problems = settle(texts, files, self.spelling, asked)
        types.update({name: verdict.type for name, verdict in verdicts.items()})
        problems.update({name: why for name, why in mixed.items() if name not in declared})
        doubts = {name: verdict.doubt for name, verdict in verdicts.items() if verdict.doubt}
        if files and all(file.may_be_table for file in files):
            doubt = (
                f"{files[0].name} is one object, so it is read as one row, though its lists could "
                "be a table. Write one object for each row, or put it in [ ] if one row is right."
            )
            doubts.update(dict.fromkeys(types, doubt))
        return Columns(types, verdicts, problems, doubts)

    def converted(self, batch: pa.RecordBatch, columns: Columns, file: str) -> pa.RecordBatch:
        """Turn the text of the columns that proved to be dates into dates."""
        values = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, cells in values.items():
            if name in columns.verdicts and cells.type == pa.string():
                values[name] = columns.verdicts[name].conversion(file).apply(cells, self.spelling)
        return pa.record_batch(values)


class JsonSource(TextSource):
    """The `settings` are those of `JsonFormat`."""

    _format_class = JsonFormat
    _format: JsonFormat

    def _keep(self, file: int, rows: JsonRows) -> None:
        """Each absent key costs a null, so sparse columns are kept as text and parsed again."""
        batch, text = rows.batch, rows.records.text
        if batch.nbytes <= _MOST_GROWTH * len(text):
            self._store(file, len(rows.records.lines), batch)
            return
        nulls = [column.null_count for column in batch.columns]
        fullest_first = np.argsort(nulls, kind="stable")
        sizes = np.cumsum([batch.column(int(index)).nbytes for index in fullest_first])
        dense = batch.select(fullest_first[sizes <= len(text)].tolist())
        rest = pa.record_batch({"text": [text], "names": [batch.schema.names]})
        self._store(file, len(rows.records.lines), dense, rest)

    def _batch(self, piece: Piece, columns: Sequence[str]) -> pa.RecordBatch:
        name, batch = self._files[piece.file].name, self._scratch.get(piece.stored[0], columns)
        if piece.stored[1:] and batch.num_columns < len(columns):
            [rest] = self._scratch.get(piece.stored[1]).to_pylist()
            if len(held := set(rest["names"]).intersection(columns)) > batch.num_columns:
                [rows] = self._format.rows_of(rest["text"], name)
                batch = rows.batch.select([column for column in columns if column in held])
        return self._format.converted(batch, self._columns, name)


def _parsed(records: Records, findings: JsonFindings) -> pa.RecordBatch:
    batch = _read_fast(records)
    return _read_exactly(records, findings) if batch is None else batch


def _read_exactly(records: Records, findings: JsonFindings) -> pa.RecordBatch:
    """Parse row by row, to name a fault or to keep what Arrow would refuse or round."""
    rows, file = [], findings.name
    spans = itertools.pairwise([*records.starts.tolist(), len(records.text)])
    for (start, end), line in zip(spans, records.lines.tolist(), strict=True):
        try:
            text = records.text[start:end].decode().rstrip(" \t\r\n\x1e")
            rows.append(json.loads(text, object_pairs_hook=_object))
        except json.JSONDecodeError as error:
            raise invalid(error, file, line) from None
        except ValueError as error:
            raise InputError(f"line {line:,} of {file}: {error}.", "Mend it.") from None
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(rows)):
        values = [row.get(name) for row in rows]
        if (array := _exact(values)) is None:
            index = _culprit(values)
            is_flat = not any(isinstance(value, (list, dict)) for value in values)
            if not is_flat:
                findings.nested.add(name)
            is_cut = _HALF_PAIR.search(json.dumps(values[index], ensure_ascii=False))
            reason = (
                "which holds half of a character"
                if is_cut
                else "and no one type holds that and its other values exactly"
            )
            as_text = f"pass dtypes={{{name!r}: 'string'}}" + " to read that as ?" * bool(is_cut)
            findings.mixed.setdefault(
                name,
                f"column {name!r} is {json.dumps(values[index])[:80]} at line "
                f"{records.lines[index]:,} of {file}, {reason}. Mend the value, "
                + f"{as_text}, " * is_flat
                + "or leave it out with columns=[...].",
            )
            texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
            array = pa.array([v and v.encode(errors="replace") for v in texts], pa.string())
        columns[name] = array
    return pa.record_batch(columns)


def _is_frame(schema: pa.Schema) -> bool:
    """Tell whether all fields are objects with the same keys, which could be labels of rows."""
    if not schema.names or not all(map(pa.types.is_struct, schema.types)):
        return False
    first, *others = ({field.name for field in kind} for kind in schema.types)
    if others:
        return bool(first) and all(keys == first for keys in others)
    return bool(first) and all(key.isdigit() for key in first)


def _may_be_table(row: pa.RecordBatch) -> bool:
    """Tell whether a row holds a list of several objects, or only lists of one length."""
    lists = [column.values for column in row.columns if pa.types.is_list(column.type)]
    lists = [values for values in lists if len(values) > 1]
    is_grid = len(lists) == row.num_columns and len(set(map(len, lists))) == 1
    return is_grid or any(pa.types.is_struct(values.type) for values in lists)


def _read_fast(records: Records) -> pa.RecordBatch | None:
    """Parse with Arrow, or return None where it fails or may have rounded a whole number."""

    def read(text: bytes, schema: pa.Schema | None) -> pa.Table:
        return pajson.read_json(
            pa.BufferReader(owned(text)),
            pajson.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pajson.ParseOptions(explicit_schema=schema, newlines_in_values=True),
        )

    try:
        table = read(records.text, None)
        schema = pa.schema(_as_written(pa.struct(table.schema)))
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
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_written(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _has_huge_float(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_has_huge_float, array.flatten()))
    if pa.types.is_list(array.type):
        return _has_huge_float(array.flatten())
    return array.type == pa.float64() and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is there twice")
    for key in found:
        key.encode()  # half a surrogate pair raises
    return found


def _kinds(value: Any, path: tuple[str | None, ...] = ()) -> Iterator[tuple[Any, str]]:
    if isinstance(value, (list, dict)):
        yield path, type(value).__name__
        items = value.items() if isinstance(value, dict) else ((None, each) for each in value)
        for key, each in items:
            yield from _kinds(each, (*path, key))
    elif value is not None:
        yield path, _KINDS[type(value)]


def _exact(values: list[Any]) -> pa.Array | None:
    """Return the values as one array, if that changes none of them."""
    kinds = {each for value in values for each in _kinds(value)}
    if len(dict(kinds)) < len(kinds):
        return None
    is_whole = all(value is None or type(value) is int for value in values)
    for kind in (None, pa.uint64()) if is_whole else (None,):
        try:
            return pa.array(values, kind)
        except (pa.ArrowException, OverflowError, UnicodeError):
            continue
    return None


def _culprit(values: list[Any]) -> int:
    """Return the index of a value of the rarest kind, or the first that fits no type so far."""
    kinds = [_KINDS.get(type(value), type(value)) for value in values]
    counts = Counter(kind for kind in kinds if kind is not type(None))
    if len(counts) > 1:
        return kinds.index(counts.most_common()[-1][0])
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if _exact(values[:middle]) is None else (middle, bad)
    return good
