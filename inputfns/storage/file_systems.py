"""Works out which file system a path is on, and keeps a URI's credentials out of messages.

All other code sees only Arrow's file systems. Local paths, and the schemes in `_ARROW_SCHEMES`, use
Arrow's own. Any other scheme, and any fsspec file system that a user passes except the local one,
is wrapped in `_Uncached`.

A URI may hold a password or a token. So it goes through `redacted` before it is shown, and another
library's error that may quote it is not chained to ours.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import TypeAlias
from urllib.parse import quote, unquote

import fsspec
import pyarrow as pa
from pyarrow import fs as pafs

from inputfns.errors import ArgumentTypeError, InputError

_SCHEME = re.compile(r"^[A-Za-z][\w+.-]+://")
# "user:secret@" or "user@" after a scheme. A secret may hold slashes, but "host:80/" is a port.
_LOGIN = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|[^\s/@]*)@")
# A "?" begins a query string only before "name=". Any other is a glob's wildcard.
_QUERY = re.compile(r"\?[\w.-]+=[^\s'\"]*")
_ARROW_SCHEMES = ("s3://", "gs://", "gcs://", "hdfs://", "viewfs://", "abfs://", "abfss://")
_TIME_KEYS = ("mtime", "lastmodified", "last-modified", "created")
# The metadata that can serve as a remote file's version, in order of preference.
_VERSION_KEYS = ("etag", "generation", "md5hash", *_TIME_KEYS)


FileSystem: TypeAlias = pafs.FileSystem | fsspec.AbstractFileSystem
"""The `filesystem` argument of a public function."""

StorageOptions: TypeAlias = Mapping[str, object]
"""As in pandas: the arguments of an fsspec file system."""


def redacted(text: str) -> str:
    """Return the text without the logins and query strings of the URIs in it."""
    return _QUERY.sub("", _LOGIN.sub("", text)) if "://" in text else text


def reason_of(error: object) -> str:
    """Return another library's error as a clause for one of our messages."""
    return redacted(str(error)).strip().rstrip(".")


class _Uncached(pafs.FSSpecHandler):
    """Wraps an fsspec file system without its read-ahead cache and its cache of listings."""

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        infos = []
        for path in paths:
            try:
                with _real_http_errors():
                    infos.append(self._create_file_info(path, self.fs.info(path)))
            except FileNotFoundError:
                infos.append(pafs.FileInfo(path, pafs.FileType.NotFound))
        return infos

    def open_input_file(self, path: str) -> pa.NativeFile:
        """Open a file without read-ahead.

        fsspec would read up to 50 MB ahead for each open file, which no memory budget allows.
        """
        with _real_http_errors():
            return pa.PythonFile(self.fs.open(path, "rb", cache_type="none"), mode="r")

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        """List a folder, and forget the listing, which would hide files that others write later."""
        try:
            return super().get_file_info_selector(selector)
        finally:
            self.fs.invalidate_cache()


@contextlib.contextmanager
def _real_http_errors() -> Iterator[None]:
    """Raise the real error where fsspec reports a failure of HTTP as a missing file."""
    try:
        yield
    except FileNotFoundError as error:
        cause = error.__cause__
        status = getattr(cause, "status", None)
        if status in (401, 403):
            raise PermissionError(str(cause)) from cause
        is_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
        if is_http and status not in (404, 410):
            raise ConnectionError(str(cause)) from cause
        raise


def version_of(system: pafs.FileSystem, path: str) -> Hashable:
    """Return what changes whenever a remote file does, or None if the store tells nothing."""
    if isinstance(handler := getattr(system, "handler", None), _Uncached):
        handler.fs.invalidate_cache(path)
        with _real_http_errors():
            info = handler.fs.info(path)
    else:
        with system.open_input_file(path) as handle:
            info = handle.metadata() or {"mtime": system.get_file_info(path).mtime_ns}
    info = {str(key).lower(): value for key, value in info.items()}
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


def spellings_of(text: str, filesystem: FileSystem | None) -> list[str]:
    """Return the paths to try for what the user wrote, in order.

    A % in a URI begins an escape, or else is part of a name. So `s3://b/a%20b` is tried as it is,
    which means the name "a b", and then as `s3://b/a%2520b`, which means "a%20b". That is only for
    file:// and Arrow's own schemes, without a `filesystem`. Any other path has one spelling.
    """
    text = re.sub("^file:/(?!/)", "file:///", text)  # as Hadoop and Spark print it
    is_uri = filesystem is None and text.startswith(("file://", *_ARROW_SCHEMES))
    if not is_uri or "%" not in text:
        return [text]
    start, end = _path_span(text)
    return [text, text[:start] + text[start:end].replace("%", "%25") + text[end:]]


