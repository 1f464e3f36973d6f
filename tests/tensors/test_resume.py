import functools
import json
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import ids, quiet_env, run_python, write

v1 = tf.compat.v1
HERE = Path(__file__).parent
RECORD = "inputfns-resume.json"

pytestmark = pytest.mark.filterwarnings("error::inputfns.InputWarning")


@pytest.fixture(params=["inputfns", "tf.estimator"])
def api_name(request):
    if request.param == "tf.estimator" and not hasattr(tf, "estimator"):
        pytest.skip("needs tf.estimator")
    return request.param


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "data" / "a.parquet", {"id": np.arange(70)}, 20)
    write(tmp_path / "data" / "b.parquet", {"id": np.arange(70, 100)}, 20)
    return tmp_path / "data"


def read(paths, **options):
    defaults = {"batch_size": 10, "shuffle": True, "resume": True}
    return ifn.parquet_input_fn(paths, **defaults | options)


class Trainer:
    """An Estimator whose calls return the batches that they saw."""

    def __init__(self, model_dir, api_name="inputfns"):
        api = ifn if api_name == "inputfns" else tf.estimator

        def model_fn(features, mode):
            note = tf.numpy_function(self._note, [features["id"]], tf.float32, stateful=True)
            loss = tf.reshape(note, [])
            with tf.control_dependencies([loss]):
                return api.EstimatorSpec(mode, None, loss, v1.train.get_global_step().assign_add(1))

        self._estimator = api.Estimator(model_fn, str(model_dir))

    def _note(self, batch):
        self._seen.append(batch.tolist())
        return np.float32(0)

    def fit(self, fn, steps=None):
        self._seen = []
        self._estimator.train(fn, steps=steps)
        return self._seen

    def evaluate(self, fn):
        self._seen = []
        self._estimator.evaluate(fn)
        return self._seen


@pytest.fixture
def trainer(tmp_path, api_name):
    return Trainer(tmp_path / "run", api_name)


@pytest.fixture
def resumed(tmp_path):
    """Return what an input gives when an Estimator's checkpoint is at some step."""

    def at_step(step, fn, **config):
        with tf.Graph().as_default(), v1.Session() as session:
            session.run(v1.train.create_global_step().assign(step))
            v1.train.Saver().save(session, str(tmp_path / "run" / "model.ckpt"), step)
        config = types.SimpleNamespace(model_dir=tmp_path / "run", **config)
        return ids(fn(mode="train", config=config))

    return at_step


@pytest.mark.parametrize("then", [500, 1 << 20])
@pytest.mark.parametrize("now", [200, 1 << 20])
def test_a_run_goes_on_in_its_recorded_order_under_another_budget(resumed, data, then, now):
    whole = resumed(0, read(data, memory_budget=then))
    assert resumed(4, read(data, memory_budget=now)) == whole[4:]
    assert resumed(6, read(data, memory_budget=now)) == whole[6:]


@pytest.mark.parametrize("mixing", [[5], [0, 1], [5, 2, 3], ["5", 1]])
def test_a_record_that_names_no_order_is_damaged(resumed, data, tmp_path, mixing):
    resumed(0, read(data))
    path = tmp_path / "run" / RECORD
    path.write_text(path.read_text().replace('"mixing": []', f'"mixing": {json.dumps(mixing)}'))
    with pytest.raises(ifn.InputError, match="is damaged"):
        resumed(4, read(data))


