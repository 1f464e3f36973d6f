import datetime
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from inputfns.command_line import main
from tests.helpers import run_python

FRAME = pd.DataFrame(
    {
        "n": pd.array([1, None, 3], "Int64"),
        "day": [datetime.date(2024, 5, 31), None, datetime.date(2024, 6, 2)],
        "word": ["a", "null", None],
    }
)
WRITERS = {
    "parquet": FRAME.to_parquet,
    "feather": FRAME.to_feather,
    "csv.gz": lambda path: FRAME.to_csv(path, index=False),
    "jsonl": lambda path: FRAME.astype({"day": "string"}).to_json(
        path, orient="records", lines=True
    ),
}


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_command_on_each_format(run, tmp_path, suffix):
    for name in "ab":
        WRITERS[suffix](tmp_path / f"{name}.{suffix}")
    rows = [line.split() for line in run("head", tmp_path, "-n", 2).splitlines()]
    assert rows == [["n", "day", "word"], ["1", "2024-05-31", "a"], ["null", "null", '"null"']]
    described = run("describe", tmp_path)
    assert "6 rows in 2 files" in described and "n: int64" in described and "nulls" in described
    assert run("check", tmp_path) == "All is well in 2 files.\n"
    assert "decoding" in run("profile", tmp_path)


def test_tfrecords(run, tmp_path):
    example = tf.train.Example()
    example.features.feature["words"].bytes_list.value.extend([b"a", b"\xff"])
    for name in "ab":
        with tf.io.TFRecordWriter(str(tmp_path / f"{name}.tfrecord")) as writer:
            for _ in range(3):
                writer.write(example.SerializeToString())
    assert "[a, 1 bytes]" in run("head", tmp_path)
    (path := tmp_path / "b.tfrecord").write_bytes(path.read_bytes()[:-3])
    assert "b.tfrecord" in run("check", tmp_path, status=1)


def test_check_lists_every_damaged_file(run, tmp_path):
    for name in "abcd":
        pd.DataFrame({"x": np.arange(5000)}).to_parquet(tmp_path / f"{name}.parquet")
    whole = (tmp_path / "a.parquet").read_bytes()
    (tmp_path / "b.parquet").write_bytes(whole[:-20])
    (tmp_path / "d.parquet").write_bytes(whole[:4] + b"\xff" * 200 + whole[204:])
    named = [line.partition(": ")[0] for line in run("check", tmp_path, status=1).splitlines()]
    assert named == [str(tmp_path / f"{name}.parquet") for name in "bd"]


def test_check_lists_lines_and_files_that_do_not_fit_together(run, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,2\n" * 30 + "3\n" + "4,5\n" * 30 + "6,7,8\n")
    found = run("check", tmp_path / "a.csv", status=1)
    assert "line 32" in found and "line 63" in found
    for name, values in ("a", [1]), ("b", [[1]]):
        pa.parquet.write_table(pa.table({"x": values}), tmp_path / f"{name}.parquet")
    assert "'x'" in run("check", tmp_path / "*.parquet", status=1)


def test_options_and_mistakes(run, tmp_path):
    (path := tmp_path / "t.csv").write_bytes("n,city,gap\n1,Köln,\n".encode("cp1252"))
    assert "encoding" in run("head", path, status=1)
    assert "Köln" in run("head", path, "--option", "encoding=cp1252")
    assert "gap: null" in run("describe", path, "--option", "encoding=cp1252")
    assert "Did you mean 'sep'" in run("head", path, "--option", "seps=;", status=1)
    assert "absent" in run("head", tmp_path / "absent", status=1)


def test_the_module_runs_without_tensorflow(tmp_path):
    FRAME.to_parquet(path := tmp_path / "t.parquet")
    done = run_python(f"""
        import contextlib, runpy, sys
        for words in ["--help"], *([c, {str(path)!r}] for c in ("head", "describe", "check",
        "profile")):
            sys.argv[1:] = words
            try:
                runpy.run_module("inputfns", run_name="__main__")
            except SystemExit as end:
                assert not end.code
        print("tensorflow" in sys.modules)
    """)
    assert done.stdout.endswith("False\n"), done.stderr


@pytest.mark.parametrize(("data", "document"), [("a.csv", "notes.txt"), ("a.csv.gz", "meta.json")])
def test_check_leaves_out_the_documents_that_a_factory_leaves_out(tmp_path, data, document):
    pd.DataFrame({"x": [1]}).to_csv(tmp_path / data, index=False)
    (tmp_path / document).write_text("{}")
    assert main(["check", str(tmp_path)]) == 0


def test_the_remedies_for_one_of_several_files_work_as_options(run, tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n3,4\n5,6\n")
    (tmp_path / "2.csv").write_text("a,b\n1,2\n3")
    [remedy] = re.findall(r"skiprows=\{.*?\}", run("check", tmp_path, status=1))
    for option in remedy, "skip_errors=1":
        assert "4 rows in 2 files" in run("describe", tmp_path, "--option", option)
    assert "-n" in run("head", tmp_path, "-n", -1, status=1)


def test_dates_and_short_floats_are_shown_as_written(run, tmp_path):
    FRAME.assign(price=np.float32(2.99)).to_parquet(tmp_path / "t.parquet")
    assert "from 2024-05-31 to 2024-06-02" in run("describe", tmp_path)
    assert run("head", tmp_path).endswith(" 2.99\n")


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    FRAME.to_parquet(path := tmp_path / "t.parquet")
    command = [sys.executable, "-m", "inputfns", "head", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
