"""The store of an input, which the inputs that are derived from it share.

It holds entries by key, and whoever reads one does not know where it lies. There are two kinds:

- A *kept* entry, such as a decoded row group, can be made again alone. It lies in memory if all the
  data is small, else in `cache_dir` or in scratch space, within `disk_budget`. It may be refused,
  evicted or lost at any time, which costs time and changes no row.
- A *pinned* entry, such as a parsed text file or a stream, cannot. It stays for as long as its
  owner does, outside that budget. See `pinned.py`.

A reader holds the entry that it reads, and scratch space is used again only once no one holds it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from inputfns.store.entries import Entry, EntryKey, Fill, MemorySegment, NoRoom, Segment, filled
from inputfns.store.folder import CacheFolder
from inputfns.support.spill import (
    Extent,
    OverBudget,
    SpillCache,
    SpillFile,
    required_space,
    scratch_name,
)
from inputfns.support.threads import POLL_SECONDS, mend_after_fork
from inputfns.support.user_warnings import warn

T = TypeVar("T")

DEFAULT_DISK_BUDGET = 16 << 30

_MOST_PINNED_IN_MEMORY = 8 << 20


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a new entry may go, and what may make way for it."""

    size: float
    """About how many bytes it will take."""
    memory_bytes: int
    """It stays in memory, if the entries there then take no more than this."""
    disk_budget: int
    """It goes to scratch space, if the entries there then take no more than this."""
    cache_budget: int
    """It goes to `cache_dir`, which is tried first, if that then holds no more than this."""
    is_needed: bool
    """Whether this very pass will decode the rows many times over if they find no room."""
    eviction_order: Callable[[Sequence[EntryKey]], Sequence[EntryKey]]
    """Gets the keys in scratch space, least recently used first, and returns those to evict."""
    check_stop: Callable[[], None]
    """Called while waiting for another thread or process to make the same entry."""


