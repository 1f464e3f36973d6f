import inspect

import pytest

from inputfns.wals.resources import limit_threads, read_ahead


@pytest.mark.parametrize("threads", [1, 2])
def test_read_ahead_keeps_order_errors_and_closing(threads):
    def items():
        yield from range(3)
        raise OSError("the disk")

    with limit_threads(threads):
        seen = []
        with pytest.raises(OSError, match="the disk"):
            seen.extend(read_ahead(items()))
        assert seen == [0, 1, 2]
        ahead = read_ahead(source := items())
        next(ahead)
        ahead.close()
        assert inspect.getgeneratorstate(source) == inspect.GEN_CLOSED
