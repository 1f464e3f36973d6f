import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inputfns as ifn
from tests.helpers import rows, write
from tests.tables import by_leaf, expected, fills_for, leaf_types, pipeline_of, read


@pytest.mark.slow
def test_the_public_files_give_pyarrows_values(public_data):
    paths = sorted((public_data / "parquet-testing").glob("*.parquet"))
    assert len(paths) == 40
    for path in paths:
        table = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read()
        for field in table.schema:
            if pa.null() in leaf_types(field.name, field.type).values():
                with pytest.raises(ifn.InputError, match=f"column '{field.name}"):
                    ifn.parquet_input_fn(path, columns=[field.name])
        values, with_null = expected(table)
        fn = ifn.parquet_input_fn(path, nulls=fills_for(table.schema), batch_size=4096)
        if len(table) and len(values) <= 16:  # TensorFlow is slow to build a wide graph
            found = by_leaf(rows(fn))
        else:
            found = read(path, nulls=fills_for(table.schema))
        assert found.keys() == values.keys()
        for name in values:
            if found[name] != values[name]:  # NaN is unequal to itself
                np.testing.assert_equal(found[name], values[name], f"{name} of {path.name}")
        assert fn.replace(nulls="drop", dtypes=_own_dtypes(table)).num_rows == len(table) - len(
            with_null
        )
        if with_null:
            with pytest.raises(ifn.InputError, match=f"is null at row .*{path.name}"):
                read(path, dtypes=_own_dtypes(table))


def _own_dtypes(table):
    fields = [leaf_types(field.name, field.type) for field in table.schema]
    return {name: "int8" for each in fields for name, kind in each.items() if kind == pa.null()}


@pytest.mark.parametrize(
    ("one", "other", "values"),
    [
        (pa.array([1], pa.int32()), [2**40], [1, 2**40]),
        ([1], [0.5], [1.0, 0.5]),
        (pa.nulls(1), [5], [0, 5]),
        ([[]], [[5]], [[], [5]]),
        (pa.array([[1]], pa.large_list(pa.int8())), [[300]], [[1], [300]]),
        (
            pa.array([1], pa.timestamp("ms", "UTC")),
            pa.array([1], pa.timestamp("us", "CET")),
            [1000, 1],
        ),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_utf8()), [b"a", b"b"]),
        (
            pa.array([["a"]], pa.list_(pa.dictionary(pa.int8(), pa.utf8()))),
            [["b"]],
            [[b"a"], [b"b"]],
        ),
    ],
)
def test_one_type_in_either_file_order(tmp_path, one, other, values):
    a = write(tmp_path / "a.parquet", {"x": one, "id": [0]})
    b = write(tmp_path / "b.parquet", {"id": [1], "x": other})
    nulls = {"x": 0} if values == [0, 5] else None
    assert read([a, b], nulls=nulls) == {"id": [0, 1], "x": values}
    assert read([b, a], nulls=nulls) == {"id": [1, 0], "x": values[::-1]}
    assert (
        pipeline_of([a, b]).inputs[0].fields[0].dtype
        == pipeline_of([b, a]).inputs[0].fields[1].dtype
    )


def test_a_column_or_field_that_a_file_lacks_is_null(tmp_path):
    write(tmp_path / "a.parquet", {"s": [[{"p": 1}]]})
    write(tmp_path / "b.parquet", {"s": [[{"q": 2, "p": 3}]], "x": [4]})
    found = read(tmp_path, nulls={"s": 0, "x": 0})
    assert found == {"s.p": [[1], [3]], "s.q": [[0], [2]], "x": [0, 4]}
    with pytest.raises(ifn.InputError, match=r"'x' is null at row 0 of .*a.parquet"):
        read(tmp_path, columns=["x"])


def test_a_real_conflict_names_both_files_and_spares_other_columns(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1], "id": [0]})
    write(tmp_path / "b.parquet", {"x": ["1"], "id": [1]})
    with pytest.raises(ifn.InputError, match=r"int64 in .*a.parquet but string in .*b.parquet"):
        ifn.parquet_input_fn(tmp_path)
    assert read(tmp_path, columns=["id"]) == {"id": [0, 1]}


def test_widening_never_rounds_a_whole_number(tmp_path):
    write(tmp_path / "a.parquet", {"x": [2**53 + 1]})
    write(tmp_path / "b.parquet", {"x": [0.5]})
    with pytest.raises(ifn.InputError, match=r"'x' of .*a.parquet does not fit double"):
        read(tmp_path)


def test_the_row_groups_count_when_the_total_is_wrong(tmp_path):
    path = write(tmp_path / "t.parquet", {"x": range(50)}, row_group_size=20)
    total, wrong = b"\x16\x64\x19", b"\x16\x0e\x19"  # Thrift: num_rows, then the row groups
    assert path.read_bytes().count(total) == 1
    path.write_bytes(path.read_bytes().replace(total, wrong))
    assert pq.read_metadata(path).num_rows == 7
    assert read(path) == {"x": list(range(50))}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-20], "is cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"x,y\n1,2\n", "is not a Parquet file"),
        (lambda data: data[:-60] + b"\xff" * 52 + data[-8:], "footer"),
    ],
)
def test_a_spoilt_file_is_named(tmp_path, spoil, message):
    path = write(tmp_path / "t.parquet", {"x": range(50)})
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ifn.InputError, match=message) as caught:
        ifn.parquet_input_fn(tmp_path)
    assert "t.parquet" in str(caught.value)


def test_a_spoilt_page_names_its_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr("inputfns.storage.retries.RETRY_WAITS", (0,))
    options = {"write_page_checksum": True, "compression": None, "use_dictionary": False}
    path = write(tmp_path / "t.parquet", {"x": range(200)}, 100, **options)
    path.write_bytes(path.read_bytes().replace((150).to_bytes(8, "little"), bytes(8)))
    with pytest.raises(ifn.InputError, match=r"row group 1 of .*t.parquet"):
        read(path)


def test_a_file_that_changes_or_goes(tmp_path):
    path = write(tmp_path / "t.parquet", {"x": [1]})
    fn = ifn.parquet_input_fn(path)
    write(path, {"x": [2]})
    os.utime(path, (0, 0))  # two quick writes can have the same time
    with pytest.raises(ifn.InputError, match="has changed"):
        rows(fn)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="moved or deleted"):
        rows(fn)


def test_only_a_named_pandas_index_is_a_column(tmp_path):
    for name, extra in [(None, {}), ("key", {"key": [7, 3, 4]})]:
        pd.DataFrame({"x": [1, 2, 3]}, pd.Index([7, 3, 4], name=name)).to_parquet(tmp_path / "t.pq")
        assert read(tmp_path) == {"x": [1, 2, 3], **extra}


def test_spark_times_past_2262(tmp_path):
    times = pa.array([253_402_214_400 * 10**6], pa.timestamp("us"))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = write(tmp_path / "t.parquet", {"t": times}, **options)
    assert read(path) == {"t": [253_402_214_400 * 10**6]}