def filesystem_for(
    paths: object, filesystem: FileSystem | None, options: StorageOptions | None
) -> FileSystem | None:
    """Return the file system that pandas' `storage_options` describe, or else `filesystem`."""
    if not options:
        return filesystem
    if not isinstance(options, Mapping):
        raise ArgumentTypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    first = paths[0] if isinstance(paths, (list, tuple)) and paths else paths
    if filesystem is not None or not isinstance(first, str) or "://" not in first:
        raise InputError(
            "storage_options goes with a URI or a list of them, and without filesystem=.",
            "Leave it out.",
        )
    try:
        return fsspec.core.url_to_fs(first, **options)[0]
    except (OSError, ValueError, TypeError, ImportError) as error:
        reason = reason_of(error)
    # Raised out here so that the first error, which may quote the URI, is not chained to it.
    raise InputError(f"cannot open {redacted(first)}: {reason}.", "Check it and storage_options.")


def resolve(text: str, filesystem: FileSystem | None) -> tuple[pafs.FileSystem, str, str]:
    """Return the file system, the path within it, and the URI scheme to show in messages.

    Without a `filesystem`, "s3://bucket/a" gives Arrow's S3 file system, "bucket/a" and "s3://". A
    local path is made absolute, and has no scheme.
    """
    if filesystem and type(filesystem).__module__ == "fsspec.implementations.local":
        text, filesystem = filesystem._strip_protocol(text), None
    scheme = _SCHEME.match(text)
    prefix = scheme[0] if scheme else ""
    if filesystem is None and prefix not in ("", "file://"):
        return _from_uri(text, prefix)
    if filesystem is None or isinstance(filesystem, pafs.LocalFileSystem):
        path = os.path.expanduser(unquote(text.removeprefix(prefix)) if prefix else text)
        return filesystem or pafs.LocalFileSystem(), os.path.abspath(path).replace(os.sep, "/"), ""
    if not isinstance(filesystem, pafs.FileSystem) and not hasattr(filesystem, "_strip_protocol"):
        raise ArgumentTypeError(
            f"filesystem must be a pyarrow or fsspec file system, not {type(filesystem).__name__}."
        )
    if prefix in _ARROW_SCHEMES and ":" in "".join(_LOGIN.findall(text)):
        raise InputError(
            f"{redacted(text)} was given with a login, and with filesystem=.",
            "Pass only one of them.",
        )
    if isinstance(filesystem, pafs.FileSystem):
        return filesystem, text.removeprefix(prefix).rstrip("/"), prefix
    path = filesystem._strip_protocol(text)
    filesystem.invalidate_cache()  # A cached listing may lack the newest files.
    return pafs.PyFileSystem(_Uncached(filesystem)), path, "" if _SCHEME.match(path) else prefix


def _from_uri(uri: str, prefix: str) -> tuple[pafs.FileSystem, str, str]:
    """As `resolve`, for a URI that must tell its own file system."""
    try:
        if prefix in _ARROW_SCHEMES:
            system, path = pafs.FileSystem.from_uri(_escaped(uri, prefix))
            return system, path.rstrip("/"), prefix
        filesystem = fsspec.core.url_to_fs(uri)[0]
    except (pa.ArrowException, OSError, ValueError, ImportError) as error:
        reason = reason_of(str(error).replace(_escaped(uri, prefix), uri))
    else:
        return resolve(uri, filesystem)
    # Raised out here so that the first error, which may quote the URI, is not chained to it.
    raise InputError(f"cannot open {redacted(uri)}: {reason}.", "Pass filesystem= to say how.")


def _escaped(uri: str, prefix: str) -> str:
    """Return the URI in a form that Arrow can parse.

    Users leave a path's spaces and wildcards unescaped, and a secret's slashes. So
    `s3://id:a/b@bucket/my *.csv` becomes `s3://id:a%2Fb@bucket/my%20%2A.csv`. Escapes that are
    there already, and the query string, stay as they are.
    """
    start, end = _path_span(uri)
    path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", uri[start:end])
    return prefix + quote(uri[len(prefix) : start], ":@%") + quote(path, "/:%") + uri[end:]


def _path_span(uri: str) -> tuple[int, int]:
    """Return the start and end of the part between a URI's login and its query string."""
    query = _QUERY.search(uri)
    end = query.start() if query else len(uri)
    login = _LOGIN.search(uri, 0, end)
    return login.end() if login else uri.index("://") + 3, end
