"""Makes the modules of `tf.contrib` as they are imported."""

from __future__ import annotations

import importlib
import importlib.abc
import pkgutil
import re
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from inputfns.compat.absent import AbsentModuleError, module_of

_ROOT = "tensorflow.contrib"
# The first of these that an absent name matches gives its remedy.
_REMEDIES = {
    "Classifier|Regressor|\\.head": "Canned models and heads are in tf.estimator.",
    "_column|input_from": "Use tf.feature_column, with the canned models of tf.estimator.",
    "Experiment|learn_runner|monitors": "Use tf.estimator.train_and_evaluate, with hooks.",
    "\\.utils|export": "Use tf.estimator.export, and the estimator's export_saved_model.",
    "preprocessing|bow_encoder": "Number the words with inputfns.vocabularies, and embed them with "
    "embed_sequence.",
    "datasets": "Use tf.keras.datasets.",
    "predictor": "Load the export with tf.saved_model.load_v2, and call its signatures.",
    "HParams": "Use argparse.Namespace, or a dict.",
    "": "Of tf.contrib, only parts of learn, factorization, layers, framework, slim, losses, "
    "metrics and rnn remain. Look for it in tf itself, such as in tf.data, tf.lookup or tf.keras.",
}
_SLIM_LAYERS = "initializers layers normalization optimizers regularizers rev_block_lib summaries"

# For each package: the modules that give its names, and the words of the old paths below it, such
# as learn.python.learn.estimators.model_fn. Each such path has all of the package's names.
_PACKAGES = {
    "learn": (
        ["inputfns.compat.learn"],
        "python learn estimators estimator model_fn run_config metric_spec io learn_io numpy_io "
        "pandas_io generator_io",
    ),
    "factorization": (["inputfns.compat.factorization"], "python ops factorization_ops wals"),
    "layers": (
        [*(f"tf_slim.layers.{each}" for each in _SLIM_LAYERS.split()), "inputfns.compat.layers"],
        f"python encoders {_SLIM_LAYERS}",
    ),
    "losses": (["tf_slim.losses.loss_ops"], "python loss_ops"),
    "metrics": (["tf_slim.metrics.metric_ops"], "python ops metric_ops"),
    "rnn": (["tensorflow.compat.v1.nn.rnn_cell", "inputfns.compat.rnn"], "python ops rnn_cell"),
    "framework": (
        ["tf_slim.ops.arg_scope", "tf_slim.ops.variables", "inputfns.compat.framework"],
        "python ops framework variables checkpoint_utils",
    ),
}


class ContribFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "tensorflow.examples":
            raise AbsentModuleError(
                f"inputfns.compat cannot restore {name}.", _REMEDIES["datasets"]
            )
        is_ours = name == _ROOT or name.startswith(f"{_ROOT}.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        if spec.name == _ROOT:
            return module_of(_ROOT, {}, _remedy_for, [*_PACKAGES, "slim"])
        package, *below = spec.name.split(".")[2:]
        if package == "slim":
            return _slim(spec.name, [each for each in below if each not in ("python", "slim")])
        sources, words = _PACKAGES.get(package, ([], ""))
        if not sources or not set(below) <= set(words.split()):
            raise _absent(spec.name)
        members = {name: each for source in sources for name, each in _public(source).items()}
        return module_of(spec.name, members, _remedy_for, words.split())

    def exec_module(self, module: types.ModuleType) -> None:
        """`create_module` has filled it."""


def _slim(name: str, path: list[str]) -> types.ModuleType:
    source = ".".join(["tf_slim", *path])
    try:
        module = importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise _absent(name) from error
    children = [each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))]
    members = {key: each for key, each in vars(module).items() if not key.startswith("__")}
    return module_of(name, members, _remedy_for, [*children, "python", "slim"])


def _public(source: str) -> dict[str, object]:
    module = importlib.import_module(source)
    names = getattr(module, "__all__", None) or [
        name
        for name, each in vars(module).items()
        if not name.startswith("_") and not isinstance(each, types.ModuleType)
    ]
    return {name: getattr(module, name) for name in names}


def _absent(name: str) -> AbsentModuleError:
    return AbsentModuleError(f"inputfns.compat cannot restore {name}.", _remedy_for(name))


def _remedy_for(name: str) -> str:
    return next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, name))
