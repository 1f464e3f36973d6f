import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import re
import zipfile
from datetime import datetime

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns import InputError
from inputfns.sources.base import ReadOptions
from inputfns.storage import decompression
from tests.helpers import refused
from tests.sources.text.reading import csv_source, saved, values

CLEAN = "id,name,price,ok\n1,Zoë,1234.5,true\n2,Al,-2.25,false\n"
EXPECTED = {"id": [1, 2], "name": ["Zoë", "Al"], "price": [1234.5, -2.25], "ok": [True, False]}
no_warning = pytest.mark.filterwarnings("error::inputfns.InputWarning")


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: values(csv_source(saved(tmp_path, content), **options))


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.csv", text)
    return buffer.getvalue()


FORMS = {
    **{e: CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")},
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
    **{codec: pa.compress(CLEAN.encode(), codec, asbytes=True) for codec in ("zstd", "lz4")},
    **{f"sep {sep!r}": CLEAN.replace(",", sep) for sep in ("\t", "|", "::", ";", " , ")},
    **{f"end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n")},
    "zip": zipped(CLEAN),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n") + ",,,\n,,,\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "title": "Sales report\nMade on Monday, by hand\n\n" + CLEAN,
    "padded title": "Sales,,,\n" + CLEAN,
    "comment": "# made by a, b, c, d\n" + CLEAN,
    "hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "thousands": CLEAN.replace("1234.5", ' "1,234.5" '),
    "accounting": CLEAN.replace("1234.5", "$1234.50").replace("-2.25", "($2.25)"),
    "Excel's accounting": CLEAN.replace("1234.5", '" $1,234.50 "').replace("-2.25", " $(2.25)"),
    "capitals": CLEAN.replace("true", "TRUE").rstrip(),
}


