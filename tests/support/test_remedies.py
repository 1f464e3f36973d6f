"""Scratch space or a stored record is refused, and each case then does what the message says."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn
from inputfns.estimator.distributed.record import RecordWriter
from tests.estimator.cluster_support import ROWS, model_fn, rows
from tests.estimator.models import line_data, line_model
from tests.helpers import open_scratch, write
from tests.wals.plain import ratings, read

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::inputfns.InputWarning")]


@pytest.fixture
def start_with(monkeypatch):
    """Set TMPDIR as a new program would find it: `tempfile` reads it only once."""

    def start(folder):
        monkeypatch.setenv("TMPDIR", str(folder))
        monkeypatch.setattr("tempfile.tempdir", None)

    return start


def spilled():
    """Without a cluster, an input keeps the rows of shards in scratch space."""
    return ifn.shards_input_fn(ifn.shards.Shards.from_pandas(pd.DataFrame({"a": [1, 2]}), 1))


def test_a_missing_tmpdir_is_made(tmp_path, start_with):
    start_with(folder := tmp_path / "scratch")
    with pytest.warns(UserWarning, match="Make that folder before the program starts"):
        spilled()
    folder.mkdir()
    start_with(folder)
    fn = spilled()
    assert open_scratch(folder)
    assert fn.head()["a"].tolist() == [1, 2]


def test_tmpdir_is_pointed_at_a_folder_that_can_be_written(tmp_path, monkeypatch, start_with):
    path = write(tmp_path / "t.parquet", {"a": np.arange(200_000)})

    def order():
        fn = ifn.parquet_input_fn(path, batch_size=5000, shuffle=True, memory_budget=1 << 16)
        return np.concatenate([batch["a"] for batch in fn.as_numpy_iterator()])

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ifn.InputError, match="point TMPDIR at a larger disk"):
        spilled()
    with pytest.warns(UserWarning, match="Point TMPDIR at a disk with room"):
        expected = order()
    start_with(tmp_path)
    assert spilled().head()["a"].tolist() == [1, 2]
    np.testing.assert_array_equal(order(), expected)


def test_a_larger_memory_budget_spares_wals_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ifn.InputError, match="or raise memory_budget"):
        read(ratings(), memory_budget=1)
    assert read(ratings(), memory_budget=1 << 20).shape == (30, 40)


def test_values_are_counted_with_more_memory_or_another_tmpdir(tmp_path, monkeypatch, start_with):
    def counted(memory_budget):
        fn = ifn.numpy_input_fn({"id": ids}, shuffle=False, memory_budget=memory_budget)
        return ifn.vocabularies(fn, ["id"])["id"].values

    ids = np.arange(200_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(ifn.InputError, match=r"(?s)vocabulary .* disk, or raise memory_budget"):
        counted(1 << 20)
    np.testing.assert_array_equal(counted(1 << 28), ids)
    start_with(tmp_path)
    np.testing.assert_array_equal(counted(1 << 20), ids)


def vocabulary(folder):
    ifn.Vocabulary(["a"], hash_buckets=5).save(folder / "words")
    return lambda: ifn.Vocabulary.load(folder / "words").values.tolist(), ["a"]


def shards(folder):
    ifn.shards.Shards.from_pandas(pd.DataFrame({"a": [1, 2]}), 1).to_parquet(folder / "shards")
    return lambda: ifn.parquet_input_fn(folder / "shards").head()["a"].tolist(), [1, 2]


def wals_checkpoint(folder):
    def fit():
        model = ifn.WALSMatrixFactorization(30, 40, 2, model_dir=folder, biases=True)
        return model.fit(read(ratings()), steps=1).get_variable_value("global_step")

    return fit, fit() + 1


def resume_record(folder):
    estimator = ifn.Estimator(model_fn, folder).train(rows(), steps=2)
    return lambda: estimator.train(rows()).get_variable_value("seen").tolist(), [1] * ROWS


def cluster_record(folder):
    trained = resume_record(folder)
    with RecordWriter(ifn.RunConfig(folder)) as writer:
        writer.record_steps(tf.train.latest_checkpoint(folder), [2])
    return trained


def best_export(folder):
    estimator = ifn.Estimator(line_model(), folder).train(line_data(1))
    receiver = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})

    def is_exported(loss):
        exporter, checkpoint = ifn.BestExporter("best", receiver), estimator.latest_checkpoint()
        return bool(exporter.export(estimator, f"{folder}/best", checkpoint, {"loss": loss}, False))

    is_exported(2.0)
    return lambda: [is_exported(3.0), is_exported(1.0)], [False, True]


# Each function stores a record, and returns a call that reads it and the result to expect.
VERSIONS = {
    vocabulary: ["vocabulary._VERSION"],
    shards: ["shards.saving.VERSION", "sources.parquet.saved_shards.VERSION"],
    wals_checkpoint: ["wals.training.checkpoint._VERSION"],
    resume_record: ["tensors.resume._FORMAT"],
    cluster_record: ["estimator.distributed.record._FORMAT"],
    best_export: ["estimator.export.exporters._RECORD_VERSION"],
}


@pytest.mark.parametrize("store", VERSIONS)
def test_what_a_newer_release_stored_is_kept_for_an_upgrade_to_read(tmp_path, monkeypatch, store):
    """The newer release is this one, with a higher version of the format."""

    def upgrade():
        for name in VERSIONS[store]:
            monkeypatch.setattr(f"inputfns.{name}", 99)

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    upgrade()
    use, expected = store(tmp_path)
    monkeypatch.undo()
    stored = files()
    with pytest.raises(ifn.InputError, match=r"newer inputfns\.\nUpgrade to read it"):
        use()
    assert files() == stored
    upgrade()
    assert use() == expected
