"""Times HybridBackend's Parquet op, unshuffled, in a session loop. Prints M rows/s.

    python hybridbackend_loader.py FILE BATCH_SIZE ROWS

It needs TensorFlow 1.15 and so Python 3.6, which cannot import the other benchmark modules.
"""

import sys
import time

import hybridbackend.tensorflow as hb
import tensorflow as tf


def epoch(path, batch_size):
    """Return the seconds that it takes, and the number of batches."""
    start, steps = time.perf_counter(), 0
    with tf.Graph().as_default(), tf.Session() as session:
        dataset = hb.data.Dataset.from_parquet(path).batch(batch_size)
        step = tf.group(*tf.data.make_one_shot_iterator(dataset).get_next().values())
        try:
            while True:
                session.run(step)
                steps += 1
        except tf.errors.OutOfRangeError:
            return time.perf_counter() - start, steps


if __name__ == "__main__":
    path, batch_size, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    epoch(path, batch_size)  # Our side runs warm too.
    seconds, steps = epoch(path, batch_size)
    if steps < rows // batch_size:
        sys.exit("HybridBackend gave only " + str(steps) + " batches.")
    print(rows / seconds / 1e6)
