"""Scores every row of an input, and writes the results or gathers them.

Each chunk of rows becomes an Arrow table of its kept columns and its predictions. The tables come
in stored order, and are written as they come, so writing to a folder takes bounded memory. A model
at hand runs in this process. An export runs here too or, with a Dask client, on its workers.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import shutil
import uuid
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import InputError, StorageError, listed
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.report.scored_rows import ScoredRows, scored_rows
from inputfns.serving.raw_rows import Reading, raw_input
from inputfns.serving.scorers import ExportScorer, ModelScorer, Predictions, export_at
from inputfns.sources.arrays import to_arrow
from inputfns.sources.schemas import takeable
from inputfns.support.progress import pass_progress

Tables = Generator[pa.Table, None, None]

# The sizes in memory at which a Parquet row group, and a file, are full.
_GROUP_BYTES, _FILE_BYTES = 8 << 20, 256 << 20
_TASKS_A_THREAD = 2


def predicted(
    model: Any, pipeline: Pipeline, to: str | None, keep: Sequence[str], client: Any
) -> pd.DataFrame | str:
    """Do the work of `inputfns.predict`, and return the DataFrame or the folder `to`.

    `model` is a model or an export's path. `keep` names the columns to put beside the predictions.
    `client` is the active Dask client, or None, and only an export uses it.
    """
    if to is not None and os.path.exists(to) and not (os.path.isdir(to) and not os.listdir(to)):
        raise InputError(f"{to} exists already.", "Name a new folder, or delete that one.", path=to)
    if isinstance(model, (str, bytes, os.PathLike)):
        tables = _from_export(export_at(os.fsdecode(model)), pipeline, keep, client)
    else:
        tables = _from_model(model, pipeline, keep)
    # The progress bar gets a total only if the rows can be counted without running a step.
    counts = [each.row_counts()[-1] if each.has_been_run else None for each in pipeline.inputs]
    total = None if None in counts else sum(filter(None, counts))
    with contextlib.closing(tables), pass_progress(total, "row", "Predicting") as bar:

        def counted() -> Iterator[pa.Table]:
            is_empty = True
            for table in tables:
                is_empty = False
                bar.update(len(table))
                yield table
            if is_empty:
                raise InputError(f"{pipeline.name} has no rows to predict.", "Check its filters.")

        if to is None:
            whole = pa.concat_tables(counted(), promote_options="permissive")
            return whole.to_pandas(integer_object_nulls=True)
        _write(counted(), to)
        return to


def _table(rows: ScoredRows, keep: Sequence[str], predictions: Predictions) -> pa.Table:
    """Return the kept columns beside the predictions, of which any (rows, 1) becomes (rows,)."""
    if clashes := sorted(set(keep) & set(predictions)):
        raise InputError(
            f"keep names {listed(clashes)}, and so does the model a prediction.",
            "Rename that prediction, or leave the column out.",
        )
    columns = {name: takeable(rows.kept[name]) for name in keep}
    for name, values in predictions.items():
        columns[name] = to_arrow(name, values[:, 0] if values.shape[1:] == (1,) else values, False)
    return pa.table(columns)


def _from_model(model: Any, pipeline: Pipeline, keep: Sequence[str]) -> Tables:
    with contextlib.closing(ModelScorer(model, pipeline)) as scorer:
        for chain in pipeline.inputs:
            with contextlib.closing(scored_rows(chain, keep)) as all_rows:
                for rows in all_rows:
                    yield _table(rows, keep, scorer(rows.chunk, chain.fields))


@dataclasses.dataclass(frozen=True)
class _Job:
    """Scores raw rows with an export, here or on a worker.

    Attributes:
        folder: The export's folder.
        keep: The columns to put beside the predictions.
        reading: How to turn the stored columns into those that the export takes.
        batch_size: The most rows in one request.
    """

    folder: str
    keep: Sequence[str]
    reading: Reading
    batch_size: int

    def table(self, scorer: ExportScorer, rows: ScoredRows) -> pa.Table:
        """Return the result for rows whose `kept` has the export's raw columns and `keep`."""
        assert rows.chunk.location is not None
        raw = pa.record_batch(rows.kept)
        return _table(
            rows, self.keep, scorer(raw, rows.chunk.location, self.reading, self.batch_size)
        )

    def of_rows(self, rows: ScoredRows) -> list[pa.Table]:
        """Score, on a worker, rows that the client has read and sent."""
        return [self.table(_loaded(self.folder), rows)]

    def of_piece(self, pickled_chain: bytes, names: Sequence[str], piece: int) -> list[pa.Table]:
        """Read one piece of the source on a worker, and score its rows there.

        `pickled_chain` is the input without its steps, and `names` are the columns to read.
        """
        rows = scored_rows(cloudpickle.loads(pickled_chain), names, is_raw=True, piece=piece)
        return [self.table(_loaded(self.folder), each) for each in rows]


