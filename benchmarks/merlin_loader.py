"""Times Merlin's loader, shuffled, in its own loop. Prints M rows/s.

python merlin_loader.py FILE BATCH_SIZE ROWS
"""

import sys
import time

import merlin.io
from merlin.dataloader.tensorflow import Loader


def main() -> None:
    path, batch_size, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    start = time.perf_counter()
    loader = Loader(merlin.io.Dataset(path, engine="parquet", cpu=True), batch_size, shuffle=True)
    steps = sum(1 for _ in loader)
    seconds = time.perf_counter() - start
    if steps < rows // batch_size:
        sys.exit(f"Merlin gave only {steps} batches.")
    print(rows / seconds / 1e6)


if __name__ == "__main__":
    main()
