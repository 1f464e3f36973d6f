"""Remote files, against an S3 server on this machine whose requests the tests can see and spoil."""

import io
import pickle
import threading
import traceback
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from moto.backends import get_backend
from moto.server import create_backend_app
from pyarrow import fs as pafs
from werkzeug.serving import WSGIRequestHandler, make_server

import inputfns as ifn
from inputfns.pipeline.assignment import Assignment
from inputfns.shards import Shards, read_csv, read_json, read_parquet
from inputfns.sources.parquet.source import ParquetSource
from inputfns.storage import file_systems, retries
from tests.all_sources import SOURCES, row_groups, sources_with
from tests.helpers import rows, write_examples
from tests.tables import pipeline_of, read, values_of

KEY, SECRET, REGION = "testkey", "hush/hush+1", "eu-west-1"
BIG = 400_000


class Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    state = types.SimpleNamespace(refuses=lambda first, size: False, fetched=[])
    moto = create_backend_app("s3")

    def app(environ, start_response):
        if environ["REQUEST_METHOD"] == "GET" and "HTTP_RANGE" in environ:
            first, last = map(int, environ["HTTP_RANGE"].removeprefix("bytes=").split("-"))
            state.fetched.append((environ["PATH_INFO"], last + 1 - first))
            if state.refuses(first, last + 1 - first):  # a status that no client retries itself
                start_response("418 Refused", [("Content-Length", "0")])
                return []
        return moto(environ, start_response)

    http = make_server("127.0.0.1", 0, app, threaded=True, request_handler=Quiet)
    thread = threading.Thread(target=http.serve_forever, args=(0.02,))
    thread.start()
    state.address = f"127.0.0.1:{http.server_port}"
    state.options = {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://{state.address}",
        "client_kwargs": {"region_name": REGION},
    }
    state.s3fs = s3fs.S3FileSystem(**state.options)
    state.arrow = pafs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region=REGION,
        scheme="http",
        endpoint_override=state.address,
    )
    try:
        state.s3fs.mkdir("data")
        for part in range(4):
            put(state, f"data/my sales/year={2020 + part}/0.parquet", [2 * part, 2 * part + 1])
        state.s3fs.pipe("data/my sales/_SUCCESS", b"")
        put(state, "data/big.parquet", np.arange(BIG))
        yield state
    finally:
        get_backend("s3").reset()  # moto's buckets belong to the process, not to this server.
        http.shutdown()
        thread.join()
        http.server_close()


def put(server, path, ids):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": ids}), buffer, compression=None, use_dictionary=False)
    server.s3fs.pipe(path, buffer.getvalue())