@pytest.mark.parametrize("form", FORMS)
@no_warning
def test_text_as_people_save_it(read, form):
    assert read(FORMS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["9007199254740993", "NA"], {}, [2**53 + 1, None]),
        (["18446744073709551615", "1"], {}, [2**64 - 1, 1]),
        (["9007199254740993", "1.0"], {"dtypes": {"x": "int64"}}, ["9007199254740993", "1"]),
        (["1e300", "", "1e+5"], {}, [1e300, None, 1e5]),
        (["1e-2", "NA", "1,000.5e+1"], {}, [0.01, None, 10005.0]),
        (["007", "120"], {}, ["007", "120"]),
        (["007", "12"], {"dtypes": {"x": "int32"}}, [7, 12]),
        (["0x1F", "0x20"], {}, ["0x1F", "0x20"]),
        (["null", "NA", "007", '""', ""], {"dtypes": {"x": str}}, ["null", "NA", "007", "", None]),
        (["1", "?", "-999"], {"na_values": ["?", -999]}, [1, None, None]),
        (["1,234", "5"], {"thousands": ","}, [1234, 5]),
        (["1,234", "5"], {"decimal": ","}, [1.234, 5]),
        (["1,234", "1,234,567"], {}, [1234, 1234567]),
        (["1.234", "2.5"], {}, [1.234, 2.5]),
        (["1.5-", "2"], {}, [-1.5, 2]),
        (["$1,200.00", " $-   ", "$(5.00)", "$ (3.00)", "$   2.00"], {}, [1200, 0, -5, -3, 2]),
        (["1.200,00 €", " -   € ", "-5,00 €"], {}, [1200, 0, -5]),
        (["$7", "$-"], {"na_values": "$-"}, [7, None]),
        ([" a ", " ", '""'], {}, ["a", None, ""]),
        (["1 234", "\u22125"], {}, [1234, -5]),
        (["1.2.10", "1.3.11"], {}, ["1.2.10", "1.3.11"]),
        (['5" nail', '"a\tb"', '2" pin'], {}, ['5" nail', "a\tb", '2" pin']),
        (['"Weird Al" sings', '"open'], {}, ['"Weird Al" sings', '"open']),
        (["01/02/2024", "13/02/2024"], {}, [datetime(2024, 2, 1), datetime(2024, 2, 13)]),
        (["01/02/24"], {"dayfirst": False}, [datetime(2024, 1, 2)]),
        (["2024/3/4", "4 Mar 2024", "Monday, March 4th, 2024"], {}, [datetime(2024, 3, 4)] * 3),
        (["2024-03-04T15:30:00+02:00", "4-Mar-24 1:30 PM"], {}, [datetime(2024, 3, 4, 13, 30)] * 2),
    ],
)
@no_warning
def test_cells(read, cells, options, expected):
    text = "id\tx\n" + "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells))
    assert read(text, **options)["x"] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,01/02/2024\n", "'01/02/2024' at line 2 .*\n.*dayfirst="),
        ('a,b\n1,"1,234"\n', "'1,234' at line 2 .*\n.*decimal="),
        ("a;b\n1;1.234\n", "'1.234' at line 2 .*\n.*decimal="),
        ('a,b\n"x\ny",1\n\nz,2\nw,oops\n', "'oops' at line 6 .*\n.*na_values"),
        ("a,b\nkg,m\n1,2\n3,4\n", r"'kg' at line 2 .*\n.*skiprows=\[1\]"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4 .*\n.*skipfooter=1"),
        ("a,b\nx,1\ny,2\nTotal,3\n\nSource: us,\n", "line 4 .*\n.*skipfooter=2"),
        ("a,b\n1,2024-01-31\n2,2024-02-30\n", "'2024-02-30' at line 3"),
        ("a,b\n1,9007199254740993\n2,0.5\n", "would round"),
        ("a,b\n1,5%\n", "percentage"),
        ("a,b\n1,$5\n2,€6\n", "one currency"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 of .*data has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2 of .*data has 3 cells"),
        ("a,b,c\n1,2,3\n4,5", "line 3 of .*data has 2 cells"),
        ('a,b\n1,x\n2,"cut', "line 3 .*never closed"),
        ('a,b\n1,"x\n2,y\n3,"z"\n', "line 2 .*closing quote"),
        ("a,a\n1,2\n", "2 columns named 'a'"),
        ("0,1,2\n5,6,7\n", "header=True"),
        ("\n\n", "holds no data"),
        ('{"a": 1, "b": 2}\n', "json_input_fn"),
        ("a,b\n1,Привет\n".encode("cp1251"), "line 2 .*\n.*encoding="),
        ("a,b\n1,é\n2,".encode() + b"\xe9\n", "line 3 .*\n.*encoding="),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("odd", "remedy", "mended"),
    [
        (["25000k"], {"na_values": ["25000k"]}, None),
        (["012"], {"dtypes": {"x": "int64"}}, 12),
        (["1" * 30], {"dtypes": {"x": "float64"}}, float("1" * 30)),
        ([f"<{n}" for n in range(30)], {"na_values": [f"<{n}" for n in range(30)]}, None),
        (["?", "#DIV/0!"] * 60, {"na_values": ["?", "#DIV/0!"]}, None),
    ],
)
@no_warning
def test_numbers_that_become_text_warn_with_remedies_that_work(tmp_path, read, odd, remedy, mended):
    cells = [*map(str, range(100)), *odd]
    text = "id,x\n" + "".join(f"1,{cell}\n" for cell in cells)
    with pytest.warns(UserWarning, match=f"'x' is '{re.escape(odd[0])}' at line 102 of .*data"):
        assert read(text)["x"] == cells
    assert read(text, dtypes={"x": "string"})["x"] == cells
    assert read(text, **remedy)["x"][99:101] == [99, mended]
    assert values(csv_source(saved(tmp_path, text)), ["id"])  # not asked for, so no warning


def test_other_digits_warn(read):
    with pytest.warns(UserWarning, match="line 2 .*digits are not 0 to 9"):
        read("id,x\n1,\uff11\uff0e\uff15\n2,\uff13\n")


@pytest.mark.parametrize("label", ["", "Total 2024"])
@no_warning
def test_a_last_row_that_sums_the_others_is_refused(read, label):
    text = f"a,b\nx,0.1\ny,0.2\nz,4\n{label},4.3\n"
    with pytest.raises(ifn.InputError, match=r"line 5 .*'4.3' in column 'b'.*\n.*skipfooter=1"):
        read(text)
    assert len(read(text, dtypes={"a": "string"})["b"]) == 4
    assert len(read(text.replace("4.3", "4.4"))["b"]) == 4


AS_TEXT = ("dtypes={'b': 'string'}", {"dtypes": {"b": "string"}})
HUGE = "a,b\n1,9007199254740993\n2,0.5\n"


@pytest.mark.parametrize(
    ("content", "remedy", "options", "last"),
    [
        ("a,b\n1,5%\n", *AS_TEXT, "5%"),
        ("a,b\n1,$5\n2,€6\n", *AS_TEXT, "€6"),
        ("a,b\n1,24-01-31\n2,24-02-15\n", *AS_TEXT, "24-02-15"),
        (HUGE, *AS_TEXT, "0.5"),
        (HUGE, "dtypes={'b': 'float64'}", {"dtypes": {"b": "float64"}}, 0.5),
        ("a,b\n1,01/02/2024\n", "dayfirst=True", {"dayfirst": True}, datetime(2024, 2, 1)),
        ("a;b\n1;1.234\n", "decimal=','", {"decimal": ","}, 1234),
        ("a,b\n1,2\n3,4\n5,x\n", "na_values=['x']", {"na_values": ["x"]}, None),
        ("a,b\n1,2\n3,4\n5,6,7\n", "skiprows=[3]", {"skiprows": [3]}, 4),
        ('a,b\n1,x\n2,"cut', "quotechar=''", {"quotechar": ""}, '"cut'),
        ('a,b\n1,"x" y\n', "quotechar=''", {"quotechar": ""}, '"x" y'),
        ("a,a\n1,2\n", "names=[", {"names": ["a", "b"]}, 2),
        ('{"a": 1}|b\nx|2\n', "sep=", {"sep": "|"}, 2),
        ("a,b\n1,Привет\n".encode("cp1251"), "encoding=", {"encoding": "cp1251"}, "Привет"),
        ("a,b\n1,Zoë\n".encode("cp1252"), "'cp1252'", {"encoding": "cp1252"}, "Zoë"),
    ],
)
def test_each_remedy_gives_the_value(read, content, remedy, options, last):
    with refused(remedy):
        read(content)
    assert read(content, **options)["b"][-1] == last


def test_files_with_and_without_a_header_read_with_names(tmp_path):
    paths = [saved(tmp_path, "a,b\n1,2\n", "one"), saved(tmp_path, "3,4\n", "two")]
    with pytest.raises(InputError, match=r"two none.\nPass names="):
        csv_source(paths)
    assert values(csv_source(paths, names=["a", "b"])) == {"a": [1, 3], "b": [2, 4]}


def test_the_remedies_work(read):
    text = "a,b\n,kg\nx,1\nTotal,1\n\n"
    assert read(text, skiprows=[1], skipfooter=1) == {"a": ["x"], "b": [1]}
    assert read(text, skiprows=[1], dtypes={"a": str})["a"] == ["x", "Total"]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,x\n2,y\n", {}, {"column_0": [1, 2], "column_1": ["x", "y"]}),
        ("p,x\n", {"names": ["a", "b"]}, {"a": ["p"], "b": ["x"]}),
        ("p,q\n1,2\n", {"names": ["a", "b"]}, {"a": [1], "b": [2]}),
        ("x,y\na,b\n1,2\n", {"header": 1}, {"a": [1], "b": [2]}),
        ("price\n1,5\n2,25\n", {}, {"price": [1.5, 2.25]}),
        ("city\nNew York\nSan Jose\n", {}, {"city": ["New York", "San Jose"]}),
        ("a  b\n 1   2.5\n", {}, {"a": [1], "b": [2.5]}),
        ("a;b\n1.234;0,5\n", {}, {"a": [1234], "b": [0.5]}),
        ("a,b\n1,2,\n", {}, {"a": [1], "b": [2]}),
    ],
)
def test_layouts(read, text, options, expected):
    assert read(text, **options) == expected


