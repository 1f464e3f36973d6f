"""`skip_errors`: what is left out, what never is, and what the rest still guarantees."""

import contextlib
import gzip
import json
import pickle
import warnings

import fsspec.implementations.memory
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st
from pyarrow import feather, orc

import inputfns as ifn
from inputfns.storage import retries
from tests.helpers import refused, serialized, write, write_examples

pytestmark = pytest.mark.filterwarnings("ignore:skip_errors leaves out")


def ids(fn):
    return [int(each) for batch in fn.as_numpy_iterator() for each in batch["id"]]


def table(numbers):
    return pa.table({"id": list(numbers), "text": [f"row {n}" for n in numbers]})


def as_csv(numbers):
    return "id,text\n" + "".join(f"{n},row {n}\n" for n in numbers)


def as_json(numbers):
    return "".join(f"{json.dumps(row)}\n" for row in table(numbers).to_pylist())


def data_set(folder, **options):
    return ifn.arrow_input_fn(ds.dataset(folder, table([0]).schema), **options)


FORMATS = {
    "parquet": (lambda p, n: write(p, table(n)), ifn.parquet_input_fn),
    "pq": (lambda p, n: write(p, table(n)), data_set),
    "feather": (lambda p, n: feather.write_feather(table(n), p), ifn.arrow_input_fn),
    "orc": (lambda p, n: orc.write_table(table(n), p), ifn.arrow_input_fn),
    "csv.gz": (lambda p, n: p.write_bytes(gzip.compress(as_csv(n).encode())), ifn.csv_input_fn),
    "json.gz": (lambda p, n: p.write_bytes(gzip.compress(as_json(n).encode())), ifn.json_input_fn),
    "tfrecord": (
        lambda p, n: write_examples(p, table(n).to_pylist(), "GZIP"),
        ifn.tfrecord_input_fn,
    ),
}
DAMAGES = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "page": lambda data: b"<html><body>503 Service Unavailable</body></html>",
}


def days(folder, suffix):
    for day in range(3):
        FORMATS[suffix][0](folder / f"day-{day}.{suffix}", range(100 * day, 100 * day + 100))
    return folder / f"day-1.{suffix}"


def overwrite(path, position, data=b"\xff" * 40):
    content = path.read_bytes()
    path.write_bytes(content[:position] + data + content[position + len(data) :])


def with_bad_group(path):
    write(path, table(range(300)), row_group_size=100)
    overwrite(path, pq.read_metadata(path).row_group(1).column(1).dictionary_page_offset)
    return path


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("suffix", FORMATS)
def test_a_damaged_file_is_named_and_left_out(tmp_path, suffix, damage):
    bad, factory = days(tmp_path, suffix), FORMATS[suffix][1]
    bad.write_bytes(DAMAGES[damage](bad.read_bytes()))
    with refused("skip_errors=1") as caught:
        factory(tmp_path)
    assert caught.value.path == str(bad)
    with pytest.warns(ifn.InputWarning, match=bad.name) as given:
        fn = factory(tmp_path, skip_errors=1).replace(batch_size=7)
    assert len(given) == 1
    assert fn.num_rows == 200
    assert ids(fn) == ids(pickle.loads(pickle.dumps(fn))) == [*range(100), *range(200, 300)]
    assert fn.skipped[["path", "place"]].to_numpy().tolist() == [[str(bad), "the whole file"]]
    assert bad.name in fn.skipped["problem"][0]


@pytest.mark.parametrize("factory", [ifn.parquet_input_fn, data_set])
def test_a_damaged_row_group_is_found_before_the_first_step(tmp_path, monkeypatch, factory):
    monkeypatch.setattr(retries, "RETRY_WAITS", (0,))
    with_bad_group(tmp_path / "t.parquet")
    fn = factory(tmp_path)
    with refused("skip_errors=1"):
        ids(fn)
    fn = fn.replace(skip_errors=1, shuffle=True, batch_size=16)
    assert fn.skipped["place"].tolist() == ["row group 1"]
    shards = [fn.replace(shard=(index, 3), columns=["id"]) for index in range(3)]
    assert sorted(n for each in shards for n in ids(each)) == [*range(100), *range(200, 300)]
    assert ids(fn.replace(start_step=5)) == ids(fn)[80:]
    with refused("skip_errors=1"):
        fn.replace(skip_errors=0)


