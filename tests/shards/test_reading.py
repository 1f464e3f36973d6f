"""The readers, with pandas as the oracle."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inputfns as ifn
from inputfns import InputError
from inputfns.shards import Shards, read_csv, read_json, read_parquet
from inputfns.storage import decompression
from inputfns.storage.file import RetryingReader
from tests.helpers import refused


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(decompression, "BLOCK_BYTES", 1000)


def check(shards, expected, least=1):
    parts = shards.collect()
    assert len(parts) >= least
    assert all(part.dtypes.equals(parts[0].dtypes) for part in parts)
    assert len(shards) == len(expected)
    pd.testing.assert_frame_equal(pd.concat(parts), expected, check_index_type=False)


def late_surprises(rows=400):
    """Only the last row shows what type three of the columns have."""
    same = list(range(rows - 1))
    return pd.DataFrame(
        {
            "id": range(rows),
            "text": [f'é "{n}",\nand\n\nmore' if n % 3 else f"w{n}" for n in range(rows)],
            "price": pd.Series([*same, 0.5], dtype=object),
            "gap": pd.Series([*same, None], dtype=object),
            "flag": [*(n % 2 == 0 for n in same), None],
        }
    )


ORCA = {"sep": ":", "header": None, "names": ["user", "item", "label"], "usecols": [0, 1, 2]}
TABLE = "a,b,c,d\n1,x,2020-01-02,0.5\n2,NA,2020-01-03,\n3,y,2020-02-01,-1\n"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("1:11:5:978\n2:6:3:979\n", {**ORCA, "dtype": {0: np.int32, 1: np.int32, 2: np.int32}}),
        ("1::11::5::978\n2::6::3::979\n", {**ORCA, "sep": "::", "engine": "python"}),
        ("1,2,3\n4,5,6\n", {"header": None, "usecols": [2, 0], "dtype": {2: "float32"}}),
        ("1,2,3\n4,5,6\n", {"names": ["p", "q"], "usecols": [1, 2], "dtype": {1: "int8"}}),
        ("a,a,\n1,2,3\n", {}),
        ("a,b\n", {"dtype": "int32"}),
        ("a,b\n", {}),
        (TABLE.replace(",", ", "), {"skipinitialspace": True}),
        (TABLE, {}),
        (TABLE, {"dtype": str}),
        (TABLE, {"dtype": {"a": "Int16", "b": "category", "d": "Float32"}}),
        (TABLE, {"usecols": ["d", "a"], "index_col": "a"}),
        (TABLE, {"usecols": lambda name: name < "c", "nrows": 3}),
        (TABLE, {"header": 0, "names": list("wxyz"), "skiprows": [2], "na_values": [-1]}),
        (TABLE, {"keep_default_na": False}),
        (TABLE, {"keep_default_na": False, "na_values": [""]}),
    ],
)
def test_csv_arguments_give_what_pandas_gives(tmp_path, text, arguments):
    (path := tmp_path / "t.csv").write_text(text)
    check(read_csv(path, **arguments), pd.read_csv(path, **arguments))


@pytest.mark.parametrize(
    ("encoding", "line_end", "pack"),
    [("utf-8-sig", "\r\n", bytes), ("utf-16", "\n", bytes), ("cp1252", "\n", gzip.compress)],
)
def test_a_csv_file_splits_between_records(tmp_path, small_blocks, encoding, line_end, pack):
    text = late_surprises().to_csv(index=False, sep=";", lineterminator=line_end)
    (path := tmp_path / "t.csv").write_bytes(pack(text.encode(encoding)))
    (plain := tmp_path / "plain.csv").write_bytes(text.encode())
    given = {"encoding": encoding} if encoding == "cp1252" else {}
    check(read_csv(path, shard_bytes=2000, **given), pd.read_csv(plain, sep=";"), least=4)


@pytest.mark.parametrize(("value", "wider"), [(2**63 - 1, "Int64"), (2**63, "UInt64")])
def test_an_overflow_names_a_type_that_holds_the_value(tmp_path, value, wider):
    (path := tmp_path / "t.csv").write_text(f"n\n1\n{value}\n")
    with pytest.raises(InputError, match=f"such as '{wider}'"):
        read_csv(path, dtype="int32").collect()
    assert read_csv(path, dtype=wider).collect()[0].n.tolist() == [1, value]


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("read", [read_csv, read_json])
def test_a_compressed_file_splits(tmp_path, request, read, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    frame = pd.DataFrame({"n": range(3000), "t": "é" * 400})
    if read is read_csv:
        frame.to_csv(tmp_path / "t.gz", index=False)
    else:
        frame.to_json(tmp_path / "t.gz", orient="records", lines=True, force_ascii=False)
    check(read(tmp_path / "t.gz", shard_bytes=1), frame, least=3)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("read", [read_csv, read_json])
def test_a_file_of_many_shards_is_read_once(tmp_path, small_blocks, monkeypatch, read, pack):
    frame = pd.DataFrame({"n": np.random.default_rng(0).integers(10**12, size=3000)})
    text = frame.to_csv(index=False) if read is read_csv else frame.to_json(orient="records")
    (path := tmp_path / "t").write_bytes(pack(text.encode()))
    sizes, fetch = [], RetryingReader.readinto
    monkeypatch.setattr(
        RetryingReader,
        "readinto",
        lambda f, buffer: sizes.append(size := fetch(f, buffer)) or size,
    )
    check(read(path, shard_bytes=2000), frame, least=15)
    assert sum(sizes) == path.stat().st_size


@pytest.mark.slow
def test_a_cluster_parses_each_file_once_and_again_only_if_its_worker_is_lost(tmp_path):
    from distributed import Client, LocalCluster

    def parses():
        return sorted(log.read_text().split())

    def note_parses(log):
        import os

        from inputfns.sources.text import parsed

        def decode(file, encoding, real=parsed.decode):
            with open(log, "a") as notes:
                print(f"{os.path.basename(file.name)}:{os.getpid()}", file=notes)
            return real(file, encoding)

        parsed.decode = decode

    frame, log = pd.DataFrame({"n": np.arange(1_200_000) + 10**6}), tmp_path / "_log"
    for part in range(4):
        frame[part * 300_000 :][:300_000].to_csv(tmp_path / f"{part}.csv", index=False)
    options = {"n_workers": 2, "threads_per_worker": 1}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        client.run(note_parses, log)
        shards = read_csv(tmp_path, shard_bytes=1)
        check(shards, frame, least=8)
        check(shards, frame, least=8)
        names, workers = zip(*(each.split(":") for each in parses()), strict=True)
        assert names == ("0.csv", "1.csv", "2.csv", "3.csv")
        assert len(set(workers)) == 2
        client.restart_workers(list(client.scheduler_info()["workers"])[:1])
        check(shards, frame, least=8)
    check(shards, frame, least=8)  # They outlive their client.


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_with_the_types_of_an_input_parquet_gives_the_same_tensors(tmp_path, suffix):
    frame = pd.DataFrame(
        {
            "when": ["2019-03-23 20:21:09", "2019-03-24 08:00:00", None],
            "count": pd.array([1, None, 2**60 + 1], "Int64"),
            "flag": pd.array([True, None, False], "boolean"),
            "country": ["NA", "fr", "de"],
            "paid_at": [1_600_000_000, 1_600_000_001, 1_600_000_002],
        }
    )
    path, factory, read = tmp_path / f"t.{suffix}", ifn.csv_input_fn, read_csv
    if suffix == "csv":
        frame.assign(ratio=["1.5", "NaN", "2"]).to_csv(path, index=False)
    else:
        path.write_text(frame.astype(object).to_json(orient="records", lines=True))
        factory, read = ifn.json_input_fn, read_json
    read(path, types="input_fn").to_parquet(tmp_path / "saved")
    nulls = {"when": "1970-01-01", "count": -1, "flag": False}
    direct, saved = (
        factory(path, nulls=nulls),
        ifn.parquet_input_fn(tmp_path / "saved", nulls=nulls),
    )
    assert saved.element_spec == direct.element_spec
    pd.testing.assert_frame_equal(saved.head(), direct.head())


def test_skipped_lines_and_nrows_count_over_the_whole_file(tmp_path, small_blocks):
    (path := tmp_path / "t.csv").write_text("a\n" + "".join(f"{n}\n" for n in range(2000)) + "end")
    skipped = [1, 700, 1500]
    expected = pd.read_csv(path, skiprows=skipped, skipfooter=1, engine="python")
    check(read_csv(path, skiprows=skipped, skipfooter=1, shard_bytes=1), expected, least=5)
    some = read_csv(path, skiprows=skipped, skipfooter=1, shard_bytes=1, nrows=900)
    check(some, expected[:900], least=3)


@pytest.mark.slow
def test_first_decimal_at_row_500_000_on_a_cluster(tmp_path, client):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 499_999 + "1,2.5\n")
    check(read_csv(path, shard_bytes=1 << 19), pd.read_csv(path, low_memory=False), least=2)


def test_folders_dates_and_categories(tmp_path):
    for year, text in ((1, "d,k\n13/01/2020,z\n"), (2, "k;d\na;01/02/2020\n")):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}" / "p.csv").write_text(text)
    (tmp_path / "_SUCCESS").touch()
    days = pd.to_datetime(["2020-01-13", "2020-02-01"]).as_unit("us")
    expected = pd.DataFrame({"d": days, "k": pd.Categorical(["z", "a"]), "year": [1, 2]})
    check(read_csv(tmp_path, parse_dates=["d"], dtype={"k": "category"}), expected, least=2)


@pytest.mark.parametrize(
    ("last", "arguments", "message"),
    [
        ("1,2,3", {}, r"line 902 of \S*t.csv has 3 cells"),
        ("1,oops", {}, r"'oops' at line 902 of \S*t.csv.*\n.*dtype=\{'b'"),
        ("1,300", {"dtype": "int8"}, r"'b' is 300 at line 902 of \S*t.csv"),
        ("1,", {"dtype": {"b": int}}, "'b' is missing at line 902"),
        ("1,2.5", {"dtype": {"b": int}}, "'b' is 2.5 at line 902"),
        ("1,2", {"dtype": {"bb": int}}, "Did you mean 'b'"),
        ("1,2", {"usecols": ["c"]}, "usecols has 'c'"),
        ("1,2", {"usecols": [2]}, "usecols has 2"),
        ("1,2", {"names": ["x"]}, "names has 1 entries"),
        ("1,2", {"comment": "#"}, "cannot honour comment"),
        ("1,2", {"on_bad_lines": "skip"}, "cannot honour on_bad_lines"),
        ("1,2", {"sep": r"\s*,"}, "is a pattern"),
        ("1,2", {"sep": ";|,"}, "is a pattern"),
        ("1,2", {"usecol": [0]}, "Did you mean 'usecols'"),
    ],
)
def test_csv_errors(tmp_path, small_blocks, last, arguments, message):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 900 + last)
    with pytest.raises(InputError, match=message):
        read_csv(path, shard_bytes=1, **arguments).collect()


def test_text_is_read_late_and_a_change_is_noticed(tmp_path):
    (path := tmp_path / "t.csv").write_text('a\n"never closed\n')
    shards = read_csv(path).transform_shard(len).repartition(2)
    path.write_text("a\n1\n")
    with pytest.raises(InputError, match=r"t.csv has changed.*\n.*the shards again"):
        shards.collect()


@pytest.mark.parametrize("lines", [True, False])
def test_a_json_file_splits_between_records(tmp_path, small_blocks, lines):
    late_surprises().drop(columns="flag").to_json(tmp_path / "t", orient="records", lines=lines)
    expected = pd.read_json(tmp_path / "t", lines=lines)
    check(read_json(tmp_path / "t", lines=lines, shard_bytes=4000), expected, least=4)


def test_json_dates_types_and_absent_keys(tmp_path):
    first = {"date": "2020-01-02", "seen_at": 1_600_000_000_000, "day": "2020-01-03", "n": 1}
    (tmp_path / "0.json").write_text(json.dumps({**first, "more": 2}))
    (tmp_path / "1.json").write_text(json.dumps(first))
    frame = pd.concat(read_json(tmp_path, dtype={"n": "int8"}).collect())
    assert [dtype.kind for dtype in frame.dtypes] == list("MMOif")
    assert frame.seen_at[1] == pd.Timestamp("2020-09-13 12:26:40")
    assert read_json(tmp_path, convert_dates=False).collect()[0].date[0] == "2020-01-02"
    with pytest.raises(InputError, match="cannot honour orient='split'"):
        read_json(tmp_path, orient="split")


@pytest.mark.parametrize(("group_rows", "statistics"), [(50, True), (400, False)])
def test_a_parquet_file_splits(tmp_path, group_rows, statistics):
    table = pa.table(late_surprises().drop(columns="flag").to_dict("list"))
    pq.write_table(table, path := tmp_path / "t", group_rows, write_statistics=statistics)
    expected = pd.read_parquet(path)
    check(read_parquet(path, shard_bytes=3000), expected, least=4)
    some = read_parquet(path, columns=["gap"], filters=[("id", ">", 9)], shard_bytes=1000)
    check(some, expected[["gap"]][10:], least=2)


def test_saved_shards_come_back_as_they_were(tmp_path):
    frame = pd.DataFrame(
        {
            "n": pd.array([*range(11), None], "Int32"),
            "kind": pd.Categorical(list("ba" * 6), ["b", "c", "a"], ordered=True),
            "word": list("abcdefghijkl"),
        },
        pd.Index(range(100, 112), name="key"),
    )
    Shards.from_pandas(frame, 12).to_parquet(tmp_path)
    check(read_parquet(tmp_path), frame, least=12)
    read_parquet(tmp_path).repartition(2).to_parquet(tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == [f"part-00000{n}.parquet" for n in (0, 1)]
    check(read_parquet(tmp_path), frame, least=2)
    assert pd.read_parquet(tmp_path).word.tolist() == frame.word.tolist()


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_shards_share_a_schema(tmp_path, request, on_cluster):
    if on_cluster:
        request.getfixturevalue("client")
    parts = [pd.DataFrame({"a": values}) for values in ([], [1], [0.5])]
    Shards.from_pandas(parts).to_parquet(tmp_path)
    assert pd.read_parquet(tmp_path).a.tolist() == [1, 0.5]
    assert list(map(len, read_parquet(tmp_path).collect())) == [0, 1, 1]


@pytest.mark.parametrize("labels", [[0, 1, 2], [7, "1", 0.5]])
def test_labels_that_are_numbers_come_back(tmp_path, labels):
    frame = pd.DataFrame([[1, 2, 3], [4, 5, 6]], pd.Index([8, 6], name=9), labels)
    Shards.from_pandas(frame, 2).to_parquet(tmp_path)
    check(read_parquet(tmp_path), frame)
    check(read_parquet(tmp_path, columns=labels[:1]), pd.DataFrame({labels[0]: frame.iloc[:, 0]}))


@pytest.mark.parametrize("key", ["a", 2**53 + 1])
def test_a_map_is_refused_with_a_remedy_that_works(tmp_path, key):
    kind = pa.map_(pa.scalar(key).type, pa.float64())
    pq.write_table(pa.table({"m": pa.array([[], [(key, 0.5)]], kind)}), tmp_path / "t")
    shards = read_parquet(tmp_path / "t")
    with pytest.raises(InputError, match=r"column 'm' of shard 0.*holds maps"):
        shards.to_parquet(tmp_path / "o")
    shards.transform_shard(
        lambda f: f.assign(m=[[{"key": k, "value": v} for k, v in pairs] for pairs in f.m])
    ).to_parquet(tmp_path / "o")
    assert pq.read_table(tmp_path / "o")["m"].to_pylist() == [[], [{"key": key, "value": 0.5}]]


def test_a_value_that_pandas_cannot_hold_names_its_column_and_file(tmp_path):
    far = pa.array([2**31 - 1], pa.date32())
    pq.write_table(pa.table({"a": [1], "far": far}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=r"column 'far' of \S*t.parquet"):
        read_parquet(tmp_path).collect()
    check(read_parquet(tmp_path, columns=["a"]), pd.DataFrame({"a": [1]}))


@pytest.mark.filterwarnings("error::UserWarning")
def test_csv_files_with_other_columns_warn(tmp_path):
    (tmp_path / "0.csv").write_text("a,b\n1,2\n")
    (tmp_path / "1.csv").write_text("c,a\n3,4\n")
    with pytest.warns(UserWarning, match=r"1.csv lacks the columns \['b'\], which \S*0.csv has"):
        assert len(read_csv(tmp_path)) == 2
    check(read_csv(tmp_path, usecols=["a"]), pd.DataFrame({"a": [1, 4]}))


def test_numbers_that_become_text_warn_in_pandas_terms(tmp_path):
    (path := tmp_path / "t.csv").write_text("a\n1\n2\n25000k\n")
    with pytest.warns(UserWarning, match=r"'25000k' at line 4 of \S*t.csv.*dtype=\{'a'"):
        assert len(read_csv(path)) == 3


@pytest.mark.parametrize(
    ("read", "text", "remedy", "arguments"),
    [
        (read_csv, "1,2\n3,4\n5,x\n", "dtype={'1': 'string'}", {"dtype": {"1": "string"}}),
        (read_csv, "a,b\nx,1\nTotal,1\n", "dtype={'a': 'string'}", {"dtype": {"a": "string"}}),
        (read_json, '{"a":1}\n{"a":"x"}', "dtype={'a': 'string'}", {"dtype": {"a": "string"}}),
        (read_json, '{"a":1,"b":"' + "x" * 999 + '"}\n{"a":[1]}', "usecols=[", {"usecols": ["b"]}),
    ],
    ids=["no header", "totals", "in one block", "in two blocks"],
)
def test_remedies_name_pandas_arguments(tmp_path, monkeypatch, read, text, remedy, arguments):
    monkeypatch.setattr(decompression, "BLOCK_BYTES", 1014)
    (path := tmp_path / "t").write_text(text)
    with refused(remedy):
        len(read(path))
    assert len(pd.concat(read(path, **arguments).collect())) >= 2


def test_a_value_that_looks_like_an_argument_is_quoted_as_it_is(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n1,1\n2,2\n3,dtypes=input_fn\n")
    with pytest.raises(InputError, match="'b' is 'dtypes=input_fn'"):
        len(read_csv(path))


def test_saving_guards_the_folder_and_the_format(tmp_path):
    shards = Shards.from_pandas(pd.DataFrame({"a": range(3)}), 3)
    shards.to_parquet(tmp_path)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        shards.transform_shard(lambda frame: frame * (1 // int(frame.a.sum()))).to_parquet(tmp_path)
    assert read_parquet(tmp_path)["a"].unique().tolist() == [0, 1, 2]
    (tmp_path / "part-000001.parquet").unlink()
    with pytest.raises(InputError, match="only 2 of them"):
        len(read_parquet(tmp_path))
    assert len(read_parquet(tmp_path / "*.parquet")) == 2
    table = pq.read_table(tmp_path / "part-000000.parquet")
    stamp = json.loads(table.schema.metadata[b"inputfns.shards"])
    newer = {"inputfns.shards": json.dumps({**stamp, "version": stamp["version"] + 1})}
    pq.write_table(table.replace_schema_metadata(newer), tmp_path / "other.parquet")
    with pytest.raises(InputError, match="Upgrade"):
        len(read_parquet(tmp_path))
    with pytest.raises(InputError, match=r"holds other\.parquet"):
        shards.to_parquet(tmp_path)


def test_an_index_that_is_not_asked_for_has_one_type_in_all_shards(tmp_path):
    for name, shops in ("a", ["north"]), ("b", ["south"]):
        frame = pd.DataFrame({"shop": pd.Categorical(shops), "x": [1]}).set_index("shop")
        frame.to_parquet(tmp_path / f"{name}.parquet")
    first, second = read_parquet(tmp_path, columns=["x"]).collect()
    assert list(first.index.categories) == list(second.index.categories) == ["north", "south"]
