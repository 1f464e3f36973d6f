"""Ctrl-C, dropped iterators and exit, in real processes. A stall there never ends by itself."""

import signal
import sys
import threading

import numpy as np
import pytest

import inputfns as ifn
from tests.helpers import ROOT, batches, run_python
from tests.tensors.troubled import KINDS

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the program looks in /proc")


def run(scenario, folder):
    """Return the process, and what it wrote to stderr after its imports."""
    program = "import runpy; runpy.run_module('tests.tensors.endings', run_name='__main__')"
    done = run_python(program, scenario, folder, PYTHONPATH=str(ROOT), TMPDIR=str(folder))
    return done, done.stderr.partition("begin\n")[2]


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["eager", "keras", "estimator"])
def test_ctrl_c_ends_a_stall_and_leaves_nothing(tmp_path, scenario):
    done, said = run(scenario, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[: len(KINDS)] == KINDS
    assert "Traceback" not in said


@on_linux
@pytest.mark.slow
def test_an_uncaught_ctrl_c_exits_with_one_traceback_whatever_is_running(tmp_path):
    done, said = run("leaving", tmp_path)
    assert done.returncode == -signal.SIGINT, done.stderr
    assert said.count("Traceback") == 1
    assert said.endswith("\nKeyboardInterrupt\n")
    assert not list(tmp_path.glob("inputfns*"))


@pytest.mark.slow
def test_signal_settings_are_borrowed_only_when_free_and_are_given_back():
    done = run_python("""
        import gc, signal, socket
        import numpy as np
        import inputfns as ifn

        signal.signal(signal.SIGINT, signal.default_int_handler)
        fn = ifn.numpy_input_fn(np.arange(3), shuffle=False)
        list(fn())
        gc.collect()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        mine, _ = socket.socketpair()
        mine.setblocking(False)
        assert signal.set_wakeup_fd(mine.fileno()) == -1
        signal.signal(signal.SIGINT, print)
        dataset = fn()
        assert signal.getsignal(signal.SIGINT) is print
        assert signal.set_wakeup_fd(-1) == mine.fileno()
    """)
    assert done.returncode == 0, done.stderr


def test_a_reader_left_in_a_call_is_not_entered_again_and_its_batch_is_kept():
    numbers, over = iter(range(6)), threading.Event()

    def reader():
        if (number := next(numbers)) == 1:
            over.wait()
        return np.array([number])

    fn = ifn.reader_input_fn(reader, prefetch=2)
    iterator = iter(fn())
    next(iterator)
    del iterator
    threading.Timer(0.4, lambda: (left.extend(numbers), over.set())).start()
    left = []
    assert batches(fn()) == [[1]]
    assert left == [2, 3, 4, 5]
