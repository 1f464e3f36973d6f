import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given, settings, strategies as st

import inputfns as ifn
from tests.helpers import batches, ids, write


@pytest.fixture
def hundred():
    return ifn.arrow_input_fn(pa.table({"id": np.arange(100)}), batch_size=8)


@pytest.mark.slow
@settings(max_examples=30)
@given(
    rows=st.integers(1, 30),
    workers=st.integers(1, 2),
    steps=st.none() | st.integers(0, 20),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 5),
            "num_epochs": st.sampled_from([2, 1, 3, None]),
            "shuffle": st.booleans(),
            "remainder": st.sampled_from(["drop", "pad", "carry", "keep"]),
            "start_step": st.integers(0, 6),
        }
    ),
)
def test_the_numbers_are_those_of_iterating(rows, workers, steps, options):
    assume(steps is not None or options["num_epochs"])
    table = pa.table({"id": np.arange(rows)})
    try:
        fns = [ifn.arrow_input_fn(table, shard=(i, workers), **options) for i in range(workers)]
    except ifn.InputError:
        assume(False)
    seen, filler = [], 0
    for shard, fn in enumerate(fns):
        found, taken = fn.describe(steps), batches(fn().take(-1 if steps is None else steps))
        values = [value for batch in taken for value in batch["id"]]
        weights = [weight for batch in taken for weight in batch.get(ifn.WEIGHT, ())]
        mine = list(itertools.compress(values, weights)) if weights else values
        assert found.steps == len(taken)
        if workers > 1:
            assert found.details["Shards"].endswith(f"shard {shard} gets {len(mine)}")
        seen += mine
        filler += weights.count(0)
    assert (found.rows_seen, found.filler, found.epochs) == (len(seen), filler, len(seen) / rows)
    missed = rows - len(set(seen))
    if found.rows_never_reached is None:
        assert missed <= int(re.match(r"at most (\d+)", found.details["Never reached"])[1])
    else:
        assert found.rows_never_reached == missed
        assert found.summary.startswith("Training uses all") == (missed == 0)


def test_too_few_steps_too_many_and_a_start_past_the_end(hundred):
    assert hundred.describe().summary == "Training uses all 100 rows."
    assert hundred.describe(5).summary == "Training never reaches 60 of the 100 rows."
    assert "13, not 1,000: the data ends first" in str(hundred.describe(1000))
    assert "no rows: start_step" in hundred.replace(start_step=13).describe().summary
    endless = hundred.replace(num_epochs=None).describe()
    assert (endless.steps, endless.rows_seen, endless.rows_never_reached) == (None, None, 0)
    with pytest.raises(ifn.InputError, match="steps must be at least 0"):
        hundred.describe(-1)


def test_dropped_rows_are_lost_for_good_only_without_a_shuffle(hundred):
    fn = hundred.replace(remainder="drop", num_epochs=3)
    found = fn.describe()
    assert found.rows_dropped == 300 - np.size(ids(fn())) == 12
    assert found.rows_never_reached == 4
    assert fn.describe(23).rows_dropped == 4
    assert "at least 96 of the 100" in fn.replace(shuffle=True).describe().summary


def test_filters_and_nulls_are_counted_apart(tmp_path):
    x = [None if i % 10 == 0 else 1.0 for i in range(100)]
    path = write(tmp_path / "t.parquet", {"id": np.arange(100), "x": x}, 30)
    fn = ifn.parquet_input_fn(path, filters=[("id", ">=", 25)], nulls="drop")
    found = fn.describe()
    assert found.rows_excluded == 100 - len(ids(fn())[0]) == 32
    assert found.details["Excluded"] == "25 rows by the filters, then 7 rows by nulls='drop'"
    assert "32 are excluded" in found.summary
    nothing = fn.replace(filters=[("id", "<", 0)], shuffle=True).describe()
    assert (nothing.rows_seen, nothing.summary) == (0, "Training gets no rows: there are none.")


@pytest.mark.parametrize("group", [500, 10_000, 200_000])
def test_a_window_holds_as_many_places_as_it_says(tmp_path, group):
    path = write(tmp_path / "t.parquet", {"id": np.arange(200_000)}, group)
    fn = ifn.parquet_input_fn(path, shuffle=True, batch_size=200_000)
    assert "full permutation" in fn.describe().details["Order"]
    fn = fn.replace(memory_budget=1 << 19)
    said = re.search(r"up to ([\d,]+) rows, each from about (\d+)", fn.describe().details["Order"])
    most, places = int(said[1].replace(",", "")), int(said[2])
    size = -(-200_000 // -(-200_000 // most))  # windows are of equal size
    windows = np.sort(np.reshape(ids(fn())[0][: 5 * size], (5, size)))
    stretches = 1 + np.count_nonzero(np.diff(windows) > 1) / 5
    assert places / 2 <= stretches <= places * 2


def test_columns_print_and_render_escaped():
    table = pa.table({"<b>&": [[1], []], "who": [{"age": 1.5}] * 2, "y": ["a", "b"]})
    found = ifn.arrow_input_fn(table, label="y", batch_size=2, remainder="drop").describe()
    assert sorted(found.columns) == [
        ("<b>&", "feature", "ragged int64", (2, None)),
        ("who.age", "feature", "float64", (2,)),
        ("y", "label", "string", (2,)),
    ]
    assert str(found) == repr(found)
    assert re.search(r"^who.age +feature +float64 +\[2\]$", str(found), re.MULTILINE)
    page = ElementTree.fromstring(found._repr_html_())
    cells = [[cell.text for cell in row] for row in page.iter("tr")]
    assert ["<b>&", "feature", "ragged int64", "[2, None]"] in cells
    assert ["Rows seen", "2, or 1.00 epochs"] in cells


def test_streams_say_what_cannot_be_known_and_lose_no_rows():
    def examples():
        yield from ({"id": i} for i in range(10))

    numbers = iter(range(3))
    generator = ifn.generator_input_fn(examples, batch_size=4, remainder="drop")
    reader = ifn.reader_input_fn(lambda: {"id": np.array([next(numbers)])})
    for fn in (generator, reader):
        found = fn.describe(5)
        assert "cannot be known" in found.summary
        assert (found.steps, found.rows_seen, found.rows_never_reached) == (None, None, None)
        assert found.columns[0][:3] == ("id", "feature", "int64")
    assert generator.describe(5).details["Rows seen"] == "at most 20"
    assert generator.describe().rows_dropped is None
    assert ids(reader()) == [[0], [1], [2]]
