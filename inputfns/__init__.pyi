# The public names. lazy_loader reads this file, and so do editors and type checkers.

from . import (
    compat as compat,
    experimental as experimental,
    export as export,
    inputs as inputs,
    shards as shards,
)
from .errors import InputError as InputError, InputWarning as InputWarning
from .estimator.checkpoints import WarmStartSettings as WarmStartSettings
from .estimator.contrib.model_fn_ops import MetricSpec as MetricSpec, ModelFnOps as ModelFnOps
from .estimator.contrib.sk_compat import SKCompat as SKCompat
from .estimator.distributed.barrier import Barrier as Barrier
from .estimator.divergence.diagnosis import diagnose as diagnose
from .estimator.divergence.hook import DivergenceError as DivergenceError
from .estimator.export.exporters import (
    BestExporter as BestExporter,
    Exporter as Exporter,
    FinalExporter as FinalExporter,
    LatestExporter as LatestExporter,
)
from .estimator.hooks.standard import (
    CheckpointSaverHook as CheckpointSaverHook,
    CheckpointSaverListener as CheckpointSaverListener,
    FeedFnHook as FeedFnHook,
    FinalOpsHook as FinalOpsHook,
    GlobalStepWaiterHook as GlobalStepWaiterHook,
    LoggingTensorHook as LoggingTensorHook,
    NanLossDuringTrainingError as NanLossDuringTrainingError,
    NanTensorHook as NanTensorHook,
    ProfilerHook as ProfilerHook,
    SecondOrStepTimer as SecondOrStepTimer,
    SessionRunArgs as SessionRunArgs,
    SessionRunContext as SessionRunContext,
    SessionRunHook as SessionRunHook,
    SessionRunValues as SessionRunValues,
    StepCounterHook as StepCounterHook,
    StopAtStepHook as StopAtStepHook,
    SummarySaverHook as SummarySaverHook,
    VocabInfo as VocabInfo,
)
from .estimator.loops.train_and_evaluate import (
    EvalSpec as EvalSpec,
    TrainSpec as TrainSpec,
    train_and_evaluate as train_and_evaluate,
)
from .estimator.run_config import RunConfig as RunConfig
from .estimator.spec import EstimatorSpec as EstimatorSpec, ModeKeys as ModeKeys
from .factories import (
    arrow_input_fn as arrow_input_fn,
    csv_input_fn as csv_input_fn,
    generator_input_fn as generator_input_fn,
    indexed_input_fn as indexed_input_fn,
    json_input_fn as json_input_fn,
    mix as mix,
    numpy_input_fn as numpy_input_fn,
    pandas_input_fn as pandas_input_fn,
    parquet_input_fn as parquet_input_fn,
    reader_input_fn as reader_input_fn,
    shards_input_fn as shards_input_fn,
    source_input_fn as source_input_fn,
    tfrecord_input_fn as tfrecord_input_fn,
)
from .fitting import fit as fit
from .input_fn import InputFn as InputFn
from .pipeline.options import DROP as DROP, WEIGHT as WEIGHT, Padded as Padded
from .predicting import predict as predict
from .public_estimator import Estimator as Estimator, add_metrics as add_metrics
from .serving.preprocessing import Preprocessing as Preprocessing
from .sources.custom import Source as Source
from .statistics import column_stats as column_stats, standardize as standardize
from .vocabulary import Vocabulary as Vocabulary, vocabularies as vocabularies
from .wals.estimator import WALSMatrixFactorization as WALSMatrixFactorization
from .wals.graph.model import WALSModel as WALSModel
from .wals.inputs.input_fn import wals_input_fn as wals_input_fn

__version__: str