@pytest.fixture(autouse=True)
def healthy(server, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_WAITS", (0, 0, 0))
    server.refuses = lambda first, size: False
    server.fetched.clear()


@pytest.fixture(params=["arrow", "s3fs"])
def store(request, server):
    return getattr(server, request.param)


def uri(server, path, extra=""):
    settings = f"endpoint_override={server.address}&scheme=http&region={REGION}{extra}"
    return f"s3://{KEY}:{SECRET}@{path}?{settings}"


def test_folders_globs_and_pickling(store):
    fn = ifn.parquet_input_fn("s3://data/my sales/", filesystem=store, shuffle=True)
    found = rows(pickle.loads(pickle.dumps(fn)))
    assert sorted(zip(found["id"], found["year"], strict=True)) == [
        (row, 2020 + row // 2) for row in range(8)
    ]
    assert read("data/my sales/year=202[13]/*.parquet", store)["id"] == [2, 3, 6, 7]
    with pytest.raises(FileNotFoundError, match="no file matches"):
        read("data/absent", store)


def test_by_uri(server):
    assert rows(ifn.parquet_input_fn(uri(server, "data/my sales")))["id"] == list(range(8))
    assert read(uri(server, "data/my%20sales/year=20?[01]/*"))["id"] == [0, 1, 2, 3]


def test_footers_are_read_in_parallel(server, store):
    all_four = threading.Barrier(4, timeout=120)
    server.refuses = lambda first, size: all_four.wait() < 0
    assert pipeline_of("data/my sales", store).inputs[0].feed.num_rows == 8
    assert len(server.fetched) == 4 and not all_four.broken


def test_a_filter_on_partitions_fetches_no_rows_to_count(server, store):
    pipeline = pipeline_of("data/my sales", store, filters=[("year", "=", 2021)])
    assert len(server.fetched) <= 8  # each footer: once for its schema, once for its sizes
    server.fetched.clear()
    assert values_of(pipeline)["id"] == [2, 3]
    assert all("year=2021" in path for path, _ in server.fetched)


def test_a_store_that_fails_once_in_mid_file(server, store):
    source, found, failed_at = ParquetSource("data/big.parquet", store), [], []

    def once(first, size):
        if failed_at or first < 2 << 20 or not found:
            return False
        failed_at.append(len(found))
        return True

    server.refuses = once
    for _, batch in source.read(0, ["id"], 0, 10_000):
        found += batch["id"].to_numpy().tolist()
    assert 0 < failed_at[0] < BIG
    assert found == list(range(BIG))
    assert max(size for _, size in server.fetched) < 2 << 20  # no client read far ahead


def test_a_store_that_always_fails(server, store):
    fn = ifn.parquet_input_fn("s3://data/big.parquet", filesystem=store)
    server.refuses = lambda first, size: first < 1 << 20
    with pytest.raises(ifn.InputError, match=r"row group 0 of s3://data/big.parquet after 4 tries"):
        rows(fn)
    server.refuses = lambda first, size: True
    with pytest.raises(ifn.InputError, match=r"cannot read s3://data/big.parquet after 4 tries"):
        ifn.parquet_input_fn("s3://data/big.parquet", filesystem=store)


def test_a_file_replaced_by_one_of_the_same_size(server, store):
    put(server, "data/replaced.parquet", [1])
    pipeline = pipeline_of("data/replaced.parquet", store)
    assert values_of(pipeline) == {"id": [1]}
    put(server, "data/replaced.parquet", [2])
    with pytest.raises(ifn.InputError, match="has changed"):
        values_of(pipeline)


def test_credentials_are_in_no_message(server):
    good = uri(server, "data/big.parquet")
    pipeline = pipeline_of(good)
    texts = [pipeline.name, repr(pipeline.inputs[0].feed.source.fingerprint())]
    server.refuses = lambda first, size: True
    for paths, filesystem in [
        (good, None),
        ([good, good], None),
        (uri(server, "data/absent"), None),
        (uri(server, "data/big.parquet", "&token=hush"), None),
        (good, server.arrow),
        (good, server.s3fs),
        (good.replace("s3:", "unheard:"), None),
    ]:
        with pytest.raises(ifn.InputError, match="://data/") as caught:
            ifn.parquet_input_fn(paths, filesystem=filesystem)
        texts += traceback.format_exception(caught.value)
    assert [text for text in texts if "hush" in text or KEY in text] == []


def test_shards_read_and_save_with_storage_options(server):
    server.s3fs.pipe({"data/text/0.csv": b"a\n1\n2\n", "data/text/0.json": b'{"a": 3}'})
    given = {"storage_options": server.options}
    read_csv("s3://data/text/*.csv", **given).to_parquet("s3://data/from csv", **given)
    assert read_parquet("s3://data/from csv", **given)["a"].unique().tolist() == [1, 2]
    assert read_json(["s3://data/text/0.json"], **given)["a"].unique().tolist() == [3]
    for path, options, message in [
        ("unheard://data/text", server.options, "cannot open unheard://data/text"),
        ("data/text", server.options, "goes with a URI"),
        ("s3://data/text", "anon", "must be a dict"),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            read_csv(path, storage_options=options)


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_shards_replace_earlier_ones(request, store, tmp_path, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    path = f"s3://data/{tmp_path.name}/saved"
    for parts in ([[1], [2], [3]], [[4], [0.5]]):
        Shards.from_pandas([pd.DataFrame({"a": a}) for a in parts]).to_parquet(
            path, filesystem=store
        )
    assert [part.a.tolist() for part in read_parquet(path, filesystem=store).collect()] == parts


def test_files_that_workers_write_after_a_listing_are_seen(server):
    server.s3fs.pipe("data/shared/old", b"1")
    system, folder, _ = file_systems.resolve("s3://data/shared", server.s3fs)
    assert len(system.get_file_info(pafs.FileSelector(folder))) == 1
    server.arrow.open_output_stream(f"{folder}/new").close()
    assert system.get_file_info(f"{folder}/new").is_file


def test_saving_makes_no_bucket(server, store):
    with pytest.raises(ifn.InputError, match="cannot save in s3://mistyped/saved"):
        Shards.from_pandas(pd.DataFrame({"a": [1]})).to_parquet(
            "s3://mistyped/saved", filesystem=store
        )
    assert server.s3fs.ls("", refresh=True) == ["data"]


def test_an_object_that_is_overwritten_while_it_is_read_gives_no_foreign_row(server, store):
    ids = np.arange(BIG)
    put(server, "data/live.parquet", ids)
    chunks = ParquetSource("data/live.parquet", store).read(0, ["id"], 0, 10_000)
    found = next(chunks)[1]["id"].to_pylist()
    ids[200_000:200_002] = 200_001, 200_000  # The size and the footer stay.
    put(server, "data/live.parquet", ids)
    with pytest.raises(ifn.InputError, match="has changed"):
        for _, batch in chunks:
            found += batch["id"].to_pylist()
    assert found == list(range(len(found)))


@pytest.mark.parametrize("folder", ["ts=00%3A00", "share=100%"])
def test_a_key_may_hold_a_percent_sign(server, folder):
    put(server, f"data/t/{folder}/0.parquet", [7])
    assert read(uri(server, f"data/t/{folder}/")) == {"id": [7]}


def test_tfrecord_and_feather_files(server, store, tmp_path):
    write_examples(tmp_path / "a.tfrecord", [{"id": i} for i in range(3000)])
    write_examples(tmp_path / "b.tfrecord.gz", [{"id": 3000}], "GZIP")
    pd.DataFrame({"id": range(3001)}).to_feather(tmp_path / "c.feather", chunksize=1000)
    for path in tmp_path.iterdir():
        server.s3fs.pipe(f"data/formats/{path.name}", path.read_bytes())
    for factory, glob in [(ifn.tfrecord_input_fn, "*.tfrecord*"), (ifn.arrow_input_fn, "c.*")]:
        fn = factory(f"data/formats/{glob}", filesystem=store)
        assert rows(pickle.loads(pickle.dumps(fn))) == {"id": list(range(3001))}


FORMATS = [name for name in sources_with(is_files=True) if name != "dataset"]


@pytest.mark.parametrize(
    "name",
    [name if name == "parquet" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS],
)
def test_with_cache_dir_a_second_run_fetches_nothing(server, store, tmp_path, name):
    table = pa.table({"id": range(3000), "word": [f"w{row % 7}" for row in range(3000)]})
    SOURCES[name]([row_groups(table[:2000], 500), [table[2000:]]], tmp_path / "local")
    folder = f"data/{tmp_path.name}"
    for path in (tmp_path / "local").iterdir():
        server.s3fs.pipe(f"{folder}/{path.name}", path.read_bytes())
    kind = {"feather": "arrow", "orc": "arrow", "tfrecord_gzip": "tfrecord"}.get(name, name)

    def run():
        options = {"filesystem": store, "cache_dir": tmp_path / "cache", "shuffle": True}
        fn = getattr(ifn, f"{kind}_input_fn")(folder, filters=[("id", ">", 4)], **options)
        train = fn.split([0.8, 0.2], by="id")[0]
        train = train.replace(encode=ifn.vocabularies(train, ["word"])).map(lambda given: given)
        return rows(train), train._pipeline.order_record(Assignment())

    first = run()
    assert server.fetched
    server.fetched.clear()
    assert run() == first
    assert not server.fetched


def test_a_remote_file_that_has_changed_is_not_served_from_cache_dir(server, store, tmp_path):
    for ids in [1, 2], [3, 4]:
        put(server, "data/cached.parquet", ids)
        assert read("data/cached.parquet", store)["id"] == ids
        fn = ifn.parquet_input_fn("data/cached.parquet", filesystem=store, cache_dir=tmp_path)
        assert rows(fn)["id"] == ids
