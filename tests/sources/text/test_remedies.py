"""Each case reads a text file that is refused, and then follows the error's remedy."""

import gzip
import json

import pyarrow as pa
import pyarrow.feather
import pytest

import inputfns as ifn
from inputfns.sources.text.decoding import MAX_RECORD_BYTES
from tests.helpers import refused, write
from tests.sources.text.reading import saved

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]

CSV, JSON = ifn.csv_input_fn, ifn.json_input_fn
TABLE = pa.table({"b": [1, 2]})
PLAIN = "a,b\nx,1\ny,2\n"
LINES = '{"b":1}\n{"b":2}\n'


def values(fn, column="b"):
    return fn.head(9)[column].tolist()


# A part of the remedy, the text, and the wrong and the right arguments of csv_input_fn.
ARGUMENTS = [
    (
        "They must differ",
        PLAIN,
        {"decimal": ",", "thousands": ","},
        {"decimal": ".", "thousands": ","},
    ),
    ("Name each column", "0,1\n0,2\n", {"names": ["b"]}, {"names": ["a", "b"]}),
    ("or pass sep=", "0:1\n0:2\n", {"names": ["a", "b"]}, {"names": ["a", "b"], "sep": ":"}),
    ("a list such as ['?']", PLAIN, {"na_values": {"a": ["?"]}}, {"na_values": ["?"]}),
    ("such as 'utf-8'", PLAIN, {"encoding": "unicode"}, {"encoding": "utf-8"}),
    ("calls it sep", PLAIN, {"delimiter": ","}, {"sep": ","}),
    ("leave them out with columns=", "a,a,b\n0,0,1\n0,0,2\n", {}, {"columns": ["b"]}),
    ("Use skiprows=", "a title\n" * 5000 + PLAIN, {"header": 5000}, {"skiprows": 5000}),
    (
        "with escapechar=",
        'a,b\n"x\\"y",1\nz,2\n',
        {"quotechar": '"', "escapechar": ""},
        {"escapechar": "\\"},
    ),
    ("skipfooter=1", PLAIN + "Total,3\n", {}, {"skipfooter": 1}),
    ("skiprows=[1]", "a,b\n,kg\nx,1\ny,2\n", {}, {"skiprows": [1]}),
    ("quotechar='\"' if they are part", "'a',b\n'x',1\n'y',2\n", {}, {"quotechar": '"'}),
]


@pytest.mark.parametrize(
    ("remedy", "text", "wrong", "right"), ARGUMENTS, ids=[c[0] for c in ARGUMENTS]
)
def test_the_argument_gives_the_rows(tmp_path, remedy, text, wrong, right):
    path = saved(tmp_path, text)
    with refused(remedy):
        values(CSV(path, **wrong))
    assert values(CSV(path, **right)) == [1, 2]


def nested(depth):
    return "[" * depth + "0" + "]" * depth


# A part of the remedy, the factory, and the file before and after it is mended.
FILES = [
    ("Save it as CSV", CSV, b"\xd0\xcf\x11\xe0" + bytes(20), PLAIN),
    ("save all of it as UTF-8", CSV, "a,b\né,1\n".encode() + b"\xe9,2\n", "a,b\né,1\né,2\n"),
    ("a quote inside a cell twice", CSV, 'a,b\n"x"y",1\nz,2\n', 'a,b\n"x""y",1\nz,2\n'),
    ("Write it again", CSV, "\n", PLAIN),
    ("Remove the sign", CSV, "a,b\nx,1%\ny,2%\n", PLAIN),
    ("Use one currency", CSV, "a,b\nx,$1\ny,€2\n", "a,b\nx,$1\ny,$2\n"),
    ("with four digits", CSV, "a,b\n24-01-31,1\n24-02-15,2\n", "a,b\n2024-01-31,1\n2024-02-15,2\n"),
    (
        "write or copy it again",
        CSV,
        gzip.compress(PLAIN.encode())[:-9],
        gzip.compress(PLAIN.encode()),
    ),
    (
        "orient='records'",
        JSON,
        TABLE.to_pandas().to_json(),
        TABLE.to_pandas().to_json(orient="records"),
    ),
    ("Mend the value", JSON, '{"b":1}\n{"b":"two"}\n', LINES),
    ("Mend it.", JSON, '{"b":1,"b":1}\n{"b":2}\n', LINES),
    ("Mend it, or remove it", JSON, '{"b":1}\n{"b":}\n{"b":2}\n', LINES),
    ("Write or copy the file again", JSON, '[{"b":1},{"b":2}', '[{"b":1},{"b":2}]'),
    ("one object for each row", JSON, "[[1],[2]]", LINES),
    (
        "or as a string",
        JSON,
        f'{{"b":1,"c":{nested(40)}}}\n{{"b":2,"c":{nested(40)}}}',
        f'{{"b":1,"c":"{nested(40)}"}}\n{{"b":2,"c":"{nested(40)}"}}',
    ),
]


