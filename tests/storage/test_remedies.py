"""Each case names files in a way that is refused, and then follows the error's remedy."""

import zipfile
from pathlib import Path

import fsspec
import pandas as pd
import pytest

import inputfns as ifn
from inputfns.shards import read_csv
from tests.helpers import refused
from tests.storage.test_remote import server, uri  # noqa: F401

pytestmark = pytest.mark.slow

TEXT = "a\n1\n2\n"
FRAME = pd.DataFrame({"a": [1, 2]})
CSV = ifn.csv_input_fn


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The same table as t.csv, as hidden/_t.csv and as memory://remedies/t.csv."""
    monkeypatch.chdir(tmp_path)
    Path("hidden").mkdir()
    for name in ("t.csv", "hidden/_t.csv"):
        Path(name).write_text(TEXT)
    memory = fsspec.filesystem("memory")
    memory.pipe("/remedies/t.csv", TEXT.encode())
    yield
    memory.rm("/remedies", recursive=True)


def values(fn):
    return [value for batch in fn.as_numpy_iterator() for value in batch["a"].tolist()]


def shards(path, **options):
    return ifn.shards_input_fn(read_csv(path, **options))


def archive(*names):
    with zipfile.ZipFile("t.zip", "w") as packed:
        for name in names:
            packed.writestr(name, TEXT)
    return "t.zip"


def unpacked(path):
    with zipfile.ZipFile(path) as packed:
        packed.extractall("unpacked")
    return "unpacked"


CASES = {
    "use pandas_input_fn": (lambda: CSV(FRAME), lambda: ifn.pandas_input_fn(FRAME, shuffle=False)),
    "Check the path": (lambda: CSV("T.tsv"), lambda: CSV("t.csv")),
    "'.' or '_' are left out": (lambda: CSV("hidden"), lambda: CSV("hidden/_t.csv")),
    "at least one file or folder": (lambda: CSV([]), lambda: CSV(["t.csv"])),
    "Unpack it": (
        lambda: CSV(archive("t.csv", "README")),
        lambda: CSV(unpacked(archive("t.csv", "README"))),
    ),
    "Save it as CSV": (lambda: CSV(archive("[Content_Types].xml")), lambda: CSV("t.csv")),
    "Leave it out": (
        lambda: shards("t.csv", storage_options={"anon": True}),
        lambda: shards("t.csv"),
    ),
    "Check it and storage_options": (
        lambda: shards("memroy://remedies/t.csv", storage_options={"use_listings_cache": False}),
        lambda: shards("memory://remedies/t.csv", storage_options={"use_listings_cache": False}),
    ),
    "Pass filesystem=": (
        lambda: CSV("unheard://remedies/t.csv"),
        lambda: CSV("unheard://remedies/t.csv", filesystem=Unheard()),
    ),
}


class Unheard(fsspec.get_filesystem_class("memory")):
    """A store whose scheme neither Arrow nor fsspec can look up."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unheard://"))


@pytest.mark.parametrize("remedy", CASES)
def test_the_remedy_gives_the_rows(remedy):
    mistaken, mended = CASES[remedy]
    with refused(remedy):
        values(mistaken())
    assert values(mended()) == [1, 2]


def test_num_epochs_repeats_a_file():
    with refused("num_epochs repeats data"):
        CSV(["t.csv", "t.csv"])
    assert values(CSV("t.csv", num_epochs=2)) == [1, 2, 1, 2]


def test_a_link_is_mended():
    (link := Path("link.csv")).symlink_to("gone.csv")
    with refused("Mend the link"):
        CSV("l*.csv")
    link.unlink()
    link.symlink_to("t.csv")
    assert values(CSV("l*.csv")) == [1, 2]


def test_shards_are_made_again_once_the_file_is_complete():
    early = read_csv("t.csv")
    Path("t.csv").write_text(TEXT + "3\n")
    with refused("the shards again once the file is complete"):
        early.collect()
    assert values(shards("t.csv")) == [1, 2, 3]


def test_a_login_is_given_in_the_uri_or_in_the_file_system(server):  # noqa: F811
    with_login = uri(server, "data/my sales")
    with refused("Pass only one of them"):
        ifn.parquet_input_fn(with_login, filesystem=server.arrow)
    assert ifn.parquet_input_fn(with_login).num_rows == 8
    assert ifn.parquet_input_fn("s3://data/my sales", filesystem=server.arrow).num_rows == 8
