"""Writes a model's graphs and weights as a SavedModel.

Each mode to export gets a new graph, built with the receiver function in place of an input_fn. A
SavedModel holds the variables only once, so the first graph saves them, and the others may have no
variable that it lacks. What would fail only at serving time, such as a call to Python, is refused
here.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from inputfns.errors import ArgumentTypeError, InputError, MissingFileError, listed
from inputfns.estimator.calling import named_arguments
from inputfns.estimator.export.signatures import Receiver, signatures
from inputfns.estimator.export.supervised import EvalOutput, SupervisedInputReceiver, TrainOutput
from inputfns.estimator.keras_support import old_layer_names_explained, with_layer_updates
from inputfns.estimator.model import ModelBuilder, ModelGraph
from inputfns.estimator.run_config import StrPath
from inputfns.estimator.spec import ModeKeys
from inputfns.tensors.export_folders import EXTRA_ASSETS, new_export
from inputfns.tensors.graph_utils import PYTHON_OPS, ancestors

AnyReceiver: TypeAlias = Receiver | SupervisedInputReceiver
ReceiverFns: TypeAlias = Mapping[str, Callable[[], AnyReceiver] | None]
"""The receiver function of each mode to export."""

# In this order, since the first graph saves the variables, and training has the most.
_TAGS = {ModeKeys.TRAIN: "train", ModeKeys.EVAL: "eval", ModeKeys.PREDICT: "serve"}


def export_saved_model(
    builder: ModelBuilder,
    export_dir_base: StrPath | bytes,
    receiver_fns: ReceiverFns,
    checkpoint: str | None,
    assets_extra: Mapping[str, StrPath] | None,
    as_text: bool,
    strip_default_attrs: bool = True,
) -> bytes:
    """Write a SavedModel to a new folder in `export_dir_base`, and return that folder.

    The folder is named by the time in seconds, and appears only when it is whole. `receiver_fns`
    has the receiver function of each mode to export. If `checkpoint` is None, the weights come from
    the builder's warm start.
    """
    if not isinstance(receiver_fns, Mapping):
        raise ArgumentTypeError("input_receiver_fn_map must be a dict from modes to functions.")
    if not receiver_fns or not receiver_fns.keys() <= _TAGS.keys():
        raise InputError(
            f"The modes to export must be among {listed(_TAGS)}, not {list(receiver_fns)}.",
            "Take them from ModeKeys.",
        )
    if checkpoint is None and builder.warm_start is None:
        raise MissingFileError(
            f"{builder.config.model_dir} has no checkpoint to export.",
            "Train first, or check model_dir.",
            path=builder.config.model_dir,
        )
    extras = checked_assets(assets_extra)
    # A mode whose function is None is skipped. If all are None, `_build` raises for the first.
    modes = [mode for mode in _TAGS if receiver_fns.get(mode) is not None] or receiver_fns
    graphs = [_build(builder, receiver_fns[mode], mode, checkpoint) for mode in modes]

    def write(draft: str) -> None:
        writer = tf.compat.v1.saved_model.Builder(draft)
        _check_variables([model for model, _ in graphs])
        for model, receiver in graphs:
            with model.scope():
                _add(writer, model, receiver, model is graphs[0][0], strip_default_attrs)
        writer.save(as_text)
        for name, source in extras.items():
            target = os.path.join(draft, EXTRA_ASSETS, name)
            tf.io.gfile.makedirs(os.path.dirname(target))
            tf.io.gfile.copy(source, target)

    return new_export(os.fsdecode(export_dir_base), write)


def _build(
    builder: ModelBuilder, receiver_fn: Any, mode: str, checkpoint: str | None
) -> tuple[ModelGraph, AnyReceiver]:
    """Return the model of one mode, built on the receiver's tensors, and that receiver.

    The builder may call the input_fn twice, each time in a new graph. The last receiver is the one
    that belongs to the model.
    """
    named_arguments(receiver_fn, "serving_input_receiver_fn", ())
    receivers = []

    def input_fn() -> object:
        receivers.append(receiver := receiver_fn())
        if getattr(receiver, "_fields", None) == SupervisedInputReceiver._fields:
            return receiver.features, receiver.labels
        if getattr(receiver, "_fields", None) != Receiver._fields:
            raise ArgumentTypeError(
                "serving_input_receiver_fn must return a ServingInputReceiver, a "
                "TensorServingInputReceiver or a SupervisedInputReceiver, not "
                f"{type(receiver).__name__}."
            )
        return receiver.features

    try:
        return builder.build(input_fn, mode, checkpoint), receivers[-1]
    except InputError as error:
        # `call_model_fn` puts this text in its error for a model_fn that failed for lack of labels.
        if mode == ModeKeys.PREDICT or "labels=None" not in error.problem:
            raise
        raise InputError(
            f"model_fn needs labels in the mode {mode!r}, and the receiver has none.",
            "Use inputfns.experimental.build_raw_supervised_input_receiver_fn.",
        ) from error


def checked_assets(assets_extra: Mapping[str, StrPath] | None) -> dict[str, str]:
    """Return the path of each extra file by its name in the export."""
    if not isinstance(assets_extra, Mapping | None):
        raise ArgumentTypeError("assets_extra must be a dict from names in the export to files.")
    extras = {os.fsdecode(name): os.fsdecode(path) for name, path in (assets_extra or {}).items()}
    for name, path in extras.items():
        if os.path.isabs(name) or os.path.normpath(name).split(os.sep)[0] in (".", ".."):
            raise InputError(
                f"assets_extra names {name!r}, which is not inside {EXTRA_ASSETS}.",
                "Give a relative name such as 'notes.txt'.",
            )
        if not tf.io.gfile.exists(path) or tf.io.gfile.isdir(path):
            raise MissingFileError(
                f"assets_extra[{name!r}] must be a file, but {path} is not.", path=path
            )
    return extras


def _check_variables(models: Sequence[ModelGraph]) -> None:
    """Raise if a model has a variable that the first lacks, since only the first's are saved."""
    key = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES
    names = [{each.op.name for each in model.graph.get_collection(key)} for model in models]
    for model, model_names in zip(models, names, strict=True):
        if unsaved := sorted(model_names - names[0]):
            raise InputError(
                f"The mode {model.spec.mode!r} has variables that {models[0].spec.mode!r} lacks, "
                f"so the export could not be loaded: {listed(unsaved)}.",
                "Export each mode alone, with experimental_mode.",
            )


