"""The record that a cluster leaves in model_dir, as a later run reads it."""

import json

import pytest

import inputfns as ifn
from tests.estimator.cluster_support import BATCH, model_fn, rows

VERSION_1 = {
    "format": 1,
    "state": "ended",
    "checkpoint": "model.ckpt-3",
    "steps": [1, 2],
    "written": 1.5,
}


def test_a_record_of_version_1_gives_the_step_to_resume_from(tmp_path):
    estimator = ifn.Estimator(model_fn, tmp_path).train(rows(), steps=3)
    (tmp_path / "inputfns-cluster.json").write_text(json.dumps(VERSION_1))
    seen = estimator.train(rows(), steps=2).get_variable_value("seen")
    assert seen[seen > 0].tolist().count(2) == 2 * BATCH  # The slower trainer took one step.


def test_a_record_that_cannot_be_read_is_refused_until_it_is_deleted(tmp_path):
    record, estimator = tmp_path / "inputfns-cluster.json", ifn.Estimator(model_fn, tmp_path)
    for content, message in [
        (json.dumps(VERSION_1 | {"format": 2}).encode(), "newer inputfns.\nUpgrade"),
        (json.dumps(VERSION_1 | {"steps": ["one"]}).encode(), "damaged.\n.*delete it"),
        (b'{"format": 1}', "damaged"),
        (b"\xff", "damaged"),
    ]:
        record.write_bytes(content)
        with pytest.raises(ifn.InputError, match=message):
            estimator.train(rows(), steps=1)
    record.unlink()
    assert estimator.train(rows(), steps=1).last_run.steps == 1
