"""`cache`: runs the steps so far once, and with a key keeps their result in `cache_dir`.

There, what the steps make of each chunk is an entry of its own, so a killed process keeps all that
it had finished. One more entry lists them. It is written last, under a lock that is held while the
steps work, so a second process waits for the first and does none of the work.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.columns import nullable
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.pipeline.steps.stored import ChunkFacts, Result, StoredRows, write_chunk
from inputfns.store.entries import Entry, EntryKey, Write, digest_of_parts, filled, whole
from inputfns.store.pinned import batch_in
from inputfns.store.plain_data import storable
from inputfns.support.threads import ForkSafeLock

_MOST_ATTEMPTS = 4  # A chunk that cannot be read back is tried so often.


class Cache(Step):
    """Changes no row, but is run once, so the result of the steps before it is stored."""

    is_run_once = needs_all_rows = keeps_or_drops = True

    def __init__(self, before: Chain, key: str | None) -> None:
        super().__init__(before, "cache()")
        self.key = key

    def apply(self, chunk: Chunk) -> Columns:
        return chunk.columns

    def first_rows(self) -> Chunk:
        return self.before.sample()

    def content_key(self) -> object:
        return "cache", self.key

    def run(self) -> Result:
        before = self.before
        if self.key is not None:
            return _KeyedRows(self, self._entry_key()).found_or_made()
        if before.steps and before.steps[-1].is_run_once:  # Its rows are stored already.
            earlier = before.steps[-1].result()
            return earlier._replace(row_counts=[*earlier.row_counts, earlier.row_counts[-1]])
        return super().run()

    def _entry_key(self) -> EntryKey:
        """Return the key of the result in `cache_dir`.

        Beside the user's key, it covers the data, the steps, the fields, and the values of the
        sample. So a change in any of those gives new entries.
        """
        before = self.before
        if before.options.cache_dir is None:
            raise InputError(
                "cache(key=...) keeps its rows in cache_dir, and the input has none.",
                "Pass cache_dir='a/folder' to the factory, or leave the key out.",
            )
        sample = [
            [part.tobytes() for part in nullable.flat_parts(c)] for c in self.sample().columns
        ]
        steps = [step.content_key() for step in before.steps]
        fields = [(field.name, field.dims, field.dtype.name) for field in self.fields]
        parts = digest_of_parts(self.key, before.start.content_key(), steps, fields, sample)
        return EntryKey(("cache", parts), is_lasting=True)


@storable
class _Part(NamedTuple):
    """What the steps made of one chunk that they were given. It is the contents of an entry."""

    chunks: list[ChunkFacts]
    """The facts of each stored chunk that came of it."""
    row_counts: dict[int, int]
    """How many rows it had after so many steps."""


class _KeyedRows(StoredRows):
    """Stored rows in `cache_dir`, with one entry for each chunk that the steps were given.

    The steps may turn one given chunk into any number of stored chunks, which are the segments of
    its entry. A `_Part` describes those. Entries and parts go by the given chunk's `number`, while
    `chunks` and `batch` go by the stored chunk's index.

    An entry that finds no room in `cache_dir` is pinned in this process's own store. One that is
    lost is made again, and must come out the same.

    `_folder` is the store over `cache_dir`, and `_entries` holds the entries that were found or
    written so far, by number. `_key` is the key of the entry that lists all the parts.
    """

    def __init__(self, step: Cache, key: EntryKey) -> None:
        super().__init__(step.call, step.fields)
        self._step, self._key, self._lock = step, key, ForkSafeLock()
        self._folder = step.before.options.new_store()
        self._entries: dict[int, Entry] = {}

    def found_or_made(self) -> Result:
        """Return the result, after running the steps on whatever `cache_dir` lacks."""
        made = []

        def make(write: Write | None = None) -> tuple[dict[int, _Part], list[int | None]]:
            """Make the missing entries, and return the contents of the entry that lists them."""
            made.append(self._make())
            return made[0]

        listing = self._folder.lasting(self._key, make)
        # It was made just now, or was found, or cannot be in `cache_dir` and is made without it.
        parts, row_counts = made[0] if made else listing.contents if listing else make()
        self._parts = parts
        # For each stored chunk: the number of its entry, and its segment within that entry.
        self._places = [(n, at) for n in sorted(parts) for at in range(len(parts[n].chunks))]
        self.chunks = [parts[number].chunks[at] for number, at in self._places]
        if not all(self._entry(number) for number, part in parts.items() if part.chunks):
            self._make_again()  # Some were evicted. Better now than in the middle of training.
        return self.result(row_counts)

    def _entry(self, number: int) -> Entry | None:
        """Return the entry for the chunk of this number, or None if it has yet to be made."""
        if number not in self._entries and (entry := self._folder.find(self._key.of(number))):
            self._entries[number] = entry
        return self._entries.get(number)

    def _make(self) -> tuple[dict[int, _Part], list[int | None]]:
        """Run the steps on the chunks that have no entry. Returns all parts, and the row counts."""
        before, unwritten = self._step.before, collections.deque[int]()
        tallies = collections.defaultdict[int, collections.Counter[int]](collections.Counter)

        def is_wanted(number: int) -> bool:
            """Tell whether a chunk lacks its entry, and if so note that one is to be written."""
            if self._entry(number) is None and number not in unwritten:
                unwritten.append(number)
            return number not in self._entries

        def write_up_to(last: float, chunks: Sequence[Chunk] = ()) -> None:
            """Write the entries up to the number `last`, which gets these chunks.

            The steps left no rows of any earlier number that is still unwritten. It gets an empty
            entry, so that it is not run again.
            """
            while unwritten and unwritten[0] <= last:
                number = unwritten.popleft()
                self._write(number, chunks if number == last else (), dict(tallies.pop(number, {})))

        made = before.chunks("Running cache()", stores=False, is_wanted=is_wanted, tallies=tallies)
        with contextlib.closing(made):
            for number, chunks in itertools.groupby(made, lambda chunk: chunk.number):
                write_up_to(number, list(chunks))
        write_up_to(float("inf"))
        parts = {number: entry.contents for number, entry in self._entries.items()}
        return parts, _row_counts(before, parts.values())

    def _write(self, number: int, chunks: Sequence[Chunk], row_counts: dict[int, int]) -> None:
        """Write the entry of the given chunk `number`, with the `chunks` that were made of it.

        `row_counts` has its rows by the number of steps. Without room in `cache_dir`, it is pinned.
        """

        def fill(write: Write) -> _Part:
            return _Part([write_chunk(write, chunk, self.fields) for chunk in chunks], row_counts)

        pin = functools.partial(self.store.put_pinned, what=self.name)
        self._entries[number] = self._folder.lasting(self._key.of(number), fill) or filled(
            fill, pin
        )

    def _make_again(self) -> None:
        """Make the entries that were lost, and raise if their rows are not the same as before.

        The steps run only on the given chunks that lack an entry. The checksums of the stored
        chunks are then compared with those in `_parts`, which are from when the cache was made.
        """
        parts, _ = self._make()
        for number, part in self._parts.items():
            now = parts[number].chunks if number in parts else []
            if [each.checksum for each in now] != [each.checksum for each in part.chunks]:
                error = self._step.came_out_otherwise()
                raise InputError(error.problem, f"{error.remedy} Then give cache another key.")

    def batch(self, index: int) -> pa.RecordBatch:
        """Return a stored chunk, from the entry and the segment that `_places` gives for it.

        If reading fails, all entries are looked up anew, the lost ones are made again, and the read
        is repeated. After `_MOST_ATTEMPTS` reads it raises.
        """
        number, at = self._places[index]
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            with self._lock:
                entry = self._entries[number]
            try:
                return batch_in(whole(entry.segments[at]))
            except OSError as error:
                if not attempts_left:
                    raise InputError(
                        f"cannot read {self.name} back from {self._folder.cache_dir}: {error}.",
                        "Point cache_dir at another disk.",
                    ) from error
            with self._lock:
                if self._entries[number] is entry:  # or else another thread has come first
                    self._folder, self._entries = self._step.before.options.new_store(), {}
                    self._make_again()
        raise AssertionError


def _row_counts(before: Chain, parts: Iterable[_Part]) -> list[int | None]:
    """Return the number of rows at the start, and then after each step before the cache.

    `Chain.row_counts` would run, and store, a step such as `filter` that was only applied chunk by
    chunk. So the counts after the last stored result are summed from the parts.
    """
    totals: collections.Counter[int] = collections.Counter()
    for part in parts:
        totals.update(part.row_counts)
    known = before.up_to(before.stored_steps(stores=False)).row_counts()
    return [*known[:-1], *(totals[at] for at in range(len(known) - 1, len(before.steps) + 1))]