@pytest.mark.parametrize(
    ("text", "header", "names"),
    [
        ("country,2020,2021\nUS,1.5,2.5\nFR,3.5,4.5", True, "country 2020 2021"),
        ("country,2020\nUS,15\nFR,35", True, "country 2020"),
        ("GDP\ncountry,2010,2020\nUS,1,2\nFR,3,4", 1, "country 2010 2020"),
        ("name,,\nann,x,y\nbo,z,w", 0, "name column_1 column_2"),
        ("Staff,\nname,city\nann,x\nbo,z", 1, "name city"),
        ("Sales report,,\nGenerated,today,\nshop,city,amt\nx,y,1\nz,w,2", 2, "shop city amt"),
    ],
)
def test_a_doubtful_header_raises_with_a_remedy_that_works(read, text, header, names):
    with pytest.raises(InputError, match=f"header={header} "):
        read(text)
    found = read(text, header=header)
    assert list(found) == names.split()
    assert {len(column) for column in found.values()} == {2}


def test_columns_of_years_are_data(read):
    assert read("ann,1990,1995\nbo,1980,2001")["column_1"] == [1990, 1980]


@pytest.mark.parametrize("sep", ["\t", ","])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\n\n"])
def test_stray_quotes_swallow_no_rows_in_silence(read, sep, end):
    text = 'id,t\n1,"Hi there\n2,ok\n3,bye"\n'.replace(",", sep).replace("\n", end)
    with refused("quotechar=''"):
        read(text)
    assert read(text, quotechar="")["t"] == ['"Hi there', "ok", 'bye"']
    assert read(text, quotechar='"')["id"] == [1]


