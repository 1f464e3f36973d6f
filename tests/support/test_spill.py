import os

import numpy as np
import pytest
from hypothesis import given, strategies as st

from inputfns.support.spill import SpillCache, SpillFile


def read(file, position, size):
    memory = bytearray(size)
    file.read(position, [memoryview(memory)])
    return bytes(memory)


@given(st.lists(st.one_of(st.binary(max_size=40), st.integers(0, 9)), max_size=60))
def test_freed_space_serves_again_and_spoils_no_other(steps):
    """A step stores some bytes, or frees some earlier ones."""
    cache, held = SpillCache(), []
    for step in steps:
        if isinstance(step, int):
            del held[step : step + 1]
            continue
        try:
            held.append((cache.put([memoryview(step)], 200), step))
        except OSError as error:
            assert held and "disk_budget=200 is used up" in str(error)
        assert all(read(at.file, at.position, at.size) == data for at, data in held)
        assert all(at.file.size <= 200 for at, _ in held)
    held.clear()
    assert cache.put([memoryview(bytes(200))], 200).position == 0


@pytest.mark.parametrize("system", ["whole calls", "short calls", "no positional calls"])
def test_any_number_of_buffers_is_moved_whole(system, monkeypatch):
    for name in "preadv", "pwritev":
        real = getattr(os, name)
        if system == "short calls":
            monkeypatch.setattr(os, name, lambda fd, views, at, f=real: f(fd, [views[0][:2]], at))
        elif system == "no positional calls":
            monkeypatch.delattr(os, name)
    data = np.random.default_rng(0).bytes(9000)
    file, memory = SpillFile(), memoryview(bytearray(9000))
    assert file.append([memoryview(b"head")]) == 0
    assert file.append([memoryview(data)[at : at + 3] for at in range(0, 9000, 3)]) == 4
    file.read(4, [memory[at : at + 5] for at in range(0, 9000, 5)])
    assert memory == data
    with pytest.raises(OSError, match="cut short"):
        read(file, 5, 9000)


def test_a_mistyped_tmpdir_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="absent, which is no folder"):
        SpillFile()
