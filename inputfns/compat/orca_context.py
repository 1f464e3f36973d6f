"""Orca's context: this process, or a Dask cluster on loopback in place of Spark.

At most one such cluster exists at a time. It ends with `stop_orca_context`, with the next
`init_orca_context`, or when the process exits.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
import types
from typing import Any

from inputfns.errors import InputError

# Holds the cluster and the client that `init_orca_context` started. Closing it ends both.
_started = contextlib.ExitStack()
atexit.register(_started.close)


class OrcaContext:
    """Settings that Orca's programs assign to. They concerned Spark, and have no effect here."""

    log_output = False
    pandas_read_backend = "pandas"


def init_orca_context(
    cluster_mode: str | None = None,
    cores: int | str = 2,
    memory: str = "2g",
    num_nodes: int = 1,
    **spark_options: object,
) -> Any:
    """Work in this process, or with `num_nodes` above 1 on so many workers of this machine.

    With one node it starts nothing and returns None, so a Dask client of the program's own stays in
    use. With more it always starts a new cluster, and returns its client. `cores` is then the
    number of threads of each worker. `memory` and `spark_options` have no effect.
    """
    if cluster_mode not in (None, "local"):
        raise InputError(
            f"cluster_mode={cluster_mode!r} needs Spark, and this runs on Dask.",
            "Pass cluster_mode='local'. To use a Dask cluster, first call "
            "distributed.Client(its scheduler's address).",
        )
    stop_orca_context()
    if num_nodes == 1:
        return None
    from distributed import Client, LocalCluster

    threads = cores if isinstance(cores, int) else None
    # Each new worker process would import `__main__`, and so run the program again: old programs
    # have no guard against that. So an empty module stands in while the workers start.
    program, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        cluster = LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            n_workers=num_nodes,
            threads_per_worker=threads,
        )
    finally:
        sys.modules["__main__"] = program
    return _started.enter_context(Client(_started.enter_context(cluster)))


def stop_orca_context() -> None:
    """End the cluster that `init_orca_context` started, if it did."""
    _started.close()
