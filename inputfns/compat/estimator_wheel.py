"""Joins Google's last `tensorflow-estimator` wheel to a TensorFlow that has dropped it.

The wheel imports private parts of TensorFlow, some of which are gone. Stand-ins are put in their
place before it is imported. What needed the real ones, which is TPUs and strategies over several
machines, raises an error with a remedy. `install` calls `attach`, whose changes last for the life
of the process.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import tensorflow as tf

from inputfns.compat.absent import module_of
from inputfns.errors import InputError
from inputfns.estimator.distributed.servers import new_server

_ON_A_CPU = "Pass use_tpu=False to TPUEstimator, or use TensorFlow 2.15 for TPUs."
_ONE_MACHINE = (
    "Give a strategy of one machine, such as MirroredStrategy, as train_distribute, without "
    "TF_CONFIG. For a cluster, leave the strategy out and use parameter servers."
)
# The stand-in for `tpu_embedding` has a class for each of these, such as `AdagradParameters`.
_OPTIMIZERS = "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"


@functools.cache
def attach() -> None:
    """Make the wheel `tf.estimator`, also under `tf.compat.v1` and `v2`. It acts only once."""
    try:
        _fill_gaps()
        for name, version in [("", 2), (".compat.v2", 2), (".compat.v1", 1)]:
            api = f"tensorflow_estimator.python.estimator.api._v{version}.estimator"
            _register(f"tensorflow{name}.estimator", importlib.import_module(api))
        _refuse_real_tpus()
        _use_our_servers()
        # The wheel says this of each class that it uses, even TensorFlow's hooks.
        tf.get_logger().addFilter(lambda record: "Use tf.keras instead" not in record.getMessage())
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"tf.estimator cannot be restored on TensorFlow {tf.__version__}: {error}.",
            "Run pip install 'tensorflow-estimator==2.15.*' tf-keras 'tensorflow<2.23', or move on "
            "to inputfns.Estimator.",
        ) from error


def _use_our_servers() -> None:
    """Have the wheel start its servers with `new_server`.

    Its own would be open to the network, even if TF_CONFIG names only loopback addresses.
    """
    training = importlib.import_module("tensorflow_estimator.python.estimator.training")
    vars(training)["server_lib"] = types.SimpleNamespace(Server=new_server)


def _register(name: str, module: types.ModuleType) -> None:
    """Make a module importable under a dotted name, and an attribute of its parent.

    TensorFlow may have two modules for a parent such as `tensorflow.compat.v1`: the one that an
    import finds, and the attribute of `tf.compat`. Both get the child.
    """
    parent, _, last = name.rpartition(".")
    sys.modules[name] = module
    setattr(importlib.import_module(parent), last, module)
    if parent.startswith("tensorflow.compat"):
        setattr(getattr(tf.compat, parent[-2:]), last, module)


def _fill_gaps() -> None:
    """Supply what the wheel imports, where TensorFlow no longer has it."""
    tf_export = importlib.import_module("tensorflow.python.util.tf_export")
    vars(tf_export).setdefault("ESTIMATOR_API_NAME", tf_export.TENSORFLOW_API_NAME)
    coordinator = {
        "init_run_config": _init_run_config,
        "should_run_distribute_coordinator": lambda config: False,  # Such a config was refused.
    }
    parameters = {
        name: type(name, (), {"__init__": _refuse_tpu})
        for name in (f"{each}Parameters" for each in _OPTIMIZERS.split())
    }
    # Each has a path below `tensorflow.python`, its members, and the remedy for any other name.
    gaps: list[tuple[str, Mapping[str, object], Callable[[str], str]]] = [
        ("distribute.estimator_training", coordinator, lambda _: _ONE_MACHINE),
        ("tpu.tpu_embedding", parameters, lambda _: _ON_A_CPU),
        ("tpu.session_support", {}, lambda _: _ON_A_CPU),
        ("tpu.tpu_embedding_gradient", {}, lambda _: _ON_A_CPU),
    ]
    for path, members, remedy in gaps:
        if importlib.util.find_spec(name := f"tensorflow.python.{path}") is None:
            _register(name, module_of(name, members, remedy))


def _init_run_config(config: Any, tf_config: Mapping[str, Any]) -> None:
    """Finish a `RunConfig` that has a strategy, in place of a function that TensorFlow has lost.

    That function did more only for a strategy that spans machines, which is refused here.
    """
    spans_machines = config.train_distribute and tf_config.get("cluster")
    if spans_machines or config._experimental_distribute:
        raise InputError(
            "inputfns.compat cannot restore tf.estimator's strategies over several machines.",
            _ONE_MACHINE,
        )
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


def _refuse_real_tpus() -> None:
    """Make `TPUEstimator` raise at once, unless it has `use_tpu=False`.

    Otherwise the wheel would search for TPUs, and then fail on a part of TensorFlow that is gone.
    """
    kind = tf.compat.v1.estimator.tpu.TPUEstimator
    make = kind.__init__

    @functools.wraps(make)
    def make_for_a_cpu(self: Any, *args: object, **kwargs: object) -> None:
        if inspect.signature(make).bind(self, *args, **kwargs).arguments.get("use_tpu", True):
            raise InputError("inputfns.compat cannot restore training on TPUs.", _ON_A_CPU)
        make(self, *args, **kwargs)

    kind.__init__ = make_for_a_cpu


def _refuse_tpu(self: object, *args: object, **kwargs: object) -> NoReturn:
    raise InputError(
        f"inputfns.compat cannot restore {type(self).__name__}, which is for TPUs.", _ON_A_CPU
    )
