"""Examples a second from slow Python in worker processes, beside no workers and beside Grain.

The clock starts at the first batch, so a loader's start is left out. It is reported on its own.
"""

from __future__ import annotations

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import harness
import numpy as np
from PIL import Image

import inputfns as ifn

BATCH = 32
Loader = Callable[[], Iterable[object]]


class Examples:
    def __init__(self, items: Sequence[object], read: Callable[..., dict[str, object]]) -> None:
        self.items, self.read = items, read

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, object]:
        return self.read(self.items[index])


def compute(index: int) -> dict[str, object]:
    return {"sum": sum(number * number % (index + 7) for number in range(20_000))}


def sleep(index: int) -> dict[str, object]:
    time.sleep(0.005)
    return {"index": index}


def decode(path: Path) -> dict[str, object]:
    with Image.open(path) as image:
        return {"image": np.asarray(image.convert("RGB").resize((224, 224)))}


def photographs(folder: Path, count: int) -> list[Path]:
    """Write smooth pictures with some grain, of ImageNet's usual size and about its bytes."""
    random, paths = np.random.default_rng(0), [folder / f"{i}.jpg" for i in range(count)]
    for path in paths:
        coarse = Image.fromarray(random.integers(0, 200, (24, 32, 3), np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) // 2 + random.integers(0, 48, (375, 500, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(path, quality=90)
    return paths


def ours(examples: Examples, workers: int) -> Iterable[object]:
    fn = ifn.indexed_input_fn(examples, batch_size=BATCH, shuffle=True, workers=workers)
    return fn.as_numpy_iterator()


def mapped(count: int, workers: int) -> Iterable[object]:
    def sums(columns: dict[str, np.ndarray]) -> dict[str, object]:
        return {"sum": np.array([compute(index)["sum"] for index in columns["x"].tolist()])}

    fn = ifn.numpy_input_fn({"x": np.arange(count)}, batch_size=BATCH, shuffle=True)
    return fn.map(sums, workers=workers).as_numpy_iterator()


def grains(examples: Examples, workers: int) -> Iterable[object]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    shuffled = grain.MapDataset.source(examples).shuffle(seed=0)
    batches = shuffled.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=4))


def compare(report: harness.Report, case: str, loaders: dict[str, Loader], count: int) -> None:
    starts: dict[str, list[float]] = {name: [] for name in loaders}

    def rate(name: str) -> float:
        begun = time.perf_counter()
        times = [time.perf_counter() for _ in loaders[name]()]
        starts[name].append(times[0] - begun)
        return (count - BATCH) / (times[-1] - times[0])

    rates = {name: functools.partial(rate, name) for name in loaders}
    report.compare(case, rates, "examples/s", memory=False)
    for name, seconds in starts.items():
        if seconds:
            report.note(case, f"{name}: first batch", statistics.median(seconds), "s")


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, count = harness.Report(args), BATCH * (4 if args.quick else 128)
    for case, workers, load, rows in [
        (
            "Python that computes",
            2,
            functools.partial(ours, Examples(range(count), compute)),
            count,
        ),
        ("A map that computes", 2, functools.partial(mapped, count), count),
        ("Python that waits", 8, functools.partial(ours, Examples(range(count), sleep)), count),
    ]:
        loaders = {
            f"inputfns, {workers} workers": functools.partial(load, workers),
            "no workers": functools.partial(load, 0),
        }
        compare(report, case, loaders, rows)
    with tempfile.TemporaryDirectory() as folder:
        pictures = Examples(photographs(Path(folder), BATCH) * (count // BATCH), decode)
        loaders = {
            "inputfns, 2 workers": functools.partial(ours, pictures, 2),
            "Grain, 2 workers": functools.partial(grains, pictures, 2),
        }
        compare(report, "JPEG to 224x224", loaders, count)


if __name__ == "__main__":
    main()
