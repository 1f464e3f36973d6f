"""Refuses the folders of table formats, in which a log says which files and rows still count."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterable, Sequence

from pyarrow import fs as pafs

from inputfns.errors import InputError
from inputfns.storage.file_systems import redacted

_HUDI = ("a Hudi table", "pyarrow.Table.from_batches(hudi.HudiTable(path).read())")
FORMATS = {
    "_delta_log": (
        "a Delta Lake table",
        "deltalake.QueryBuilder().register('t', deltalake.DeltaTable(path))"
        ".execute('select * from t')",
    ),
    "metadata": ("an Iceberg table", "catalog.load_table(name).scan().to_arrow_batch_reader()"),
    ".hoodie": _HUDI,
    ".hoodie_partition_metadata": _HUDI,
    "_spark_metadata": ("the output of a Spark stream", "spark.read.load(path).toArrow()"),
}
"""For the name that marks a format's folder: what it is, and how its own library reads it."""

_DATA_FILE = re.compile(r"part-.*|.*\.(parquet|orc|avro)")
_INSIDE_A_TABLE = re.compile(r"(/data)?(/[^/]+=[^/]*)*/?$")


def refuse_tables(
    system: pafs.FileSystem,
    root: str,
    markers: Iterable[pafs.FileInfo],
    found: Sequence[pafs.FileInfo],
) -> None:
    """Raise if a file that was found from `root` is a table's. `markers` were seen on the way."""
    paths = [info.path for info in found if _DATA_FILE.fullmatch(info.base_name)]
    markers = list(markers)
    if paths and (above := _INSIDE_A_TABLE.sub("", root, count=1)) not in ("", root):
        for folder in (above, f"{above}/data") if root.startswith(f"{above}/data/") else [above]:
            with contextlib.suppress(OSError):  # One may be allowed to list only a prefix.
                markers += system.get_file_info([f"{folder}/{name}" for name in FORMATS])
    for marker in markers:
        table = posixpath.dirname(marker.path)
        if marker.type == pafs.FileType.NotFound:
            continue
        if any(path.startswith(f"{table}/") for path in paths) and _marks_a_table(system, marker):
            what, expression = FORMATS[marker.base_name]
            raise InputError(
                f"{redacted(table)} holds {what}, whose files include deleted rows.",
                f"Read it with its own library: arrow_input_fn({expression}).",
            )


def _marks_a_table(system: pafs.FileSystem, marker: pafs.FileInfo) -> bool:
    """Any folder may be called metadata, so Iceberg's is told by the files in it."""
    if marker.base_name != "metadata":
        return True
    inside = [] if marker.is_file else system.get_file_info(pafs.FileSelector(marker.path))
    return any(".metadata.json" in info.base_name for info in inside)
