"""Which failures are tried again, how often, and what the error then says."""

from unittest import mock

import pyarrow as pa
import pytest

from inputfns.errors import InputError
from inputfns.storage.retries import resumed_on_failure, with_retries


@pytest.fixture
def waits():
    with mock.patch("tenacity.nap.time") as time:
        yield lambda: [call.args[0] for call in time.sleep.call_args_list]


@pytest.mark.parametrize(
    ("error", "expected_waits", "problem"),
    [
        (OSError("reset."), [0.1, 0.4, 1.6], "cannot read t after 4 tries: reset."),
        (PermissionError("denied"), [], "cannot read t: denied."),
        (pa.ArrowInvalid("bad page"), [], "cannot read t: bad page."),
        (MemoryError(), [], "cannot read t: MemoryError()."),
        (FileNotFoundError(), [], "cannot find t: it was moved or deleted."),
        (InputError("ours."), [], "ours."),
    ],
)
def test_only_a_failure_that_may_pass_is_tried_again(waits, error, expected_waits, problem):
    with pytest.raises(InputError) as caught:
        with_retries("t", mock.Mock(side_effect=error))
    assert (caught.value.problem, waits()) == (problem, expected_waits)


def test_an_interrupt_is_not_tried_again(waits):
    with pytest.raises(KeyboardInterrupt):
        with_retries("t", mock.Mock(side_effect=KeyboardInterrupt))
    assert waits() == []


def test_each_item_has_its_own_attempts(waits):
    left = list(range(6))

    def remaining():
        if left:
            yield left.pop(0)
            raise OSError("reset")

    assert list(resumed_on_failure("t", "", remaining)) == list(range(6))
    assert waits() == [0.1] * 6
