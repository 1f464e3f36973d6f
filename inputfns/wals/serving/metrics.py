"""The metrics of a ranking, against held-out entries.

`ranking_metrics` and the validation in `fit` share this code, and each passes its own function that
ranks. Every held-out pair counts as relevant, whatever its value. That function is asked about a
bounded number of rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import SELECTION_ROWS, ReindexedMatrix
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import ROWS
from inputfns.wals.training.state import METRICS

_MAX_RANKED = 1 << 18  # Ranked columns that are compared at once.


def mean_metrics(
    test: ReindexedMatrix, top: Callable[[np.ndarray], np.ndarray], k: int, unknown: str
) -> dict[str, float]:
    """Return the means of METRICS over the test's rows, and counts of rows and of unknown ids.

    `top(rows)` gives the best columns, `[rows, at most k]`, for positions in the test's matrix. It
    is asked about rows that the model lacks only if `unknown` is "popular". With "miss", such rows
    score 0, and entries in unknown columns count as not found. With "skip", both are left out.
    """
    counts, skip = test.matrix.counts(ROWS), unknown == "skip"
    is_known = test.model_rows() >= 0
    rows = np.flatnonzero((is_known | (unknown == "popular")) & (counts > 0))
    sums, counted, known_entries = np.zeros(len(METRICS)), 0, 0
    for which, held_out in test.select(rows, min(SELECTION_ROWS, max(1, _MAX_RANKED // k))):
        sizes = held_out.counts() if skip else counts[rows[which]]
        hits = _hits(top(rows[which]), held_out)
        sums += _metric_sums(hits[sizes > 0], sizes[sizes > 0], k)
        counted += int(np.count_nonzero(sizes))
        known_entries += int(held_out.counts()[is_known[rows[which]]].sum())
    if not known_entries and unknown != "popular":
        raise InputError(
            f"{test.name} has no entry whose row and column the model both knows.",
            "Hold out entries of the training rows, and check its row= and col=.",
        )
    counted = counted if skip else int(np.count_nonzero(counts))
    return dict(zip(METRICS, (sums / counted).tolist(), strict=True)) | {
        "rows": counted,
        "unknown_rows": int(np.count_nonzero(counts[~is_known])),
        "unknown_entries": int(counts.sum()) - known_entries,
    }


def _hits(cols: np.ndarray, held_out: CSRBlock) -> np.ndarray:
    """Return whether each of `cols`, [rows, ranks], is an entry of its row. -1 is not."""
    # Cells are numbered `row * columns + column`, so they ascend. One more cell, beyond all the
    # others, keeps the search within the array.
    starts = np.arange(len(cols), dtype=np.int64) * held_out.num_cols
    cells = np.r_[starts[held_out.entry_rows()] + held_out.indices, len(cols) * held_out.num_cols]
    ranked = starts[:, None] + cols
    return (cells[np.searchsorted(cells, ranked)] == ranked) & (cols >= 0)


def _metric_sums(hits: np.ndarray, sizes: np.ndarray, k: int) -> list[float]:
    """Return the sum over rows of each of METRICS. Row i holds out `sizes[i]` entries.

    `hits` is `[rows, ranks]`. Take k = 3, and a row that holds out 4 entries and has hits at the
    ranks 1 and 3. Its recall is 2/4, its precision 2/3, its NDCG (1 + 0.5) / (1 + 0.63 + 0.5), its
    average precision (1/1 + 2/3) / 3, and its hit rate 1.
    """
    depth, found, possible = hits.shape[1], hits.sum(1), np.minimum(sizes, k)
    ranks = np.arange(1, max(depth, possible.max(initial=0)) + 1)
    gains = 1 / np.log2(ranks + 1)
    precisions = hits.cumsum(1) / ranks[:depth]
    return [
        np.sum(found / sizes),
        np.sum(found) / k,
        np.sum((hits * gains[:depth]).sum(1) / gains.cumsum()[possible - 1]),
        np.sum((hits * precisions).sum(1) / possible),
        float(np.count_nonzero(found)),
    ]