def test_a_damaged_batch_of_an_arrow_file(tmp_path):
    rows = pa.table({"id": np.arange(300_000), "text": ["some words here"] * 300_000})
    feather.write_feather(rows, path := tmp_path / "t.arrow", "uncompressed", chunksize=50_000)
    overwrite(path, path.read_bytes().index(b"some words") + 1000)
    fn = ifn.arrow_input_fn(path, skip_errors=1, batch_size=10_000)
    assert fn.skipped["place"].tolist() == ["rows 0 to 49,999"]
    assert ids(fn) == list(range(50_000, 300_000))


@pytest.mark.parametrize("columns", [1, 5])  # Many short texts are parsed after the shuffle.
def test_damaged_records_and_a_cut_end(tmp_path, columns):
    rows = [{"id": n} | {f"t{at}": f"row {n}." for at in range(columns)} for n in range(50)]
    records = list(map(serialized, rows))
    records[20] = b"no example"
    path = write_examples(tmp_path / "t.tfrecord", records)
    overwrite(path, path.read_bytes().index(b"row 7."), b"?")
    path.write_bytes(path.read_bytes()[:-5])
    with refused("skip_errors=1"):
        ifn.tfrecord_input_fn(path)
    with refused("raise skip_errors"):
        ifn.tfrecord_input_fn(path, skip_errors=2)
    fn = ifn.tfrecord_input_fn(path, skip_errors=3)
    assert set(fn.skipped["place"]) == {"record 7", "record 20", "record 49 and all after it"}
    expected = sorted(set(range(49)) - {7, 20})
    assert ids(fn) == [int(n) for batch in fn() for n in batch["id"]] == expected


BAD_LINES = {
    "csv": ["7", "7,a,b", '7,"never closed', '7,"closed" and more'],
    "json": ['{"id": 7, "te', '{"id": 7,}', "Killed", "\0\0\0\0", '{"id": 7}}', '"text": "x"}'],
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from(["csv", "json"]),
    st.dictionaries(st.integers(2, 40), st.integers(0, 11), max_size=4),
)
def test_damaged_lines_are_left_out_and_no_other(tmp_path_factory, kind, damaged):
    numbers, path = range(40), tmp_path_factory.mktemp("lines") / f"t.{kind}"
    lines = ["id,text", *(f'{n},"a, {n}"' for n in numbers)]
    if kind == "json":
        lines = ["", *as_json(numbers).splitlines()]
    for at, which in damaged.items():
        lines[at] = BAD_LINES[kind][which % len(BAD_LINES[kind])]
    path.write_text("\n".join(lines))
    factory = ifn.csv_input_fn if kind == "csv" else ifn.json_input_fn
    fn = factory(path, skip_errors=4)
    assert ids(fn) == [n for n in numbers if n + 1 not in damaged]
    assert sorted(fn.skipped["place"]) == sorted(f"line {at + 1}" for at in damaged)
    with refused("skip_errors=1") if damaged else contextlib.nullcontext():
        factory(path)


def test_indented_json_is_left_out_whole_since_its_lines_are_no_records(tmp_path):
    (tmp_path / "a.json").write_text(as_json(range(3)))
    (tmp_path / "b.json").write_text('{\n "id": 5,\n "parts": [\n  {"id": 6}\n ],\n "cut')
    fn = ifn.json_input_fn(tmp_path, skip_errors=100)
    assert (ids(fn), fn.skipped["place"].tolist()) == ([0, 1, 2], ["the whole file"])


TEXTS = {"csv": (as_csv, ifn.csv_input_fn), "json": (as_json, ifn.json_input_fn)}


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("csv", "Service Unavailable\nPlease try again later\n"),
        ("csv", "id,te"),
        ("csv", '{"error": "rate limit"}'),
        ("json", '{"error": "rate limit"}'),
    ],
)
def test_a_failed_download_among_tables_is_the_file_at_fault(tmp_path, kind, text):
    written, factory = TEXTS[kind]
    (tmp_path / f"a.{kind}").write_text(text)
    (tmp_path / f"b.{kind}").write_text(written(range(3)))
    with refused("skip_errors=1") as caught:
        factory(tmp_path)
    assert caught.value.path.endswith(f"a.{kind}")
    assert ids(factory(tmp_path, skip_errors=1)) == [0, 1, 2]


