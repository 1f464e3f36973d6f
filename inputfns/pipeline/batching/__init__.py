"""Turns an order and a store into blocks of batches.

In this package a "window" is a shuffle window, and a "step" is a training step. Every counted
source goes the same way, shuffled or not:

1. `lanes.py` asks the order which slices of which pieces make each lane's next window.
2. `loader.py` copies those rows into a `Window` of `window.py`: from the store where it holds them,
   and otherwise from the source, through `decoder.py`. `pieces.py` decides which pieces the store
   is to keep, and `chunks.py` how they lie there.
3. `row_queue.py` cuts the windows' rows into whole steps, and the pass's pool of threads gathers
   several steps at a time into a block.

The order never depends on what the store holds, or on how long anything takes.

`dictionaries.py` lets coded text from different pieces share a window. `row_size.py` estimates the
size of a row, and `tuning.py` fits the decoding into memory. A generator has no windows, and
`generator_pool.py` shuffles it.
"""
