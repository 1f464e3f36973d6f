"""Finds the files that a user's paths name, on any file system.

Every worker lists the files for itself, and all must get the same order. So folders and globs are
sorted, and a list keeps the user's order. Each file's version is then recorded, or *pinned*, so
that a later change is noticed.

The folder of a table format is refused, since its log says which files and rows still count.
"""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from pyarrow import fs as pafs

from inputfns.errors import ArgumentTypeError, InputError, MissingFileError
from inputfns.storage.file import File, for_each_file
from inputfns.storage.file_sets import require_one_split, require_whole_sets, without_stale_shards
from inputfns.storage.file_systems import FileSystem, redacted, resolve, spellings_of
from inputfns.storage.retries import with_retries

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?\[]")
_UNFINISHED = re.compile(r"\$folder\$$|^beam-temp-|^incomplete\.\w{6}_|\.incomplete\w*$")
"""What Hadoop, Beam, TFDS and Hugging Face name their placeholders and half-written data."""
_NOTICES = ("readme", "license")
_FILE_TYPES = (pafs.FileType.File, pafs.FileType.NotFound)  # NotFound is a dangling link.

_HUDI = ("a Hudi table", "pyarrow.Table.from_batches(hudi.HudiTable(path).read()).sort_by(key)")
_TABLE_FORMATS = {
    "_delta_log": (
        "a Delta Lake table",
        "deltalake.QueryBuilder().register('t', deltalake.DeltaTable(path))"
        ".execute(f'select * from t order by {key}')",
    ),
    "metadata": ("an Iceberg table", "catalog.load_table(name).scan().to_arrow_batch_reader()"),
    ".hoodie": _HUDI,
    ".hoodie_partition_metadata": _HUDI,
    "_spark_metadata": (
        "the output of a Spark stream",
        "spark.read.load(path).sort(key).toArrow()",
    ),
}
"""For the name that marks a format's folder: what it is, and how its own library reads it."""

_SORTED = "Let key name a column of unique values, which gives every worker the same order. "

# The names that a table format gives its data files.
_DATA_FILE = re.compile(r"part-.*|.*\.(parquet|orc|avro)")
# The end of a path that leads from a table's folder into it, such as /data/year=2020.
_INSIDE_A_TABLE = re.compile(r"(/data)?(/[^/]+=[^/]*)*/?$")


def find_files(
    paths: Paths, filesystem: FileSystem | None = None, suffixes: Sequence[str] | None = ()
) -> list[File]:
    """Return the files that a path, folder, glob, URI or a list of them names.

    Folders and globs are sorted. They leave out half-written files, and most names that start with
    `.` or `_` unless the glob itself asks for those. In a folder that holds files with one of the
    `suffixes`, documents such as a README are left out too.
    `suffixes=None` is for a format whose files may have any name, and always leaves documents out.
    The suffixes select nothing else: a CSV file in a folder of Parquet files is returned too.

    Each file's `key` is its path below the deepest folder that all the paths share. For the folders
    /data/a and /data/b, the file /data/a/1.csv has the key "a/1.csv".
    """
    entries: Iterable[object] = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    if isinstance(entries, (bytes, dict)) or not isinstance(entries, Iterable):
        entries = [entries]
    elif isinstance(entries, (set, frozenset)):  # Their order differs from process to process.
        entries = sorted(entries, key=str)
    files: list[File] = []
    roots = []
    for entry in entries:
        # A DataFrame would pass for a list of paths, since iterating it gives its columns' names.
        if not isinstance(entry, (str, os.PathLike)) or hasattr(entries, "columns"):
            raise ArgumentTypeError(
                f"paths must be a path or a list of paths, not {type(paths).__name__}.",
                "For data in memory, use pandas_input_fn, numpy_input_fn or arrow_input_fn.",
            )
        if not (text := os.fspath(entry)):
            raise MissingFileError("a path is empty text.", "Pass '.' for the current folder.")
        for spelling in spellings_of(text, filesystem):
            system, path, prefix = resolve(spelling, filesystem)
            root, found = with_retries(redacted(text), _Search(system, path, prefix, suffixes).run)
            if found:
                break
        else:
            raise MissingFileError(
                f"no file matches {redacted(text)!r} (looked for {redacted(prefix + path)}).",
                "Check the path, and that a folder is not empty. In folders and globs, names that "
                "start with '.' or '_' are left out.",
                path=redacted(text),
            )
        roots.append(root)
        files += found
    if not files:
        raise MissingFileError("the list of paths is empty.", "Pass at least one file or folder.")
    levels = zip(*(root.rstrip("/").split("/") for root in roots), strict=False)
    shared_depth = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    for file in files:
        file.key = "/".join(redacted(file.path).split("/")[shared_depth:])
    _refuse_repeats(files)
    list(for_each_file(File.pin, files))
    return files


