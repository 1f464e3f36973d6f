"""The classes that `tf.estimator` shared with `tf.compat.v1.train`, where they live on.

They are named here so that `inputfns.LoggingTensorHook` can stand for
`tf.estimator.LoggingTensorHook`, and so on. All but `ProfilerHook` are TensorFlow's very classes.
"""

import tensorflow as tf

CheckpointSaverHook = tf.compat.v1.train.CheckpointSaverHook
CheckpointSaverListener = tf.compat.v1.train.CheckpointSaverListener
FeedFnHook = tf.compat.v1.train.FeedFnHook
FinalOpsHook = tf.compat.v1.train.FinalOpsHook
GlobalStepWaiterHook = tf.compat.v1.train.GlobalStepWaiterHook
LoggingTensorHook = tf.compat.v1.train.LoggingTensorHook
NanLossDuringTrainingError = tf.compat.v1.train.NanLossDuringTrainingError
NanTensorHook = tf.compat.v1.train.NanTensorHook
SecondOrStepTimer = tf.compat.v1.train.SecondOrStepTimer
SessionRunArgs = tf.compat.v1.train.SessionRunArgs
SessionRunContext = tf.compat.v1.train.SessionRunContext
SessionRunHook = tf.compat.v1.train.SessionRunHook
SessionRunValues = tf.compat.v1.train.SessionRunValues
StepCounterHook = tf.compat.v1.train.StepCounterHook
StopAtStepHook = tf.compat.v1.train.StopAtStepHook
SummarySaverHook = tf.compat.v1.train.SummarySaverHook
VocabInfo = tf.compat.v1.train.VocabInfo


class ProfilerHook(tf.compat.v1.train.ProfilerHook):
    """A `tf.compat.v1.train.ProfilerHook` that can also be made in eager mode.

    Args:
        save_steps: How many steps lie between two profiles. Give this or `save_secs`.
        save_secs: How many seconds lie between two profiles.
        output_dir: The folder for the files "timeline-STEP.json".
        show_dataflow: Whether the trace connects the producers and consumers of tensors.
        show_memory: Whether the trace shows the sizes and lifetimes of tensors.
    """

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: str = "",
        show_dataflow: bool = True,
        show_memory: bool = False,
    ) -> None:
        with tf.Graph().as_default():
            super().__init__(save_steps, save_secs, output_dir, show_dataflow, show_memory)