class Store:
    """Holds entries by key. Any thread may use it.

    A pickled copy is empty, and has the same `cache_dir`.
    """

    def __init__(
        self, cache_dir: str | None = None, disk_budget: int = DEFAULT_DISK_BUDGET
    ) -> None:
        """`disk_budget` bounds `cache_dir` for pinned entries. A kept one brings its own."""
        self.cache_dir, self._disk_budget = cache_dir, disk_budget
        self._folder = None if cache_dir is None else CacheFolder(cache_dir)
        self._in_memory: dict[EntryKey, Entry] = {}
        self._in_folder: dict[EntryKey, Entry] = {}
        self._memory_bytes = self._pinned_bytes = 0
        self._read_before: set[EntryKey] = set()
        self._warned: set[str] = set()
        self.after_fork()
        mend_after_fork(self)

    def after_fork(self) -> None:
        """Start with empty scratch space and a new lock.

        The constructor calls this, and so does a forked child, whose parent goes on using the old
        files.
        """
        self._changed = threading.Condition()
        self._being_made: set[EntryKey] = set()
        self._scratch = SpillCache()
        self._in_scratch: collections.OrderedDict[EntryKey, Entry] = collections.OrderedDict()
        self._scratch_bytes = 0
        self._pinned_file: SpillFile | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Store, (self.cache_dir, self._disk_budget)

    def outlives(self, key: EntryKey) -> bool:
        """Tell whether an entry of this key would be kept for other processes."""
        return self._folder is not None and key.is_lasting

    def note_read(self, key: EntryKey) -> None:
        """Note that this content is made without being kept. If it comes again, it is repeated."""
        self._read_before.add(key)

    def was_read(self, key: EntryKey) -> bool:
        return key in self._read_before

    def find(self, key: EntryKey) -> Entry | None:
        """Return the entry from wherever it is held, or None. Eviction counts this as a use."""
        with self._changed:
            if key in self._in_scratch:
                self._in_scratch.move_to_end(key)
                return self._in_scratch[key]
            entry = self._in_memory.get(key) or self._in_folder.get(key)
        if entry is None and self._folder is not None and key.is_lasting:
            entry = self._folder.find(key)
            if entry is not None:
                self._in_folder[key] = entry
        return entry

    def keep(self, key: EntryKey, fill: Fill, placement: Placement) -> Entry | None:
        """Return the entry, which is made unless it is held. None means that there is no room.

        It tries `cache_dir`, then memory, then scratch space, and `fill` may be called for each.
        """
        with self._making(key, placement.check_stop):
            entry = self.find(key) or self._to_folder(
                key, fill, placement.cache_budget, placement.check_stop
            )
            if entry is None and self._memory_bytes + placement.size <= placement.memory_bytes:
                entry = self._to_memory(key, fill, placement.memory_bytes)
            return entry or self._to_scratch(key, fill, placement)

    def forget(self, key: EntryKey) -> None:
        """Drop an entry, because it is evicted or could not be read."""
        with self._changed:
            self._in_folder.pop(key, None)
            if key in self._in_memory:
                self._memory_bytes -= self._in_memory.pop(key).size
            if key in self._in_scratch:
                self._scratch_bytes -= self._in_scratch.pop(key).size

    @contextlib.contextmanager
    def _making(self, key: EntryKey, check_stop: Callable[[], None]) -> Iterator[None]:
        """Wait until no other thread is making this entry, and then keep the others waiting."""
        with self._changed:
            while key in self._being_made:
                check_stop()
                self._changed.wait(POLL_SECONDS)
            self._being_made.add(key)
        try:
            yield
        finally:
            with self._changed:
                self._being_made.discard(key)
                self._changed.notify_all()

    def _to_folder(
        self, key: EntryKey, fill: Fill, budget: int, check_stop: Callable[[], None]
    ) -> Entry | None:
        """Make the entry in `cache_dir`. Return None if it does not belong or fit there."""
        if self._folder is None or not key.is_lasting or not budget:
            return None
        with self._warning_of(f"cache_dir, {self.cache_dir}", "Free some space there."):
            entry = self._in_folder[key] = self._folder.make(key, fill, budget, check_stop)
            return entry
        return None

    def _to_memory(self, key: EntryKey, fill: Fill, most_bytes: int) -> Entry | None:
        """Make the entry in memory. Return None if all entries there would exceed `most_bytes`.

        Each segment is counted as it is written, since other threads are filling entries too.
        `taken` is what must be given back if this entry is not completed.
        """
        taken = 0

        def put(buffers: Sequence[memoryview]) -> Segment:
            nonlocal taken
            size = sum(map(len, buffers))
            with self._changed:
                if self._memory_bytes + size > most_bytes:
                    raise NoRoom(OverBudget(most_bytes))
                self._memory_bytes, taken = self._memory_bytes + size, taken + size
            return MemorySegment(buffers)

        try:
            entry = filled(fill, put)
            with self._changed:
                self._in_memory[key], taken = entry, 0
            return entry
        except NoRoom:  # Its rows are larger than expected.
            return None
        finally:
            with self._changed:
                self._memory_bytes -= taken

    def _to_scratch(self, key: EntryKey, fill: Fill, placement: Placement) -> Entry | None:
        """Make the entry in scratch space, evicting others as the placement allows, or return None.

        Room for the expected size is made first, so that nothing is decoded for an entry that
        cannot fit.
        """

        def put(buffers: Sequence[memoryview]) -> Segment:
            while True:
                try:
                    return self._scratch.put(buffers, placement.disk_budget)
                except OSError as error:
                    # The budget may be spent by entries that are still being made, or the disk
                    # may be fuller than the budget allows for.
                    if not self._evict(sum(map(len, buffers)), placement):
                        raise NoRoom(error) from error

        lacking = self._scratch_bytes + placement.size - placement.disk_budget
        if not placement.disk_budget:
            return None
        remedy = "Point TMPDIR at a disk with room for disk_budget, or raise that."
        with self._warning_of(scratch_name(), remedy, placement.is_needed):
            if not self._evict(lacking, placement):
                raise NoRoom(OverBudget(placement.disk_budget))
            entry = filled(fill, put)
            with self._changed:
                self._in_scratch[key] = entry
                self._scratch_bytes += entry.size
            return entry
        return None

    def _evict(self, size: float, placement: Placement) -> bool:
        """Free `size` bytes of scratch space and return True. If that many cannot go, free none."""
        with self._changed:
            victims = []
            for key in placement.eviction_order(list(self._in_scratch)) if size > 0 else ():
                if size > 0:
                    victims.append(key)
                    size -= self._in_scratch[key].size
            for key in victims if size <= 0 else ():
                self.forget(key)
        return size <= 0

    @contextlib.contextmanager
    def _warning_of(self, place: str, remedy: str, is_needed: bool = False) -> Iterator[None]:
        """Swallow a failure to write, and warn of it once for each place.

        A spent budget is worth a warning only where the entry is needed.
        """
        try:
            yield
        except NoRoom as error:
            if (is_needed or not error.is_over_budget) and place not in self._warned:
                self._warned.add(place)
                warn(
                    f"cannot hold decoded rows in {place}: {error}. The order "
                    f"stays the same, but rows are decoded again, which is slow. {remedy}"
                )

    def lasting(self, key: EntryKey, fill: Fill) -> Entry | None:
        """Return an entry of `cache_dir`, which is made if need be. None if it cannot be there."""
        if not self.outlives(key):
            return None
        return self.find(key) or self._to_folder(key, fill, self._disk_budget, lambda: None)

    def remembered(self, key: EntryKey, compute: Callable[[], T]) -> T:
        """Return `compute()`, or what it gave in an earlier run. It must be small, plain data."""
        entry = self.lasting(key, lambda write: compute())
        self.forget(key)  # The caller holds it if it has a use for it.
        return compute() if entry is None else entry.contents

    def put_pinned(self, buffers: Sequence[memoryview], what: str) -> Segment:
        """Hold a segment of a pinned entry. `what` names it, in the error for a lack of room.

        A store's first 8 MiB of them stay in memory, and the rest go to a scratch file.
        """
        size = sum(map(len, buffers))
        with required_space(what):
            with self._changed:
                self._pinned_bytes += size
                if self._pinned_bytes <= _MOST_PINNED_IN_MEMORY:
                    return MemorySegment(buffers)
                file = self._pinned_file = self._pinned_file or SpillFile()
            return Extent(file, file.append(buffers), size, collections.deque())
