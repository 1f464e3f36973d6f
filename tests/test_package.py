"""What the package makes public. A new name must be added here, on purpose."""

import ast
import collections
import graphlib
import inspect
import re

import grimp
import pytest

import inputfns as ifn
from inputfns.from_graph.estimator import GraphEstimator
from inputfns.wals.inputs.input_fn import WALSInputFn
from tests.helpers import ROOT

TOP_LEVEL = """
    arrow_input_fn csv_input_fn generator_input_fn json_input_fn numpy_input_fn pandas_input_fn
    indexed_input_fn tfrecord_input_fn
    parquet_input_fn reader_input_fn shards_input_fn source_input_fn wals_input_fn
    mix vocabularies Vocabulary Padded DROP
    InputError InputWarning InputFn Source WEIGHT column_stats standardize diagnose DivergenceError
    Estimator EstimatorSpec ModeKeys RunConfig WarmStartSettings MetricSpec ModelFnOps SKCompat
    Barrier EvalSpec TrainSpec train_and_evaluate BestExporter Exporter FinalExporter LatestExporter
    CheckpointSaverHook CheckpointSaverListener FeedFnHook FinalOpsHook GlobalStepWaiterHook
    LoggingTensorHook NanLossDuringTrainingError NanTensorHook ProfilerHook SecondOrStepTimer
    SessionRunArgs SessionRunContext SessionRunHook SessionRunValues StepCounterHook StopAtStepHook
    SummarySaverHook VocabInfo WALSMatrixFactorization WALSModel experimental export inputs shards
    add_metrics compat fit predict Preprocessing
"""
MODULES = {
    ifn: TOP_LEVEL,
    ifn.shards: "Shards read_csv read_json read_parquet",
    ifn.compat: "install",
    ifn.inputs: "generator_input_fn numpy_input_fn pandas_input_fn",
    ifn.export: """
        ClassificationOutput ExportOutput PredictOutput RegressionOutput ServingInputReceiver
        TensorServingInputReceiver build_parsing_serving_input_receiver_fn
        build_raw_serving_input_receiver_fn EvalOutput SupervisedInputReceiver
    """,
    ifn.experimental: """
        InMemoryEvaluatorHook make_early_stopping_hook make_stop_at_checkpoint_step_hook
        stop_if_higher_hook stop_if_lower_hook stop_if_no_decrease_hook stop_if_no_increase_hook
        build_raw_supervised_input_receiver_fn
    """,
}
CLASSES = {
    ifn.InputFn: """
        as_numpy_iterator dataset describe element_spec filter for_keras head map num_rows skipped
        replace split steps_per_epoch preprocessing for_torch restore state cache encode flat_map
        join windows profile
    """,
    ifn.Source: "read",
    ifn.Vocabulary: "counts hash_buckets load lookup reserved save values",
    ifn.Barrier: "join wait",
    ifn.SKCompat: "fit predict score",
    ifn.Estimator: """
        config eval_dir evaluate export_saved_model export_savedmodel fit from_graph
        get_variable_names get_variable_value latest_checkpoint model_dir model_fn params
        partial_fit predict train experimental_export_all_saved_models
    """,
    GraphEstimator: """
        eval_dir evaluate fit get_variable_names get_variable_value latest_checkpoint predict
    """,
    ifn.WALSMatrixFactorization: """
        COMPLETED_SWEEPS INPUT_COLS INPUT_ROWS LOSS PROJECTION_RESULT PROJECTION_WEIGHTS PROJECT_ROW
        RWSE config evaluate export_saved_model fit get_col_factors get_projections get_row_factors
        get_variable_names get_variable_value history load model_dir partial_fit predict
        ranking_metrics recommend recommend_new score similar_cols similar_rows train
        col_ids explain row_ids save col_embeddings row_embeddings update_cols update_rows
    """,
    ifn.WALSModel: """
        project_col_factors project_row_factors scatter_update update_col_factors update_row_factors
    """,
    WALSInputFn: "col_ids dataset num_batches row_ids shape",
    ifn.shards.Shards: """
        cache collect head from_dask from_pandas num_partitions partition_by random_split
        repartition split to_dask to_parquet transform_shard
    """,
}


def public(owner):
    return {name for name in dir(owner) if not name.startswith("_")}


def parsed(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("module", MODULES, ids=lambda each: each.__name__)
def test_a_module_shows_only_the_intended_names(module):
    intended = set(MODULES[module].split())
    assert set(module.__all__) == intended
    assert all(getattr(module, name) is not None for name in intended)
    # Python binds each submodule to its package.
    assert all(inspect.ismodule(getattr(module, name)) for name in public(module) - intended)


def test_the_top_level_lists_no_internal_module():
    assert public(ifn) == set(ifn.__all__)


@pytest.mark.parametrize("cls", CLASSES, ids=lambda each: each.__name__)
def test_a_class_shows_only_the_intended_names(cls):
    assert public(cls) == set(CLASSES[cls].split())


def test_no_module_imports_a_private_name_of_another():
    found = {
        f"{node.module}.{alias.name}"
        for path in (ROOT / "inputfns").rglob("*.py")
        for node in parsed(path)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.name.startswith("_")
    }
    assert not found


def test_no_class_name_is_defined_twice():
    names = collections.Counter(
        node.name
        for path in (ROOT / "inputfns").rglob("*.py")
        for node in parsed(path)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_there_is_no_circle_of_imports():
    """Imports inside functions and behind TYPE_CHECKING count too."""
    graph = grimp.build_graph("inputfns", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    in_order = graphlib.TopologicalSorter(imports).static_order()  # A CycleError names the circle.
    assert set(in_order) == graph.modules


def private_names_of_others():
    """Yield each file outside compat/ with a private name that it uses and we do not define."""
    trees = {
        path.relative_to(ROOT / "inputfns").as_posix(): list(parsed(path))
        for path in (ROOT / "inputfns").rglob("*.py")
        if "compat" not in path.parts
    }
    ours = {
        "_asdict",
        "_fields",
        "_make",
        "_replace",
        "_exit",
        "_getframe",
    }  # Python documents these.
    for node in (node for nodes in trees.values() for node in nodes):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", getattr(node, "id", None)))
    for file, nodes in trees.items():
        for node in nodes:
            name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "module", "")
            if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
                name = getattr(node.args[1], "value", "")
            elif isinstance(node, ast.Constant | ast.alias):
                name = getattr(node, "value", None) or getattr(node, "name", "")
                name = name if re.match(r"(keras\.src|tensorflow\.python)", str(name)) else ""
            pattern = r"_[a-z]|keras\.src|tensorflow\.python"
            if isinstance(name, str) and re.match(pattern, name) and name not in ours:
                yield file, name


def test_the_contributors_page_names_each_use_of_private_api():
    page = (ROOT / "docs" / "contributing.md").read_text()
    named = re.findall(r"^\| `([\w.]+)` \| `inputfns/([\w/.]+)` \|", page, re.MULTILINE)
    assert sorted(set(private_names_of_others())) == sorted((file, name) for name, file in named)