def _refuse_repeats(files: Sequence[File]) -> None:
    """Raise if a file is listed twice, under one name or through a local link."""
    seen: dict[str, File] = {}
    for file in files:
        first = seen.setdefault(os.path.realpath(file.path) if file.is_local else file.name, file)
        if first is not file:
            how = "is named twice"
            if first.name != file.name:
                how = f"and {first.name} are one file, through a link"
            raise InputError(
                f"{file.name} {how}, so its rows would repeat.",
                "Name each file once; num_epochs repeats data.",
                path=file.name,
            )


class _Search:
    """Lists the files of one path: a file, a folder or a glob.

    `prefix` is the URI scheme that a file's name gets in messages, and `suffixes` is as for
    `find_files`.
    """

    def __init__(
        self, system: pafs.FileSystem, path: str, prefix: str, suffixes: Sequence[str] | None
    ) -> None:
        self._system, self._path, self._prefix, self._suffixes = system, path, prefix, suffixes
        # The entries seen so far whose names may mark a table, such as `_delta_log`.
        # `_refuse_tables` uses them to refuse the files of Delta Lake and similar formats.
        self._markers: list[pafs.FileInfo] = []

    def run(self) -> tuple[str, list[File]]:
        """Return the deepest folder that the path names without a wildcard, and the files found."""
        path, info = self._path, self._system.get_file_info(self._path)
        if info.type == pafs.FileType.File:
            return posixpath.dirname(path), [self._file(info, in_folder=False)]
        root, matches = path, [info] * (info.type == pafs.FileType.Directory)
        # A path is taken as a glob only if nothing has that very name.
        if wildcard := info.type == pafs.FileType.NotFound and _WILDCARD.search(path):
            root = path[: wildcard.start()].rpartition("/")[0]
            matches = list(self._glob(root or "/", path[len(root) :].strip("/").split("/")))
        folders = [match.path for match in matches if match.type == pafs.FileType.Directory]
        walked = {info.path: info for folder in folders for info in self._walk(folder)}
        infos = {match.path: match for match in matches if match.type in _FILE_TYPES} | walked
        self._refuse_tables(root, infos.values())
        paths = sorted(infos, key=_natural_order)
        files = without_stale_shards([self._file(infos[each], each in walked) for each in paths])
        require_one_split(files, root)
        require_whole_sets(files, "*" if walked or not wildcard else posixpath.basename(path))
        return root, files

    def _refuse_tables(self, root: str, found: Iterable[pafs.FileInfo]) -> None:
        """Raise if one of the files lies in the folder of a table format, such as Delta Lake.

        Only files with names such as a table gives its data count. A *marker* is the file or folder
        that shows a table, such as `_delta_log`.

        Markers below `root` were noted during the search. But `root` may itself lie inside a table,
        as `sales/year=2020` does, so they are also looked for in `sales`.
        """
        paths = [info.path for info in found if _DATA_FILE.fullmatch(info.base_name)]
        system, markers = self._system, list(self._markers)
        if paths and (above := _INSIDE_A_TABLE.sub("", root, count=1)) not in ("", root):
            data = f"{above}/data"
            for folder in (above, data) if root.startswith(f"{data}/") else [above]:
                with contextlib.suppress(OSError):  # One may be allowed to list only a prefix.
                    markers += system.get_file_info([f"{folder}/{name}" for name in _TABLE_FORMATS])
        for marker in markers:
            table = posixpath.dirname(marker.path)
            holds_found = any(path.startswith(f"{table}/") for path in paths)
            if holds_found and _marks_a_table(system, marker):
                what, expression = _TABLE_FORMATS[marker.base_name]
                raise InputError(
                    f"{redacted(table)} holds {what}, whose files include deleted rows.",
                    _SORTED * ("key" in expression)
                    + f"Read it with its own library: arrow_input_fn({expression}).",
                    path=redacted(table),
                )

    def _file(self, info: pafs.FileInfo, in_folder: bool) -> File:
        """Return the `File` for a listed entry, or raise if that is a dangling link.

        A local file below the current folder is named relative to that.
        """
        name = redacted(self._prefix + info.path)
        if isinstance(self._system, pafs.LocalFileSystem):
            name = info.path.removeprefix(os.getcwd().replace(os.sep, "/").rstrip("/") + "/")
        if not info.is_file:
            raise MissingFileError(
                f"{name} is a link to {os.readlink(info.path)}, which is missing or leads in a "
                "circle.",
                "Mend the link, or remove it.",
                path=name,
            )
        return File(self._system, info.path, name, info.size, in_folder)

    def _children(self, folder: str, recursive: bool) -> list[pafs.FileInfo]:
        """Return a folder's entries, with any dangling links, and note the markers among them."""
        children = self._system.get_file_info(pafs.FileSelector(folder, True, recursive))
        self._markers += [info for info in children if info.base_name in _TABLE_FORMATS]
        if isinstance(self._system, pafs.LocalFileSystem):
            inner = [info.path for info in children if info.type == pafs.FileType.Directory]
            children += _dangling_links([folder, *inner] if recursive else [folder])
        return children

    def _walk(self, folder: str) -> list[pafs.FileInfo]:
        """Return the data files at any depth of a folder, without hidden files and documents.

        If no file has one of the suffixes, it is unclear what the data looks like. Then only a
        README or a license is left out, and not even those if there is nothing else.
        """
        files = [
            info
            for info in self._children(folder, recursive=True)
            if info.type in _FILE_TYPES
            and not info.base_name.startswith(".")
            and not any(map(_is_hidden, info.path[len(folder) :].split("/")))
        ]
        suffixes, names = tuple(self._suffixes or ()), [info.base_name.lower() for info in files]
        if self._suffixes is not None and not any(name.endswith(suffixes) for name in names):
            pairs = zip(files, names, strict=True)
            return [info for info, name in pairs if not name.startswith(_NOTICES)] or files
        return [info for info in files if not _is_document(info.base_name.lower(), suffixes)]

    def _glob(self, folder: str, parts: list[str]) -> Iterator[pafs.FileInfo]:
        """Yield the matches below a folder of the pattern `parts`, which is split at its slashes.

        `**` stands for any number of folders, or none. A hidden name matches only a part that
        itself starts with `.` or `_`.
        """
        part, *rest = parts
        if part == "**" and rest:
            yield from self._glob(folder, rest)
        for child in self._children(folder, recursive=False):
            hidden = _is_hidden(child.base_name) and not part.startswith((".", "_"))
            if hidden or not fnmatch.fnmatchcase(child.base_name, part):
                continue
            # A dangling link that might have been a folder is yielded, so that it is reported.
            may_be_folder = part != "**" or "." not in child.base_name
            if not rest or (child.type == pafs.FileType.NotFound and may_be_folder):
                yield child
            elif child.type == pafs.FileType.Directory:
                yield from self._glob(child.path, parts if part == "**" else rest)


