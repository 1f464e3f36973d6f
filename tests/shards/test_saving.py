"""Saved shards are read whole or not at all, by every reader."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import fs as pafs

import inputfns as ifn
from inputfns.shards import Shards, read_parquet
from inputfns.sources.parquet.saved_shards import KEY
from tests.helpers import rows, run_python, write

READERS = {
    "input": ifn.parquet_input_fn,
    "wals": lambda paths: ifn.wals_input_fn(paths, row="a", col="b"),
    "shards": lambda paths: read_parquet(paths).collect(),
}


def shards(first):
    return Shards.from_pandas([pd.DataFrame({"a": [first + n], "b": [0]}) for n in range(3)])


class Interrupted(pafs.LocalFileSystem):
    moves = 0

    def move(self, source, destination):
        self.moves += 1
        if self.moves == 3:
            raise KeyboardInterrupt
        super().move(source, destination)


@pytest.mark.parametrize("has_earlier_save", [False, True])
@pytest.mark.parametrize("glob", ["", "/*.parquet"])
@pytest.mark.parametrize("reader", READERS)
def test_a_save_that_was_cut_off_is_refused(tmp_path, reader, glob, has_earlier_save):
    if has_earlier_save:
        shards(10).to_parquet(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        shards(20).to_parquet(tmp_path, filesystem=Interrupted())
    with pytest.raises(ifn.InputError, match=r"was cut off\.\sSave them again"):
        READERS[reader](f"{tmp_path}{glob}")
    shards(20).to_parquet(tmp_path)
    assert READERS[reader](f"{tmp_path}{glob}")
    assert len(list(tmp_path.iterdir())) == 3


def test_what_is_left_of_a_save_reads_with_a_glob(tmp_path):
    shards(0).to_parquet(tmp_path)
    (tmp_path / "part-000001.parquet").unlink()
    with pytest.raises(ifn.InputError, match="with a glob"):
        ifn.parquet_input_fn(tmp_path)
    assert rows(ifn.parquet_input_fn(tmp_path / "*.parquet"))["a"] == [0, 2]


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_a_flipped_bit_is_an_error(tmp_path, reader):
    frame = pd.DataFrame({"a": np.random.default_rng(0).integers(1 << 62, size=1000), "b": 0})
    Shards.from_pandas([frame]).to_parquet(tmp_path, compression="none")
    data = bytearray((path := tmp_path / "part-000000.parquet").read_bytes())
    data[4000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ifn.InputError, match="checksum"):
        opened = READERS[reader](tmp_path)
        if reader == "input":
            rows(opened)


def test_a_full_disk_names_the_folder_and_keeps_the_earlier_save(tmp_path):
    shards(0).to_parquet(tmp_path / "full")
    code = """
        import resource, sys
        import numpy as np, pandas as pd
        from inputfns.shards import Shards
        data = Shards.from_pandas(pd.DataFrame({"a": np.random.default_rng(0).random(9999)}))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, limits[1]))
        try:
            data.to_parquet(sys.argv[1])
        except OSError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        data.to_parquet(sys.argv[2])
    """
    done = run_python(code, tmp_path / "full", tmp_path / "free")
    assert f"in {tmp_path / 'full'}:" in done.stdout, done.stderr
    assert "File too large" in done.stdout
    assert "Check that it has free space" in done.stdout
    assert rows(ifn.parquet_input_fn(tmp_path / "full"))["a"] == [0, 1, 2]
    assert ifn.parquet_input_fn(tmp_path / "free").num_rows == 9999


@pytest.mark.parametrize("stamp", [b"{", b"[]", b'{"version": 1, "save": "s", "part": "0"}'])
def test_a_damaged_stamp_names_its_file(tmp_path, stamp):
    write(tmp_path / "part-000000.parquet", pa.table({"a": [1]}, metadata={KEY: stamp}))
    with pytest.raises(ifn.InputError, match=r"0\.parquet is damaged\.\nSave the shards again"):
        ifn.parquet_input_fn(tmp_path)
    shards(0).to_parquet(tmp_path)
    assert ifn.parquet_input_fn(tmp_path).num_rows == 3
