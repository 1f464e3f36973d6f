import datetime
import decimal
import json
import os

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.wals.serving import served_graph
from tests.helpers import run_python
from tests.wals.plain import fit, ratings, read


def served(folder):
    loaded = tf.saved_model.load(os.fsdecode(folder))

    def ask(ids, dtype=tf.string):
        outputs = loaded.signatures["serving_default"](row_ids=tf.constant(ids, dtype))
        return {name: value.numpy() for name, value in outputs.items()}

    return ask


@pytest.mark.parametrize("k", [3, 100])
def test_the_export_answers_as_recommend(k, tmp_path, monkeypatch):
    monkeypatch.setattr(served_graph, "_SCORES", 90)
    model, seen = fit(read(ratings())), read(ratings(25, 50, seed=1))
    with tf.Graph().as_default():
        folder = model.export_saved_model(tmp_path, k, seen)
    ask, users = served(folder), ["u0007", "u0029", "u0000", "u0007", "u0012"]
    got, expected = ask(users), model.recommend(users, k, seen)
    real = np.arange(min(k, 40)) < got["counts"][:, None]
    assert list(got["col_ids"][real]) == list(expected["col_id"])
    np.testing.assert_allclose(got["scores"][real], expected["score"], atol=1e-5)
    assert (got["col_ids"][~real] == -1).all() and np.isneginf(got["scores"][~real]).all()
    assert ask([])["col_ids"].shape == (0, min(k, 40))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "dtype", "forms"),
    [
        ([-4, 2**53 + 1, 2**53 + 2], tf.int64, None),
        ([0.1, 0.2, 0.3], tf.float64, None),
        ([b"\x00", b"\xff\x00", b"c"], tf.string, None),
        (["é", "", "c"], tf.string, ["é".encode(), b"", b"c"]),
        ([1, 2**63, 3], tf.string, [b"1", b"9223372036854775808", b"3"]),
        (
            [datetime.date(2020, 1, n) for n in (1, 2, 3)],
            tf.string,
            [b"2020-01-0%d" % n for n in (1, 2, 3)],
        ),
        ([decimal.Decimal(f"{n}.50") for n in "123"], tf.string, [b"1.50", b"2.50", b"3.50"]),
    ],
)
def test_each_kind_of_id(ids, dtype, forms, tmp_path):
    first, second, unknown = forms or ids
    data = read(pd.DataFrame({"user": ids[:2], "item": ids[:2], "stars": 1}))
    ask = served(fit(data).export_saved_model(tmp_path, 1, data))
    assert ask([second, first], dtype)["col_ids"].tolist() == [[first], [second]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="unknown row id"):
        ask([first, unknown], dtype)


def test_exports_are_new_folders_and_hold_their_data_in_variables(tmp_path):
    table = ratings(3000, 40)
    model = fit(data := read(table), 64)
    folders = [os.fsdecode(model.export_saved_model(tmp_path, exclude=data)) for _ in range(2)]
    assert sorted(map(str, tmp_path.iterdir())) == folders
    graph = (tmp_path / folders[0] / "saved_model.pb").read_bytes()
    assert len(graph) < model.get_row_factors()[0].nbytes / 2 and b"u2999" not in graph


@pytest.mark.slow
def test_a_process_without_inputfns_serves_a_loaded_model(tmp_path):
    fit(data := read(ratings()), model_dir=tmp_path / "model")
    model = ifn.WALSMatrixFactorization.load(tmp_path / "model")
    code = """
        import sys
        sys.modules["inputfns"] = None
        import tensorflow as tf
        loaded = tf.saved_model.load(sys.argv[1])
        best = loaded.signatures["serving_default"](row_ids=tf.constant(["u0004"]))
        print(best["col_ids"].numpy().tolist())
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1])
            ends = graph.signature_def["serving_default"]
            feed = {ends.inputs["row_ids"].name: ["u0004"]}
            print(session.run(ends.outputs["col_ids"].name, feed).tolist())
    """
    result = run_python(code, os.fsdecode(model.export_saved_model(tmp_path / "out", 5, data)))
    assert result.returncode == 0, result.stderr
    expected = [model.recommend(["u0004"], 5, data)["col_id"].tolist()]
    assert [json.loads(line) for line in result.stdout.splitlines()] == [expected] * 2
