"""pandas shards, scheduled by Dask: in this process, or on a cluster when a Client is active.

- `shards` has the `Shards` class, and `reading` the functions that make shards of files.
- `text`, `csv`, `json` and `parquet` plan the shards of each format. `parsed_files` holds parsed
  text where tasks can reach it, and `dtypes` gives the columns their pandas types.
- `scheduling` makes and runs tasks. `persisting` has the `ShardPlan`, and stores results.
- `frames` has what tasks do to DataFrames, and `repartitioning` moves rows between shards.
- `saving` writes shards as Parquet, and `source` lets an input_fn read them.

The *driver* is the user's own process, which plans the tasks. Nothing here needs TensorFlow.
"""

from inputfns.shards.reading import read_csv, read_json, read_parquet
from inputfns.shards.shards import Shards

__all__ = ["Shards", "read_csv", "read_json", "read_parquet"]
