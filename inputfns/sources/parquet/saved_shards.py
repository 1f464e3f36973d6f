"""The stamp in each file of saved shards, and the check that a save is whole.

The key `inputfns.shards` of a file's metadata holds a JSON object of `version`, `save` (the same in
all files of one save), `part`, `parts` and, if any column's label is a number, `labels`: the label
for each such name. Files are written under hidden names and then renamed.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import TypedDict, cast

from pyarrow import fs as pafs

from inputfns.errors import InputError
from inputfns.storage.file import File
from inputfns.storage.retries import with_retries
from inputfns.support.versioned_json import parse_record

VERSION = 1
KEY = b"inputfns.shards"
PART = re.compile(r"part-\d{6,}\.parquet")
STAGED = "_staged-"  # begins the hidden name of a file that is yet to be renamed


class Stamp(TypedDict, total=False):
    version: int
    save: str
    part: int
    parts: int
    labels: dict[str, float]


def stamp_of(name: str, metadata: Mapping[bytes, bytes]) -> Stamp | None:
    """Return the stamp of a saved shard, or None for any other Parquet file."""
    if KEY not in metadata:
        return None
    fields = {"save": str, "part": int, "parts": int}
    remedy = "Save the shards again."
    return cast(
        Stamp, parse_record(metadata[KEY], name, newest=VERSION, remedy=remedy, fields=fields)
    )


def check_whole(files: Sequence[File], stamps: Sequence[Stamp | None], skipped: int = 0) -> None:
    """Raise if some files of a save are missing, unless the caller chose to read only a part.

    A save was cut off if its folder also has the parts of another save, or still has its staged
    files. That is always an error. Otherwise a glob or a list may pick some shards of a whole save,
    but a folder must hold them all. `skipped` is how many files `skip_errors` has left out, which
    do not count as missing.
    """
    # For each save: its first file, that file's stamp, and the parts that were found.
    saves: dict[str, tuple[File, Stamp, set[int]]] = {}
    by_folder: dict[str, set[str]] = {}  # the saves that have parts in each folder
    for file, stamp in zip(files, stamps, strict=True):
        if stamp:
            saves.setdefault(stamp["save"], (file, stamp, set()))[2].add(stamp["part"])
            if PART.fullmatch(posixpath.basename(file.path)):
                by_folder.setdefault(posixpath.dirname(file.path), set()).add(stamp["save"])
    for file, stamp, found in saves.values():
        if len(found) == stamp["parts"]:
            continue
        problem = (
            f"{file.name} is one of {stamp['parts']:,} saved shards, and only {len(found):,} of "
            "them are there"
        )
        if len(by_folder.get(posixpath.dirname(file.path), ())) > 1 or _has_staged(file, stamp):
            raise InputError(f"{problem}: a save into that folder was cut off.", "Save them again.")
        if file.in_folder and len(found) + skipped < stamp["parts"]:
            raise InputError(f"{problem}.", "Save them again, or read what is left with a glob.")


def _has_staged(file: File, stamp: Stamp) -> bool:
    """Tell whether the file's folder holds files of the same save that were never renamed."""
    folder = pafs.FileSelector(posixpath.dirname(file.path))
    try:
        infos = with_retries(file.name, lambda: file.filesystem.get_file_info(folder))
    except InputError:  # Not every store can list.
        return False
    return any(info.base_name.startswith(STAGED + stamp["save"]) for info in infos)
