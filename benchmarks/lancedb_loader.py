"""Prints LanceDB's millions of shuffled rows a second. It runs in an environment of its own.

    python lancedb_loader.py FILE BATCH_SIZE ROWS

The file is first converted to Lance, which is not timed. The batches stay Arrow, not tensors.
"""

import os
import sys
import tempfile
import time

os.environ["LANCEDB_PERM_BUILDER_MEMORY_LIMIT"] = "2000000000"

import lancedb
import pyarrow.parquet as pq
from lancedb.permutation import Permutation, permutation_builder

MOST_SECONDS = 20

with tempfile.TemporaryDirectory() as folder:
    table = lancedb.connect(folder).create_table("rows", pq.read_table(sys.argv[1]))
    start, rows = time.perf_counter(), 0
    order = permutation_builder(table).shuffle(seed=0, clump_size=1024).execute()
    batches = Permutation.from_tables(table, order).with_format("arrow")
    for batch in batches.iter(batch_size=int(sys.argv[2])):
        rows += len(batch)
        if time.perf_counter() - start > MOST_SECONDS:
            break
    print(rows / (time.perf_counter() - start) / 1e6)
