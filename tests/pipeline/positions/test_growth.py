"""Files are added between the runs, and each epoch still holds each of its rows once."""

import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import inputfns as ifn
from tests.helpers import ids, refused, write, write_examples

WRITERS = {
    "parquet": lambda path, ids: write(path, {"id": ids}, 7),
    "csv": lambda path, ids: pd.DataFrame({"id": ids}).to_csv(path, index=False),
    "tfrecord": lambda path, ids: write_examples(path, [{"id": int(n)} for n in ids]),
    "arrow": lambda path, ids: pd.DataFrame({"id": ids}).to_feather(path),
}
CHAINS = {
    "plain": lambda fn: fn,
    "selected": lambda fn: fn.split([0.9, 0.1], by="id")[0].filter([("id", "!=", 3)]),
    "run once": lambda fn: fn.filter(lambda c: c["id"] % 5 > 0).map(lambda c, rng: c),
}


def steps_of(fn):
    return [batch["id"].tolist() for batch in fn.as_numpy_iterator()]


def real_ids(batch):
    return batch["id"][batch[ifn.WEIGHT] > 0].tolist()


@settings(max_examples=20)
@given(
    kind=st.sampled_from(list(WRITERS)),
    chain=st.sampled_from(list(CHAINS)),
    shards=st.integers(1, 3),
    epochs=st.integers(1, 3),
    budget=st.sampled_from([100, 1 << 20]),
    days=st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([0, 0, 5, 22])), min_size=2, max_size=6
    ),
)
def test_each_row_comes_once_in_each_epoch(kind, chain, shards, epochs, budget, days):
    """Each day, a run is killed after some steps, and then a file of some rows may arrive."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", ifn.InputWarning)
        state, trained, versions, rows = None, [], [], 0
        for day, (steps, arriving) in enumerate([(2, 30), *days, (99, 0), (99, 0)]):
            if arriving:  # Its name may sort before or after those of earlier files.
                name = f"{(day * 5 + 3) % 7}-{day}.{kind}"
                WRITERS[kind](Path(folder, name), np.arange(rows, rows := rows + arriving))
            options = {"shuffle": True, "remainder": "pad", "memory_budget": budget}
            fn = CHAINS[chain](getattr(ifn, f"{kind}_input_fn")(folder, **options))
            versions.append(sorted(n for batch in fn.as_numpy_iterator() for n in real_ids(batch)))
            fn = fn.replace(batch_size=3, num_epochs=epochs)
            iterators = [fn.replace(shard=(n, shards)).as_numpy_iterator() for n in range(shards)]
            for iterator in iterators if state else ():
                iterator.load_state_dict(json.loads(state))
            for _, step in zip(range(steps), zip(*iterators, strict=True), strict=False):
                trained.append((day, [n for batch in step for n in real_ids(batch)]))
            [state] = {json.dumps(iterator.state_dict()) for iterator in iterators}
    while trained:  # Each epoch has the files of the day on which it began.
        expected, seen = versions[trained[0][0]], []
        while len(seen) < len(expected):
            seen += trained.pop(0)[1]
        assert sorted(seen) == expected
    assert expected == versions[-1]


@pytest.fixture
def log(tmp_path):
    write(tmp_path / "1.parquet", {"id": range(8), "word": list("aabbccdd")})
    return tmp_path


def read(folder, **options):
    return ifn.parquet_input_fn(folder, **{"batch_size": 4, "num_epochs": 2, **options})


def add_a_day(folder):
    write(folder / "2.parquet", {"id": range(8, 12), "word": list("eeaa")})


def test_a_finished_run_begins_num_epochs_anew_after_any_change(log):
    state = read(log).state(4)
    assert steps_of(read(log).restore(state)) == []
    add_a_day(log)
    (log / "1.parquet").unlink()
    fn = read(log, batch_size=2).restore(state)
    assert steps_of(fn) == [[8, 9], [10, 11]] * 2
    assert steps_of(read(log, batch_size=2).restore(fn.state(7))) == [[10, 11]]


def test_files_that_come_in_the_last_epoch_wait_for_the_next_run(log):
    state = read(log).state(3)
    add_a_day(log)
    with pytest.warns(ifn.InputWarning, match="The next run trains on them"):
        fn = read(log).restore(state)
    assert steps_of(fn) == [[4, 5, 6, 7]]
    assert len(steps_of(read(log).restore(fn.state(4)))) == 6


def test_a_vocabulary_may_be_extended_but_not_counted_again(log):
    words = ifn.vocabularies(read(log), ["word"])
    states = [read(log).encode(words).state(step) for step in (1, 4)]
    write(log / "2.parquet", {"id": range(8, 12), "word": list("eeee")})
    for state in states:
        longer = read(log).encode(ifn.vocabularies(read(log), ["word"], extend=words))
        assert list(longer.restore(state).as_numpy_iterator())[-1]["word"].tolist() == [5] * 4
        with pytest.raises(ifn.InputError, match="the vocabulary of 'word'"):
            read(log).encode(ifn.vocabularies(read(log), ["word"])).restore(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda fn: fn.replace(remainder="carry"), "carry"),
        (lambda fn: ifn.mix([fn, fn], [1, 1]), "in a mix"),
        (lambda fn: fn.windows(2), "under windows"),
    ],
)
def test_some_runs_take_new_files_only_once_they_have_finished(log, make, message):
    fn = make(read(log))
    unfinished, finished = fn.state(1), fn.state(len(steps_of(fn)))
    add_a_day(log)
    with refused("Finish the run") as caught:
        make(read(log)).restore(unfinished)
    assert message in caught.value.problem
    assert len(steps_of(make(read(log)).restore(finished))) == len(steps_of(make(read(log))))


def test_a_random_split_takes_no_growth_at_all(log):
    states = [read(log).split([0.5, 0.5])[0].state(step) for step in (1, 2)]
    add_a_day(log)
    for state in states:
        with refused("split by a column"):
            read(log).split([0.5, 0.5])[0].restore(state)


def test_a_joined_table_may_change_only_between_runs(log):
    def joined(value):
        return read(log).join(pd.DataFrame({"id": range(12), "v": value}), on="id")

    unfinished, finished = joined(0).state(1), joined(0).state(4)
    assert len(steps_of(joined(1).restore(finished))) == 4
    for _ in range(2):
        with pytest.raises(ifn.InputError, match="digest"):
            joined(1).restore(unfinished)
        add_a_day(log)


def test_a_file_of_an_unfinished_run_must_stay(log):
    state = read(log).state(1)
    add_a_day(log)
    write(log / "1.parquet", {"id": range(1, 9), "word": list("aabbccdd")})
    with refused("Put '1.parquet' back") as caught:
        read(log).restore(state)
    assert "delete" not in str(caught.value).lower()


def test_a_restored_input_is_checked_again_when_it_is_changed(log):
    fn = read(log).restore(read(log).state(1))
    assert len(steps_of(fn.replace(num_epochs=3).map(dict))) == 5
    with pytest.raises(ifn.InputError, match="the global batch was 4"):
        fn.replace(batch_size=2)


def test_version_1_of_the_state_opens_and_other_things_are_refused(tmp_path):
    (tmp_path / "ids.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(12)))
    fn = ifn.csv_input_fn(tmp_path / "ids.csv", batch_size=4, shuffle=True, seed=7)
    state = json.loads(Path(__file__).with_name("state-version-1.json").read_text())
    assert steps_of(fn.restore(state)) == [[1, 11, 0, 6], [8, 7, 4, 10]]
    for bad, message in (state | {"version": 2}, "newer"), ({"step": 1}, "damaged"), (1, "dict"):
        with pytest.raises(ifn.InputError, match=message):
            fn.restore(bad)
    with refused("generator_input_fn"):
        ifn.reader_input_fn(lambda: np.arange(2)).state(0)


@pytest.mark.parametrize("step", [2, 3, 7])
def test_a_step_may_lie_in_a_later_pass_over_one_dataset(log, step):
    fn = read(log, shuffle=True, num_epochs=1)
    dataset = fn.restore(fn.state(step))()
    found = ids(dataset) + ids(dataset)
    assert len(found) == 2 + step % 2
    assert found == steps_of(fn.replace(num_epochs=9))[step : step + len(found)]
