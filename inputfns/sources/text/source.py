"""The source of text files, which are parsed once, into the store.

All files are parsed when the source is made, so their rows are counted and their damage is known
from the start. A read loads a block from the store, and converts its cells to the types that were
inferred from all the files together.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import BaseSource, Chunks, ReadOptions, with_locations
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.text.format import TextFormat
from inputfns.sources.text.parsed import ParsedFile, parse_file, parsed_key
from inputfns.storage.file import File, name_of
from inputfns.storage.file_sets import refuse_if_empty
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths
from inputfns.store.entries import EntryKey, digest_of_parts
from inputfns.store.pinned import Pinned
from inputfns.store.store import Store
from inputfns.support.progress import pass_progress


class TextSource(BaseSource):
    """The rows of CSV or JSON files. A piece is a block.

    The store keeps the values as they were written, so other `dtypes` need no second parse.
    `_parsed` has each file's stored blocks, and `_constants` its values of the partition columns.
    `_asked` has the types that `dtypes` asks for, and `_columns` the result of inference with them.
    """

    is_verified = True

    def __init__(
        self,
        format: TextFormat,
        paths: Paths,
        filesystem: FileSystem | None = None,
        dtypes: Mapping[str, object] | None = None,
        store: Store | None = None,
        skip_errors: int | None = None,
    ) -> None:
        self._format, self._asked, self.store = format, _resolved(dtypes or {}), store or Store()
        skips = SkipList(skip_errors)
        parsed_files = self._parse(format.find(paths, filesystem), skips)
        self._files, self._parsed = list(parsed_files), list(parsed_files.values())
        self.name, self.skipped = name_of(self._files), skips.entries
        self._partitions, self._constants = schemas.partition_values(self._files)
        keys = [parsed_key(format, file) for file in self._files]
        # A column's type and notation follow from all the files, so each piece depends on them all.
        everything = digest_of_parts(keys, self._constants)
        self._key = EntryKey((everything,), all(key.is_lasting for key in keys))
        self._pieces: list[tuple[int, int, list[int]]] = []  # file, first row, segments
        self.piece_rows: list[int] = []
        for number, parsed in enumerate(self._parsed):
            first_row = 0
            for block in parsed.contents.blocks:
                self._pieces.append((number, first_row, block.segments))
                self.piece_rows.append(block.rows)
                first_row += block.rows
        self._infer()

    def _parse(self, files: Sequence[File], skips: SkipList) -> dict[File, Pinned[ParsedFile]]:
        """Return the files that can be read, each with its blocks.

        Damaged files and lines go to `skips`, and so do files that are unlike all the tables.
        """
        format, found = self._format, {}

        def parse(file: File) -> Pinned[ParsedFile]:
            refuse_if_empty(file, files)
            with format.parsing(file, files):
                return parse_file(format, file, self.store, skips.limit, count_rows=bar.update)

        with pass_progress(None, "row", f"Parsing {name_of(files)}") as bar:
            for file, parsed in skips.readable(parse, files, for_each=map):
                with format.parsing(file, files):
                    skips.extend(parsed.contents.profile.skipped)
                found[file] = parsed
        strays = format.strays([parsed.contents.profile for parsed in found.values()])
        skips.extend(Skipped.of(error, error.path or "") for error in strays)
        names = {error.path for error in strays}
        return {file: parsed for file, parsed in found.items() if file.name not in names}

    def _infer(self) -> None:
        """Set the schema, problems and warnings from the profiles and the types asked for."""
        profiles = [parsed.contents.profile for parsed in self._parsed]
        self._columns = columns = self._format.infer(profiles, self._asked)
        self.schema = columns.schema(self.name, self._partitions)
        self.problems, self.column_warnings = columns.problems, columns.warnings
        filled = zip(self._parsed, profiles, self._constants, strict=True)
        names = (
            (profile.name, [*profile.columns, *folders])
            for parsed, profile, folders in filled
            if parsed.contents.blocks
        )
        self.lacking = schemas.lacking_columns(names, pa.schema(columns.types.items()))
        self.header_warning = columns.header_warning
        self.trimmed = {name for name, each in columns.inferred.items() if each.is_trimmed}
        if not self.piece_rows:
            remedy = "If that is a row, pass header=False."
            empty = InputError(f"{self.name} has a header and no rows.", remedy)
            columns.problems.update({f.name: empty for f in self.schema if f.type == pa.null()})

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        (file, first_row, stored), rows = self._pieces[piece], self.piece_rows[piece]
        name = self._files[file].name
        loaded = self._format.load(self._parsed[file], stored, columns, self._columns)
        values = {key: self._columns.convert(key, cells, name) for key, cells in loaded.items()}
        batch = pa.record_batch(values) if values else schemas.only_rows(rows)
        wanted = schemas.select(self.schema, columns)
        batch = schemas.conform(batch, wanted, name, self._constants[file])
        chunks = (batch.slice(offset, chunk_rows) for offset in range(0, rows, chunk_rows))
        yield from with_locations(chunks, self._files[file], first_row, start)

    def piece_files(self) -> list[str]:
        return [self._files[number].key for number, _, _ in self._pieces]

    def piece_key(self, piece: int) -> EntryKey:
        return self._key.of(piece, repr(self._asked))

    def fingerprint(self) -> dict[str, str]:
        pairs = zip(self._files, self._parsed, strict=True)
        return {file.key: parsed.contents.digest for file, parsed in pairs}

    def with_ids_as_written(self, columns: Sequence[str]) -> TextSource:
        """Return a source in which these columns are text, unless they hold plain whole numbers.

        Any types that were asked for before are forgotten.
        """
        types, problems = self._columns.inferred, self._columns.problems
        unplain = [name for name in columns if name in types and not types[name].is_lossless]
        # These are the columns for which no type could be inferred.
        unclear = [name for name in columns if name in problems and name not in types]
        return self.with_options(ReadOptions(dict.fromkeys([*unplain, *unclear], "string")))

    def with_options(self, options: ReadOptions) -> TextSource:
        asked = _resolved(options.dtypes)
        if asked == self._asked:
            return self
        other = copy.copy(self)
        other._asked = asked
        other._infer()
        return other


def _resolved(dtypes: Mapping[str, object]) -> dict[str, np.dtype]:
    return {column: dtype_of(column, asked) for column, asked in dtypes.items()}
