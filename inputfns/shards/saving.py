"""Saves shards as a folder of plain Parquet files, one for each shard, all with one schema.

`save` runs on the driver, and tasks write the files. Each file is first *staged* under a hidden
name. The common schema is known only once all are written, so files that differ from it are then
rewritten. Only after that are they renamed, so a failure until then leaves an earlier save whole.
Each file carries a stamp, by which a reader notices a save that was cut off during the renaming
(see `sources/parquet/saved_shards.py`).
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import uuid
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs as pafs

from inputfns.errors import ArgumentTypeError, InputError, StorageError
from inputfns.shards import frames
from inputfns.shards.persisting import ShardPlan
from inputfns.shards.scheduling import task
from inputfns.sources import schemas
from inputfns.sources.parquet.saved_shards import KEY, PART, STAGED, VERSION, Stamp
from inputfns.storage.file_systems import FileSystem, reason_of, redacted, resolve
from inputfns.support.arguments import one_of

_GROUP_ROWS = 1 << 17  # the most rows in one Parquet row group


def _listing(system: pafs.FileSystem, folder: str) -> list[pafs.FileInfo]:
    return system.get_file_info(pafs.FileSelector(folder, allow_not_found=True))


def _is_saved_shard(system: pafs.FileSystem, info: pafs.FileInfo) -> bool:
    """Return whether this is a file that `save` wrote, going by its name and its stamp."""
    if not (info.is_file and PART.fullmatch(info.base_name)):
        return False
    with contextlib.suppress(pa.ArrowInvalid), system.open_input_file(info.path) as handle:
        return KEY in (pq.read_metadata(handle).metadata or {})
    return False


def _holds_map(cell: object) -> bool:
    """Return whether a cell holds a map, at any depth.

    pandas has a map as a list of pairs, such as `[("a", 1)]`, which Arrow would take for a list of
    lists.
    """
    if isinstance(cell, dict):
        return any(map(_holds_map, cell.values()))
    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype == object):
        return any(
            (isinstance(each, tuple) and len(each) == 2) or _holds_map(each) for each in cell
        )
    return False


def _refuse_maps(frame: pd.DataFrame, name: str) -> None:
    for label, column in frame.items():
        if frames.holds_objects(column) and any(map(_holds_map, column)):
            raise InputError(
                f"cannot save column {label!r} of {name}: it holds maps (lists of pairs), which "
                "would not come back as they are.",
                "In transform_shard, drop it, or turn each map, inner ones too, into "
                "[{'key': k, 'value': v} for k, v in pairs].",
            )


def _number_labels(frame: pd.DataFrame) -> dict[Hashable, float]:
    """Return the labels that are numbers, each with its plain Python value."""
    labels = [*frame.columns, *frame.index.names]
    plain = {label: label.item() if isinstance(label, np.number) else label for label in labels}
    return {label: value for label, value in plain.items() if isinstance(value, (int, float))}


class _StagedFile(NamedTuple):
    """One shard's file, at the hidden `path` that it has until all are written.

    `name` is what the shard is called in messages.
    """

    system: pafs.FileSystem
    path: str
    name: str
    compression: str

    def write(self, table: pa.Table) -> None:
        options = {"compression": self.compression, "write_page_checksum": True}
        try:
            pq.write_table(table, self.path, _GROUP_ROWS, filesystem=self.system, **options)
        except OSError as error:
            folder = redacted(posixpath.dirname(self.path))
            raise StorageError(
                f"cannot save {self.name} in {folder}: {reason_of(error)}.",
                "Check that it has free space, and that every worker can reach it. An earlier save "
                "is kept.",
                path=folder,
            ) from error


def _write(frame: pd.DataFrame, file: _StagedFile, stamp: Stamp) -> tuple[pa.Schema, int]:
    """Write one shard's staged file, and return the schema and the row count that it has.

    An index is saved only if all its levels have names. `stamp` goes into the file's metadata, and
    tells which save it belongs to and which of its files it is. Labels that are numbers are noted
    there too, so that a reader can restore them.
    """
    _refuse_maps(frame, file.name)
    if numbers := _number_labels(frame):  # Parquet's names are text.
        stamp = stamp | {"labels": {str(value): value for value in numbers.values()}}
        frame = frames.relabelled(frame, {label: str(value) for label, value in numbers.items()})
    try:
        table = pa.Table.from_pandas(frame, preserve_index=None not in frame.index.names)
        file.write(table.replace_schema_metadata({**table.schema.metadata, KEY: json.dumps(stamp)}))
    except StorageError:
        raise
    except (pa.ArrowException, ValueError, TypeError) as error:
        remedy = "Each column needs one name and one type."
        raise InputError(f"cannot save {file.name}: {error}.", remedy, path=file.name) from error
    return table.schema, len(table)


def _rewrite(file: _StagedFile, schema: pa.Schema) -> None:
    """Write a staged file again in the common schema, keeping its stamp."""
    with file.system.open_input_file(file.path) as handle:
        table = pq.ParquetFile(handle).read()
    batches = [schemas.conform(batch, schema, file.name) for batch in table.to_batches()]
    metadata = {**schema.metadata, KEY: table.schema.metadata[KEY]}
    file.write(pa.Table.from_batches(batches, schema).replace_schema_metadata(metadata))


def _common_schema(names: Sequence[str], written: Sequence[tuple[pa.Schema, int]]) -> pa.Schema:
    """Return the schema that all files will have, given each shard's own schema and row count.

    Empty shards have no say, unless all are empty. The metadata, which holds pandas' dtypes, is
    that of the first shard whose types already fit, if there is one.
    """
    filled = [(n, schema) for n, (schema, rows) in zip(names, written, strict=True) if rows]
    filled = filled or [(names[0], written[0][0])]
    frames.require_same_columns((name, each.names) for name, each in filled)
    schema, problems = schemas.unify(filled)
    for conflict in problems.values():
        raise InputError(conflict.problem, "Write both with one type.")
    fitting = (each for _, each in filled if each.equals(schema))
    return schema.with_metadata(next(fitting, schema).metadata or {})


def _prepare(
    system: pafs.FileSystem, folder: str, shown: str, is_on_s3: bool
) -> list[pafs.FileInfo]:
    """Make the folder, and return the files of an earlier save in it.

    It raises if the folder holds anything else, apart from names that begin with "." or "_".
    `shown` is the path as messages give it.
    """
    if system.get_file_info(folder).is_file:
        raise InputError(f"{shown} is a file.", "Shards are saved in a folder: name a new one.")
    old = [info for info in _listing(system, folder) if not info.base_name.startswith((".", "_"))]
    for info in old:
        if not _is_saved_shard(system, info):
            raise InputError(
                f"{shown} holds {info.base_name}, which is not a saved shard.",
                "Remove it, or name another folder.",
            )
    # S3 needs no parent folders, and s3fs would make a bucket whose name is mistyped.
    system.create_dir(folder, recursive=not (is_on_s3 and isinstance(system, pafs.PyFileSystem)))
    return old


def save(plan: ShardPlan, path: object, filesystem: FileSystem | None, compression: str) -> None:
    """Check the arguments, and then stage, unify and rename the files."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ArgumentTypeError(f"path must name a folder, not {path!r}.")
    one_of("compression", compression, ("zstd", "snappy", "gzip", "lz4", "brotli", "none"))
    system, folder, prefix = resolve(os.fspath(path), filesystem)
    shown = redacted(os.fspath(path))
    try:
        old = _prepare(system, folder, shown, is_on_s3=prefix == "s3://")
    except OSError as error:
        raise InputError(
            f"cannot save in {shown}: {type(error).__name__}: {reason_of(error)}.",
            "Check the path, that its store can be reached, and that you may write there.",
        ) from None
    # The token tells this save's files from those of any other.
    token, count = uuid.uuid4().hex, len(plan.parts)
    staged = [f"{folder}/{STAGED}{token}-{part}" for part in range(count)]
    files = [
        _StagedFile(system, *each, compression) for each in zip(staged, plan.names, strict=True)
    ]
    stamp = Stamp(version=VERSION, save=token, parts=count)
    try:
        parts = enumerate(plan.frames())
        written = plan.compute(
            [task(_write, part, file=files[at], stamp=stamp | {"part": at}) for at, part in parts],
            "Saving shards",
        )
        if not all(info.is_file for info in system.get_file_info(staged)):
            raise InputError(
                f"the workers see another {shown}.", "Save in a folder that all share."
            )
        schema = _common_schema(plan.names, written)
        misfits = [
            file
            for file, (file_schema, _) in zip(files, written, strict=True)
            if not file_schema.equals(schema)
        ]
        plan.compute([task(_rewrite, file=file, schema=schema) for file in misfits])
    except BaseException:
        _remove_staged(system, folder, STAGED + token)
        raise
    # At every moment the folder holds a whole save, or one that shows it is incomplete.
    final = [f"{folder}/part-{part:06}.parquet" for part in range(count)]
    try:
        for source, destination in zip(staged, final, strict=True):
            system.move(source, destination)
        for stale in {info.path for info in old} - set(final):
            system.delete_file(stale)
    except OSError as error:
        raise StorageError(
            f"cannot finish saving in {shown}: {reason_of(error)}.",
            "Check that you may rename and delete files there, and save again.",
            path=shown,
        ) from error
    _remove_staged(system, folder, STAGED)  # What other saves have left behind.


def _remove_staged(system: pafs.FileSystem, folder: str, prefix: str) -> None:
    for info in _listing(system, folder):
        if info.base_name.startswith(prefix):
            system.delete_file(info.path)
