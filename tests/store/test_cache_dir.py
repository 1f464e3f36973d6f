"""`cache_dir` spares later runs the decoding, and never gives them a stale or a wrong row."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import textwrap
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.sources.text.csv import CsvFormat
from inputfns.sources.text.json import JsonFormat
from inputfns.store import plain_data
from tests.all_sources import SOURCES, row_groups, sources_with
from tests.helpers import counting_decodes, refused, write

pytestmark = pytest.mark.filterwarnings("error::inputfns.InputWarning")

TABLE = pa.table({"id": range(600), "word": [f"w{row % 7}" for row in range(600)]})
FILES = [row_groups(TABLE[:400], 150), [TABLE[400:]]]


def values(fn):
    batches = list(fn.as_numpy_iterator())
    return {name: np.concatenate([each[name] for each in batches]).tolist() for name in batches[0]}


def entries(cache):
    return sorted(path for path in cache.rglob("*") if len(path.name) >= 64)


def reopened(name, folder, **options):
    """Open files that are there already, as a new process would."""
    if name == "dataset":
        import pyarrow.dataset as ds

        return ifn.arrow_input_fn(ds.dataset(folder), **options)
    kind = {"feather": "arrow", "orc": "arrow", "tfrecord_gzip": "tfrecord"}.get(name, name)
    return getattr(ifn, f"{kind}_input_fn")(folder, **options)


@pytest.mark.parametrize("name", sources_with(is_files=True))
def test_a_second_run_decodes_nothing_and_damage_costs_only_time(tmp_path, name):
    expected = values(SOURCES[name](FILES, tmp_path / "data", shuffle=True))

    def run():
        return values(reopened(name, tmp_path / "data", shuffle=True, cache_dir=tmp_path / "cache"))

    def assert_all_is_cached():
        with (
            counting_decodes() as counts,
            mock.patch.object(CsvFormat, "parse", side_effect=AssertionError),
            mock.patch.object(JsonFormat, "parse", side_effect=AssertionError),
        ):
            assert run() == expected
        assert not counts

    assert run() == expected
    assert_all_is_cached()
    for share in 0.02, 0.99:  # in the rows, and in the index
        for path in entries(tmp_path / "cache"):
            data = bytearray(path.read_bytes())
            data[int(share * len(data))] ^= 1
            path.write_bytes(data)
        assert run() == expected
        run()
        assert_all_is_cached()


@settings(max_examples=25)
@given(st.data())
def test_any_flipped_bit_or_cut_gives_the_same_rows(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damaged")
    fn = SOURCES["csv"](FILES, folder / "data", cache_dir=folder / "cache")
    assert values(fn) == TABLE.to_pydict()
    for path in data.draw(st.sets(st.sampled_from(range(4)), min_size=1)):
        content = bytearray((path := entries(folder / "cache")[path]).read_bytes())
        at = int(data.draw(st.floats(0, 1)) * (len(content) - 1))
        content[at] ^= 1 << data.draw(st.integers(0, 7))
        path.write_bytes(content[:at] if data.draw(st.booleans()) else content)
    assert (
        values(ifn.csv_input_fn(folder / "data", cache_dir=folder / "cache")) == TABLE.to_pydict()
    )


def test_a_changed_file_is_noticed_even_with_its_old_size_and_time(tmp_path):
    path, rows = tmp_path / "t.csv", [100_000] * 50_000
    for changed in 100_000, 100_001:
        rows[12_345] = changed  # The samples of a large file's bytes do not reach this row.
        path.write_text("id\n" + "\n".join(map(str, rows)))
        os.utime(path, (1, 1))
        assert values(ifn.csv_input_fn(path, cache_dir=tmp_path / "cache"))["id"] == rows


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dtypes": {"n": "string"}}, [" 1", "2", "-9"]),
        ({"na_values": [-9], "nulls": {"n": 0}}, [1, 2, 0]),
        ({"skiprows": [1]}, [2, -9]),
        ({"filters": [("n", ">", 1)]}, [2]),
        ({"encode": {"n": ifn.Vocabulary([2])}}, [0, 1, 0]),
    ],
    ids=lambda each: str(next(iter(each))),
)
def test_a_changed_option_is_noticed(tmp_path, options, expected):
    (path := tmp_path / "t.csv").write_text("n,m\n 1,0\n2,0\n-9,0\n")
    assert values(ifn.csv_input_fn(path, cache_dir=tmp_path / "c"))["n"] == [1, 2, -9]
    assert values(ifn.csv_input_fn(path, cache_dir=tmp_path / "c", **options))["n"] == expected


def test_a_new_file_is_all_that_is_decoded_even_if_the_cache_lies_among_the_data(tmp_path):
    for day in range(3):
        write(tmp_path / f"day={day}" / "t.parquet", {"id": [day]})
        with counting_decodes() as counts:
            fn = ifn.parquet_input_fn(tmp_path, cache_dir=tmp_path / "cache")
            assert values(fn) == {"id": [*range(day + 1)], "day": [*range(day + 1)]}
        assert set(counts) == {(day, "id"), (day, "day")}


def test_a_new_file_may_change_what_an_old_ones_cells_mean(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "0.csv").write_text("n\n1\n2\n")
    assert values(ifn.csv_input_fn(folder, cache_dir=tmp_path / "c"))["n"] == [1, 2]
    (folder / "1.csv").write_text("n\n003\n004\n")
    fn = ifn.csv_input_fn(folder, cache_dir=tmp_path / "c")
    assert values(fn)["n"] == ["1", "2", "003", "004"]


@pytest.mark.parametrize("name", ["csv", "parquet", "tfrecord_gzip"])
def test_entries_may_be_deleted_while_an_input_uses_them(tmp_path, name):
    fn = SOURCES[name](FILES, tmp_path / "data", cache_dir=tmp_path / "cache")
    expected = values(fn)
    for path in entries(tmp_path / "cache"):
        path.unlink()
    assert values(fn) == values(pickle.loads(pickle.dumps(fn))) == expected
    shutil.rmtree(tmp_path / "cache")
    assert values(fn) == expected
    assert entries(tmp_path / "cache")


@pytest.mark.parametrize("name", ["csv", "parquet", "tfrecord_gzip"])
@pytest.mark.parametrize("damaged", [slice(-100, None), slice(None), slice(40, 200)], ids=str)
def test_entries_may_turn_to_zeros_during_a_run_and_between_runs(tmp_path, name, damaged):
    def damage():
        for path in entries(tmp_path / "cache"):
            data = bytearray(path.read_bytes())
            data[damaged] = bytes(len(data[damaged]))
            path.write_bytes(data)

    fn = SOURCES[name](FILES, tmp_path / "data", cache_dir=tmp_path / "cache")
    expected = values(fn)
    damage()
    assert values(fn) == expected
    damage()
    assert values(reopened(name, tmp_path / "data", cache_dir=tmp_path / "cache")) == expected


def test_the_folder_stays_within_the_budget_and_old_entries_make_way(tmp_path):
    options = {"cache_dir": tmp_path / "cache", "disk_budget": 100_000, "batch_size": 9000}
    for name, rows in ("old", 10_000), ("new", 10_000), ("large", 30_000):
        path = write(tmp_path / f"{name}.parquet", {"id": range(rows)}, 1000)
        for _ in range(2):
            with counting_decodes() as counts:
                assert values(ifn.parquet_input_fn(path, **options))["id"] == list(range(rows))
            assert sum(each.stat().st_size for each in entries(tmp_path / "cache")) <= 100_000
        assert 0 < len({piece for piece, _ in counts}) < 30 if name == "large" else not counts


def test_the_folder_is_private_and_must_be_local(tmp_path):
    path = write(tmp_path / "t.parquet", TABLE)
    values(ifn.parquet_input_fn(path).replace(cache_dir=tmp_path / "cache"))
    assert entries(tmp_path / "cache")[0].parent.stat().st_mode & 0o077 == 0
    with refused("Pass one on a fast disk"):
        ifn.parquet_input_fn(path, cache_dir="s3://bucket/cache")
    with refused("a local folder that you may write to"):
        ifn.parquet_input_fn(path, cache_dir=path)


def test_an_index_can_make_no_class_but_those_marked():
    value = {"a": (1, {2.5}), 3: [None, b"\xff", pa.schema({"x": pa.int8()})]}
    assert plain_data.loads(plain_data.dumps(value)) == value
    with pytest.raises(TypeError, match="not marked"):
        plain_data.dumps(os.environ)
    with pytest.raises(KeyError):
        plain_data.loads(b'["Popen", ["dict"]]')


WORKER = """
    import os, sys, time
    import inputfns as ifn
    from inputfns.pipeline.batching import pieces

    real, (data, cache, mode) = pieces.whole_piece, sys.argv[1:]

    def slowly(*arguments):
        yield from real(*arguments)
        os.write(1, b"decoded\\n")
        time.sleep(60 if mode == "stuck" else 0.03)

    pieces.whole_piece = slowly
    print("ready", flush=True)
    sys.stdin.read()
    fn = ifn.parquet_input_fn(data, cache_dir=cache, shuffle=True)
    print(sorted(row for batch in fn.as_numpy_iterator() for row in batch["id"]) == [*range(600)])
"""


def start(tmp_path, mode):
    command = [
        sys.executable,
        "-c",
        textwrap.dedent(WORKER),
        tmp_path / "data",
        tmp_path / "cache",
        mode,
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_processes_share_the_work_and_outlast_one_that_is_killed(tmp_path):
    write(tmp_path / "data" / "t.parquet", TABLE, 20)
    with start(tmp_path, "stuck") as stuck, start(tmp_path, "") as one, start(tmp_path, "") as two:
        stuck.stdin.close()
        assert [stuck.stdout.readline() for _ in range(2)] == ["ready\n", "decoded\n"]
        for each in one, two:
            assert each.stdout.readline() == "ready\n"
        for each in one, two:
            each.stdin.close()
        stuck.send_signal(signal.SIGKILL)
        lines = [*one.stdout, *two.stdout]
    assert sorted(lines) == ["True\n"] * 2 + ["decoded\n"] * 30
    assert [len(path.name) for path in entries(tmp_path / "cache")] == [64] * 30
