"""The compiled inner loops. They release the GIL, check nothing and start no threads.

So a caller must pass arrays of the right types and sizes, and cut the work into tasks itself.

- `jit.py`: the decorators that compile and cache.
- `simd.py`: vectors in registers, and raw pointers.
- `dense.py`: aligned arrays, matrix products and Gramians.
- `least_squares.py`: the two solvers of a row's system.
- `top_k.py`: the best columns for a query.
- `sparse.py`: counting sorts, and the merging of duplicates.
- `lookup.py`, `texts.py`: hash tables of numeric ids and of text ids.
"""
