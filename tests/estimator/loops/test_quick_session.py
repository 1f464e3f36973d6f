"""Hooks see under a QuickSession what they see under TensorFlow's MonitoredSession."""

import collections
import signal
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from inputfns.estimator.loops import repeated_step
from inputfns.estimator.loops.quick_session import QuickSession
from tests.estimator.models import line_data, line_model, v1
from tests.helpers import quiet_env

Pair = collections.namedtuple("Pair", "left right")
WISHES = "nothing empty tensor name op dict other_dict list tuple pair sparse feed trace stop"


class Scripted(v1.train.SessionRunHook):
    def __init__(self, wishes, log):
        self.wishes, self.log = iter(wishes), log

    def begin(self):
        self.log.append("begin")
        self.number, self.fed = v1.get_collection("number")[0], v1.placeholder_with_default(1, [])
        self.double, self.reused = self.number * 2 * self.fed, {}
        self.sparse = tf.sparse.from_dense([self.number])

    def before_run(self, context):
        self.wish = wish = next(self.wishes)
        self.log.append((wish, context.stop_requested, context.original_args.feed_dict))
        if wish == "nothing":
            return None
        self.reused.clear()
        self.reused[wish] = self.double
        both = [self.double, self.number]
        forms = {"empty": None, "name": self.double.name, "op": self.double.op, "list": both}
        forms |= {"dict": self.reused, "other_dict": self.reused, "tuple": tuple(both)}
        forms |= {"pair": Pair(*both), "sparse": self.sparse}
        if wish == "stop":
            context.request_stop()
        return v1.train.SessionRunArgs(
            forms.get(wish, self.double),
            {self.fed: 5} if wish == "feed" else None,
            v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE) if wish == "trace" else None,
        )

    def after_run(self, context, values):
        is_traced = bool(values.run_metadata.step_stats.dev_stats)
        self.log.append((repr(values.results), values.options.trace_level, is_traced))
        self.log.append((context.stop_requested, int(context.session.run(self.fed))))

    def end(self, session):
        self.log.append("end")


def log_of(make_session, scripts):
    log = []
    with tf.Graph().as_default():
        number = v1.data.make_one_shot_iterator(tf.data.Dataset.range(1, 13)).get_next()
        v1.add_to_collection("number", number := tf.cast(number, tf.int32))
        with make_session([Scripted(each, log) for each in scripts]) as session:
            while not session.should_stop():
                log.append(session.run({"number": number}))
    return log


def quick(hooks):
    return QuickSession(hooks, v1.train.Scaffold(), "", v1.ConfigProto(), None)


script = st.lists(st.sampled_from(WISHES.split()), min_size=1, max_size=3).flatmap(
    lambda few: st.lists(st.sampled_from(few), min_size=13, max_size=13)
)


@settings(max_examples=20)
@given(st.lists(script, min_size=1, max_size=2))
def test_hooks_get_the_same_calls_and_values(scripts):
    assert log_of(quick, scripts) == log_of(v1.train.SingularMonitoredSession, scripts)


def test_repeated_steps_do_not_go_through_run(tmp_path):
    with mock.patch.object(v1.Session, "run", autospec=True, side_effect=v1.Session.run) as run:
        estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(300))
        assert estimator.evaluate(line_data(300))["global_step"] == 300
        assert len(list(estimator.predict(line_data(300)))) == 600
    assert 0 < run.call_count < 60


def test_an_error_in_a_repeated_step_has_its_op(tmp_path):
    def model_fn(features, mode):
        loss = tf.debugging.check_numerics(1 / (5 - tf.cast(features, tf.float32)), "no", "mine")
        return ifn.EstimatorSpec(mode, None, loss, v1.train.get_global_step().assign_add(1))

    with pytest.raises(tf.errors.InvalidArgumentError, match="in model_fn") as caught:
        ifn.Estimator(model_fn, tmp_path).train(lambda: tf.data.Dataset.range(9))
    assert caught.value.op.name == "mine"


def test_a_queue_runners_error_is_not_the_end_of_the_data(tmp_path):
    numbers = iter(range(9))

    def input_fn():
        queue = v1.FIFOQueue(1, tf.int64, [[]])
        number = v1.py_func(lambda: np.int64(next(numbers, "bad")), [], tf.int64)
        v1.train.add_queue_runner(v1.train.QueueRunner(queue, [queue.enqueue(number)]))
        return {"x": tf.cast([queue.dequeue()], tf.float32)}, tf.ones(1)

    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        ifn.Estimator(line_model(0.001), tmp_path).train(input_fn)


STALLING = """
import sys, time, threading, numpy as np, inputfns as ifn
from tests.estimator.models import line_model

def examples():
    yield from [{"x": np.float32(1), "y": np.float32(2)}] * 3000
    time.sleep(2)
    print("stalled", flush=True)
    time.sleep(100)

fn = ifn.generator_input_fn(examples, "y", batch_size=1, shuffle=False)
try:
    ifn.Estimator(line_model(), sys.argv[1]).train(fn)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_input_in_a_repeated_step(tmp_path):
    command = [sys.executable, "-c", STALLING, str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=quiet_env()) as process:
        try:
            assert process.stdout.readline() == "stalled\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0] == "interrupted\n"
        finally:
            process.kill()


def test_a_repeated_step_gives_what_run_gives():
    with tf.Graph().as_default(), v1.Session() as session:
        number, text = tf.constant(3), tf.constant("a")
        plain = [{"b": number, "a": (text, [number.op, number])}, tf.ones([2, 1]), [], {}]
        for fetches in plain, [number.name], [tf.sparse.from_dense([1])]:
            step = repeated_step.RepeatedStep(session, fetches)
            assert repr(step()) == repr(session.run(fetches))
