import gzip
import json
from datetime import datetime

import pytest

from inputfns import InputError
from inputfns.sources.base import ReadOptions
from inputfns.storage import decompression
from tests.sources.text.reading import json_source, saved, values

ROWS = [{"id": n, "t": 'é"}]\\' * (n % 3), "v": [n] * (n % 2), "s": {"x": n / 2}} for n in range(9)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "lines": LINES,
    "windows": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(ROWS),
    "indented": json.dumps(ROWS, indent=2),
}


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: values(json_source(saved(tmp_path, content), **options))


@pytest.mark.parametrize("size", [17, 100, 1 << 20])
@pytest.mark.parametrize("form", FORMS)
def test_forms_at_any_block_size(read, monkeypatch, form, size):
    monkeypatch.setattr(decompression, "BLOCK_BYTES", size)
    assert read(FORMS[form]) == {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2**53 + 1, None], None),
        ([2**64 - 1, 1], None),
        ([[None, 1], [None, None], []], None),
        ([[None], [None, None]], None),
        (["007", "1", "NA", "", " a "], None),
        (["2024-01-31", "a", "b"], None),
        (["2024-01-31", None], [datetime(2024, 1, 31), None]),
        (["31/01/2024", "01/02/2024"], [datetime(2024, 1, 31), datetime(2024, 2, 1)]),
    ],
)
def test_values(read, cells, expected):
    assert read(json.dumps([{"x": cell} for cell in cells])) == {"x": expected or cells}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a":1}\n{"a":2}\n{"a":}\n', "line 3 of .*data is not valid JSON"),
        ('{"a":1}\n{"a":2\n{"a":3}\n{"a":4}\n{"a":5}\n', "line 2 of .*data is not valid JSON"),
        ('{"a":1}\n{"a":"cu', "cut short at line 2"),
        ('[{"a":1},\n{"a":2}', "cut short"),
        ('{"a":1}\nnull\n{"a":2}\n', "line 2 .*'null'"),
        ("[[1, 2], [3, 4]]", "one object for each row"),
        ('{"a":1}\n{"a":"x"}\n', '"x" at line 2'),
        ('{"a":"NA"}\n{"a":1}\n{"a":2}\n', '"NA" at line 1'),
        ('{"a":1}\n{"a":true}\n', "true at line 2"),
        ('{"a":0.5}\n{"a":9007199254740993}\n', "9007199254740993 at line 2"),
        ('{"a":1,"a":2}\n', "'a' is there twice"),
        ('{"a":"01/02/2024"}\n', "dayfirst="),
        ("[]", "holds no data"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_limits(read):
    with pytest.raises(InputError, match="nested more than 32"):
        read('{"a":' + "[" * 1_000_000 + "]" * 1_000_000 + "}")
    with pytest.raises(InputError, match="limit is 50,000"):
        read("".join(f'{{"k{n}":1}}\n' for n in range(60_000)))
    with pytest.raises(InputError, match="16 MiB"):
        read('{"a":"' + "x" * (18 << 20) + '"}')


def test_a_mixed_column_fails_only_if_asked_for(tmp_path):
    source = json_source(saved(tmp_path, '{"a":1,"b":1}\n{"a":2,"b":"x"}\n'))
    assert values(source, ["a"]) == {"a": [1, 2]}
    assert values(source.with_options(ReadOptions({"b": "string"})))["b"] == ["1", "x"]


@pytest.mark.parametrize("step", [1, -1])
def test_one_schema_in_either_file_order(tmp_path, step):
    paths = [
        saved(tmp_path, '{"a":null,"v":[],"n":1,"c":1}', "one"),
        saved(tmp_path, '{"v":[2],"a":"x","n":0.5,"c":[1]}', "two"),
    ]
    source = json_source(paths[::step])
    expected = {"a": [None, "x"][::step], "v": [[], [2]][::step], "n": [1, 0.5][::step]}
    assert values(source, list(expected)) == expected
    assert all(str(path) in str(source.problems["c"]) for path in paths)


@pytest.mark.parametrize(
    "text",
    ['{"a":{"0":1,"1":2},"b":{"0":3,"1":4}}', '{"a":{"0":1}}', '{"a":{"x":1},"b":{"x":3}}'],
)
def test_a_table_in_one_object_raises(tmp_path, text):
    with pytest.raises(InputError, match="orient='records'"):
        json_source(saved(tmp_path, text))
    row = json.loads(text)["a"]
    assert values(json_source(saved(tmp_path, f"[{text}]")))["a"] == [row]
    assert values(json_source(saved(tmp_path, text + "\n" + text)))["a"] == [row, row]


@pytest.mark.parametrize("text", ['{"data":[{"a":1},{"a":2}],"n":2}', '{"a":[1,2],"b":[3,4]}'])
@pytest.mark.filterwarnings("error")
def test_one_object_whose_lists_could_be_a_table_warns(tmp_path, text):
    with pytest.warns(UserWarning, match="read as one row"):
        warned = values(json_source(saved(tmp_path, text)))
    assert values(json_source(saved(tmp_path, f"[{text}]"))) == warned


def test_half_an_emoji_is_named(tmp_path):
    path = saved(tmp_path, r'{"a":"hi \ud83d"}')
    with pytest.raises(InputError, match=r"half of a character.\n.*read that as \?"):
        values(json_source(path))
    assert values(json_source(path, dtypes={"a": "string"})) == {"a": ["hi ?"]}


def test_sparse_columns_are_parsed_again(tmp_path):
    source = json_source(saved(tmp_path, "".join(f'{{"n":{n},"k{n}":1}}\n' for n in range(200))))
    expected = {"k7": [1 if n == 7 else None for n in range(200)], "n": list(range(200))}
    assert values(source, list(expected)) == expected
