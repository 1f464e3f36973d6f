"""Where an estimator keeps its files, and how often it writes them.

A `RunConfig` is read-only once it is made. It holds the user's settings, and this process's task as
TF_CONFIG gave it at that moment. `replace` makes a checked copy for users, and `with_attributes` an
unchecked one for this package. TensorFlow is imported only by the functions that need it.
"""

from __future__ import annotations

import copy
import dataclasses
import numbers
import os
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

from typing_extensions import Unpack

from inputfns.errors import ArgumentTypeError, InputError, suggest
from inputfns.estimator.distributed.tf_config import Jobs, read_tf_config
from inputfns.support.arguments import not_negative

if TYPE_CHECKING:
    import tensorflow as tf

StrPath = str | os.PathLike[str]

# Tells a checkpoint period that was left out from one that was given as None.
_UNSET: Any = object()
_CHECKPOINT_PERIODS = ("save_checkpoints_steps", "save_checkpoints_secs")
_NOT_NEGATIVE = ("save_summary_steps", *_CHECKPOINT_PERIODS, "keep_checkpoint_max")
_POSITIVE = (
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "session_creation_timeout_secs",
    "cluster_timeout_secs",
)


class RunSettings(TypedDict, total=False):
    """The arguments of `RunConfig.replace`."""

    model_dir: StrPath | None
    tf_random_seed: int | None
    save_summary_steps: int | None
    save_checkpoints_steps: int | None
    save_checkpoints_secs: float | None
    session_config: tf.compat.v1.ConfigProto | None
    keep_checkpoint_max: int | None
    keep_checkpoint_every_n_hours: float | None
    log_step_count_steps: int | None
    device_fn: Callable[[tf.Operation], str] | None
    session_creation_timeout_secs: float
    checkpoint_save_graph_def: bool
    cluster_timeout_secs: float


