from unittest import mock

import numpy as np
import pyarrow as pa
from hypothesis import given, strategies as st

from inputfns.wals.kernels import texts

words = st.text("a\x00\xff", max_size=12).map(lambda each: each.encode("latin1"))


@given(st.sets(words, min_size=1), st.lists(words), st.sampled_from([b"", b"user-"]))
def test_strings_are_found_and_sorted_as_python_does(known, asked, prefix):
    known, asked = ([prefix + each for each in part] for part in (known, [*asked, *known]))
    array = pa.array([b"sliced off", *known])[1:]
    expected = [known.index(each) if each in known else -1 for each in asked]
    assert texts.TextIndex(array).positions(pa.array(asked)).tolist() == expected
    assert array.take(texts.sort_order(array)).to_pylist() == sorted(known)


@given(st.lists(st.binary(max_size=20), min_size=1), st.sets(words, min_size=1))
def test_strings_that_agree_beyond_their_sort_keys_are_sorted(beginnings, endings):
    known = list(dict.fromkeys(a + b for a in beginnings[:8] for b in sorted(endings)[::-1]))
    assert pa.array(known).take(texts.sort_order(pa.array(known))).to_pylist() == sorted(known)


@given(
    st.lists(st.lists(words), min_size=1),
    st.sampled_from([pa.binary(), pa.large_binary()]),
    st.sampled_from([None, 0, 2**31 - 1]),
)
def test_added_strings_are_numbered_as_they_come_even_with_one_hash(parts, kind, only_hash):
    def constant(given):
        return np.full(len(given.offsets) - 1, only_hash, np.int32)

    with mock.patch.object(texts, "_hashes", texts._hashes if only_hash is None else constant):
        numbers = {each: at for at, each in enumerate(dict.fromkeys(parts[0]))}
        first = pa.array([b"before", *numbers, b"after"], kind)
        index = texts.TextIndex(first[1:-1])
        for part in parts[1:]:
            array = pa.array([b"sliced off", *part], kind)[1:]
            assert index.positions(array).tolist() == [numbers.get(each, -1) for each in part]
            expected = [numbers.setdefault(each, len(numbers)) for each in part]
            assert index.add(array).tolist() == expected
    assert index.array().equals(pa.array(list(numbers), kind))
    assert first[-1].as_py() == b"after"
