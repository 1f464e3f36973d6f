"""Separators, quotes and headers as people write them: no row goes without a word."""

import csv
import io
import re
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.shards import read_csv, read_json
from inputfns.storage import decompression
from tests.sources.text.reading import saved, values

pytestmark = pytest.mark.filterwarnings("error::inputfns.InputWarning")


def as_input(path, **options):
    columns = values(ifn.csv_input_fn(path, **options)._pipeline.inputs[0].feed.source)
    return [list(row) for row in zip(*columns.values(), strict=True)]


def as_shards(path, **options):
    frame = pd.concat(read_csv(path, **options).collect()).astype(object)
    return frame.where(frame.notna(), None).to_numpy().tolist()


@pytest.fixture(params=[as_input, as_shards])
def read(request, tmp_path):
    return lambda text, **options: request.param(saved(tmp_path, text), **options)


CARS = '21.5  4\t"blue van"\n18.0  6\t"red ""car"""\n'


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("7 36.5\n2 ?\n2 38.1\n", {"na_values": "?"}, [[7, 36.5], [2, None], [2, 38.1]]),
        ("7  ann\n12 bo\n", {}, [[7, "ann"], [12, "bo"]]),
        ('1  "a, b"  3\n2  "c, d"  4\n', {}, [[1, "a, b", 3], [2, "c, d", 4]]),
        (CARS, {}, [[21.5, 4, "blue van"], [18, 6, 'red "car"']]),
        (CARS, {"sep": r"\s+"}, [[21.5, 4, "blue van"], [18, 6, 'red "car"']]),
        ('i t\n1 "a  b\n c"\n2 d\n', {"sep": r"\s+"}, [[1, "a  b\n c"], [2, "d"]]),
        ('i,t\n1,"a 7\\" screen, new"\n2,C:\\x\n', {}, [[1, 'a 7" screen, new'], [2, "C:\\x"]]),
        ('i,t\n1,"a 7\\", new"\n', {}, [[1, 'a 7", new']]),
        ("i,t\n1,a\\,b\n", {"escapechar": "\\"}, [[1, "a,b"]]),
        ("t,x\na,$-\nb,$(5.00)\n", {}, [["a", 0], ["b", -5]]),
        ('i,t\n1,"C:\\"\n', {}, [[1, "C:\\"]]),
        ('"x","y"\n"a",1,2\n"b",3,4\n', {}, [["a", 1, 2], ["b", 3, 4]]),
        ("i,id\n1,40112e31\n2,07300152\n", {}, [[1, "40112e31"], [2, "07300152"]]),
        ("i,x\n1,1e5\n2,123e2\n3,0.5\n", {}, [[1, 1e5], [2, 12300], [3, 0.5]]),
    ],
)
def test_what_reads(read, text, options, expected):
    assert read(text, **options) == expected


@pytest.mark.parametrize(
    ("text", "advice", "options", "count"),
    [
        (
            "good\tCame early\nbad\tLate\ngood\tFine\ngood\tQuick\n",
            "header=False",
            {"header": False},
            4,
        ),
        ("good\tCame early\nbad\tLate\n", "header=False", {"header": False}, 2),
        ("label\ttext\nbad\tLate\n", "header=True", {"header": True}, 1),
        (
            "'low','yes','3'\n'high','no','1'\n'low','no','2'\n",
            'quotechar="\'"',
            {"quotechar": "'"},
            3,
        ),
        ("id,name,n\n1,Lee\\, A,5\n2,Xi\\, B,6\n", "escapechar=", {"escapechar": "\\"}, 2),
        ("  x   y\n1 100 200\n2 300 400\n", r"sep=r'\s+'", {"sep": r"\s+"}, 2),
        ("ann,$(5.00)\nbo,$3.00\n", "header=False", {"header": False}, 2),
        ("x,y\n1,2\n,\n3,4\n", "empty_rows='skip'", {"empty_rows": "skip"}, 2),
        ("x\ty\n1\t2\n\t\n3\t4\n", "empty_rows='keep'", {"empty_rows": "keep"}, 3),
        ("|note\n1,a\n2,b\n3,c\n", "skiprows=[0]", {"skiprows": [0]}, 3),
        ('i,t\n0,"one\ntwo, ""0"""\n1,b\n', "quotechar='\"'", {"quotechar": '"'}, 2),
    ],
)
def test_what_gets_a_message_whose_advice_works(read, text, advice, options, count):
    with pytest.raises((ifn.InputError, UserWarning), match=re.escape(advice)):
        read(text)
    assert len(read(text, **options)) == count


def test_a_cell_whose_lines_look_like_rows_needs_quotechar(read):
    text = 'i,t\n0,"one\ntwo, ""0"""\n1,b\n'
    with pytest.raises(ifn.InputError, match="joins lines"):
        read(text)
    assert read(text, quotechar='"') == [[0, 'one\ntwo, "0"'], [1, "b"]]


def test_rows_of_empty_cells_among_the_data_need_a_choice(read, monkeypatch):
    monkeypatch.setattr(decompression, "BLOCK_BYTES", 8)
    text = "x,y\n,\n1.5,1.0\n\n,\n , \n3.0,2.0\n"
    with pytest.raises(ifn.InputError, match=r"data has 3 rows .* from line 2 "):
        read(text + ",\n,\n")
    assert read(text, empty_rows="skip") == [[1.5, 1], [3, 2]]
    nothing = [None, None]
    assert read(text, empty_rows="keep") == [nothing, [1.5, 1], nothing, nothing, [3, 2]]
    assert read("x,y\n1.5,1.0\nNA,NA\n3.0,2.0\n") == [[1.5, 1], [None, None], [3, 2]]
    assert read("x y\n1 2\n7 7\n3 4\n", sep=" ", skiprows=[2]) == [[1, 2], [3, 4]]


