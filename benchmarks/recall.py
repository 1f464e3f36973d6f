"""Recall@10 of WALS beside the `implicit` package's ALS, at one objective.

Give ratings files whose first two columns are the user and the item: Parquet, CSV with a header,
or `.dat` with `::` between fields. Without any, it makes clicks. Every rating counts as a click.
Each round holds out another fifth and takes another seed; each library has its default solver and
start. One function here judges both, on held-out pairs whose user and item were trained on.
"""

from __future__ import annotations

import wals  # First: it sets the BLAS variables before NumPy loads.

# isort: split
import itertools
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import scipy.sparse

import inputfns as ifn

K = 10

Matrix = scipy.sparse.csr_matrix
Factors = tuple[np.ndarray, np.ndarray]


def read(path: Path) -> Matrix:
    if path.suffix == ".dat":
        table = pd.read_csv(path, sep="::", header=None, engine="python")
    else:
        table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
    pairs = table.iloc[:, :2].drop_duplicates()
    rows, cols = (pd.factorize(pairs[name])[0] for name in pairs)
    return Matrix((np.ones(len(pairs), np.float32), (rows, cols)))


def split(matrix: Matrix, seed: int) -> tuple[Matrix, Matrix]:
    pairs = matrix.tocoo()
    held = np.random.default_rng(seed).random(matrix.nnz) < 0.2
    train, test = (
        Matrix((pairs.data[part], (pairs.row[part], pairs.col[part])), matrix.shape)
        for part in (~held, held)
    )
    rows, cols = train.getnnz(1) > 0, train.getnnz(0) > 0
    return train[rows][:, cols], test[rows][:, cols]


def recall(train: Matrix, test: Matrix, u: np.ndarray, v: np.ndarray) -> float:
    users, shares = np.flatnonzero(test.getnnz(1)), []
    for start in range(0, len(users), 256):
        rows = users[start : start + 256]
        scores, held = u[rows] @ v.T, test[rows].toarray()
        scores[train[rows].nonzero()] = -np.inf
        best = np.argpartition(-scores, K - 1)[:, :K]
        shares.append(np.take_along_axis(held, best, 1).sum(1) / held.sum(1))
    return float(np.concatenate(shares).mean())


def ours(train: Matrix, dimension: int, iterations: int, seed: int) -> Factors:
    model = wals.product(train.shape, dimension, iterations, seed=seed)
    model.fit(input_fn=ifn.wals_input_fn(train))
    return model.get_row_factors()[0], model.get_col_factors()[0]


def theirs(train: Matrix, dimension: int, iterations: int, seed: int) -> Factors:
    model = wals.peer(dimension, iterations)
    model.random_state = seed
    model.fit(train, show_progress=False)
    return model.user_factors, model.item_factors


def compare(
    report: harness.Report, case: str, matrix: Matrix, dimension: int, iterations: int
) -> None:
    recalls: dict[str, list[float]] = {"inputfns": [], "implicit": []}
    losses: dict[str, list[float]] = {"inputfns": [], "implicit": []}

    def contender(name, fit):
        def measure() -> float:
            seed = len(recalls[name])
            train, test = split(matrix, seed)
            factors = fit(train, dimension, iterations, seed)
            losses[name].append(wals.loss(train, *factors))
            recalls[name].append(recall(train, test, *factors))
            return recalls[name][-1]

        return measure

    fits = {"inputfns": ours, "implicit": theirs}
    contenders = {name: contender(name, fit) for name, fit in fits.items()}
    report.compare(case, contenders, f"recall@{K}", memory=False)
    lead = np.subtract(*recalls.values()).mean()
    report.note(case, "mean lead on the same splits", lead, "")
    report.note(case, "loss over implicit's", np.median(np.divide(*losses.values())), "times")


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("ratings", nargs="*", type=Path, help="files of ratings")
    flags.add_argument("--iterations", type=int, default=50, help="passes over each side")
    args = flags.parse_args()
    report = harness.Report(args)
    matrices = {f"{path.parent.name}/{path.name}": read(path) for path in args.ratings}
    matrices = matrices or {"made clicks": wals.clicks(20_000 if args.quick else 500_000)}
    for name, dimension in itertools.product(matrices, [16] if args.quick else [16, 64]):
        if report.wants(case := f"recall on {name}, dimension {dimension}"):
            compare(report, case, matrices[name], dimension, args.iterations)


if __name__ == "__main__":
    main()