def _signatures(model: ModelGraph, receiver: AnyReceiver) -> dict[str, SignatureDef]:
    """Return the model's signatures by name. Training and evaluation each have just one."""
    spec = model.spec
    if spec.mode == ModeKeys.PREDICT:
        groups = getattr(receiver, "receiver_tensors_alternatives", None)
        return signatures(receiver.receiver_tensors, groups, spec.export_outputs, spec.predictions)
    kind = TrainOutput if spec.mode == ModeKeys.TRAIN else EvalOutput
    output = kind(spec.loss, spec.predictions, spec.eval_metric_ops)
    return {spec.mode: output.as_signature_def(receiver.receiver_tensors)}


def _add(
    writer: tf.compat.v1.saved_model.Builder,
    model: ModelGraph,
    receiver: AnyReceiver,
    with_variables: bool,
    strip: bool,
) -> None:
    """Add the model's graph to the SavedModel, and its weights too if `with_variables`.

    Call it in `model.scope()`. `strip` leaves out the attributes of ops that have their defaults.
    """
    v1, spec = tf.compat.v1, model.spec
    signature_defs = _signatures(model, receiver)
    if spec.mode != ModeKeys.PREDICT and spec.train_op is not None:
        train_op = with_layer_updates(tf.group(spec.train_op), training=True)
        v1.add_to_collection("saved_model_train_op", train_op)
    for name, signature in signature_defs.items():
        _check_self_contained(name, signature, model.graph)
    saver = spec.scaffold.saver or v1.train.Saver(sharded=True)
    main_op = spec.scaffold.local_init_op
    if main_op is None:
        main_op = v1.train.Scaffold.default_local_init_op()
    with v1.Session(config=model.config.session_config) as session:
        if model.checkpoint is None:
            session.run(v1.global_variables_initializer())  # These hold the warm start.
        else:
            with old_layer_names_explained():
                saver.restore(session, model.checkpoint)
        add = writer.add_meta_graph
        if with_variables:
            add = functools.partial(writer.add_meta_graph_and_variables, session)
        add(
            [_TAGS[spec.mode]],
            signature_defs,
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            clear_devices=True,
            main_op=tf.group(main_op),
            strip_default_attrs=strip,
            saver=saver,
        )


def _check_self_contained(name: str, signature: SignatureDef, graph: tf.Graph) -> None:
    """Raise if the outputs of the signature `name` need Python, or a placeholder that it lacks.

    Either would fail at serving time.
    """
    fed, fetched = (_tensor_names(each.values()) for each in (signature.inputs, signature.outputs))
    outputs = [graph.get_tensor_by_name(each).op for each in fetched - fed]
    for op in sorted(ancestors(outputs, fed), key=lambda op: op.name):
        if op.type in PYTHON_OPS:
            raise InputError(
                f"The signature {name!r} calls Python in the op {op.name!r}, and a SavedModel "
                "holds no Python.",
                "Write that step with TensorFlow ops.",
            )
        if op.type == "Placeholder" and op.outputs[0].name not in fed:
            raise InputError(
                f"The signature {name!r} needs the placeholder {op.name!r}, which is not among its "
                "inputs.",
                "Add it to receiver_tensors.",
            )


def _tensor_names(infos: Iterable[TensorInfo]) -> set[str]:
    """Return the names of the dense tensors, including the parts of sparse and ragged ones."""
    names = set()
    for info in infos:
        names |= {info.name, *(name for _, name in info.coo_sparse.ListFields())} - {""}
        names |= _tensor_names(info.composite_tensor.components)
    return names