def test_real_quoted_line_breaks_read(read):
    assert read('id,t\n1,"a\nb, c\nd"\n2,e')["t"] == ["a\nb, c\nd", "e"]
    assert read('t\n"a\nb"\nc')["t"] == ["a\nb", "c"]


@pytest.mark.parametrize("missing", [-999, -999.0, "-999"])
@pytest.mark.parametrize("cell", ["-999", "-999.0", "-999.00", "-999,0", "-9.99e2"])
def test_na_values_match_numbers_by_value(read, missing, cell):
    assert read(f"id\tx\n1\t{cell}\n2\t5\n", na_values=[missing])["x"] == [None, 5]


def test_limits(read):
    with pytest.raises(InputError, match=r"line 2 .*16 MiB"):
        read(b"a\n" + b"x" * (17 << 20))
    with pytest.raises(InputError, match="limit is 50,000"):
        read("a," * 60_000)


def test_a_bad_column_fails_only_if_asked_for_and_dtypes_mend_it(tmp_path):
    source = csv_source(saved(tmp_path, "a,b\n1,2\n3,4\n5,x\n"))
    assert values(source, ["a"]) == {"a": [1, 3, 5]}
    assert source.with_options(ReadOptions({}, has_nulls=True)) is source
    copy = pickle.loads(pickle.dumps(source.with_options(ReadOptions({"b": "string"}))))
    assert values(copy)["b"] == ["2", "4", "x"]
    assert list(source.problems) == ["b"]


def test_a_late_decimal_and_quoted_line_breaks_in_a_big_file(tmp_path):
    count = 500_000
    text = "n,t\n" + "".join(f'{n},"a\nb"\n' for n in range(count)) + "0.5,c\n"
    source = csv_source(saved(tmp_path, text))
    assert values(source) == {"n": [*range(count), 0.5], "t": ["a\nb"] * count + ["c"]}
    assert len(source.piece_rows) > 4
    assert len(pickle.dumps(source)) < 5000
    location, _ = next(source.read(1, ["n"], 7, 100))
    assert location.rows[0] == source.piece_rows[0] + 7


