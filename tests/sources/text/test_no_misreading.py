"""Text that could be misread without a word gives the right rows, or an error."""

import ast
import re
import tarfile

import pandas as pd
import pytest

import inputfns as ifn
from inputfns.shards import read_csv
from tests.helpers import refused

pytestmark = pytest.mark.filterwarnings("error::inputfns.InputWarning")


def as_input(paths, **options):
    batches = list(ifn.csv_input_fn(paths, **options).as_numpy_iterator())
    return {name: [value for each in batches for value in each[name]] for name in batches[0]}


def as_shards(paths, **options):
    return pd.concat(read_csv(paths, **options).collect()).to_dict("list")


both = pytest.mark.parametrize("read", [as_input, as_shards])


def folder_of(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


def advised(caught, option):
    value = re.search(option + r"=(\{.*?\}|\[.*?\])", caught.value.remedy)[1]
    return {option: ast.literal_eval(value)}


@both
@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Łódź", "cp1250"),
        ("北京", "gbk"),
        ("서울", "euc_kr"),
        ("çay", "mac_roman"),
        ("é", "cp1252"),
    ],
)
def test_no_encoding_is_guessed(tmp_path, read, word, encoding):
    (path := tmp_path / "t.csv").write_text(f"n,city\n1,a\n2,{word}\n", encoding)
    with refused("encoding=") as caught:
        read(path)
    assert "line 3 " in caught.value.problem and caught.value.path == str(path)
    assert read(path, encoding=encoding)["city"] == ["a", word]


@both
def test_text_in_quotes_stays_as_written(tmp_path, read):
    folder = folder_of(tmp_path, t='n,word\n1," the"\n2,"the "\n3," "\n4, bare \n')
    assert read(folder)["word"] == [" the", "the ", " ", "bare"]


@both
@pytest.mark.parametrize("text", ["<html><h1>503</h1></html>", "Service Unavailable\n"])
def test_a_failed_download_among_the_days_is_refused(tmp_path, read, text):
    with refused("again, or delete it") as caught:
        read(folder_of(tmp_path, a="n,m\n1,2\n", b=text))
    assert caught.value.path == str(tmp_path / "b.csv")


@both
@pytest.mark.parametrize("line", ["3", "kg,kg"])
def test_the_remedy_for_one_files_line_leaves_the_other_files_whole(tmp_path, read, line):
    folder = folder_of(tmp_path, a="n,m\n1,2\n3,4\n5,6\n", b=f"n,m\n7,8\n{line}\n9,9\n")
    with refused("skiprows={") as caught:
        read(folder)
    assert read(folder, **advised(caught, "skiprows"))["n"] == [1, 3, 5, 7, 9]


@both
def test_the_remedy_for_one_files_total_leaves_the_other_files_whole(tmp_path, read):
    folder = folder_of(tmp_path, a="k,n\na,1\nb,2\n", b="k,n\nc,3\nd,4\nTotal,7\n")
    with refused("skipfooter={") as caught:
        read(folder)
    assert read(folder, **advised(caught, "skipfooter"))["n"] == [1, 2, 3, 4]
    with refused("b.csv"):
        read(folder, skipfooter={"bb.csv": 1})


def test_three_header_rows_need_one_remedy(tmp_path):
    days = "".join(f"2024-01-0{day},{day}.5,{day}00\n" for day in range(1, 7))
    folder = folder_of(tmp_path, t=f"Price,Close,Volume\nTicker,AAPL,AAPL\nDate,,\n{days}")
    with refused("skiprows=[1, 2]"):
        as_input(folder)
    assert len(as_input(folder, skiprows=[1, 2])["Close"]) == 6


def test_files_that_put_the_day_in_different_places_are_refused(tmp_path):
    folder_of(tmp_path, a="day\n02/03/2024\n13/01/2024\n", b="day\n02/03/2024\n01/13/2024\n")
    with refused("dayfirst") as caught:
        as_input(tmp_path)
    assert "a.csv" in caught.value.problem and "b.csv" in caught.value.problem


def test_other_formats_are_refused_by_name(tmp_path):
    (path := tmp_path / "t.txt").write_text("+1 1:0.7 3:-1\n-1 2:0.1\n")
    with pytest.raises(ifn.InputError, match="LibSVM"):
        as_input(path)
    with tarfile.open(tmp_path / "t.csv.tar.gz", "w:gz") as archive:
        archive.add(path, "t.csv")
    with pytest.raises(ifn.InputError, match="a tar archive"):
        as_input(tmp_path / "t.csv.tar.gz")


def test_ids_of_wals_stay_apart_in_a_file_of_any_suffix(tmp_path):
    (path := tmp_path / "t.inter").write_text("u:token\ti:token\n1\t1.1\n1\t1.10\n2\t1.100\n")
    data = ifn.wals_input_fn(path, row="u:token", col="i:token")
    assert list(data.row_ids) == [1, 2]
    assert list(data.col_ids) == ["1.1", "1.10", "1.100"]


@both
def test_the_remedy_for_one_files_encoding_garbles_no_other(tmp_path, read):
    (tmp_path / "a.csv").write_text("n,word\n1,café\n", "cp1252")
    (tmp_path / "b.csv").write_text("n,word\n2,Žluť\n", "utf-8")
    with refused("encoding={") as caught:
        read(tmp_path)
    assert read(tmp_path, **advised(caught, "encoding"))["word"] == ["café", "Žluť"]


def test_a_key_names_one_file(tmp_path, monkeypatch):
    (tmp_path / "more").mkdir()
    folder_of(tmp_path, x="k,n\na,1\nb,2\nTotal,3\n")
    folder_of(tmp_path / "more", x="k,n\nc,4\nd,5\n")
    with refused("Name one of"):
        as_input(tmp_path, skipfooter={"x.csv": 1})
    monkeypatch.chdir(tmp_path)
    assert as_input(".", skipfooter={"x.csv": 1})["n"] == [4, 5, 1, 2]
