"""Writes a model's prediction graph and weights as a SavedModel."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo

from inputfns.errors import ArgumentTypeError, InputError, MissingFileError
from inputfns.estimator.calling import named_arguments
from inputfns.estimator.export.signatures import Receiver, signatures
from inputfns.estimator.graph_utils import PYTHON_OPS, ancestors
from inputfns.estimator.keras_support import old_layer_names_explained
from inputfns.estimator.model import ModelBuilder, ModelGraph
from inputfns.estimator.run_config import StrPath
from inputfns.estimator.spec import ModeKeys
from inputfns.support.locks import Busy, locked

EXTRA_ASSETS = "assets.extra"


def export_saved_model(
    builder: ModelBuilder,
    export_dir_base: StrPath | bytes,
    serving_input_receiver_fn: Callable[[], Receiver],
    checkpoint: str | None,
    assets_extra: Mapping[str, StrPath] | None,
    as_text: bool,
    mode: str,
    strip_default_attrs: bool = True,
) -> bytes:
    """Write a SavedModel to a new folder in `export_dir_base`, and return that folder.

    The folder is named by the time in seconds, and appears only when it is whole.
    """
    if mode != ModeKeys.PREDICT:
        raise InputError(
            f"Only the prediction graph can be exported, not mode {mode!r}.",
            "Leave experimental_mode out.",
        )
    if checkpoint is None and builder.warm_start is None:
        raise MissingFileError(
            f"{builder.config.model_dir} has no checkpoint to export.",
            "Train first, or check model_dir.",
        )
    named_arguments(serving_input_receiver_fn, "serving_input_receiver_fn", ())
    extras = checked_assets(assets_extra)
    receivers = []

    def input_fn() -> object:
        receivers.append(receiver := serving_input_receiver_fn())
        if getattr(receiver, "_fields", None) != Receiver._fields:
            raise ArgumentTypeError(
                "serving_input_receiver_fn must return a ServingInputReceiver or a "
                f"TensorServingInputReceiver, not {type(receiver).__name__}."
            )
        return receiver.features

    model = builder.build(input_fn, ModeKeys.PREDICT, checkpoint)

    def write(draft: str) -> None:
        with model.scope():
            _write(model, receivers[0], draft, as_text, strip_default_attrs)
        for name, source in extras.items():
            target = os.path.join(draft, EXTRA_ASSETS, name)
            tf.io.gfile.makedirs(os.path.dirname(target))
            tf.io.gfile.copy(source, target)

    return new_export(os.fsdecode(export_dir_base), write)


def new_export(base: str, write: Callable[[str], None]) -> bytes:
    """Have `write` fill a draft folder, which then takes its timestamped place in `base`."""
    draft = os.path.join(base, f"temp-{uuid.uuid4().hex}")
    tf.io.gfile.makedirs(base)
    _remove_drafts(base)
    try:
        with locked(base, shared=True):
            write(draft)
            return os.fsencode(_publish(draft, base))
    finally:
        if tf.io.gfile.exists(draft):
            tf.io.gfile.rmtree(draft)


def _remove_drafts(base: str) -> None:
    """Delete what killed processes left, if a lock shows that no live one exports here."""
    with contextlib.suppress(Busy, tf.errors.OpError), locked(base) as is_held:
        for name in tf.io.gfile.listdir(base) if is_held else ():
            if re.fullmatch("temp-[0-9a-f]{32}", name):
                tf.io.gfile.rmtree(os.path.join(base, name))


def exports_in(base: str) -> list[str]:
    """Return the folders of the finished exports in `base`, oldest first."""
    names = tf.io.gfile.listdir(base) if tf.io.gfile.isdir(base) else []
    stamps = [name for name in (each.rstrip("/") for each in names) if name.isdecimal()]
    # A short number is a version that somebody named by hand, and is not ours to count or delete.
    return [os.path.join(base, name) for name in sorted(stamps) if len(name) == 10]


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
            raise MissingFileError(f"assets_extra[{name!r}] must be a file, but {path} is not.")
    return extras


def _write(model: ModelGraph, receiver: Receiver, folder: str, as_text: bool, strip: bool) -> None:
    v1, spec = tf.compat.v1, model.spec
    signature_defs = signatures(receiver, spec.export_outputs, spec.predictions)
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
        writer = v1.saved_model.Builder(folder)
        writer.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            signature_defs,
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            clear_devices=True,
            main_op=tf.group(main_op),
            strip_default_attrs=strip,
            saver=saver,
        )
        writer.save(as_text)


def _check_self_contained(name: str, signature: SignatureDef, graph: tf.Graph) -> None:
    """Raise if the outputs need more than the signature's inputs, which would fail at serving."""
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


def _publish(draft: str, base: str) -> str:
    """Rename the draft to a timestamp above all others, since servers load the highest."""
    earlier = [int(os.path.basename(path)) for path in exports_in(base)]
    stamp = max(int(time.time()), max(earlier, default=0) + 1)
    while True:
        folder = os.path.join(base, str(stamp))
        try:
            tf.io.gfile.rename(draft, folder)
        except tf.errors.OpError:
            if not tf.io.gfile.exists(folder):
                raise
            stamp += 1  # Another process took this one.
        else:
            return folder
