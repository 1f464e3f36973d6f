"""The feed of a source whose rows can be counted. It keeps all six guarantees.

This is where the parts of a pass are put together. The constructor applies the options to the
source, and so fixes the columns and the row counts. From the counts, `order/` gives the plan and
the shuffle. `open_lanes` sets up `batching/` to load the shuffle windows, and `step_rows` drives
it: its thread works out which rows make each block, and the pass's pool of threads gathers them.
Blocks are yielded in their planned order, whichever is ready first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import cast

import numpy as np

from inputfns.errors import InputError, add_note, listed
from inputfns.pipeline.assignment import MOST_BLOCK_BATCHES, Assignment
from inputfns.pipeline.batching.dictionaries import SharedDictionaries
from inputfns.pipeline.batching.lanes import ArrayLane, SharedByLanes, WindowedLane
from inputfns.pipeline.batching.pieces import Outlook, Pieces
from inputfns.pipeline.batching.row_queue import Gather, OpenLanes, take_steps
from inputfns.pipeline.batching.row_size import RowSize
from inputfns.pipeline.batching.tuning import Tuning, tune, unshuffled_windowing
from inputfns.pipeline.batching.window import WindowMaker
from inputfns.pipeline.columns.decode import decode, decode_head
from inputfns.pipeline.columns.fields import (
    FieldSpec,
    check_names,
    column_of,
    columns_of,
    fields_of,
)
from inputfns.pipeline.columns.groups import ColumnGroup, column_groups
from inputfns.pipeline.columns.layout import Naming, choose_columns
from inputfns.pipeline.columns.nullable import decode_with_nulls, without_nulls
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.feeds.base import Demands, Feed
from inputfns.pipeline.options import DROP, Options
from inputfns.pipeline.order import shuffle_choice
from inputfns.pipeline.order.pass_order import PassOrder
from inputfns.pipeline.order.permutations import Key
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.order.windows import Windowing
from inputfns.pipeline.step_rows import StepRows, joined_by_step
from inputfns.pipeline.steps.chunks import SAMPLE_ROWS, Chunk, checksum_of, decoded, regular
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    ReadOptions,
    RowLocation,
    SizeEstimate,
    require_columns,
)
from inputfns.sources.remote_reads import read_head, read_piece
from inputfns.sources.schemas import select
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.store.budget import LEAST_BYTES, divide
from inputfns.store.store import Store
from inputfns.support.machine import cores
from inputfns.support.threads import ThreadPool
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject

_ABOUT_STEPS = "Options name stored columns. For a label that a step makes, call replace after it."
_MOST_BLOCK_EPOCHS = 64  # A block of a tiny table spans at most this many epochs.
_MOST_CODED_ROWS = 1 << 17  # each chunk comes with a copy of its dictionaries


def counted_plan(options: Options, assignment: Assignment, rows: int) -> Plan:
    return Plan(
        rows=rows,
        batch_size=options.batch_size,
        remainder=options.remainder,
        epochs=options.num_epochs,
        workers=assignment.workers,
        replicas=assignment.replicas,
        lanes=assignment.lanes(options),
    )


def pass_threads(
    options: Options, block_bytes: int, stop: threading.Event
) -> tuple[ThreadPool, int]:
    """Return the one pool of a pass, and how many blocks it may gather ahead."""
    fitting = divide(options.memory_budget).blocks_ahead // max(block_bytes, 1)
    return ThreadPool(cores(), stop), min(cores(), fitting)


def _skipped_warning(skipped: Sequence[Skipped]) -> str:
    places = [f"{each.path} ({each.place})" for each in skipped]
    return f"skip_errors leaves out {listed(places, 10)}. The input's `skipped` tells why."


class TableFeed(Feed):
    """Reads a source of counted pieces.

    Attributes:
        source: The source after the options, with only the rows that filters, splits and dropped
            nulls keep.
    """

    source: BaseSource
    num_rows: int

    def __init__(
        self,
        source: BaseSource,
        options: Options,
        naming: Naming | None = None,
        earlier: TableFeed | None = None,
    ) -> None:
        """Apply the options to the source, and check the columns that they name.

        It shares the store of an `earlier` feed of the same source. If that feed leaves out the
        same rows, they need not be counted again.
        """
        self.options, self.name, self.naming = options, source.name, naming or Naming()
        if options.skip_errors and not source.is_verified:
            source = source.without_damage(options.skip_errors)
        self.skipped = SkipList(options.skip_errors, source.skipped).entries
        if self.skipped and not (earlier and earlier.skipped == self.skipped):
            warn(_skipped_warning(self.skipped))
        self._given = source
        self._store: Store = source.store if earlier is None else earlier._store
        if self._store.cache_dir != options.cache_dir:
            self._store = options.new_store()
        has_nulls_and_columns = options.nulls is not None, options.columns is not None
        source = self._all_rows = source.with_options(
            ReadOptions(options.dtypes, *has_nulls_and_columns)
        )
        self.trimmed = source.trimmed
        self._names = choose_columns(source.schema.names, options)
        try:
            require_columns(source, self._names)
        except InputError as error:
            if options.has_steps or str(options.label) in set(self._names) - set(
                source.schema.names
            ):
                add_note(error, _ABOUT_STEPS)
            raise
        if source.header_warning and not (options.columns or options.labels or options.dtypes):
            warn(source.header_warning)
        fields = fields_of(select(source.schema, self._names), options.dtypes, options.fills)
        check_names("dtypes", options.dtypes, source.schema, fields)
        check_names("nulls", options.fills, source.schema, fields)
        # Find the fields in which a null drops the row. They need not be among those that are read.
        keys = (key for key, fill in options.fills.items() if fill is DROP)
        dropping = list(dict.fromkeys(column_of(key, source.schema) for key in keys))
        require_columns(source, set(dropping) - set(self._names))
        drop_fields = fields_of(select(source.schema, dropping), options.dtypes, options.fills)
        drop_fields = (
            fields if options.nulls == "drop" else [f for f in drop_fields if f.drops_nulls]
        )
        self._selection: Selection | None = earlier._selection if earlier else None
        if not (self._selection and self._selection.is_of(source, options, drop_fields)):
            leaves_out = drop_fields or options.all_filters or options.added_splits
            self._selection = Selection(source, options, drop_fields) if leaves_out else None
        source = self._selection or source
        if options.added_files is not None:
            source = source.of_files(options.added_files)
        self.source = source
        coded = source.dictionary_columns(self._names)
        self.own_fields = [
            dataclasses.replace(field, is_coded=field.is_string and field.column in coded)
            for field in fields
        ]
        self.num_rows, self.stored_names = int(sum(source.piece_rows)), source.schema.names
        self._estimates: list[SizeEstimate] = []

    @classmethod
    def of_result(
        cls, source: BaseSource, fields: Sequence[FieldSpec], options: Options
    ) -> TableFeed:
        """Return the feed of a step's stored rows. The source's options have acted already."""
        feed = cls(source, Options())
        feed.options = dataclasses.replace(options, columns=None)
        feed.own_fields = [field.alone() for field in fields]
        return feed

    def changed(self, options: Options) -> TableFeed:
        return TableFeed(self._given, options, self.naming, self)

    def rows_key(self) -> object:
        options = self.options
        filters = list(map(id, options.all_filters))
        return super().rows_key(), filters, options.added_splits, options.added_files, self.skipped

    def content_key(self) -> object:
        """Return plain data that identifies these rows in any process.

        Files are known by their identity, indexed examples by a sample, and other data by checksums
        of all its rows.
        """
        pieces = np.flatnonzero(self.source.piece_rows).tolist()
        data: object = (keys := list(map(self.source.piece_key, pieces)))
        if not all(key.is_lasting for key in keys):
            data = self.data_record() if self.has_workers else self._checksums()
        return data, sorted(map(repr, self.own_fields))

    def _checksums(self) -> list[int]:
        fields = self.own_fields
        chunks = regular(decoded(self.stored_chunks(fields, keep_codes=True), fields), fields)
        return [checksum_of(chunk.columns) for chunk in chunks]

    def plan(self, assignment: Assignment) -> Plan:
        return counted_plan(
            self.options, assignment, self.num_rows + self.options.added_rows_elsewhere
        )

    def data_record(self) -> JsonObject:
        source = self.source
        return {
            "data": source.fingerprint(),
            "content": source.content_digests(),
            "pieces": source.digest,
        }

    def shuffle_record(self, assignment: Assignment) -> list[int]:
        windowing = self.windowing(assignment) if self.options.shuffle else None
        return [each for each in windowing or () if each is not None]

    def check_data(self, assignment: Assignment) -> None:
        """Raise for a null that the files' footers show, and warn of a poor shuffle.

        The piece with the null is decoded now, so that the error names its row before the first
        training step, and not hours into a run.
        """
        strict = [field for field in self.fields if field.fill is None]
        names = columns_of(strict)
        estimate = self._estimate if names == self._names else self.source.estimate_size(names)
        if (piece := estimate.piece_with_null) is not None:
            tuning = self._tuning(assignment, self._groups)
            for group in self._groups:
                if fields := [
                    self.fields[index] for index in group.indices if self.fields[index].fill is None
                ]:
                    limits = tuning.chunk_size(group, stays_open=False)
                    chunks = self.source.read_compact(piece, columns_of(fields), 0, *limits)
                    with contextlib.closing(chunks):
                        for location, batch in chunks:
                            decode(batch, fields, location, keep_codes=True)
        is_poor = self.options.shuffle and self.shuffle.places < shuffle_choice.FEW_PLACES
        if is_poor and self.windowing(assignment) == self.shuffle.windowing:
            warn(self._poor_shuffle_warning())

    def _poor_shuffle_warning(self) -> str:
        places = max(int(self.shuffle.places), 1)
        return (
            f"shuffle=True mixes rows from only {places} place{'s' * (places > 1)} of {self.name} "
            f"at a time, so sorted data stays nearly sorted: its row groups take about "
            f"{self._data.piece_bytes / 2**20:,.1f} MiB each once decoded. Pass "
            f"disk_budget={math.ceil(shuffle_choice.disk_budget_for(self._data)):_}, "
            "or write smaller row groups."
        )

    def stored_chunks(self, fields: Sequence[FieldSpec], keep_codes: bool) -> Chunks:
        for piece in np.flatnonzero(self.source.piece_rows).tolist():
            yield from self.piece_chunks(piece, fields, keep_codes)

    def piece_chunks(
        self, piece: int, fields: Sequence[FieldSpec], keep_codes: bool = False
    ) -> Chunks:
        """Yield the rows of one piece, not yet decoded. `keep_codes` keeps coded text coded."""
        columns, rows = columns_of(fields), max(int(self.block_rows(self.row_bytes)), 1)
        most_bytes, plain = sys.maxsize, columns
        if keep_codes:
            most_bytes, plain = divide(self.options.memory_budget).largest_chunk, []
            rows = max(rows, min(most_bytes // (8 * len(fields)), _MOST_CODED_ROWS))
        return read_piece(self.source, piece, columns, rows, most_bytes, plain)

    @functools.cached_property
    def _groups(self) -> list[ColumnGroup]:
        """The groups of columns that are decoded and stored together.

        They are sized by the rows as stored, so that all the parts of a split have the same groups.
        Columns that are read although `columns` does not list them, such as the label, are set
        apart.
        """
        source, listed = self._all_rows, self.options.columns
        apart = [] if listed is None else sorted(set(self._names) - set(map(str, listed)))
        names = [name for name in self._names if name not in apart]
        is_same = source is self.source and not apart
        estimate = self._estimate if is_same else source.estimate_size(names or self._names)
        most_bytes = divide(self.options.memory_budget).column_group
        return column_groups(self.fields, source.schema, estimate, most_bytes, apart)

    @property
    def _estimate(self) -> SizeEstimate:
        """The source's size estimate. It is held in a list, which copies from `under` share."""
        if not self._estimates:
            self._estimates.append(self.source.estimate_size(self._names))
        return self._estimates[0]

    def sample(self) -> Chunk:
        return self.under(Demands()).first_rows(SAMPLE_ROWS)

    def first_rows(self, rows: int) -> Chunk:
        """Return at most `rows` first rows, with the columns of `fields`. A null does not raise."""
        columns, location = [field.empty() for field in self.fields], None
        if self.num_rows:
            piece = int(np.flatnonzero(self.source.piece_rows)[0])
            for group in self._groups:
                location, batch = read_head(self.source, piece, group.columns, rows)
                head = decode_with_nulls(batch, group.fields, location)
                for index, column in zip(group.indices, head, strict=True):
                    columns[index] = column
        return Chunk(columns, location or RowLocation(self.name, range(0)))

    def spare_row(self) -> Columns:
        """Return a row for filler to repeat, where a worker has none of its own."""
        columns, location, *_ = self.first_rows(1)
        return [without_nulls(*pair, location) for pair in zip(columns, self.fields, strict=True)]

    @functools.cached_property
    def _row_size(self) -> RowSize:
        return RowSize(self.source, self.sized_fields, self._estimate)

    @functools.cached_property
    def _data(self) -> shuffle_choice.DataSize:
        row_bytes = self._row_size.mean()
        return shuffle_choice.DataSize(
            self.source.piece_rows, row_bytes, self._estimate.reader_bytes
        )

    @property
    def row_bytes(self) -> float:
        return self._data.row_bytes

    @property
    def _is_random_access(self) -> bool:
        """Whether any row can be taken straight from the source, within the memory budget."""
        size = self.source.take_bytes
        return size is not None and size <= self.options.memory_budget

    @functools.cached_property
    def shuffle(self) -> shuffle_choice.Shuffle:
        """The shuffle that a new run would get. A resumed run may have another: see `windowing`."""
        if self._is_random_access:
            return shuffle_choice.FULL
        data, options = self._data, self.options
        rough = dataclasses.replace(data, row_bytes=self._row_size.rough())
        return shuffle_choice.choose_shuffle(
            data, rough, options.memory_budget, options.disk_budget
        )

    def windowing(self, assignment: Assignment) -> Windowing | None:
        """Return how this run's rows are cut into shuffle windows, or None if they all make one.

        A resumed run keeps the shuffle in its record, where an empty one is a full permutation.
        """
        if self._is_random_access and not assignment.recorded_shuffle:
            return None
        if not self.options.shuffle:
            windowing = unshuffled_windowing(self._data, self.options.memory_budget)
        elif assignment.recorded_shuffle is None:
            windowing = self.shuffle.windowing
        else:
            windowing = (
                Windowing(*assignment.recorded_shuffle) if assignment.recorded_shuffle else None
            )
        # One shuffle window for each lane's share, so that no worker decodes the others' rows.
        if windowing is None and self._given.is_costly and assignment.lanes(self.options) > 1:
            return Windowing(max(self.num_rows, 1), 1)
        return windowing

    def _tuning(self, assignment: Assignment, groups: Sequence[ColumnGroup]) -> Tuning:
        windowing = self.windowing(assignment)
        return tune(groups, self._data, self._estimate, windowing, self.options.memory_budget)

    def needs_store(self, assignment: Assignment) -> bool:
        """Tell whether even a single epoch writes its decoded pieces to scratch space."""
        if self.windowing(assignment) is None or self.source.is_live:
            return False
        # Each lane that has a share of a piece would decode it from its start.
        lanes = assignment.lanes(self.options)
        is_shared = (
            lanes > assignment.workers and self._data.piece_bytes > self._data.total_bytes / lanes
        )
        return is_shared or self._tuning(assignment, self._groups).needs_store

    def pass_order(
        self, assignment: Assignment, plan: Plan, first_epoch: int, key: Key
    ) -> PassOrder:
        """Return the order of one pass. `key` extends the seed, to tell a mix's inputs apart."""
        seed = (self.options.seed, assignment.salt, *key) if self.options.shuffle else None
        windowing, is_one_share = self.windowing(assignment), self.options.added_rows_elsewhere > 0
        return PassOrder(self.source.piece_rows, plan, windowing, seed, first_epoch, is_one_share)

    def part_bytes(self, lanes: int) -> int:
        """Return how many bytes of text and lists a lane hands on at a time."""
        return max(2 * self.block_bytes, LEAST_BYTES) // lanes

    @contextlib.contextmanager
    def open_lanes(
        self, assignment: Assignment, order: PassOrder, pool: ThreadPool, is_repeated: bool
    ) -> Iterator[OpenLanes]:
        """Open this worker's lanes. `is_repeated` says that the pass goes over the rows again."""
        numbers = order.plan.lanes_of(assignment.worker)
        part_bytes, source, fields = self.part_bytes(len(numbers)), self.source, self.fields
        if self._is_random_access and self.windowing(assignment) is None:
            arrays = {lane: ArrayLane(source, fields, order, lane, part_bytes) for lane in numbers}
            yield OpenLanes(order.plan, arrays, part_bytes)
            return
        if assignment.unparsed is None:
            groups = self._groups
        else:
            source, fields = assignment.unparsed, fields_of(assignment.unparsed.schema, {}, {})
            groups = [ColumnGroup(fields, range(len(fields)), source.schema)]
        # Data that is all one shuffle window stays in memory for every epoch of the pass, so it is
        # read again only by a later pass.
        is_repeated = (
            is_repeated and self.windowing(assignment) is not None
        ) or order.follows_a_pass
        outlook, tuning = Outlook(is_repeated, assignment.is_peek), self._tuning(assignment, groups)
        shares = divide(self.options.memory_budget)
        maker = WindowMaker(fields, groups, SharedDictionaries(fields, shares.dictionaries))
        pieces = Pieces(source, maker, self._store, self.options, tuning, outlook, pool)
        shared = SharedByLanes(
            order, pieces, maker, shares, len(numbers), part_bytes, self.needs_store(assignment)
        )
        lanes = OpenLanes(order.plan, {n: WindowedLane(shared, n) for n in numbers}, part_bytes)
        # The pool ends first, so that no task is using a decoder when that is closed.
        with contextlib.closing(pieces), contextlib.closing(lanes), pool:
            yield lanes

    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        plan, first_epoch = self.plan(assignment), assignment.epoch_of(pass_number, self.options)
        order, lanes = (
            self.pass_order(assignment, plan, first_epoch, ()),
            plan.lanes_of(assignment.worker),
        )
        block_steps = self.steps_in_a_block(plan)
        is_windowed = self.options.shuffle and self.windowing(assignment) is not None
        if is_windowed and self._tuning(assignment, self._groups).is_crowded:
            block_steps = max(block_steps // 3, 1)

        def blocks() -> Iterator[Callable[[], StepRows]]:
            """Yield a task for each block, which gathers its rows.

            A range of training steps is one block, unless its rows turn out larger than planned.
            """
            for steps in plan.step_ranges(assignment.start_step, block_steps):
                key, first = (
                    (self.options.seed, assignment.salt, first_epoch + steps.cycle),
                    steps.first,
                )
                queues = [opened.queue(lane, steps) for lane in lanes]
                all_sizes = np.tile(plan.lane_sizes(assignment.worker, steps), (steps.steps, 1))
                for sizes, parts in take_steps(queues, all_sizes):
                    rows = StepRows(key, first, lanes, sizes, [])
                    yield functools.partial(self._gathered, rows, parts, assignment)
                    del parts  # Otherwise its shuffle window would stay while the next is loaded.
                    first += len(sizes)

        pool, blocks_ahead = pass_threads(self.options, self.block_bytes, stop)
        with pool, self.open_lanes(assignment, order, pool, plan.epochs != 1) as opened:
            yield from pool.in_order(blocks(), 0 if self.has_workers else blocks_ahead)

    def _gathered(
        self, rows: StepRows, parts: Sequence[Sequence[Gather]], assignment: Assignment
    ) -> StepRows:
        """Return `rows` with their columns gathered. This runs on a thread of the pool.

        A training step that has no row for this worker gets a spare one, for its filler to repeat.
        """
        if rows.rows:
            return rows._replace(columns=joined_by_step(parts, rows.sizes))
        if assignment.unparsed is None:
            return rows._replace(columns=self.spare_row())
        fields = fields_of(assignment.unparsed.schema, {}, {})
        return rows._replace(columns=decode_head(assignment.unparsed, 0, fields, 1))

    def steps_in_a_block(self, plan: Plan) -> int:
        """Return the most training steps in a block, as limited by bytes, batches and epochs."""
        most = min(
            self.block_rows(self.row_bytes) / (plan.batch_size * plan.replicas),
            MOST_BLOCK_BATCHES / plan.replicas,
            _MOST_BLOCK_EPOCHS * self.num_rows / plan.global_batch,
        )
        return max(int(most), 1)


def counted(feed: Feed) -> TableFeed:
    """Return the feed itself, typed as a `TableFeed`. Raise if its rows are not counted."""
    if feed.num_rows is None:
        raise InputError(
            f"the rows of {feed.name} cannot be counted.", "If it ends, call .cache() on it first."
        )
    return cast(TableFeed, feed)
