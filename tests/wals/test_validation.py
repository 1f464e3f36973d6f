import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import inputfns as ifn
from tests.wals.plain import factors, ratings, read

METRICS = ["recall", "precision", "ndcg", "map", "hit_rate"]
TABLE = ratings(80, 60)
TRAIN, HELD = read(TABLE.drop(TABLE.index[::5])), read(TABLE[::5])


def model(**options):
    return ifn.WALSMatrixFactorization(*TRAIN.shape, 6, regularization_coeff=0.1, **options)


def test_history_tensorboard_and_the_callback_get_each_iterations_metrics(tmp_path):
    calls = []
    fitted = model(max_sweeps=6, model_dir=tmp_path).fit(
        TRAIN, validation=HELD, callback=calls.append
    )
    history = ifn.WALSMatrixFactorization.load(tmp_path).history
    assert list(history) == ["loss", "rwse", *METRICS]
    assert history.dropna().reset_index().to_dict("records") == calls
    assert [each["sweep"] for each in calls] == [2, 4, 6]
    plain = model(max_sweeps=4).fit(TRAIN).ranking_metrics(HELD, exclude=TRAIN)
    assert history.loc[4, METRICS].to_dict() == {name: plain[name] for name in METRICS}
    np.testing.assert_array_equal(factors(fitted), factors(model(max_sweeps=6).fit(TRAIN)))
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("ndcg")
    assert [each.value for each in events] == pytest.approx(history["ndcg"].dropna().tolist())


def test_patience_stops_and_keeps_the_best_factors():
    fitted = model().fit(TRAIN, validation=HELD, patience=3)
    best = fitted.history["ndcg"].idxmax()
    assert fitted.history.index[-1] == best + 6
    np.testing.assert_array_equal(factors(fitted), factors(model(max_sweeps=best).fit(TRAIN)))
    assert fitted.get_variable_value(fitted.LOSS) == fitted.history["loss"][best]
    with pytest.warns(UserWarning, match="stopped improving already. Raise patience"):
        fitted.fit(TRAIN, validation=HELD, patience=3)
    assert len(fitted.fit(TRAIN, validation=HELD, patience=4).history) > best + 6


@pytest.mark.parametrize("late", [0, 2, 4])
def test_an_interrupted_fit_still_ends_with_the_best(tmp_path, late):
    whole = model().fit(TRAIN, validation=HELD, patience=3)
    last = whole.history["ndcg"].idxmax() + late + 2

    def interrupt(figures):
        if figures["sweep"] == last:
            raise KeyboardInterrupt

    config = ifn.RunConfig(tmp_path, save_checkpoints_steps=1, save_summary_steps=0)
    with pytest.raises(KeyboardInterrupt):
        model(config=config).fit(TRAIN, validation=HELD, patience=3, callback=interrupt)
    resumed = model(config=config).fit(TRAIN, validation=HELD, patience=3)
    np.testing.assert_array_equal(factors(resumed), factors(whole))
    pd.testing.assert_frame_equal(resumed.history, whole.history)


def test_a_callback_ends_training_with_true():
    assert len(model().fit(TRAIN, callback=lambda figures: figures["sweep"] > 3).history) == 4


def test_arguments_that_cannot_work_are_refused_before_training():
    strangers = read(TABLE.assign(user=TABLE["user"] + "x"))
    for message, options in [
        ("Pass validation= too", {"patience": 2}),
        ("Hold out some entries", {"validation": TRAIN}),
        ("validation has no entry whose", {"validation": strangers}),
        ("validation must come from wals_input_fn", {"validation": TABLE}),
        ("callback must be a function", {"callback": []}),
    ]:
        with pytest.raises(ifn.InputError, match=message):
            model(max_sweeps=2).fit(TRAIN, **options)
