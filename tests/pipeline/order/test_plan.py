from collections import Counter

import pytest
from hypothesis import given, settings, strategies as st

from inputfns import InputError
from inputfns.pipeline.order.plan import Plan


@st.composite
def arguments(draw):
    workers, replicas = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    batch_size = draw(st.integers(1, 6))
    per_worker = batch_size * replicas
    lanes = workers * draw(st.sampled_from([n for n in range(1, 7) if per_worker % n == 0]))
    return {
        "rows": draw(st.integers(1, 120)),
        "batch_size": batch_size,
        "remainder": draw(st.sampled_from(["keep", "drop", "pad", "carry"])),
        "epochs": draw(st.integers(1, 3)),
        "workers": workers,
        "replicas": replicas,
        "lanes": lanes,
    }


def steps_of(plan, worker, start=0):
    """Each step's rows for a worker, as (epoch, place in that epoch's order)."""
    return [
        [
            (span.epoch, place)
            for lane in plan.lanes_of(worker)
            for span in plan.lane_rows(lane, step_range)
            for place in plan.share(lane, span.epoch)[span.start : span.stop]
        ]
        for step_range in plan.step_ranges(start, 1)
    ]


def is_impossible(rows, batch_size, remainder, epochs, workers, replicas, lanes):
    batches = workers * replicas
    if remainder == "drop":
        return rows < batch_size * batches
    rows *= epochs if remainder == "carry" else 1
    return remainder != "pad" and rows < batches * -(-rows // (batch_size * batches))


@settings(max_examples=400)
@given(arguments())
def test_each_row_once_in_equal_steps_or_an_error_that_cannot_be_avoided(given):
    if is_impossible(**given):
        with pytest.raises(InputError, match="'pad'"):
            Plan(**given)
        return
    plan = Plan(**given)
    workers = [steps_of(plan, worker) for worker in range(plan.workers)]
    assert {len(steps) for steps in workers} == {plan.total_steps}
    sizes = [len(step) for steps in workers for step in steps]
    assert max(sizes) <= plan.batch_size * plan.replicas
    assert plan.remainder == "pad" or min(sizes) >= plan.replicas
    seen = Counter(row for steps in workers for step in steps for row in step)
    assert set(seen.values()) == {1}
    assert all(0 <= epoch < plan.epochs and 0 <= place < plan.rows for epoch, place in seen)
    dropped = plan.rows % plan.global_batch if plan.remainder == "drop" else 0
    assert len(seen) == (plan.rows - dropped) * plan.epochs
    for step in range(plan.total_steps + 2):
        assert plan.rows_before(step) == sum(len(s) for steps in workers for s in steps[:step])


@settings(max_examples=200)
@given(arguments().filter(lambda given: not is_impossible(**given)), st.data())
def test_long_strides_cover_the_same_positions_as_single_steps(given, data):
    plan = Plan(**given)
    start = data.draw(st.integers(0, plan.total_steps))
    singles = iter(plan.step_ranges(start, 1))
    for step_range in plan.step_ranges(start, data.draw(st.integers(2, 50))):
        parts = [next(singles) for _ in range(step_range.steps)]
        assert (parts[0].start, parts[-1].stop) == (step_range.start, step_range.stop)
        assert step_range.steps == 1 or {p.stop - p.start for p in parts} == {plan.global_batch}
    assert next(singles, None) is None


def test_lanes_must_fit_workers_and_batch():
    for lanes in (3, 16):
        with pytest.raises(InputError, match=f"lanes={lanes}"):
            Plan(100, 4, "keep", 1, workers=2, replicas=1, lanes=lanes)


def test_no_rows_for_ever_is_an_error_and_no_rows_once_is_empty():
    with pytest.raises(InputError, match="no rows"):
        Plan(0, 4, "keep", None, 1, 1, 1)
    assert list(Plan(0, 4, "carry", 2, 1, 1, 1).step_ranges(0, 8)) == []
