"""Turns an order and a store into blocks of batches.

Every counted source goes the same way, shuffled or not:

1. `lanes.py` asks the order which slices of which pieces make each lane's next window.
2. `loader.py` copies those rows into a `Window`: from the store where it holds them, and otherwise
   from the source. `pieces.py` decides which pieces the store is to keep.
3. `row_queue.py` cuts the windows' rows into runs of steps, and the pass's pool of threads gathers
   each run into a block.

The order never depends on what the store holds, or on how long anything takes.
"""