@pytest.mark.parametrize(("remedy", "factory", "wrong", "right"), FILES, ids=[c[0] for c in FILES])
def test_the_mended_file_gives_the_rows(tmp_path, remedy, factory, wrong, right):
    with refused(remedy):
        values(factory(saved(tmp_path, wrong)))
    assert values(factory(saved(tmp_path, right))) == [1, 2]


def test_another_format_is_read_by_its_own_factory(tmp_path):
    parquet, lines = write(tmp_path / "parquet", TABLE), saved(tmp_path, LINES)
    pyarrow.feather.write_feather(TABLE, arrow := tmp_path / "arrow")
    for remedy, path, fn in [
        ("parquet_input_fn", parquet, ifn.parquet_input_fn(parquet)),
        ("shards.read_parquet", parquet, ifn.shards_input_fn(ifn.shards.read_parquet(parquet))),
        ("json_input_fn", lines, JSON(lines)),
        ("shards.read_json", lines, ifn.shards_input_fn(ifn.shards.read_json(lines))),
        ("arrow_input_fn", arrow, ifn.arrow_input_fn(pyarrow.feather.read_table(arrow))),
    ]:
        with refused(remedy):
            CSV(path)
        assert values(fn) == [1, 2]


def test_header_false_reads_a_line_of_repeated_words_as_a_row(tmp_path):
    path = saved(tmp_path, "n/k,n/k\n1,2\n")
    with refused("header=False if that line is a row"):
        CSV(path)
    fn = CSV(path, header=False, dtypes={"column_0": "string", "column_1": "string"})
    assert values(fn, "column_1") == ["n/k", "2"]


def test_header_true_joins_files_whose_headers_look_unlike(tmp_path):
    paths = [saved(tmp_path, "a,7\n1,1\n", "one"), saved(tmp_path, "7,8\n2,2\n", "two")]
    with refused("header=True if both have one"):
        CSV(paths)
    assert values(CSV(paths, header=True, columns=["7"]), "7") == [1, 2]


def test_a_separator_keeps_a_number_with_spaces_whole(tmp_path):
    path = saved(tmp_path, "  x   y\n1 100 200\n2 300 400\n")
    with refused("sep=';' for one"):
        CSV(path)
    assert CSV(path, sep=";").head().to_numpy().tolist() == [[1_100_200], [2_300_400]]


def test_each_way_past_json_files_of_two_types(tmp_path):
    saved(tmp_path, '{"b":1,"c":0}\n', "0.json")
    saved(tmp_path, '{"b":2,"c":[0]}\n', "1.json")
    with refused("Write both with one type, or leave it out with columns=[...]"):
        JSON(tmp_path)
    assert values(JSON(tmp_path, columns=["b"])) == [1, 2]
    saved(tmp_path, '{"b":2,"c":0}\n', "1.json")
    assert values(JSON(tmp_path)) == [1, 2]


def test_parquet_holds_a_value_that_is_too_long_for_a_record(tmp_path):
    row = {"b": "x" * (MAX_RECORD_BYTES + (2 << 20))}
    with refused("store such large values in Parquet"):
        JSON(saved(tmp_path, json.dumps(row)))
    path = write(tmp_path / "t.parquet", pa.Table.from_pylist([row]))
    assert values(ifn.parquet_input_fn(path)) == [row["b"]]
