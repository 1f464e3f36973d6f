"""Saved shards: a folder of plain Parquet files, one a shard, all with one schema."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import uuid
from collections.abc import Sequence
from typing import Any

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
from inputfns.sources.parquet.saved_shards import KEY, PART, STAGED, VERSION
from inputfns.storage.file_systems import redacted, resolve
from inputfns.support.arguments import one_of

_GROUP_ROWS = 1 << 17


def _listing(system: pafs.FileSystem, folder: str) -> list[pafs.FileInfo]:
    return system.get_file_info(pafs.FileSelector(folder, allow_not_found=True))


def _is_ours(system: pafs.FileSystem, info: pafs.FileInfo) -> bool:
    if not (info.is_file and PART.fullmatch(info.base_name)):
        return False
    with contextlib.suppress(pa.ArrowInvalid), system.open_input_file(info.path) as handle:
        return KEY in (pq.read_metadata(handle).metadata or {})
    return False


def _holds_map(cell: Any) -> bool:
    """pandas has a map as a list of tuples, which Arrow would take for a list of lists."""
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
                "would not come back as they are. In transform_shard, drop it, or turn each map, "
                "inner ones too, into [{'key': k, 'value': v} for k, v in pairs]."
            )


def _number_labels(frame: pd.DataFrame) -> dict[Any, Any]:
    """Return the labels that are numbers, each with its plain Python value."""
    labels = [*frame.columns, *frame.index.names]
    plain = {label: label.item() if isinstance(label, np.number) else label for label in labels}
    return {label: value for label, value in plain.items() if isinstance(value, (int, float))}


def _unwritable(name: str, where: str, error: OSError) -> StorageError:
    return StorageError(
        f"cannot save {name} in {redacted(posixpath.dirname(where))}: {redacted(str(error))}.",
        "Check that it has free space, and that every worker can reach it. An earlier save is "
        "kept.",
    )


def _write(frame: pd.DataFrame, name: str, stamp: dict[str, Any], **target: Any) -> tuple[Any, int]:
    _refuse_maps(frame, name)
    if numbers := _number_labels(frame):  # Parquet's names are text
        stamp = {**stamp, "labels": {str(value): value for value in numbers.values()}}
        frame = frames.relabelled(frame, {label: str(value) for label, value in numbers.items()})
    try:
        table = pa.Table.from_pandas(frame, preserve_index=None not in frame.index.names)
        metadata = {**table.schema.metadata, KEY: json.dumps(stamp).encode()}
        pq.write_table(table.replace_schema_metadata(metadata), **target)
    except OSError as error:
        raise _unwritable(name, target["where"], error) from error
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise InputError(
            f"cannot save {name}: {error}. Each column needs one name and one type."
        ) from error
    return table.schema, len(table)


def _rewrite(schema: pa.Schema, name: str, where: str, filesystem: Any, **target: Any) -> None:
    with filesystem.open_input_file(where) as handle:
        table = pq.ParquetFile(handle).read()
    batches = [schemas.conform(batch, schema, name) for batch in table.to_batches()]
    metadata = {**schema.metadata, KEY: table.schema.metadata[KEY]}
    table = pa.Table.from_batches(batches, schema).replace_schema_metadata(metadata)
    try:
        pq.write_table(table, where, filesystem=filesystem, **target)
    except OSError as error:
        raise _unwritable(name, where, error) from error


def _common(names: Sequence[str], written: Sequence[tuple[pa.Schema, int]]) -> pa.Schema:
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
    """Make the folder, and return the files of an earlier save in it."""
    if system.get_file_info(folder).is_file:
        raise InputError(f"{shown} is a file. Shards are saved in a folder: name a new one.")
    old = [info for info in _listing(system, folder) if not info.base_name.startswith((".", "_"))]
    for info in old:
        if not _is_ours(system, info):
            raise InputError(
                f"{shown} holds {info.base_name}, which is not a saved shard.",
                "Remove it, or name another folder.",
            )
    # S3 needs no parent folders, and s3fs would make a bucket whose name is mistyped.
    system.create_dir(folder, recursive=not (is_on_s3 and isinstance(system, pafs.PyFileSystem)))
    return old


def save(layout: ShardPlan, path: Any, filesystem: Any, compression: str) -> None:
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ArgumentTypeError(f"path must name a folder, not {path!r}.")
    one_of("compression", compression, ("zstd", "snappy", "gzip", "lz4", "brotli", "none"))
    system, folder, prefix = resolve(os.fspath(path), filesystem)
    shown = redacted(os.fspath(path))
    try:
        old = _prepare(system, folder, shown, is_on_s3=prefix == "s3://")
    except OSError as error:
        reason = redacted(str(error)).strip().rstrip(".")
        raise InputError(
            f"cannot save in {shown}: {type(error).__name__}: {reason}.",
            "Check the path, that its store can be reached, and that you may write there.",
        ) from None
    token, count = uuid.uuid4().hex, len(layout.parts)
    staged = [f"{folder}/{STAGED}{token}-{part}" for part in range(count)]
    target = {"filesystem": system, "compression": compression, "row_group_size": _GROUP_ROWS}
    target["write_page_checksum"] = True
    stamp = {"version": VERSION, "save": token, "parts": count}
    try:
        written = layout.compute([
            task(_write, frame, name=name, stamp={**stamp, "part": at}, where=staged[at], **target)
            for at, (frame, name) in enumerate(zip(layout.frames(), layout.names, strict=True))
        ])  # fmt: skip
        if not all(info.is_file for info in system.get_file_info(staged)):
            raise InputError(
                f"the workers see another {shown}.", "Save in a folder that all share."
            )
        schema = _common(layout.names, written)
        layout.compute([
            task(_rewrite, schema=schema, name=name, where=where, **target)
            for (own, _), name, where in zip(written, layout.names, staged, strict=True)
            if not own.equals(schema)
        ])  # fmt: skip
    except BaseException:
        _remove_staged(system, folder, STAGED + token)
        raise
    # At every moment the folder holds a whole save, or one that shows it is incomplete.
    final = [f"{folder}/part-{part:06}.parquet" for part in range(count)]
    for source, destination in zip(staged, final, strict=True):
        system.move(source, destination)
    for stale in {info.path for info in old} - set(final):
        system.delete_file(stale)
    _remove_staged(system, folder, STAGED)


def _remove_staged(system: pafs.FileSystem, folder: str, prefix: str) -> None:
    for info in _listing(system, folder):
        if info.base_name.startswith(prefix):
            system.delete_file(info.path)
