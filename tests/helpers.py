"""Small helpers that many tests share."""

import collections
import contextlib
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from inputfns import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.batching.decoder import Decoder
from inputfns.tensors.failures import original_errors

ROOT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def refused(remedy):
    """Expect the block to raise an InputError whose remedy contains this text.

    It yields what `pytest.raises` does, so that a test can check more of the error afterwards.
    """
    with pytest.raises(InputError) as caught:
        yield caught
    assert remedy in caught.value.remedy, f"the remedy is {caught.value.remedy!r}"


def write(path, columns, row_group_size=None, **options):
    """Write one Parquet file and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = columns if isinstance(columns, pa.Table) else pa.table(columns)
    pq.write_table(table, path, row_group_size=row_group_size, **options)
    return path


def serialized(example):
    """Return a dict of values, or of lists of them, as the bytes of a `tf.train.Example`."""
    message = tf.train.Example()
    for key, value in example.items():
        values = value if isinstance(value, list) else [value]
        values = [each.encode() if isinstance(each, str) else each for each in values]
        kind = {bytes: "bytes_list", float: "float_list"}.get(type(next(iter(values), 0)))
        feature = message.features.feature[key]
        getattr(feature, kind or "int64_list").value.extend(values)
    return message.SerializeToString()


def write_examples(path, examples, compression=""):
    """Write one TFRecord file of dicts, or of records as they are, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            writer.write(example if isinstance(example, bytes) else serialized(example))
    return path


def plain(tensor):
    return tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else tensor.numpy().tolist()


def batches(dataset):
    """Return each batch as plain Python values, raising an input's own exception."""
    with original_errors():
        return [tf.nest.map_structure(plain, element) for element in dataset]


def rows(fn):
    """Return a whole pass of an input_fn without labels, as lists by column."""

    def join(parts):
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0]}
        return [value for part in parts for value in part]

    return join(batches(fn()))


def ids(dataset, column="id"):
    return [batch[column] for batch in batches(dataset)]


def pipeline_batches(pipeline, pass_number=0, **run):
    """Return each batch of a feed's first and last columns, without TensorFlow."""
    result = []
    for block in pipeline.blocks(Assignment(**run), pass_number, threading.Event()):
        first, last = (np.split(block.columns[at], block.batches) for at in (0, -1))
        result += zip(first, last, strict=True)
    return result


def our_threads():
    """Return those of this test. An earlier test's input may live on until it is collected."""
    return [
        thread
        for thread in threading.enumerate()
        if thread.name.startswith("inputfns") and not hasattr(thread, "of_an_earlier_test")
    ]


def open_names():
    """Yield what this process has open. Other threads may open and close files meanwhile."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            yield os.readlink(link)


def open_scratch(folder):
    """Return the open files in a folder that have no name."""
    return [
        name for name in open_names() if name.startswith(str(folder)) and name.endswith("(deleted)")
    ]


def scratch_bytes(folder):
    """Return the size of the files in a folder that this process has open."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_size * os.readlink(link).startswith(str(folder))
    return total


def quiet_env(**extra):
    return {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "1", **extra}


def run_python(code, *args, timeout=180, **env):
    """Run code, or a script's path, in a new process."""
    program = [str(code)] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    command = [sys.executable, *program, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=quiet_env(**env)
    )


@contextlib.contextmanager
def counting_decodes():
    """Count how often each (piece, column) is opened for a pass, whatever the source."""
    counts, real = collections.Counter(), Decoder.__init__

    def counting(decoder, source, piece, group, *others):
        counts.update((piece, column) for column in group.columns)
        real(decoder, source, piece, group, *others)

    with mock.patch.object(Decoder, "__init__", counting):
        yield counts
