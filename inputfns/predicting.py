"""`predict`: a model's predictions for every row of an input.

This is the public call. The work is in `serving/predicting.py`, which is imported only by the call,
since it loads TensorFlow.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from inputfns.input_fn import InputFn, rows_pipeline
from inputfns.pipeline.options import Names, column_names, local_folder


def predict(
    model: Any, fn: InputFn, to: str | os.PathLike[str] | None = None, *, keep: Names = ()
) -> Any:
    """Predict each row once, in stored order. The input's shuffle, epochs and shard play no part.

    Args:
        model: A Keras model or an Estimator, which gets the input's features. Or the path of an
            export, which gets its raw columns. The workers of an active Dask client then do the
            work.
        fn: The rows. Its `batch_size` is that of the model's calls.
        to: A new local folder for Parquet files. It appears only when all of them are written.
        keep: Columns to put beside the predictions, as they are stored.

    Returns:
        A DataFrame, or with `to` that folder's path. The predictions have the names that the model
            gives them, and a lone one is "prediction".

    Raises:
        InputError: If a row lacks a value that the model needs. It names the row.
    """
    from inputfns.serving.predicting import predicted

    pipeline = rows_pipeline(fn, "predict", "Call the model on its batches yourself.")
    client = None
    # Only a program that has imported Dask can have a client, so no other need load it.
    if "distributed" in sys.modules:
        from inputfns.shards.scheduling import active_client

        client = active_client()
    names = [str(name) for name in column_names("keep", keep)]
    return predicted(model, pipeline, local_folder("to", to), names, client)
