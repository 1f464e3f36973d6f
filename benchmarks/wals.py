"""WALS beside the ALS of `implicit`, irspack and rusket, on power-law click matrices.

All minimise one objective from one start, except that rusket takes no start. With values of 1,
`unobserved_weight=1` and `row_weights=alpha - 1` equal a confidence `alpha`.

A time is a whole fit over its iterations, each a sweep of both sides. Losses come from one function
here. The peers are slow on the large matrix, so there a fit has 3 iterations, and ranking and
dimension 128 are left out, unless you pass --long.
"""

from __future__ import annotations

import os

# These would hold the peer's BLAS to older instructions. They are read when NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As the peer advises: it has threads of its own.

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import rusket
import scipy.sparse
from implicit.cpu.als import AlternatingLeastSquares
from irspack.recommenders.ials import IALSRecommender
from irspack.utils.id_mapping import retrieve_recommend_from_score

import inputfns as ifn

ALPHA = 10.0
REGULARIZATION = 1.0
TASTES = 50
TINY_FIT = """
import inputfns as ifn, scipy.sparse
data = ifn.wals_input_fn(scipy.sparse.random(200, 100, 0.1, "csr", random_state=0))
ifn.WALSMatrixFactorization(200, 100, 64, regularization_coeff=1.0, max_sweeps=2).fit(input_fn=data)
"""


