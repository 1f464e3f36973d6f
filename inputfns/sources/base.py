"""What the pipeline needs from any source of rows.

A source is a schema and numbered *pieces*, whose row counts are known once it is opened. The
pipeline plans from those counts alone, and then reads the pieces in any order and from several
threads. So a piece must give the same rows in the same order each time. It comes as *chunks*:
record batches, each with a `RowLocation` that lets an error name the file and the row.

Several inputs may share a source. So methods such as `with_options` and `without_damage` return a
changed copy. A piece that is left out keeps its number, and has 0 rows.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.sources.schemas import is_text_dictionary
from inputfns.sources.skipping import SkipList, Skipped, damage_in
from inputfns.storage.file import File, for_each_file
from inputfns.store.entries import EntryKey
from inputfns.store.store import Store
from inputfns.support.machine import cores
from inputfns.support.progress import pass_progress
from inputfns.support.threads import T, thread_map
from inputfns.support.user_warnings import warn

_PIECES_AT_ONCE = 64  # pieces that are checked for damage before the findings are reported

Chunks = Generator[tuple["RowLocation", pa.RecordBatch], None, None]
"""Record batches, each with the location of its rows."""


@dataclasses.dataclass(frozen=True)
class RowLocation:
    """Where the rows of a chunk came from, for error messages.

    `name` names the file or other data, and `rows` has each row's number there, from 0. `unit` is
    the word that messages use for a row, such as "record".
    """

    name: str
    rows: range | np.ndarray
    unit: str = "row"
    is_file: bool = False

    @property
    def path(self) -> str | None:
        return self.name if self.is_file else None

    def __getitem__(self, which: slice | np.ndarray) -> RowLocation:
        rows = self.rows[which] if isinstance(which, slice) else np.asarray(self.rows)[which]
        return RowLocation(self.name, rows, self.unit, self.is_file)

    def at(self, index: int) -> str:
        """Return the location of the chunk's row `index` in words, as in "row 7 of a.csv"."""
        return f"{self.unit} {int(self.rows[index]):,} of {self.name}"

    def span(self) -> str:
        return f"{self.unit}s {int(self.rows[0]):,} to {int(self.rows[-1]):,} of {self.name}"


@dataclasses.dataclass(frozen=True)
class SizeEstimate:
    """What a source can tell about some columns from its metadata, or from a small sample."""

    row_bytes: float = 0.0
    """A low estimate of the decoded size of a row. It is 0 if nothing is known."""
    reader_bytes: float | None = None
    """Memory that a half-read piece holds. None means the whole piece."""
    piece_with_null: int | None = None
    """A piece that is known to hold a null."""
    buffer_bytes: float = 0.0
    """Further memory that a half-read piece holds, in read buffers for a remote store."""
    is_columnar: bool = False
    """Reading some of the columns costs only their share of the time and of `reader_bytes`."""
    is_final: bool = False
    """Rows are planned at `row_bytes`, so none need be decoded to measure them."""


class ReadOptions(NamedTuple):
    """What a source may need to know of the input's options."""

    dtypes: Mapping[str, object]
    has_nulls: bool = False
    """Whether `nulls` is given."""
    has_columns: bool = False
    """Whether `columns` is given."""