def _dangling_links(folders: Sequence[str]) -> Iterator[pafs.FileInfo]:
    """Yield the links in these local folders that lead nowhere. Subfolders are not searched.

    Arrow leaves them out of a listing, so their rows would be lost without a word. They get the
    type `NotFound`, and `_Search._file` raises for one that would have been read.
    """
    for folder in folders:
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(folder) as names,
        ):
            for entry in names:
                if entry.is_symlink() and not os.path.exists(entry.path):
                    yield pafs.FileInfo(posixpath.join(folder, entry.name), pafs.FileType.NotFound)


def _is_hidden(name: str) -> bool:
    """Tell whether folders and globs leave this name out. A folder such as `_key=1` stays."""
    return bool(_UNFINISHED.search(name)) or (name.startswith((".", "_")) and "=" not in name)


def _is_document(name: str, suffixes: Sequence[str]) -> bool:
    """Tell whether a file is plainly not data of the format that has these suffixes.

    Any other file is read, and is an error if it is not of the format. `notes.json` is a document
    among Parquet files, but not among JSON files. `readme.txt` is always one, and `licenses.csv`
    among CSV files is not.
    """
    if name.startswith(_NOTICES):
        return not name.endswith(tuple(set(suffixes) - {".txt"}))
    others = (".md", ".txt", ".crc", ".json", ".yaml", ".yml", ".log", ".html", ".pdf")
    return name.endswith(others) and not name.endswith(tuple(suffixes))


def _natural_order(path: str) -> tuple[list[int | str], str]:
    """Return a sort key that compares digits as numbers, so that part-2 comes before part-10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path


def _marks_a_table(system: pafs.FileSystem, marker: pafs.FileInfo) -> bool:
    """Tell whether an entry with a marker's name exists, and really marks a table.

    Any folder may be called metadata, so Iceberg's is told by the files in it.
    """
    if marker.type == pafs.FileType.NotFound:
        return False
    if marker.base_name != "metadata":
        return True
    inside = [] if marker.is_file else system.get_file_info(pafs.FileSelector(marker.path))
    return any(".metadata.json" in info.base_name for info in inside)
