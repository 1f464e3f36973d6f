"""The metrics that BestExporter stores with an export, as a later run reads them."""

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, line_model

RAW = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})


def test_stored_metrics_decide_and_are_refused_until_deleted_if_unreadable(tmp_path):
    estimator = ifn.Estimator(line_model(), tmp_path).train(line_data(1))
    record = tmp_path / "best/1700000000/assets.extra/best_eval_result.json"
    record.parent.mkdir(parents=True)

    def export(loss):
        arguments = str(tmp_path / "best"), estimator.latest_checkpoint(), {"loss": loss}, False
        return ifn.BestExporter("best", RAW).export(estimator, *arguments)

    record.write_text('{"version": 1, "metrics": {"loss": 0.5, "global_step": 1}}')
    assert export(0.6) is None
    for content, message in [('{"version": 2}', "newer"), ('{"version": 1}', "damaged.\nDelete")]:
        record.write_text(content)
        with pytest.raises(ifn.InputError, match=message):
            export(0.6)
    record.unlink()
    assert tf.saved_model.contains_saved_model(export(0.6).decode())