@pytest.mark.parametrize(("kind", "end"), [("csv", b"3,caf\xc3"), ("json", b'{"text": "caf\xc3')])
def test_a_last_line_that_ends_within_a_character(tmp_path, kind, end):
    written, factory = TEXTS[kind]
    (tmp_path / "t").write_bytes(written(range(3)).encode() + end)
    fn = factory(tmp_path / "t", skip_errors=1)
    assert (ids(fn), list(fn.skipped["place"])) == ([0, 1, 2], ["the last line"])


def test_a_line_of_a_log_is_no_json_array(tmp_path):
    (tmp_path / "t").write_text("[INFO] retrying\n" + as_json(range(3)))
    assert ids(ifn.json_input_fn(tmp_path / "t", skip_errors=1)) == [0, 1, 2]


def test_cache_dir_remembers_the_damage_and_still_minds_the_limit(tmp_path):
    (path := tmp_path / "t.csv").write_text(as_csv(range(5)) + "5\n")
    for _ in range(2):
        fn = ifn.csv_input_fn(path, skip_errors=1, cache_dir=tmp_path / "cache")
        assert fn.skipped["place"].tolist() == ["line 7"]
    with refused("skip_errors=1"):
        ifn.csv_input_fn(path, cache_dir=tmp_path / "cache")


def test_nothing_left_and_data_that_is_no_file_are_errors(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.parquet").write_text("nothing")
    with pytest.raises(ifn.InputError, match="none of the 2 files"):
        ifn.parquet_input_fn(tmp_path, skip_errors=5)
    with refused("Leave it out"):
        ifn.arrow_input_fn(table([1]), skip_errors=1)
    with refused("skip_errors=10"):
        ifn.parquet_input_fn(tmp_path, skip_errors=True)


class Flaky(fsspec.implementations.memory.MemoryFileSystem):
    """A remote store on which reads of one file fail from some call on, as Arrow's own do."""

    cachable, reads_left = False, 10**9

    def _open(self, path, mode="rb", **options):
        handle, store = super()._open(path, mode, **options), self

        class Handle(type(handle).__mro__[1]):
            def read(self, size=-1):
                store.reads_left -= "day-1" in path
                if store.reads_left < 0 and "day-1" in path:
                    raise OSError("connection reset")
                return super().read(size)

        return Handle(handle.getvalue()) if mode == "rb" else handle


@pytest.mark.parametrize("suffix", sorted(set(FORMATS) - {"pq"}))
def test_a_network_failure_at_any_time_is_raised_and_never_skipped(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(retries, "RETRY_WAITS", (0,))
    bad, store, outcomes = days(tmp_path, suffix), Flaky(), set()
    for path in tmp_path.iterdir():
        store.pipe(f"/{tmp_path.name}/{path.name}", path.read_bytes())
    for reads in range(60):
        store.reads_left = reads
        try:
            fn = FORMATS[suffix][1](f"/{tmp_path.name}", filesystem=store, skip_errors=5)
        except ifn.InputError as error:
            assert "connection reset" in error.problem
            outcomes.add("raised")
        else:
            assert fn.skipped.empty
            outcomes.add("read")
            break
    assert outcomes == {"raised", "read"}
    store.reads_left = 10**9
    store.pipe(f"/{tmp_path.name}/{bad.name}", DAMAGES["cut"](bad.read_bytes()))
    assert FORMATS[suffix][1](f"/{tmp_path.name}", filesystem=store, skip_errors=5).num_rows == 200


def test_a_resume_notices_that_other_parts_are_skipped(tmp_path):
    from tests.estimator.cluster_support import model_fn

    (data := tmp_path / "data").mkdir()
    days(data, "parquet")
    estimator = ifn.Estimator(model_fn, tmp_path / "model")
    options = {"columns": ["id"], "skip_errors": 1, "resume": True, "batch_size": 10}
    estimator.train(ifn.parquet_input_fn(data, **options), steps=2)
    (data / "day-3.parquet").write_bytes(b"PAR1")
    with pytest.raises(ifn.InputError, match="what skip_errors leaves out"):
        estimator.train(ifn.parquet_input_fn(data, **options), steps=2)


def test_ignore_errors_cannot_pass_over_damage(tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr(retries, "RETRY_WAITS", (0,))
    dataset = ifn.parquet_input_fn(with_bad_group(tmp_path / "t.parquet"))().ignore_errors()
    with warnings.catch_warnings(record=True) as given, pytest.raises(tf.errors.CancelledError):
        warnings.simplefilter("always")
        list(dataset)
    assert any("skip_errors=1" in str(each.message) for each in given)
