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
    assert sorted(texts.distinct(pa.array(asked)).to_pylist()) == sorted(set(asked))
    assert array.take(texts.sort_order(array)).to_pylist() == sorted(known)


def test_strings_with_one_hash_are_told_apart(monkeypatch):
    def weak(given, seed):
        return np.diff(given.offsets) * seed

    monkeypatch.setattr(texts, "_hashes", weak)
    index = texts.TextIndex(pa.array(["a", "bb"]))
    assert index.positions(pa.array(["bb", "cc", "a"])).tolist() == [1, -1, 0]
    assert len(texts.distinct(pa.array(["a", "bb", "a"]))) == 2