def test_the_missing_text_of_r_needs_a_choice(tmp_path):
    path = saved(tmp_path, '"x","code","s"\n1,"US","a"\n\nNA,"NA",NA\n3,"FR","b"\n')
    with pytest.raises(ifn.InputError, match=r"'s' is 'NA' at line 4 .*\n.*na_values=\['NA'\]"):
        as_input(path)
    assert as_input(path, dtypes={"s": "string"})[1] == [None, "NA", "NA"]
    assert as_input(path, na_values=["NA"])[1] == as_shards(path)[1] == [None, None, None]


@pytest.mark.parametrize(
    "text", ['n,c,t\n1,KR,"Korea, Rep."\n2,NA,Namibia\n', '"n","c"\n1,KR\n2,NA\n']
)
def test_the_code_of_namibia_is_text(tmp_path, text):
    assert as_input(saved(tmp_path, text))[1][1] == "NA"


def test_naming_a_column_confirms_the_header(tmp_path):
    path = saved(tmp_path, "label,text\nbad,Late\n")
    assert ifn.csv_input_fn(path, label="label").num_rows == 1
    assert len(read_csv(path, usecols=["text"])) == 1


@pytest.mark.parametrize("place", [100, 300, 120_000])
@pytest.mark.parametrize(
    ("sep", "cell", "value"), [("\t", '"Big" Tom', '"Big" Tom'), (",", '"7\\" x"', '7" x')]
)
def test_a_guess_about_quotes_holds_wherever_the_odd_cell_stands(read, place, sep, cell, value):
    cells = [*["ann"] * place, cell, "bo"]
    found = read(f"id{sep}name\n" + "".join(f"{n}{sep}{each}\n" for n, each in enumerate(cells)))
    assert found[place - 1 :] == [[place - 1, "ann"], [place, value], [place + 1, "bo"]]
    assert len(found) == place + 2


@pytest.mark.parametrize(
    ("text", "empty"), [("a,c,b\n1,NA,2\n3,NA,4\n", "c"), (",a,,b,\n,1,,2,\n,3,,4,\n", "column_2")]
)
def test_columns_without_values_are_nulls(tmp_path, text, empty):
    path = saved(tmp_path, text)
    assert as_input(path, nulls={empty: 0}) == as_shards(path) == [[1, None, 2], [3, None, 4]]


def test_a_header_without_rows_is_named(tmp_path):
    path = saved(tmp_path, "a,b\n", "empty.csv")
    with pytest.raises(
        ifn.InputError, match=r"(?s)empty\.csv has a header and no rows.*header=False"
    ):
        ifn.csv_input_fn(path)
    assert as_input(path, header=False) == [["a", "b"]]


def test_json_shards_can_leave_out_a_column_that_has_no_type(tmp_path):
    path = saved(tmp_path, '{"id":1,"tags":[[0,3,"x"]]}')
    with pytest.raises(ifn.InputError, match=r"usecols=\[\.\.\.\]"):
        read_json(path).collect()
    assert read_json(path, usecols=["id"]).collect()[0].to_dict("list") == {"id": [1]}


WORDS = st.from_regex(r"[b-d][a-e]{1,3}", fullmatch=True)
PHRASES = st.lists(WORDS, min_size=1, max_size=3).flatmap(
    lambda words: st.sampled_from([" ", ", ", '"', "\n", "; ", "\\", "|"]).map(
        lambda s: s.join(words)
    )
)
NUMBERS = [st.integers(-99, 999), st.integers(-999, 999).map(lambda each: each / 4 + 0.125)]


@st.composite
def written_tables(draw):
    """Return a table's rows, its text, and the arguments that say how it was written."""
    writer = draw(st.sampled_from(["csv", "pandas", "aligned"]))
    texts = [WORDS] if writer == "aligned" else [WORDS, PHRASES]
    kinds = draw(st.lists(st.sampled_from([*NUMBERS, *texts]), min_size=1, max_size=4))
    kinds += [NUMBERS[0]] * (kinds == [PHRASES])  # A lone "a; b" is as well two columns.
    table = draw(st.lists(st.tuples(*kinds).map(list), min_size=2, max_size=6))
    names, header = [f"name_{place}" for place in range(len(kinds))], draw(st.booleans())
    sep = r"\s+" if writer == "aligned" else draw(st.sampled_from(",\t;"))
    frame, text = pd.DataFrame(table, columns=names), io.StringIO()
    if writer == "csv":
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]))
        csv.writer(text, delimiter=sep, quoting=quoting).writerows([names] * header + table)
    elif writer == "pandas":
        frame.to_csv(text, sep=sep, header=header, index=False)
    else:
        frame.to_string(text, header=header, index=False)
    return table, text.getvalue(), {"header": header, "sep": sep, "decimal": ".", "quotechar": '"'}


@pytest.mark.slow
@settings(max_examples=150)
@given(written_tables())
def test_a_table_comes_back_whole_or_a_message_names_the_deciding_argument(written):
    table, text, truth = written
    with tempfile.TemporaryDirectory() as folder:
        path, options = saved(Path(folder), text), {}
        while True:
            try:
                assert as_input(path, **options) == table
                break
            except (ifn.InputError, UserWarning) as message:
                named = {key for key in truth if f"{key}=" in str(message)} - options.keys()
                assert named, message
                options |= {key: truth[key] for key in named}
        assert as_input(path, **truth) == table
