"""Where each name of `tf.contrib` is today, and what to do about those that are nowhere.

This module holds only the two tables, which `contrib.py` reads.
"""

_V1, _OURS = "tensorflow:compat.v1", "inputfns.compat"
_SLIM_LAYERS = "initializers layers normalization optimizers regularizers rev_block_lib summaries"

# Each package of contrib has a pair:
# - Its sources. A source is a module. It supplies the names that follow ": ", or else all its
#   public ones. Where two sources have a name, the later one wins.
# - The words that old paths below the package are made of, as in
#   learn.python.learn.estimators.model_fn. Each such path has all of the package's names.
PACKAGES = {
    "autograph": ([f"{_V1}.autograph: to_code to_graph"], ""),
    "checkpoint": ([f"{_V1}.train: CheckpointManager"], ""),
    "cluster_resolver": ([f"{_V1}.distribute.cluster_resolver"], ""),
    "data": (
        [f"{_V1}.data.experimental", f"{_OURS}.data"],
        "python ops batching grouping interleave_ops readers",
    ),
    "distribute": (
        [
            f"{_V1}.distribute: CrossDeviceOps MirroredStrategy OneDeviceStrategy ReplicaContext "
            "get_loss_reduction get_replica_context get_strategy has_strategy "
            "in_cross_replica_context"
        ],
        "",
    ),
    "distributions": ([f"{_V1}.distributions"], ""),
    "eager": (
        [
            f"{_V1}: GradientTape TensorSpec custom_gradient executing_eagerly function "
            "make_template",
            f"{_V1}.train: Checkpoint",
        ],
        "",
    ),
    "estimator": (
        [f"{_V1}.estimator.experimental", f"{_V1}.estimator: add_metrics", f"{_OURS}.extenders"],
        "python estimator early_stopping extenders head hooks",
    ),
    "factorization": ([f"{_OURS}.factorization"], "python ops factorization_ops wals"),
    "feature_column": (
        [
            f"{_V1}.feature_column: sequence_categorical_column_with_hash_bucket "
            "sequence_categorical_column_with_identity "
            "sequence_categorical_column_with_vocabulary_file "
            "sequence_categorical_column_with_vocabulary_list sequence_numeric_column"
        ],
        "",
    ),
    "framework": (
        [
            "tf_slim.ops.arg_scope",
            "tf_slim.ops.variables",
            f"{_V1}: TensorSpec argsort assert_same_float_dtype assert_scalar "
            "convert_to_tensor_or_sparse_tensor is_tensor nest sort",
            f"{_V1}.train: init_from_checkpoint list_variables load_checkpoint load_variable",
            "tensorflow.python.framework.smart_cond: smart_case smart_cond smart_constant_value",
        ],
        "python ops framework variables checkpoint_utils",
    ),
    "keras": (
        [
            f"{_V1}.keras: activations applications backend callbacks constraints datasets "
            "initializers layers losses metrics models optimizers preprocessing regularizers utils"
        ],
        "",
    ),
    "layers": (
        [
            *(f"tf_slim.layers.{each}" for each in _SLIM_LAYERS.split()),
            f"{_V1}.nn: safe_embedding_lookup_sparse",
            f"{_OURS}.layers",
            f"{_OURS}.columns",
        ],
        f"python encoders feature_column feature_column_ops {_SLIM_LAYERS}",
    ),
    "learn": (
        [
            f"{_V1}.train: NanLossDuringTrainingError",
            *(
                f"{_OURS}.{each}"
                for each in (
                    "learn",
                    "canned",
                    "datasets",
                    "experiment",
                    "exports",
                    "monitors",
                    "text",
                )
            ),
        ],
        "python learn estimators estimator model_fn run_config metric_spec io learn_io numpy_io "
        "pandas_io generator_io graph_io datasets base experiment learn_runner monitors utils "
        "input_fn_utils saved_model_export_utils export_strategy prediction_key dnn linear "
        "dnn_linear_combined preprocessing text",
    ),
    "lookup": (
        [
            "tensorflow.python.ops.lookup_ops: FastHashSpec HashTable HasherSpec "
            "IdTableWithHashBuckets InitializableLookupTableBase KeyValueTensorInitializer "
            "LookupInterface MutableDenseHashTable MutableHashTable StrongHashSpec "
            "TableInitializerBase TextFileIdTableInitializer TextFileIndex TextFileInitializer "
            "TextFileStringTableInitializer index_table_from_file index_to_string_table_from_file",
            f"{_OURS}.lookup",
        ],
        "lookup_ops",
    ),
    "losses": (["tf_slim.losses.loss_ops"], "python loss_ops"),
    "metrics": (
        [
            "tf_slim.metrics.metric_ops",
            "tf_slim.metrics: accuracy auc_using_histogram f1_score precision_at_recall "
            "streaming_concat streaming_covariance streaming_pearson_correlation",
            f"{_V1}: confusion_matrix",
            f"{_V1}.sets: set_difference set_intersection set_size set_union",
        ],
        "python ops metric_ops",
    ),
    "nn": ([f"{_V1}.nn: conv1d_transpose"], ""),
    "predictor": ([f"{_OURS}.predictor"], "predictor_factories"),
    "proto": ([f"{_V1}.io: decode_proto encode_proto"], ""),
    "rnn": (
        [
            f"{_V1}.nn.rnn_cell",
            f"{_V1}.nn: static_bidirectional_rnn static_rnn static_state_saving_rnn",
        ],
        "python ops rnn_cell",
    ),
    "signal": ([f"{_V1}.signal"], ""),
    "stateless": ([f"{_V1}.random: stateless_multinomial stateless_truncated_normal"], ""),
    "tpu": (
        [
            f"{_V1}.tpu",
            f"{_V1}.tpu.experimental: DeviceAssignment Topology",
            f"{_V1}.estimator.tpu",
        ],
        "python tpu tpu_config tpu_estimator tpu_optimizer",
    ),
    "training": (
        [
            "tf_slim.training.evaluation: StopAfterNEvalsHook SummaryAtEndHook evaluate_once "
            "evaluate_repeatedly get_or_create_eval_step wait_for_new_checkpoint",
            "tf_slim.training.training: add_gradients_summaries clip_gradient_norms "
            "clip_gradient_norms_fn create_train_op multiply_gradients train",
            f"{_V1}.train: checkpoints_iterator",
            f"{_OURS}.hparams",
        ],
        "python training evaluation hparam",
    ),
    "util": (
        [
            f"{_V1}: make_ndarray make_tensor_proto",
            "tensorflow.python.framework.tensor_util: constant_value",
        ],
        "",
    ),
}

# An absent name gets the remedy of the first regular expression that is found in it.
REMEDIES = {
    "LSTMBlock|GRUBlock|Fused|cudnn_rnn": "Use tf.nn.rnn_cell.LSTMCell or GRUCell, with "
    "tf.nn.dynamic_rnn. A fused cell took its input as that does with time_major=True.",
    "replicate_model_fn|TowerOptimizer": "Leave it out, and give the RunConfig "
    "train_distribute=tf.distribute.MirroredStrategy().",
    "Classifier|Regressor|Estimator|head": "Other canned models and heads are in tf.estimator.",
    "weighted_sum_from": "Use tf.feature_column.linear_model.",
    "_column|input_from": "Use tf.feature_column, with the canned models of tf.estimator.",
    "monitors": "Use a hook of tf.train, such as LoggingTensorHook.",
    "\\.utils|export": "Use tf.estimator.export, and the estimator's export_saved_model.",
    "preprocessing|bow_encoder": "Number the words with inputfns.vocabularies, and embed them with "
    "embed_sequence.",
    "datasets": "Use tf.keras.datasets.",
    "": "No package for today's TensorFlow has it under that name. The program still runs on "
    "Python 3.7, after pip install tensorflow==1.15.5 'protobuf<3.21'.",
}
