import threading

import pytest

from inputfns.support.threads import ThreadPool, thread_map


def test_results_keep_their_order_and_the_caller_does_a_share():
    both = threading.Barrier(2, timeout=30)

    def work(number):
        both.wait()
        return number, threading.get_ident()

    numbers, threads = zip(*thread_map(work, range(6), 2), strict=True)
    assert numbers == tuple(range(6))
    assert threads.count(threading.get_ident()) == 3


def test_the_first_tasks_error_is_raised_though_a_later_one_failed_sooner():
    has_failed = threading.Event()

    def work(number):
        if number == 0:
            has_failed.wait(30)
        has_failed.set()
        raise ValueError(number)

    with pytest.raises(ValueError, match="0"):
        thread_map(work, range(6), 2)


def test_an_interrupt_of_the_caller_starts_no_more_tasks():
    caller, started, both = threading.get_ident(), [], threading.Barrier(2, timeout=30)
    is_over = threading.Event()

    def work(number):
        started.append(threading.current_thread())
        both.wait()
        if threading.get_ident() == caller:
            raise KeyboardInterrupt
        is_over.wait(30)

    with pytest.raises(KeyboardInterrupt):
        thread_map(work, range(6), 2)
    is_over.set()
    for thread in set(started) - {threading.current_thread()}:
        thread.join()
    assert len(started) == 2


@pytest.mark.parametrize("threads", [0, 2])
def test_consume_uses_every_item_in_turn_before_the_makers_error_is_raised(threads):
    def items():
        yield from range(50)
        raise KeyError

    used = []
    with ThreadPool(threads) as pool, pytest.raises(KeyError):
        pool.consume(items(), used.append)
    assert used == list(range(50))
