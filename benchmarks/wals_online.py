"""WALS as a service: requests against a million items, updates, and the cost of validation.

Long-tailed factors have log-normal lengths, as trained ones do, so most can be pruned. Gaussian
ones are the worst case. A time is the mean over requests for different users.
"""

from __future__ import annotations

import os

os.environ.pop("OPENBLAS_CORETYPE", None)  # It would hold the peer to older instructions.

import itertools
import tempfile
import time
from collections.abc import Callable

import harness
import numpy as np
import pandas as pd
import scipy.sparse
import tensorflow as tf
from implicit.cpu.als import AlternatingLeastSquares

import inputfns as ifn

USERS, DIMENSION, HISTORY = 320, 64, 20
WALS = ifn.WALSMatrixFactorization


def model_of(items: int, spread: float) -> tuple[WALS, np.ndarray]:
    """Return a model whose users are solved from random histories, and those."""
    random = np.random.default_rng(0)
    cols = random.standard_normal((items, DIMENSION), np.float32)
    cols *= random.lognormal(0, spread, (items, 1))
    seen = np.stack([random.choice(items, HISTORY, replace=False) for _ in range(USERS)])
    entries = np.ones(seen.size), (np.repeat(np.arange(USERS), HISTORY), seen.ravel())
    data = ifn.wals_input_fn(scipy.sparse.csr_matrix(entries, (USERS, items)))
    return WALS(USERS, items, DIMENSION, 0.1, 1.0, col_init=cols, max_sweeps=1).fit(data), seen


def milliseconds(request: Callable[[int], object], calls: int = 10) -> Callable[[], float]:
    request(0)

    def measure() -> float:
        time.sleep(0.2)  # The threads of BLAS spin for a while after the last contender's call.
        return harness.timed(lambda: [request(user) for user in range(calls)]) / calls * 1e3

    return measure


def compare_exports(report: harness.Report, kind: str, model: WALS, seen: np.ndarray) -> None:
    [rows], [cols] = model.get_row_factors(), model.get_col_factors()
    with tempfile.TemporaryDirectory() as folder:
        served = tf.saved_model.load(model.export_saved_model(folder))
    by_id, by_history = served.signatures["serving_default"], served.signatures["from_history"]
    table = tf.Variable(cols)
    plain = tf.function(lambda own: tf.math.top_k(tf.matmul(own, table, transpose_b=True), 10))
    for count, users in (1, "one user"), (32, "32 users"):
        ids = np.arange(USERS).reshape(-1, count)
        contenders = {
            "inputfns": milliseconds(lambda at, ids=ids: by_id(row_ids=tf.constant(ids[at]))),
            "matmul and top_k": milliseconds(lambda at, ids=ids: plain(rows[ids[at]]), 3),
        }
        if count == 1:
            contenders["inputfns from_history"] = milliseconds(
                lambda at: by_history(history=tf.constant(seen[at]))
            )
        report.compare(f"wals export, {kind}, {users}", contenders, "ms", True, False)


def compare_requests(report: harness.Report, kind: str, model: WALS) -> None:
    peer = AlternatingLeastSquares(DIMENSION)
    [peer.user_factors], [peer.item_factors] = model.get_row_factors(), model.get_col_factors()
    some = np.random.default_rng(1).choice(len(peer.item_factors), 500, replace=False)
    for name, ours, theirs in [
        ("one user", {}, {}),
        ("500 candidates", {"candidates": some}, {"items": some}),
        ("100 excluded items", {"exclude_cols": some[:100]}, {"filter_items": some[:100]}),
    ]:
        calls = 200 if "candidates" in ours else 10
        theirs["filter_already_liked_items"] = False
        contenders = {
            "inputfns": milliseconds(lambda at, own=ours: model.recommend([at], **own), calls),
            "implicit": milliseconds(lambda at, own=theirs: peer.recommend(at, None, **own), calls),
        }
        report.compare(f"wals request, {kind}, {name}", contenders, "ms", True, False)


def compare_updates(report: harness.Report, shrink: int) -> None:
    def updating(items: int) -> Callable[[], float]:
        (model, seen), new_ids = model_of(items, 1), itertools.count(USERS)

        def update(user: int) -> None:
            entries = pd.DataFrame({"user": next(new_ids), "item": seen[user]})
            model.update_rows(ifn.wals_input_fn(entries, row="user", col="item"))

        return milliseconds(update)

    sizes = 1_000_000 // shrink, 10_000
    contenders = {f"inputfns, {items:,} items": updating(items) for items in sizes}
    report.compare("wals update of one new user", contenders, "ms", True, False)


def compare_validation(report: harness.Report, shrink: int) -> None:
    random, shape = np.random.default_rng(0), (30_000 // shrink, 40_000 // shrink)
    odds = 1 / (np.arange(shape[1]) + 10.0) ** 0.8

    def entries(count: int) -> ifn.WALSInputFn:
        cells = (
            random.integers(shape[0], size=count),
            random.choice(shape[1], count, p=odds / odds.sum()),
        )
        return ifn.wals_input_fn(scipy.sparse.csr_matrix((np.ones(count), cells), shape).sign())

    train, held_out = entries(800_000 // shrink), entries(200_000 // shrink)

    def fitting(**options: object) -> Callable[[], float]:
        def fit() -> None:
            WALS(*shape, DIMENSION, 1, 10, row_weights=9, max_sweeps=20).fit(train, **options)

        fit()
        return lambda: harness.timed(fit)

    contenders = {
        "no validation": fitting(),
        "validation_rows=2000": fitting(validation=held_out, validation_rows=2000),
        "all rows": fitting(validation=held_out),
    }
    report.compare("wals validation", contenders, "s", True, False)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, shrink = harness.Report(args), 200 if args.quick else 1
    for kind, spread in ("long-tailed", 1), ("Gaussian", 0):
        if report.wants(f"wals export, {kind}") or report.wants(f"wals request, {kind}"):
            model, seen = model_of(1_000_000 // shrink, spread)
        if report.wants(f"wals export, {kind}"):
            compare_exports(report, kind, model, seen)
        if report.wants(f"wals request, {kind}"):
            compare_requests(report, kind, model)
    if report.wants("wals update of one new user"):
        compare_updates(report, shrink)
    if report.wants("wals validation"):
        compare_validation(report, shrink)


if __name__ == "__main__":
    main()