@settings(max_examples=20)
@given(
    st.lists(st.tuples(*[st.text('a,"\n\r é', min_size=1).map("x{}".format)] * 2), min_size=1),
    st.integers(16, 64),
)
def test_any_text_survives_any_block_size(tmp_path, rows, size):
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("a", "b"), *rows])
    path, dtypes = saved(tmp_path, buffer.getvalue()), {"a": str, "b": str}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decompression, "BLOCK_BYTES", size)
        found = values(csv_source(path, sep=",", header=True, quotechar='"', dtypes=dtypes))
    assert list(zip(found["a"], found["b"], strict=True)) == rows


def test_remote_hive_folders_with_swapped_columns():
    system = fsspec.filesystem("memory")
    system.pipe({"/csvs/k=1/p.csv": b"a,b\n1,x\n", "/csvs/k=2/p.csv": b"b;a\ny;2,5\n"})
    source = csv_source("/csvs", filesystem=system)
    assert values(source) == {"a": [1, 2.5], "b": ["x", "y"], "k": [1, 2]}
    system.pipe("/csvs/k=1/p.csv", b"a,b\n2,x\n")
    before, after = source.fingerprint(), csv_source("/csvs", filesystem=system).fingerprint()
    assert [key for key in before if before[key] != after[key]] == ["k=1/p.csv"]
    with pytest.raises(InputError, match="has changed"):
        values(pickle.loads(pickle.dumps(source)))


def test_short_dates_that_seem_to_have_the_year_first_raise(tmp_path):
    path = saved(tmp_path, "d,n\n24-01-31,1\n24-02-15,2\n")
    with pytest.raises(InputError, match=r"'24-01-31' at line 2 .* the year first"):
        values(csv_source(path))
    assert [day.year for day in values(csv_source(path, dayfirst=True))["d"]] == [2031, 2015]
    usual = saved(tmp_path, "d,n\n31-01-24,1\n15-02-25,2\n")
    assert [day.year for day in values(csv_source(usual))["d"]] == [2024, 2025]


@pytest.mark.parametrize("gap", ["", "NA", "?", "none given"])
def test_a_first_row_with_a_gap_is_not_taken_for_the_header(tmp_path, gap):
    path = saved(tmp_path, f"ann,{gap},x\nbo,3,y\ncy,4,z\n")
    with pytest.raises(InputError, match="header=True or header=False"):
        csv_source(path, na_values=["none given"])
    beside_a_number = saved(tmp_path, f"ann,{gap},1\nbo,3,2\n")
    assert values(csv_source(beside_a_number, na_values=[gap]))["column_1"] == [None, 3]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ip\n192.168.100.200\n10.0.0.1\n", {"ip": ["192.168.100.200", "10.0.0.1"]}),
        ("n;m\n1.000.000.000;1\n", {"n": [10**9], "m": [1]}),
        ("# x y\n1.5 2\n3 4\n", {"column_0": [1.5, 3], "column_1": [2, 4]}),
        ('"a" "b"\n5 "x y"\n6 "z"\n', {"a": [5, 6], "b": ["x y", "z"]}),
    ],
)
def test_addresses_and_tables_from_numpy_and_r(tmp_path, text, expected):
    assert values(csv_source(saved(tmp_path, text))) == expected


def test_csv_spectrum(public_data):
    paths = sorted((public_data / "csv-spectrum" / "csvs").iterdir())
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_bytes())
        found = values(csv_source(path, dtypes=dict.fromkeys(expected[0], "string")))
        assert found == pa.Table.from_pylist(expected).to_pydict()


@pytest.mark.parametrize(
    ("name", "rows", "column", "first"),
    [
        ("movielens-small/ratings.csv", 100_836, "rating", 4.0),
        ("movielens-small/movies.csv", 9_742, "title", "Toy Story (1995)"),
        ("movietweetings/ratings.dat", 100_000, "column_1", "1074638"),
        ("goodbooks/books.csv", 10_000, "isbn", "439023483"),
    ],
)
@pytest.mark.filterwarnings("ignore:column 'isbn")
def test_public_files(public_data, name, rows, column, first):
    found = values(csv_source(public_data / name))[column]
    assert (len(found), found[0]) == (rows, first)
