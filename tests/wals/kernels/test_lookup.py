import numpy as np
from hypothesis import given, strategies as st

from inputfns.wals.kernels.lookup import positions_in, slots_of

ids = st.integers(-3, 40) | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(ids, min_size=1, unique=True), st.lists(ids))
def test_ids_are_found_as_a_dict_finds_them(known, others):
    asked, places = (known + others + [-1]) * 150, {id: at for at, id in enumerate(known)}
    found = positions_in(slots_of(np.array(known)), np.array(asked))
    assert found.tolist() == [places.get(id, -1) for id in asked]
