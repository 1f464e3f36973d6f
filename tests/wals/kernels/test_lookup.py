import numpy as np
from hypothesis import given, strategies as st

from inputfns.wals.kernels.lookup import NumberIndex

ids = st.integers(-3, 40) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(ids, min_size=1, unique=True), st.lists(ids))
def test_ids_are_found_as_a_dict_finds_them(known, others):
    asked, places = (known + others + [-1]) * 150, {id: at for at, id in enumerate(known)}
    index = NumberIndex()
    assert index.add(np.array(known * 2)).tolist() == [*range(len(known))] * 2
    found = index.positions(np.array(asked))
    assert found.tolist() == [places.get(id, -1) for id in asked]


def test_it_grows():
    index, many = NumberIndex(), np.random.default_rng(0).permutation(50_000) * 7919
    assert np.array_equal(index.add(np.repeat(many, 2)), np.repeat(np.arange(50_000), 2))
    assert np.array_equal(index.array(), many)
