"""What `install` changes, what it leaves alone, and what it refuses."""

import importlib.util

import pytest
import tensorflow as tf

from tests.helpers import run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tf_slim"), reason="needs tf-estimator"),
]
after_2_15 = pytest.mark.skipif(hasattr(tf, "estimator"), reason="TensorFlow has its own")


def passes(code):
    done = run_python(code)
    assert done.stdout.endswith("passed\n"), done.stderr[-3000:]


def test_it_acts_only_when_called_and_may_be_called_twice():
    passes("""
        import os, sys
        before = dict(os.environ)
        import inputfns.compat
        assert "tensorflow" not in sys.modules and os.environ == before
        inputfns.compat.install()
        import tensorflow as tf
        from tensorflow import estimator
        first = estimator.Estimator
        inputfns.compat.install()
        assert tf.estimator.Estimator is first and tf.executing_eagerly()
        assert not hasattr(tf, "contrib") and not hasattr(tf, "Session")
        from tensorflow.compat.v1 import estimator as old
        assert old.DNNClassifier is tf.compat.v1.estimator.DNNClassifier
        assert old.DNNClassifier is not estimator.DNNClassifier
        if tf.__version__.startswith("2.15"):
            assert "inputfns.compat.estimator_wheel" not in sys.modules
            assert "TF_USE_LEGACY_KERAS" not in os.environ
        inputfns.compat.install(v1=True), inputfns.compat.install(v1=True)
        import tensorflow as tf
        assert tf.estimator.DNNClassifier is old.DNNClassifier and not tf.executing_eagerly()
        print("passed")
    """)


def test_a_missing_extra_is_named_before_tensorflow_loads():
    passes("""
        import sys, pytest, inputfns as ifn
        sys.modules["tf_slim"] = None
        with pytest.raises(ifn.InputError, match=r"needs tf_slim.\\n.*pip install .* tf-slim"):
            ifn.compat.install(v1=True)
        assert "tensorflow" not in sys.modules
        print("passed")
    """)


@after_2_15
def test_keras_3_must_not_be_loaded_yet():
    passes("""
        import pytest, tensorflow, inputfns as ifn
        with pytest.raises(ifn.InputError, match=r"Keras 3 is already.*\\n.*before those imports"):
            ifn.compat.install()
        print("passed")
    """)


@after_2_15
def test_a_tensorflow_that_lacks_more_is_an_error():
    passes("""
        import os, sys, pytest, inputfns as ifn
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import tf_keras
        vars(sys.modules["tensorflow.python.training"]).pop("evaluation", None)
        sys.modules["tensorflow.python.training.evaluation"] = None
        with pytest.raises(ifn.InputError, match=r"cannot be restored on .*evaluation.*\\nRun pip"):
            ifn.compat.install()
        print("passed")
    """)


def test_absent_names_of_contrib_say_what_to_do():
    passes("""
        import pytest, inputfns as ifn
        ifn.compat.install(v1=True)
        import tensorflow as tf
        with pytest.raises(AttributeError, match=r"tensorflow.contrib.crf.\\n.*1.15.5"):
            tf.contrib.crf
        with pytest.raises(ImportError, match=r"examples.\\nUse tf.keras.datasets"):
            from tensorflow.examples.tutorials.mnist import input_data
        with pytest.raises(ImportError, match=r"contrib.seq2seq.\\n"):
            from tensorflow.contrib.seq2seq import BasicDecoder
        with pytest.raises(ImportError, match=r"learn.DNNEstimator.\\n.*are in tf.estimator"):
            from tensorflow.contrib.learn import DNNEstimator
        assert tf.keras.datasets.mnist and tf.estimator.DNNClassifier and tf.lookup
        print("passed")
    """)


@after_2_15
def test_tpus_and_strategies_over_machines_raise():
    passes("""
        import json, os, pytest, tempfile, inputfns as ifn, numpy as np
        ifn.compat.install()
        import tensorflow as tf
        tpu = tf.compat.v1.estimator.tpu
        with pytest.raises(ifn.InputError, match="AdamParameters, which is for TPUs"):
            from tensorflow.python.tpu.tpu_embedding import AdamParameters
            AdamParameters(0.1)

        def model_fn(features, mode, params):
            step = tf.compat.v1.train.get_global_step().assign_add(1)
            return tpu.TPUEstimatorSpec(mode, loss=tf.reduce_sum(features), train_op=step)

        def train(**more):
            with tempfile.TemporaryDirectory() as folder:
                model = tpu.TPUEstimator(model_fn, folder, tpu.RunConfig(), **more)
                model.train(ifn.numpy_input_fn(np.ones(8, "f"), None, 8, shuffle=False), steps=1)

        with pytest.raises(ifn.InputError, match="use_tpu=False"):
            train(use_tpu=True, train_batch_size=8)
        train(use_tpu=False, train_batch_size=8)
        with pytest.warns(UserWarning, match=r"batches of 4 .* has 8.*batch_size=4"):
            train(use_tpu=False, train_batch_size=4)

        cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
        task = {"type": "chief", "index": 0}
        strategy = tf.distribute.MirroredStrategy()
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        with pytest.raises(ifn.InputError, match="strategies over several machines"):
            tf.estimator.RunConfig(train_distribute=strategy)
        assert tf.estimator.RunConfig().num_worker_replicas == 2
        print("passed")
    """)


def test_a_real_orca_is_left_alone(tmp_path):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / "__init__.py").write_text("is_real = True")
    passes(f"""
        import sys, pytest, inputfns as ifn
        sys.path.append({str(tmp_path)!r})
        ifn.compat.install()
        import zoo, bigdl.orca.data.pandas
        assert zoo.is_real and bigdl.orca.data.pandas.read_json
        with pytest.raises(ModuleNotFoundError):
            import zoo.orca
        with pytest.raises(ImportError, match="install the real package"):
            import bigdl.orca.learn.pytorch
        print("passed")
    """)