class BaseSource(abc.ABC):
    """Rows in numbered pieces, each of which can be read alone and from any thread.

    A subclass sets `name`, `schema` and `piece_rows`, and implements `read` and `fingerprint`.
    Everything else has a default.
    """

    name: str
    schema: pa.Schema
    piece_rows: Sequence[int]
    problems: Mapping[str, InputError] = {}
    """The error of each column that cannot be read. It is raised if the column is selected."""
    column_warnings: Mapping[str, Sequence[str]] = {}
    """The warnings of each column that may be misread, given if the column is selected."""
    trimmed: Collection[str] = ()
    """The columns of text whose values have all lost their outer spaces."""
    header_warning: str | None = None
    """A warning that the header may be a row, given without `columns`, `labels` and `dtypes`."""
    hint_for_columns = ""
    """What to add to the error for an unknown column."""
    is_costly = False
    """Whether decoding is so slow that a worker reads only its own rows, even if all would fit."""
    is_live = False
    """Whether it reads what is already held, such as the user's arrays, so the store keeps no copy.

    A copy would save no work, and could go stale.
    """
    skipped: Sequence[Skipped] = ()
    """What `skip_errors` has left out."""
    is_verified = False
    """Whether all its rows have been read, so that no more damage can turn up."""
    is_portable = False
    """Whether a pickled copy is small, and reads its pieces from their files."""
    lacking: Mapping[str, str] = {}
    """For each column that some file with rows does not have, the name of the first such file."""
    take_bytes: float | None = None
    """The memory that `take` needs. None means that the source has no `take`."""
    digest = ""
    """Identifies which of the data's rows it has kept. The fingerprint covers only the data."""
    excluded: Mapping[str, int] = {}
    """How many rows each cause, such as the filters, leaves out."""
    unsplit: BaseSource | None = None
    """For a part of a split, the rows of all the parts together."""

    @functools.cached_property
    def store(self) -> Store:
        """The store for what the source parses or unpacks. A source of files sets its input's."""
        return Store()

    def file_of(self, piece: int) -> File | None:
        """Return the file that `read` opens for this piece, if it opens any."""
        return None

    def piece_files(self) -> list[str] | None:
        """Return each piece's file, by its key in `fingerprint`. None if a piece has no file."""
        files = list(map(self.file_of, range(len(self.piece_rows))))
        return [file.key for file in files if file] if all(files) else None

    def of_files(self, numbers: Collection[int]) -> BaseSource:
        """Return a copy in which only these files have rows.

        `numbers` counts the files from 0, in the order of `fingerprint`. If the first file has
        pieces of 5 and 7 rows and the second one of 4, then `of_files([1])` has the `piece_rows`
        `[0, 0, 4]`.
        """
        other, names = copy.copy(self), list(self.fingerprint())
        kept = {names[number] for number in numbers}
        pieces = [index for index, name in enumerate(self.piece_files() or ()) if name in kept]
        rows = {piece: self.piece_rows[piece] for piece in pieces}
        other.piece_rows = [rows.get(piece, 0) for piece in range(len(self.piece_rows))]
        other.digest = self.digest_of(pieces)
        return other

    def digest_of(self, pieces: Sequence[int]) -> str:
        """Return the `digest` that it would have if it had only these pieces.

        Only a source that selects rows has a `digest`, so the default is empty.
        """
        return ""

    def piece_key(self, piece: int) -> EntryKey:
        """Return the key under which the store keeps the piece's decoded rows.

        It must name all that those rows depend on, apart from the names and types of columns. The
        default key holds only within one store, and so not in a later run.
        """
        return EntryKey((piece,))

    @abc.abstractmethod
    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        """Yield the piece's rows from `start` on, as these columns in the schema's types.

        `chunk_rows` is a hint: about how many rows to decode at a time.
        """

    def read_compact(
        self,
        piece: int,
        columns: Sequence[str],
        start: int,
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str] = (),
    ) -> Chunks:
        """Yield rows as `read` does, but let text stay dictionary-encoded, to save memory.

        The `plain` columns keep the schema's types. A chunk has fewer than `chunk_rows` rows where
        they would take more than about `chunk_bytes`. A source that can do neither just reads.
        """
        return self.read(piece, columns, start, chunk_rows)

    def take(self, rows: np.ndarray | range, columns: Sequence[str]) -> pa.RecordBatch:
        """Return these rows, in this order. They are counted over the whole source.

        Only a source that sets `take_bytes` implements it.
        """
        raise NotImplementedError

    def stored_rows(self, piece: int, rows: range | np.ndarray) -> range | np.ndarray:
        """Return the numbers that these ascending rows had in the piece before any were left out.

        If a filter has dropped row 1, then the rows 0, 1 and 2 were stored as 0, 2 and 3.
        """
        return rows

    def rows_in_unsplit(self, piece: int, rows: range | np.ndarray) -> range | np.ndarray:
        """Return the numbers that these ascending rows have in the same piece of `unsplit`."""
        return rows

    def to_parse_late(self, columns: Sequence[str]) -> Any:
        """Return the TFRecord source, if these columns of it are best parsed after the shuffle."""
        return None

    def worker_batches(self, columns: Sequence[str]) -> list[Any] | None:
        """If a cluster holds the rows, return Dask tasks that each give a location and a batch."""
        return None

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        """Return the columns that `read_compact` will mostly give as dictionaries of text."""
        return {name for name in columns if is_text_dictionary(self.schema.field(name).type)}

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        """Return the mean size of a piece's rows as stored, or 0 if it takes reading to know."""
        return 0.0

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """Return a digest for each part of the data, in order, to notice changes on resuming."""

    def content_digests(self) -> list[str]:
        """Return further digests, of changes that the fingerprint would miss."""
        return []

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Return what is known about the size of these columns, for dividing the memory budget."""
        return SizeEstimate()

    def with_options(self, options: ReadOptions) -> BaseSource:
        """Return the source as it reads under these options."""
        return self

    def with_ids_as_written(self, columns: Sequence[str]) -> BaseSource:
        """Return a source in which ids that are written differently stay different.

        This matters only for text files, where the ids 1.1 and 1.10 would become one number.
        """
        return self

    def without_damage(self, limit: int) -> BaseSource:
        """Read all the data, and return a verified copy that leaves out the damaged parts.

        They are listed in the copy's `skipped`. More than `limit` of them is an InputError.
        """
        raise InputError(
            f"skip_errors is for files that are read in place, and {self.name} is none.",
            "Leave it out.",
        )


def without_damaged_pieces(
    source: BaseSource, limit: int, verify: Callable[[int], tuple[str, Callable[[File], object]]]
) -> BaseSource:
    """Return a copy in which the pieces that cannot be read have no rows.

    `verify(piece)` returns the piece's name for messages, such as "row group 3", and a function
    that reads it from its file. That function must read every column, so that inputs which choose
    other columns still have the same rows. `cache_dir` remembers each verdict.
    """
    skips, other = SkipList(limit, source.skipped), copy.copy(source)

    def damage(piece: int) -> list[Skipped]:
        file, (place, read) = source.file_of(piece), verify(piece)
        assert file is not None
        key = file_key(file).of("damage", file.name, place)
        found = source.store.remembered(key, lambda: damage_in(file, place, read))
        return [found] if found else []

    other.piece_rows = list(source.piece_rows)
    for piece, found in checked_pieces(source, damage):
        skips.extend(found)
        other.piece_rows[piece] = 0
    other.skipped, other.is_verified = skips.entries, True
    return other


def checked_pieces(source: BaseSource, damage: Callable[[int], T]) -> Iterator[tuple[int, T]]:
    """Yield each piece for which `damage` finds anything, with what it finds.

    `damage(piece)` returns something false for a sound piece. The pieces that have rows are checked
    on a pool of threads, and reported in order.
    """
    pieces = np.flatnonzero(source.piece_rows).tolist()
    with pass_progress(sum(source.piece_rows), "row", f"Checking {source.name}") as bar:
        for start in range(0, len(pieces), _PIECES_AT_ONCE):
            group = pieces[start : start + _PIECES_AT_ONCE]
            for piece, found in zip(group, thread_map(damage, group, cores()), strict=True):
                bar.update(source.piece_rows[piece])
                if found:
                    yield piece, found


def require_columns(source: BaseSource, columns: Iterable[str]) -> None:
    """Raise unless each of the columns exists and can be read. Warn of any that may be misread."""
    known, messages = set(source.schema.names), list[str]()
    for column in columns:
        if column in source.problems:
            raise copy.copy(source.problems[column])  # A stored error must not gather tracebacks.
        if column not in known:
            raise InputError(
                f"{source.name} has no column {column!r}.",
                f"{suggest(column, source.schema.names)} {source.hint_for_columns}",
            )
        messages += source.column_warnings.get(column, ())
    for message in dict.fromkeys(messages):
        warn(message)


def scan(source: BaseSource, columns: Sequence[str], chunk_rows: int = 1 << 18) -> Chunks:
    """Yield every row of the source, in order."""
    for piece, rows in enumerate(source.piece_rows):
        if rows:
            yield from source.read(piece, columns, 0, chunk_rows)


def with_progress(chunks: Chunks, rows: int | None, task: str) -> Chunks:
    """Pass the chunks on, under a progress bar of so many rows."""
    with contextlib.closing(chunks), pass_progress(rows, "row", task) as bar:
        for location, batch in chunks:
            yield location, batch
            bar.update(len(batch))


def with_locations(
    batches: Iterable[pa.RecordBatch], origin: File | str, first: int, start: int
) -> Chunks:
    """Yield the batches as chunks, each with its location, without their first `start` rows.

    The batches begin at row `first` of `origin`. With two batches of 4 rows, `first` 100 and
    `start` 5, the only chunk is the last 3 rows of the second batch, located at the rows 105 to
    107.
    """
    name, position = origin.name if isinstance(origin, File) else origin, 0
    for batch in batches:
        skip = max(start - position, 0)
        end = position + batch.num_rows
        if skip < batch.num_rows:
            rows = range(first + position + skip, first + end)
            yield RowLocation(name, rows, is_file=isinstance(origin, File)), batch.slice(skip)
        position = end


def evenly_spaced(count: int, most: int) -> list[int]:
    """Return at most `most` of the numbers below `count`, evenly spaced, both ends included.

    For example, 4 of the numbers below 10 are 0, 3, 6 and 9.
    """
    return sorted(set(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()))


def file_key(file: File) -> EntryKey:
    """Return the store's key for a file's content.

    The key is valid in later runs only if the file has an `identity`.
    """
    identity = file.identity
    return EntryKey(identity or (file.name,), is_lasting=identity is not None)


def fetched_once(file: File, store: Store, what: str, fetch: Callable[[], T]) -> T:
    """Return `fetch()`, a small fact about a file, such as its footer.

    If the file is remote, `cache_dir` remembers the fact under the name `what`, so that later runs
    need not fetch it again.
    """
    if file.is_local or store.cache_dir is None:
        return fetch()

    def checked() -> T:
        found = fetch()
        file.check()  # A fact about a changed file must not go under the old version's key.
        return found

    return store.remembered(file_key(file).of(what), checked)


def content_digests(files: Sequence[File], store: Store) -> list[str]:
    """Return each file's content digest, in order."""
    return list(
        for_each_file(lambda file: fetched_once(file, store, "digest", file.content_digest), files)
    )