@dataclasses.dataclass(eq=False)
class RunConfig:
    """The settings of `tf.estimator.RunConfig`, with the same order and defaults.

    Checkpoints are written every 600 seconds unless `save_checkpoints_steps` or
    `save_checkpoints_secs` is given. Giving `None` for either, and no other, turns them off.

    TF_CONFIG, as it is when the config is made, gives this process its task in a cluster.

    Args:
        model_dir: The folder for checkpoints and summaries. By default it is TF_CONFIG's or the
            estimator's, or else a temporary one.
        tf_random_seed: Seeds the graph and Keras layers.
        save_summary_steps: How many steps lie between two summaries. None or 0 writes none.
        save_checkpoints_steps: How many steps lie between two checkpoints.
        save_checkpoints_secs: How many seconds lie between two checkpoints.
        session_config: A `tf.compat.v1.ConfigProto` for the sessions.
        keep_checkpoint_max: How many of the newest checkpoints stay. None or 0 keeps all.
        keep_checkpoint_every_n_hours: One older checkpoint also stays for each so many hours.
        log_step_count_steps: How many steps lie between two logs of the loss and the speed. None
            turns them off, and the summary line at the end of training too.
        train_distribute: Not supported. It must be None.
        device_fn: A function from an op to the name of its device.
        protocol: Not supported. It must be None.
        eval_distribute: Not supported. It must be None.
        experimental_distribute: Not supported. It must be None.
        experimental_max_worker_delay_secs: Not supported. It must be None.
        session_creation_timeout_secs: How long a worker waits for the chief to begin training.
        checkpoint_save_graph_def: Whether to write `graph.pbtxt` and the `.meta` files.
        cluster_timeout_secs: How long the others wait for a process that has no heartbeat.

    Raises:
        InputError: If a setting or TF_CONFIG is invalid, or both checkpoint periods are given.
    """

    model_dir: Any = None  # It is given as a path or None, and is a str in an estimator.
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = _UNSET
    save_checkpoints_secs: float | None = _UNSET
    session_config: tf.compat.v1.ConfigProto | None = None
    keep_checkpoint_max: int | None = 5
    keep_checkpoint_every_n_hours: float | None = 10000
    log_step_count_steps: int | None = 100
    train_distribute: None = None
    device_fn: Callable[[tf.Operation], str] | None = None
    protocol: None = None
    eval_distribute: None = None
    experimental_distribute: None = None
    experimental_max_worker_delay_secs: None = None
    session_creation_timeout_secs: float = 7200
    checkpoint_save_graph_def: bool = True
    cluster_timeout_secs: float = 600

    # This process's task in the cluster. A lone process is worker 0 and its own chief.
    task_type: str = dataclasses.field(default="worker", init=False)
    task_id: int = dataclasses.field(default=0, init=False)
    global_id_in_cluster: int | None = dataclasses.field(default=0, init=False)
    is_chief: bool = dataclasses.field(default=True, init=False)
    num_worker_replicas: int = dataclasses.field(default=1, init=False)
    num_ps_replicas: int = dataclasses.field(default=0, init=False)
    master: str = dataclasses.field(default="", init=False)
    evaluation_master: str = dataclasses.field(default="", init=False)
    service: object = dataclasses.field(default=None, init=False)
    # The steps that this trainer has taken in a cluster, which a training input skips to resume.
    trainer_step: int | None = dataclasses.field(default=None, init=False, repr=False)
    # That count for each of the trainers. It tells an input from which epoch on to read new files.
    trainer_steps: tuple[int, ...] = dataclasses.field(default=(), init=False, repr=False)
    _jobs: Jobs = dataclasses.field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        """Take the task from TF_CONFIG, fill in the defaults, check all, and become read-only."""
        from_tf_config = read_tf_config()
        shared_dir = from_tf_config.pop("model_dir")
        vars(self).update(from_tf_config)
        if self.model_dir is None:
            self.model_dir = shared_dir
        if self.save_checkpoints_secs is _UNSET:
            self.save_checkpoints_secs = 600 if self.save_checkpoints_steps is _UNSET else None
        if self.save_checkpoints_steps is _UNSET:
            self.save_checkpoints_steps = None
        self._validate()
        if shared_dir not in (None, self.model_dir):
            raise InputError(
                f"model_dir is {self.model_dir!r}, but TF_CONFIG's is {shared_dir!r}.", "Give one."
            )
        self._is_frozen = True

    def __setattr__(self, name: str, value: object) -> None:
        """Settings are read-only. A program may add attributes of its own."""
        if "_is_frozen" in vars(self) and name in self.__dataclass_fields__:
            raise dataclasses.FrozenInstanceError(f"use config.replace({name}=...) to set {name}.")
        object.__setattr__(self, name, value)

    def _validate(self) -> None:
        """Raise if a setting is invalid, and turn a `model_dir` that is a path into a str."""
        if self.model_dir is not None:
            vars(self)["model_dir"] = _checked_model_dir(self.model_dir)
        if self.save_checkpoints_steps is not None and self.save_checkpoints_secs is not None:
            raise InputError("Give save_checkpoints_steps or save_checkpoints_secs, not both.")
        self._check_numbers()
        if self.device_fn is not None and not callable(self.device_fn):
            raise ArgumentTypeError("device_fn must be a function from an op to a device name.")
        if self.session_config is not None and type(self.session_config).__name__ != "ConfigProto":
            raise ArgumentTypeError("session_config must be a tf.compat.v1.ConfigProto.")
        # Fields of the type None exist only to keep tf.estimator's order of arguments.
        for field in dataclasses.fields(self):
            if field.type == "None" and getattr(self, field.name) is not None:
                raise InputError(f"RunConfig does not support {field.name}.", "Leave it out.")
        # Unlike the other numbers, this one may not be None.
        not_negative("cluster_timeout_secs", self.cluster_timeout_secs)

    @property
    def in_cluster(self) -> bool:
        """Whether TF_CONFIG makes this process a task of a cluster."""
        return bool(self._jobs) or self.task_type == "evaluator"

    @property
    def cluster_spec(self) -> tf.train.ClusterSpec:
        """The `tf.train.ClusterSpec`, which is empty for a lone process and for an evaluator."""
        import tensorflow as tf

        return tf.train.ClusterSpec(dict(self._jobs))

    def replace(self, **changes: Unpack[RunSettings]) -> RunConfig:
        """Return a copy with other settings, and the same task in the cluster.

        Args:
            **changes: New values for any arguments of `RunConfig`. Setting one of
                `save_checkpoints_steps` and `save_checkpoints_secs` to a number clears the other.

        Raises:
            InputError: If a name is not a setting, or a value is invalid.
        """
        settings = [field.name for field in dataclasses.fields(self) if field.init]
        for name in changes:
            if name not in settings:
                raise InputError(f"RunConfig has no setting {name!r}.", suggest(name, settings))
        sets_period = any(changes.get(name) is not None for name in _CHECKPOINT_PERIODS)
        cleared = dict.fromkeys(_CHECKPOINT_PERIODS if sets_period else ())
        changed = with_attributes(self, **(cleared | changes))
        changed._validate()
        return changed

    def _check_numbers(self) -> None:
        if not isinstance(self.tf_random_seed, numbers.Integral | None):
            raise ArgumentTypeError(
                f"tf_random_seed must be a whole number or None, not {self.tf_random_seed!r}."
            )
        for name in _NOT_NEGATIVE + _POSITIVE:
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, numbers.Real):
                raise ArgumentTypeError(f"{name} must be a number or None, not {value!r}.")
            if not (float(value) > 0 or (value == 0 and name in _NOT_NEGATIVE)):
                bound = "0 or more" if name in _NOT_NEGATIVE else "above 0"
                raise InputError(f"{name} must be {bound}, not {value}.")


