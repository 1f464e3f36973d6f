"""Writes and reads the factors in a NumPy archive a chunk at a time.

An `.npz` file is a zip of `.npy` files. Ours is not compressed, so each shard's rows lie back to
back at a known offset, and `StoredFactors` can read any of them straight from the file. A cluster's
driver thus saves and restores a model without holding a whole side.
"""

from __future__ import annotations

import dataclasses
import os
import struct
import weakref
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from inputfns.errors import InputError
from inputfns.wals.training.factors import Factors, LazyFactors, chunk_spans, chunks_of

# The 30 bytes before a zip member. They end with the lengths of the two fields that follow.
_LOCAL_HEADER = struct.Struct("<26xHH")


class UnreachableError(InputError):
    """This process does not find the file that factors were to be read from."""


def write_archive(file: BinaryIO, arrays: Mapping[str, Factors]) -> None:
    """Write the archive that `np.savez` would, but take lazy factors a chunk at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, np.ndarray):
                    npy.write_array(member, array, allow_pickle=False)
                    continue
                header = {"descr": "<f4", "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(member, header)
                for chunk in chunks_of(array):
                    member.write(np.ascontiguousarray(chunk, "<f4").tobytes())


class _OpenFile:
    """A file that this process can still read after it has been replaced on disk.

    A pickled copy has no descriptor, and opens the file by name. It raises `UnreachableError`
    unless it finds the same size and time of change.
    """

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path, self._identity = os.path.abspath(path), _identity(file.fileno())
        self._descriptor: int | None = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_descriptor": None}

    def read(self, start: int, size: int) -> bytes:
        if self._descriptor is not None:
            return os.pread(self._descriptor, size, start)
        try:
            with open(self._path, "rb") as file:
                if _identity(file.fileno()) == self._identity:
                    return os.pread(file.fileno(), size, start)
        except OSError:
            pass
        raise UnreachableError(
            f"{self._path} has been replaced, or a worker cannot read it.", "Load the model again."
        )


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


@dataclasses.dataclass(eq=False)
class StoredFactors(LazyFactors):
    """Factors that stay in an archive, as one stretch of rows for each shard that they touch."""

    shape: tuple[int, int]
    file: _OpenFile
    runs: list[tuple[int, int]]  # Each stretch's byte offset in the file, and its number of rows.

    def __getitem__(self, span: slice) -> Factors:
        stretches, first = [], 0
        for offset, count in self.runs:
            start, stop = max(span.start - first, 0), min(span.stop - first, count)
            if start < stop:
                stretches.append((offset + 4 * self.shape[1] * start, stop - start))
            first += count
        return StoredFactors(self._shape_of(span), self.file, stretches)

    def chunks(self) -> Iterator[np.ndarray]:
        row_bytes = 4 * self.shape[1]
        for offset, count in self.runs:
            for span in chunk_spans((count, self.shape[1])):
                size = row_bytes * (span.stop - span.start)
                data = self.file.read(offset + row_bytes * span.start, size)
                yield np.frombuffer(data, "<f4").reshape(self._shape_of(span))


def stored_factors(path: str, file: BinaryIO, names: Sequence[str]) -> StoredFactors | None:
    """Check the shards of a side that have these names, and return them as factors left on disk.

    Returns None unless they are as we write them: uncompressed, finite float32 rows of one width.
    The caller must then read them with NumPy. `file` is the archive at `path`, already open. The
    check reads each shard once, but keeps none of it.
    """
    stretches, widths = [], set()
    with zipfile.ZipFile(file) as archive:
        for name in names:
            info = archive.getinfo(f"{name}.npy")
            with archive.open(info) as member:
                if info.compress_type or npy.read_magic(member) != (1, 0):
                    return None
                shape, is_fortran, dtype = npy.read_array_header_1_0(member)
                if is_fortran or dtype != "<f4" or len(shape) != 2:
                    return None
                header_size = member.tell()
                while data := member.read(8 << 20):  # This verifies the checksum.
                    if not np.isfinite(np.frombuffer(data, dtype)).all():
                        return None
            lengths = _LOCAL_HEADER.unpack(os.pread(file.fileno(), 30, info.header_offset))
            stretches.append((info.header_offset + 30 + sum(lengths) + header_size, shape[0]))
            # The width 0 marks a shard whose bytes do not match its shape.
            widths.add(shape[1] if info.file_size - header_size == 4 * shape[0] * shape[1] else 0)
    if len(widths) > 1 or 0 in widths:
        return None
    return StoredFactors(
        (sum(count for _, count in stretches), widths.pop()), _OpenFile(path, file), stretches
    )
