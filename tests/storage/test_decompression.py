import bz2
import functools
import gzip
import io
import lzma
import random
import zipfile

import fsspec
import pyarrow as pa
import pytest

from inputfns import InputError
from inputfns.storage import decompression
from inputfns.storage.listing import find_files

TEXT = random.Random(0).randbytes(5000).hex().encode()


def zipped(data, names=("data.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


PACKERS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": functools.partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": functools.partial(pa.compress, codec="lz4", asbytes=True),
    "zip": zipped,
}


@pytest.fixture(params=["local", "remote"])
def stored(request, tmp_path, monkeypatch):
    """The name is misleading on purpose: only the contents tell the compression."""
    monkeypatch.setattr(decompression, "BLOCK_BYTES", 1000)
    system = fsspec.filesystem("memory") if request.param == "remote" else None

    def store(data):
        path = tmp_path / "data.xz"
        system.pipe(str(path), data) if system else path.write_bytes(data)
        return find_files(str(path), system)[0]

    return store


def contents(file):
    return b"".join(decompression.read_blocks(file))


@pytest.mark.parametrize("codec", ["plain", *PACKERS])
def test_blocks_are_of_one_size(stored, codec):
    file = stored(PACKERS.get(codec, bytes)(TEXT))
    assert list(map(len, decompression.read_blocks(file))) == [1000] * 10
    assert contents(file) == TEXT
    assert decompression.is_compressed(file) == (codec != "plain")


@pytest.mark.parametrize("codec", sorted(PACKERS.keys() - {"zip"}))
def test_joined_streams_are_all_read(stored, codec):
    assert contents(stored(PACKERS[codec](TEXT) + PACKERS[codec](b"end"))) == TEXT + b"end"


@pytest.mark.parametrize("end", [12, 2000, -1])
@pytest.mark.parametrize("codec", PACKERS)
def test_a_cut_file_raises(stored, codec, end):
    with pytest.raises(InputError, match=r"cannot decompress \S*data.xz.*\n.*cut short"):
        contents(stored(PACKERS[codec](TEXT)[:end]))


@pytest.mark.parametrize("codec", PACKERS)
def test_a_damaged_file_raises(stored, codec):
    packed = PACKERS[codec](TEXT)
    with pytest.raises(InputError, match=r"cannot decompress \S*data.xz"):
        contents(stored(packed[:10] + b"\xff" * 100 + packed[200:]))


def test_text_that_starts_like_bzip2_is_text(stored):
    assert contents(stored(b"BZh9,b\n1,2\n")) == b"BZh9,b\n1,2\n"


@pytest.mark.parametrize(
    ("names", "message"), [(["a", "b"], "must hold one file"), (["[Content_Types].xml"], "Excel")]
)
def test_an_archive_must_be_one_text_file(stored, names, message):
    with pytest.raises(InputError, match=message):
        contents(stored(zipped(TEXT, names)))


@pytest.mark.parametrize("codec", ["bzip2", "gzip", "xz"])  # These have checksums by default.
@pytest.mark.parametrize("place", [1, 30])
def test_a_damaged_second_stream_raises(stored, codec, place):
    second = bytearray(PACKERS[codec](TEXT))
    second[place : place + 40] = b"\xff" * 40
    with pytest.raises(InputError, match="cannot decompress"):
        contents(stored(PACKERS[codec](TEXT) + second))


def test_zeros_may_stand_between_xz_streams(stored):
    assert contents(stored((lzma.compress(TEXT) + bytes(4)) * 2)) == TEXT * 2


def test_an_empty_bzip2_file_holds_nothing(stored):
    assert contents(stored(bz2.compress(b""))) == b""


def test_zstandard_may_begin_with_a_frame_to_skip_as_from_pzstd(stored):
    skipped = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"
    assert contents(stored((skipped + PACKERS["zstd"](TEXT)) * 2)) == TEXT * 2