def _checked_model_dir(model_dir: object) -> str:
    if not isinstance(model_dir, str | os.PathLike):
        raise ArgumentTypeError(f"model_dir must be a path, not {model_dir!r}.")
    if not os.fspath(model_dir):
        raise InputError("model_dir is empty.", "Name a folder, or pass None for a temporary one.")
    return os.fspath(model_dir)


def with_attributes(config: RunConfig, **changes: object) -> RunConfig:
    """Return an unchecked copy, which keeps its task in the cluster whatever TF_CONFIG now says."""
    changed = copy.copy(config)
    vars(changed).update(changes)
    return changed


def with_model_dir(config: RunConfig | None, model_dir: StrPath | None) -> RunConfig:
    """Join an estimator's arguments `config` and `model_dir`, of which either may be None."""
    config = RunConfig() if config is None else config
    if not isinstance(config, RunConfig):
        config = _of_tf_estimator(config)
    if model_dir is None or model_dir == "":
        return config
    joined = config.replace(model_dir=model_dir)
    if config.model_dir not in (None, joined.model_dir):
        raise InputError(
            f"model_dir is {joined.model_dir!r}, but the config's is {config.model_dir!r}.",
            "Give one.",
        )
    return joined


def _of_tf_estimator(config: object) -> RunConfig:
    """Copy the settings of a `tf.estimator.RunConfig`, and the attributes that a program added."""
    if not any(each.__name__ == "RunConfig" for each in type(config).__mro__):
        raise ArgumentTypeError(f"config must be a RunConfig, not a {type(config).__name__}.")
    names = [each.name for each in dataclasses.fields(RunConfig) if each.init]
    ours = RunConfig(**{name: getattr(config, name) for name in names if hasattr(config, name)})
    vars(ours).update({name: each for name, each in vars(config).items() if name[0] != "_"})
    return ours


def complete_config(config: RunConfig | None, model_dir: StrPath | None) -> RunConfig:
    """Return the config with `model_dir` and `session_config` filled in."""
    import tensorflow as tf

    config = with_model_dir(config, model_dir)
    if config.model_dir is None and config.in_cluster:
        raise InputError("A TF_CONFIG cluster needs a model_dir that all its processes share.")
    if config.model_dir is None:
        config = config.replace(model_dir=tempfile.mkdtemp(prefix="inputfns-"))
        tf.get_logger().info("Using a temporary model_dir: %s", config.model_dir)
    if config.session_config is None:
        config = config.replace(session_config=default_session_config())
    return config


def default_session_config() -> tf.compat.v1.ConfigProto:
    """Return the session settings that `tf.estimator` used when given none."""
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    rewrites = config.graph_options.rewrite_options
    rewrites.meta_optimizer_iterations = rewrites.ONE
    return config
