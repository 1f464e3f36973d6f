"""What every warning and error carries, and what follows an error."""

import pickle
import re
import threading

import numpy as np
import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.support import user_warnings
from tests.all_sources import SOURCES
from tests.helpers import ROOT, refused

FILE_SOURCES = ["parquet", "csv", "json", "feather", "orc", "tfrecord", "tfrecord_gzip"]


def test_a_warning_has_our_category_and_points_at_the_users_line(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\nc,d\n")
    with pytest.warns(ifn.InputWarning, match="header") as caught:
        ifn.csv_input_fn(path)
    assert caught[0].filename == __file__


def test_a_warning_on_a_background_thread_points_at_the_latest_call():
    thread = threading.Thread(target=user_warnings.warn, args=["late"])
    with pytest.warns(ifn.InputWarning, match="late") as caught:
        list(ifn.numpy_input_fn(np.ones(1), shuffle=False).as_numpy_iterator())
        thread.start()
        thread.join()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", FILE_SOURCES)
def test_an_error_about_a_file_has_its_path(tmp_path, name):
    fn = SOURCES[name]([[pa.table({"id": [1, 2], "w": [1, -1]})]], tmp_path)
    [path] = (each for each in tmp_path.rglob("*") if each.is_file())
    with refused("Skip such rows") as caught:
        list(fn.replace(weight="w").as_numpy_iterator())
    assert pickle.loads(pickle.dumps(caught.value)).path == str(path)
    path.write_bytes(b"\xff" * 50)
    kind = {"feather": "arrow", "orc": "arrow"}.get(name, name.partition("_")[0])
    with pytest.raises(ifn.InputError) as caught:
        getattr(ifn, f"{kind}_input_fn")(path)
    assert caught.value.path == str(path)


def test_an_error_about_data_in_memory_has_no_path():
    with refused("Skip such rows") as caught:
        list(ifn.arrow_input_fn(pa.table({"x": [1], "w": [-1]}), weight="w").as_numpy_iterator())
    assert caught.value.path is None


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_numpy_batches_do_not_seem_to_end_after_a_failure(error):
    def batches():
        yield from [np.ones(2)] * 3
        raise error

    made = batches()
    iterator = ifn.reader_input_fn(lambda: next(made)).as_numpy_iterator()
    with pytest.raises(error):
        list(iterator)
    for _ in range(2):
        with refused("Call as_numpy_iterator() again"):
            next(iterator)


def test_nothing_says_to_install_the_library_from_a_registry():
    files = [*ROOT.glob("inputfns/**/*.py"), *ROOT.glob("docs/**/*.md"), ROOT / "README.md"]
    said = re.compile(r"install\W+inputfns|inputfns\[", re.IGNORECASE)
    assert [file for file in files if said.search(file.read_text())] == []