@functools.lru_cache(1)
def clicks(entries: int) -> scipy.sparse.csr_matrix:
    """Return ones at about 50 a row and 200 a column. Half of a row's follow its taste."""
    random = np.random.default_rng(0)
    num_rows, num_cols = entries // 50, max(entries // 200, 4 * TASTES)

    def draw(size: int, power: float) -> np.ndarray:
        odds = (np.arange(size) + 10.0) ** -power
        return np.repeat(np.arange(size), random.multinomial(2 * entries, odds / odds.sum()))

    rows, cols = draw(num_rows, 0.7), random.permutation(draw(num_cols, 0.9))
    liked = np.minimum(cols - cols % TASTES + rows % TASTES, num_cols - 1)
    cols = np.where(random.random(len(rows)) < 0.5, liked, cols)
    cells = random.permutation(pd.unique(rows * num_cols + cols))[:entries]
    rows = random.permutation(num_rows)[cells // num_cols].astype(np.int32)
    cols = random.permutation(num_cols)[cells % num_cols].astype(np.int32)
    ones = np.ones(len(cells), np.float32)
    return scipy.sparse.csr_matrix((ones, (rows, cols)), (num_rows, num_cols))


def loss(matrix: scipy.sparse.csr_matrix, u: np.ndarray, v: np.ndarray) -> float:
    u, v, triples = u.astype(np.float64), v.astype(np.float64), matrix.tocoo()
    total = np.sum((u.T @ u) * (v.T @ v)) + REGULARIZATION * (np.sum(u * u) + np.sum(v * v))
    for start in range(0, matrix.nnz, 4096):
        part = slice(start, start + 4096)
        scores = np.einsum("ij,ij->i", u[triples.row[part]], v[triples.col[part]])
        total += np.sum(ALPHA * (1 - scores) ** 2 - scores**2)
    return float(total)


def product(shape: tuple[int, int], dimension: int, iterations: int, **options):
    return ifn.WALSMatrixFactorization(
        *shape,
        dimension,
        unobserved_weight=1.0,
        regularization_coeff=REGULARIZATION,
        row_weights=ALPHA - 1,
        max_sweeps=2 * iterations,
        **options,
    )


def peer(dimension: int, iterations: int, use_cg: bool = True) -> AlternatingLeastSquares:
    return AlternatingLeastSquares(
        dimension, REGULARIZATION, ALPHA, use_cg=use_cg, iterations=iterations, random_state=0
    )


def unless_weighing(iterations: int) -> int:
    return 1 if harness.weighing.is_set() else iterations


def compare_fits(
    report: harness.Report, entries: int, dimension: int, solver: str, iterations: int
) -> None:
    case = f"wals {solver}, dimension {dimension}, {entries:,} entries"
    if not report.wants(case):
        return
    matrix, random = clicks(entries), np.random.default_rng(1)
    data = ifn.wals_input_fn(matrix)
    u, v = (0.01 * random.random((count, dimension), np.float32) for count in matrix.shape)
    product(matrix.shape, dimension, 1, solver=solver).fit(input_fn=data)  # Loads the kernels.
    factors = {}

    def ours() -> float:
        count = unless_weighing(iterations)
        model = product(matrix.shape, dimension, count, solver=solver, row_init=u, col_init=v)
        seconds = harness.timed(lambda: model.fit(input_fn=data))
        if not harness.weighing.is_set():
            factors["inputfns"] = model.get_row_factors()[0], model.get_col_factors()[0]
        return seconds / iterations

    def theirs() -> float:
        model, times = peer(dimension, unless_weighing(iterations), solver == "cg"), []
        model.user_factors, model.item_factors = u.copy(), v.copy()
        # Its own clock leaves out the transposing, which wals_input_fn has done for us.
        model.fit(matrix, show_progress=False, callback=lambda _, took, __: times.append(took))
        if not harness.weighing.is_set():
            factors["implicit"] = model.user_factors, model.item_factors
        return sum(times) / iterations

    def irspack() -> float:
        model = IALSRecommender(
            matrix * (ALPHA - 1),
            n_components=dimension,
            alpha0=1.0,
            reg=REGULARIZATION,
            nu=0.0,
            loss_type="ORIGINAL",
            solver_type="CG" if solver == "cg" else "CHOLESKY",
            n_threads=os.cpu_count(),
        )
        model.start_learning()
        model.trainer.core_trainer.user, model.trainer.core_trainer.item = u, v
        seconds = sum(harness.timed(model.run_epoch) for _ in range(unless_weighing(iterations)))
        if not harness.weighing.is_set():
            factors["irspack"] = model.get_user_embedding(), model.get_item_embedding()
        return seconds / iterations

    def in_rust() -> float:
        def fit(count: int) -> rusket.ALS:
            options = {"cg_iters": 3, "use_cholesky": solver == "exact"}  # As the other peers.
            return rusket.ALS(dimension, REGULARIZATION, ALPHA - 1, count, **options).fit(matrix)

        models = []
        seconds = harness.timed(lambda: models.append(fit(unless_weighing(iterations))))
        if not harness.weighing.is_set():
            factors["rusket"] = models[0].user_factors, models[0].item_factors
        return (seconds - harness.timed(lambda: fit(0))) / iterations

    contenders = {"inputfns": ours, "implicit": theirs, "irspack": irspack, "rusket": in_rust}
    report.compare(case, contenders, "s an iteration", True)
    for name in list(contenders)[1:]:
        ratio = loss(matrix, *factors["inputfns"]) / loss(matrix, *factors[name])
        report.note(case, f"loss over {name}'s", ratio, "times")


def compare_top_10(report: harness.Report, entries: int) -> None:
    if not report.wants(case := f"wals top 10 for all, dimension 64, {entries:,} entries"):
        return
    matrix = clicks(entries)
    data = ifn.wals_input_fn(matrix)
    model, users = product(matrix.shape, 64, 3).fit(input_fn=data), np.arange(matrix.shape[0])
    (u,), (v,) = model.get_row_factors(), model.get_col_factors()
    first = peer(64, 0)
    first.user_factors, first.item_factors = u, v
    second = IALSRecommender(matrix, n_components=64, n_threads=os.cpu_count())
    second.start_learning()
    second.trainer.core_trainer.user, second.trainer.core_trainer.item = u, v
    third = rusket.ALS(64, REGULARIZATION, ALPHA - 1, 3).fit(matrix)

    def irspack() -> None:
        for start in range(0, len(users), 1024):
            scores = second.get_score_remove_seen_block(start, min(start + 1024, len(users)))
            retrieve_recommend_from_score(scores, [], 10, os.cpu_count())

    jobs = {
        "inputfns": lambda: model.recommend(users, 10, exclude=data),
        "implicit": lambda: first.recommend(users, matrix, 10),
        "irspack": irspack,
        "rusket": lambda: third.batch_recommend(10, format="pandas"),
    }
    timers = {name: functools.partial(harness.timed, job) for name, job in jobs.items()}
    report.compare(case, timers, "s", True)


def compare_numbering(report: harness.Report, few: int) -> None:
    if not report.wants(case := "wals numbering of string ids, each of which comes twice"):
        return

    def timer(count: int) -> Callable[[], float]:
        random = np.random.default_rng(0)
        users = pa.array(random.integers(1 << 60, size=count)).cast(pa.string())
        users = pc.binary_join_element_wise("user", users, "-")
        at = random.permutation(2 * count)
        table = pa.table({"user": users.take(at // 2), "item": at % 1000})
        number = functools.partial(ifn.wals_input_fn, row="user", col="item")
        number(table[:50_000])  # Loads the kernels.
        return lambda: harness.timed(lambda: number(table))

    report.compare(case, {f"{count:,} ids": timer(count) for count in (few, 10 * few)}, "s", True)


def compare_whole_job(report: harness.Report, entries: int) -> None:
    case = f"wals from Parquet to top 10 for all, {entries:,} entries"
    if not report.wants(case):
        return

    def ours() -> None:
        data = ifn.wals_input_fn(path, row="user", col="item")
        model = product(data.shape, 64, unless_weighing(10))
        model.fit(input_fn=data).recommend(data.row_ids, 10, exclude=data)

    def theirs() -> None:
        table = pd.read_parquet(path)
        (rows, users), (cols, items) = pd.factorize(table["user"]), pd.factorize(table["item"])
        matrix = scipy.sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, cols)))
        model = peer(64, unless_weighing(10))
        model.fit(matrix, show_progress=False)
        best, _ = model.recommend(np.arange(len(users)), matrix, 10)
        pd.DataFrame({"user": users.repeat(10), "item": items[best.ravel()]})

    with tempfile.TemporaryDirectory() as folder:
        path, triples = Path(folder, "clicks.parquet"), clicks(entries).tocoo()
        table = pd.DataFrame({"user": triples.row * 7 + 1000, "item": triples.col * 3 + 10})
        table.sample(frac=1, random_state=0).to_parquet(path, index=False)
        ours()  # Loads the kernels.
        jobs = {"inputfns": ours, "pandas and implicit": theirs}
        timers = {name: functools.partial(harness.timed, job) for name, job in jobs.items()}
        report.compare(case, timers, "s", True)


def tiny_fit(env: Mapping[str, str]) -> float:
    command = [sys.executable, "-c", TINY_FIT]
    return harness.timed(lambda: subprocess.run(command, env=env, check=True))


def first_fit(cache: str) -> tuple[float, dict[Path, int]]:
    """Return the seconds of a tiny fit in a new process, and when each cached file was written."""
    seconds = tiny_fit(os.environ | {"NUMBA_CACHE_DIR": cache})
    return seconds, {path: path.stat().st_mtime_ns for path in Path(cache).rglob("*.nbc")}


def measure_start(report: harness.Report) -> None:
    if not report.wants(case := "wals from a new process to the end of a tiny fit"):
        return
    if report.args.quick:  # Compiling every kernel takes too long.
        report.note(case, "the usual cache", tiny_fit(os.environ), "s")
        return
    with tempfile.TemporaryDirectory() as cache:
        (cold, first), (warm, second) = first_fit(cache), first_fit(cache)
    report.note(case, "empty cache", cold, "s")
    report.note(case, "warm cache", warm, "s")
    report.note(case, "cached by the first process", len(first), "kernels")
    report.note(
        case, "compiled again by the second", len(second.items() - first.items()), "kernels"
    )


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--long", action="store_true", help="all of the work on the large matrix")
    args = flags.parse_args()
    report = harness.Report(args)
    sizes = [20_000] if args.quick else [1_000_000, 10_000_000]
    for entries in sizes:
        small = entries == sizes[0]
        for dimension in [64, 128] if not args.quick and (small or args.long) else [64]:
            compare_fits(report, entries, dimension, "cg", 10 if small or args.long else 3)
            if small:
                compare_fits(report, entries, dimension, "exact", 2 if dimension == 64 else 1)
        if small and not args.quick:
            compare_fits(report, entries, 512, "cg", 2)
        if small or args.long:
            compare_top_10(report, entries)
            compare_whole_job(report, entries)
    compare_numbering(report, 1000 if args.quick else 500_000)
    measure_start(report)


if __name__ == "__main__":
    main()
