import numpy as np
import pytest
from hypothesis import given, strategies as st

from inputfns.pipeline.order.permutations import Permutation, scattered, window_order
from inputfns.pipeline.order.windows import EpochWindows, Slices, Windowing


@pytest.mark.parametrize(
    "size", [0, 1, 7, 65_536, 65_537, 131_072, 300_001, 524_288, 524_295, 655_359, 1_000_003]
)
def test_a_permutation_holds_each_number_once_however_it_is_cut(size):
    order = window_order(size, (1, 2))
    whole = order.between(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(order.between(size // 3, size // 2), whole[size // 3 : size // 2])


def test_a_large_permutation_looks_random():
    size = 1_000_000
    order = Permutation(size, (0,)).between(0, size)
    for here, there in [(np.arange(size), order), (order[:-1], order[1:])]:
        for bins in (lambda v: v * 30 // size, lambda v: v % 30):
            table = np.bincount(bins(here) * 30 + bins(there), minlength=900)
            chi_square = ((table - table.mean()) ** 2 / table.mean()).sum()
            assert 650 < chi_square < 1050  # 841 degrees of freedom
    assert (Permutation(size, (1,)).between(0, size) == order).sum() < 20


def test_batches_of_a_large_window_cover_it_and_hold_few_neighbours():
    size = 1_000_000
    batches = window_order(size, (0,)).between(0, size).reshape(-1, 1000)
    assert min(len(np.unique(batch * 30 // size)) for batch in batches) == 30
    assert (np.diff(np.sort(batches)) == 1).mean() < 0.01


def test_the_order_is_pinned_since_checkpoints_resume_into_it():
    assert Permutation(8, (0, 0, 0)).between(0, 8).tolist() == [0, 4, 7, 1, 5, 6, 3, 2]
    assert Permutation(10**6, (0, 0, 0)).between(0, 4).tolist() == [335874, 647781, 841687, 449074]
    assert window_order(10**6, (0, 0, 0)).between(0, 4).tolist() == [895697, 799420, 679778, 630022]
    epoch = EpochWindows(Slices.whole([10] * 6), range(60), Windowing(9, 3), (0, 0, 0))
    assert epoch.window(1).table.tolist() == [[2, 6, 9], [4, 6, 9], [0, 6, 9]]


def test_neighbours_in_a_scattered_order_cover_the_range():
    order = scattered(100, (3,))
    assert sorted(order) == list(range(100))
    tenths = [len(set(order[at : at + 20] // 10)) for at in range(80)]
    assert np.mean(tenths) > 9.4  # a plain shuffle reaches 9.05


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=12),
    st.integers(1, 40),
    st.integers(1, 8),
    st.integers(1, 3),
)
def test_the_windows_of_all_lanes_hold_each_row_once(pieces, window_rows, tracks, lanes):
    seen = []
    for share in np.array_split(np.arange(sum(pieces)), lanes):
        share = range(share[0], share[-1] + 1) if len(share) else range(0)
        epoch = EpochWindows(Slices.whole(pieces), share, Windowing(window_rows, tracks), (5,))
        for window in map(epoch.window, range(epoch.count)):
            assert 0 < window.rows <= window_rows
            seen += [(piece, row) for piece, start, stop in window for row in range(start, stop)]
    assert sorted(seen) == [(p, row) for p, rows in enumerate(pieces) for row in range(rows)]