@pytest.mark.parametrize("count", [100, 100_000])
def test_a_file_whose_rows_were_reordered_under_the_same_footer(resumed, tmp_path, count):
    path, plain = tmp_path / "t.parquet", {"compression": None, "use_dictionary": False}
    write(path, {"id": np.arange(count)}, **plain)
    whole = resumed(0, read(path, batch_size=count // 5))
    write(path, {"id": np.arange(count)[::-1]}, **plain)
    with pytest.raises(ifn.InputError, match=r"has changed in 't\.parquet'"):
        resumed(2, read(path, batch_size=count // 5))
    write(path, {"id": np.arange(count)}, **plain)
    assert resumed(2, read(path, batch_size=count // 5)) == whole[2:]


@pytest.mark.slow
def test_five_short_fits_see_all_rows_and_evaluation_between_sees_all_too(trainer, data):
    fn, seen = read(data), []
    whole = ids(fn.replace(resume=False)())
    for _ in range(5):
        seen += trainer.fit(fn, steps=2)
        assert trainer.evaluate(fn) == whole
    assert seen == whole
    assert sorted(np.ravel(seen)) == list(range(100))


def test_two_fits_without_resume_see_different_rows(trainer, data):
    fn = read(data, resume=False)
    first, second = (set(np.ravel(trainer.fit(fn, steps=2))) for _ in range(2))
    assert len(first & second) < 10


def test_a_finished_input_says_so_and_goes_on_with_more_epochs(trainer, data):
    assert len(trainer.fit(read(data))) == 10
    with pytest.warns(UserWarning, match="nothing left to train on.* step 10.*raise num_epochs"):
        assert trainer.fit(read(data)) == []
    assert (
        trainer.fit(read(data, num_epochs=2)) == ids(read(data, num_epochs=2, resume=False)())[10:]
    )


def test_resuming_after_the_files_changed_names_them(trainer, data):
    trainer.fit(read(data), steps=2)
    write(data / "a.parquet", {"id": np.arange(70) + 500}, 20)
    (data / "b.parquet").unlink()
    write(data / "c.parquet", {"id": np.arange(30)})
    message = "step 2.*new: 'c.parquet'.*gone: 'b.parquet'.*changed: 'a.parquet'"
    with pytest.raises(ifn.InputError, match=message):
        trainer.fit(read(data))


def test_a_wrapper_of_two_inputs_resumes_both(trainer, data):
    one, other = read(data), read(data / "a.parquet", seed=1)

    def wrapper(mode, config):
        both = tf.data.Dataset.zip(tuple(fn(mode=mode, config=config) for fn in (one, other)))
        return both.map(lambda a, b: {"id": 100 * a["id"] + b["id"]})

    a, b = (np.array(ids(fn.replace(resume=False)())[:7]) for fn in (one, other))
    assert trainer.fit(wrapper, steps=3) + trainer.fit(wrapper) == (100 * a + b).tolist()


def test_a_wrapper_that_hands_on_too_little_is_told(trainer, data):
    fn = read(data)
    with pytest.raises(ifn.InputError, match="lambda mode, config"):
        trainer.fit(lambda: fn())
    with pytest.raises(ifn.InputError, match="no mode"):
        trainer.fit(lambda config: fn(config=config), steps=1)


def test_arrays_and_generators_resume_too(tmp_path, api_name):
    def examples():
        yield from ({"id": i} for i in range(20))

    options = {"batch_size": 6, "num_epochs": 2, "shuffle": True, "resume": True}
    arrays = ifn.numpy_input_fn({"id": np.arange(20)}, **options)
    for name, fn in (("a", arrays), ("b", ifn.generator_input_fn(examples, **options))):
        trainer = Trainer(tmp_path / name, api_name)
        assert trainer.fit(fn, steps=4) + trainer.fit(fn) == ids(fn.replace(resume=False)())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        ({}, {"seed": 1}, "seed was 0 and is now 1"),
        ({}, {"batch_size": 20}, "the global batch was 10 and is now 20"),
        ({}, {"shuffle": False}, "shuffle was True and is now False"),
        ({}, {"shard": (0, 2), "batch_size": 5}, r"lanes .* was 1 and is now 2"),
        ({"filters": [("id", "<", 50)]}, {"filters": [("id", ">=", 50)]}, "keep other rows"),
        ({"filters": [("id", "!=", 1)]}, {"filters": [("id", "!=", 2)]}, "keep other rows"),
        ({"remainder": "carry", "batch_size": 40}, {"num_epochs": 2}, "short last batch"),
    ],
)
def test_a_change_of_order_is_named_and_can_be_undone(resumed, data, first, change, message):
    fn = read(data, **first)
    whole = resumed(0, fn)
    with pytest.raises(ifn.InputError, match=message):
        resumed(3, fn.replace(**change))
    assert resumed(2, fn) == whole[2:]
    assert resumed(0, fn.replace(**change))  # nothing has been trained yet


def test_files_may_move_and_be_renamed_but_not_change_places(resumed, data, tmp_path):
    whole = resumed(0, read(data))
    moved = data.rename(tmp_path / "moved")
    assert resumed(3, read(moved)) == whole[3:]
    (moved / "b.parquet").rename(moved / "c.parquet")
    assert resumed(4, read(moved)) == whole[4:]
    with pytest.raises(ifn.InputError, match="another order"):
        resumed(5, read([moved / "c.parquet", moved / "a.parquet"]))


def test_lanes_let_the_worker_count_change(resumed, data):
    fn = read(data, lanes=2)
    whole = resumed(0, fn)
    halves = [resumed(3, fn.replace(shard=(index, 2), batch_size=5)) for index in range(2)]
    assert [sorted(a + b) for a, b in zip(*halves, strict=True)] == list(map(sorted, whole[3:]))


def test_steps_taken_without_resume_are_pointed_out_once(resumed, data):
    fn = read(data)
    with pytest.warns(UserWarning, match="no record of the steps after 0"):
        resumed(2, fn)
    resumed(3, fn.replace(resume=False))
    with pytest.warns(UserWarning, match="no record of the steps after 3"):
        resumed(5, fn)
    assert len(resumed(6, fn)) == 4


def test_format_1_keeps_opening_and_resumes_into_the_same_rows(resumed, tmp_path):
    (tmp_path / "ids.csv").write_bytes(b"id\n" + b"".join(b"%d\n" % i for i in range(12)))
    (tmp_path / "run").mkdir()
    shutil.copy(HERE / "resume-format-1.json", tmp_path / "run" / RECORD)
    fn = ifn.csv_input_fn(tmp_path / "ids.csv", batch_size=4, shuffle=True, seed=7, resume=True)
    with pytest.raises(ifn.InputError, match="seed was 7 and is now 8"):
        resumed(1, fn.replace(seed=8))
    assert resumed(1, fn) == [[1, 11, 0, 6], [8, 7, 4, 10]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "inp', "damaged"),
        ('{"format": 1, "inputs": [{"data": {}}]}', "damaged"),
        ('{"format": 3}', "newer inputfns"),
    ],
)
def test_an_unreadable_record_is_refused_and_left_alone(resumed, data, tmp_path, text, message):
    resumed(0, read(data))
    (tmp_path / "run" / RECORD).write_text(text)
    with pytest.raises(ifn.InputError, match=message):
        resumed(1, read(data))
    assert len(resumed(1, read(data, resume=False))) == 10
    assert (tmp_path / "run" / RECORD).read_text() == text


def test_a_chief_and_worker_0_get_different_rows(data, tmp_path, monkeypatch):
    cluster, seen = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}, []
    for job in cluster:
        config = types.SimpleNamespace(
            cluster_spec=tf.train.ClusterSpec(cluster), task_type=job, task_id=0, model_dir=tmp_path
        )
        if hasattr(tf, "estimator"):
            task = {"type": job, "index": 0}
            monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
            config = tf.estimator.RunConfig(str(tmp_path))
        seen.append(ids(read(data)(mode="train", config=config)))
        assert len(ids(read(data)(mode="eval", config=config))) == 10
    assert sorted(np.ravel(seen)) == list(range(100))


@pytest.mark.parametrize("shard", [True, False])
def test_with_parameter_servers_each_trainer_took_its_share_of_steps(resumed, data, shard):
    cluster = {job: ["127.0.0.1:1"] for job in ("chief", "worker", "ps")}
    config = {"cluster_spec": cluster, "task_type": "worker", "task_id": 0}
    whole = resumed(0, read(data, shard=shard), **config)
    assert resumed(6, read(data, shard=shard), **config) == whole[3:]


@pytest.mark.slow
def test_a_trainer_killed_at_random_ends_with_the_same_weights(tmp_path, api_name):
    random = np.random.default_rng(0)
    for name, count in (("a", 7000), ("b", 2950)):
        x, y = random.standard_normal((2, count))
        write(tmp_path / "data" / f"{name}.parquet", {"x": x, "y": y}, 500)
    script, arguments = HERE / "programs" / "trainer.py", (api_name, tmp_path / "data")

    def finish(folder):
        done = run_python(script, *arguments, tmp_path / folder)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    # Every other kill is aimed at a step that writes a checkpoint.
    for step in random.integers(1, 9, 4) * 7 + [6, 66, 125, 180]:
        command = [sys.executable, script, *arguments, tmp_path / "killed"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=quiet_env()) as process:
            next(line for line in process.stdout if int(line) >= step)
            time.sleep(random.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    killed, alone = finish("killed"), finish("alone")
    assert killed[-1] == alone[-1]
    assert alone[-1].startswith("300 ")
    assert 1 < len(killed) < len(alone) / 2


def test_the_run_that_finds_no_batch_is_not_counted_as_a_step(data, tmp_path):
    def model_fn(features, mode):
        increment = v1.train.get_global_step().assign_add(1)  # does not wait for the batch
        return ifn.EstimatorSpec(mode, None, tf.reduce_sum(features["id"]), increment)

    estimator = ifn.Estimator(model_fn, tmp_path / "run").train(read(data))
    assert estimator.get_variable_value("global_step") == 10


def test_an_added_file_joins_at_the_next_epoch_on_all_shards(resumed, data, tmp_path):
    def shards(step):
        fn = read(data, num_epochs=2, batch_size=5)
        return [resumed(step, fn.replace(shard=(index, 2))) for index in range(2)]

    before = shards(0)
    write(data / "0 first.parquet", {"id": np.arange(100, 120)})
    after = shards(3)
    assert [shard[:7] for shard in after] == [shard[3:10] for shard in before]
    assert sorted(np.ravel([shard[7:] for shard in after])) == list(range(120))
    assert shards(14) == [shard[11:] for shard in after]


def test_new_files_wait_for_the_furthest_trainer(resumed, data):
    cluster = {job: ["127.0.0.1:1"] for job in ("chief", "worker", "ps")}
    fn = functools.partial(read, data, num_epochs=3, batch_size=5)
    chief = {"cluster_spec": cluster, "task_type": "chief", "task_id": 0}
    resumed(0, fn(), **chief)
    write(data / "c.parquet", {"id": np.arange(100, 120)})
    found = resumed(19, fn(), trainer_step=8, trainer_steps=(8, 11), **chief)
    assert len(found) == 12 + 12
    assert np.max(found[:12]) < 100 <= np.max(found[12:])


def test_a_record_of_version_1_takes_in_a_new_file(resumed, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "ids.csv").write_bytes(b"id\n" + b"".join(b"%d\n" % i for i in range(12)))
    (tmp_path / "data" / "day 2.csv").write_text("id\n12\n13\n14\n15\n")
    (tmp_path / "run").mkdir()
    fn = ifn.csv_input_fn(tmp_path / "data", batch_size=4, shuffle=True, seed=7, resume=True)
    for step, epochs, rest in (1, 2, [[1, 11, 0, 6], [8, 7, 4, 10]]), (3, 1, []):
        shutil.copy(HERE / "resume-format-1.json", tmp_path / "run" / RECORD)
        found = resumed(step, fn.replace(num_epochs=epochs))
        assert found[: len(rest)] == rest
        assert sorted(np.ravel(found[len(rest) :])) == list(range(16))