_loaded = functools.lru_cache(1)(ExportScorer)
"""A worker loads an export once. Each export has a folder of its own, which never changes."""


def _from_export(folder: str, pipeline: Pipeline, keep: Sequence[str], client: Any) -> Tables:
    """Yield the tables of an export's predictions, for each input of the pipeline in turn.

    Without a client, this process reads and scores. With one, the workers score. They also read the
    pieces themselves, if the source is portable (a pickled copy reads from the files), no step
    is run once, as a filter is, and no step makes a needed column. Otherwise this process reads the
    rows and sends them.
    """
    scorer, folder = ExportScorer(folder), folder if "://" in folder else os.path.abspath(folder)
    for original in pipeline.inputs:
        chain, reading = raw_input(original, scorer.record)
        names = list(dict.fromkeys([*keep, *reading.names.values()]))
        job = _Job(folder, keep, reading, chain.options.batch_size)
        source = chain.start.source
        if (
            client is not None
            and source
            and source.is_portable
            and set(names) <= set(chain.start.stored_names)
            and not any(s.is_run_once for s in chain.steps)
        ):
            [pickled] = client.scatter([cloudpickle.dumps(chain.up_to(0))], hash=False)
            pieces = np.flatnonzero(source.piece_rows).tolist()
            yield from _in_order(client, ((job.of_piece, pickled, names, each) for each in pieces))
            continue
        with contextlib.closing(scored_rows(chain, names, is_raw=True)) as all_rows:
            if client is None:
                yield from (job.table(scorer, rows) for rows in all_rows)
            else:
                # The export takes only the raw columns in `kept`, so the others are not sent.
                bare = (ScoredRows(rows.chunk._replace(columns=[]), rows.kept) for rows in all_rows)
                yield from _in_order(client, ((job.of_rows, rows) for rows in bare))


def _in_order(client: Any, calls: Iterable[tuple[Any, ...]]) -> Tables:
    """Run the calls on the cluster, and yield their tables in the order of the calls.

    At most two calls for each of the workers' threads are submitted and not yet taken. That keeps
    every worker busy, and bounds the memory of the results that wait.

    A call is a function and then its arguments. The function returns a list of tables.
    """
    most = _TASKS_A_THREAD * max(sum(client.nthreads().values()), 1)
    waiting: collections.deque[Any] = collections.deque()
    for call in calls:
        waiting.append(client.submit(*call, pure=False))
        if len(waiting) >= most:
            yield from waiting.popleft().result()
    while waiting:
        yield from waiting.popleft().result()


def _write(tables: Iterable[pa.Table], to: str) -> None:
    """Write the tables as Parquet files to a hidden folder, which is then renamed to `to`.

    So `to` appears only when it is whole. A new file begins when one is full, or the types change.
    """
    parent, name = os.path.split(to)
    draft = os.path.join(parent, f".{name}.{uuid.uuid4().hex}")
    try:
        os.makedirs(draft)
        with contextlib.ExitStack() as open_file:
            size, number, writer = 0, 0, None
            for group in _row_groups(tables):
                if writer is None or size >= _FILE_BYTES or group.schema != writer.schema:
                    open_file.close()
                    path = os.path.join(draft, f"part-{number:06}.parquet")
                    writer = open_file.enter_context(pq.ParquetWriter(path, group.schema))
                    size, number = 0, number + 1
                writer.write_table(group)
                size += group.nbytes
        os.replace(draft, to)
    except InputError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot write {to}: {error}.",
            "Name a place that can be written and has space.",
            path=to,
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join consecutive tables until each result holds `_GROUP_BYTES`. The last may hold less."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes) >= _GROUP_BYTES:
            yield pa.concat_tables(held, promote_options="permissive")
            held, size = [], 0
    if held:
        yield pa.concat_tables(held, promote_options="permissive")
