import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all of TensorFlow's objects.


@pytest.fixture(autouse=True)
def mark_earlier_threads():
    for thread in threading.enumerate():
        thread.of_an_earlier_test = True


@pytest.fixture(scope="session")
def public_data():
    """The folder of public data sets that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return folder


@pytest.fixture(scope="module")
def cluster():
    """Two worker processes, shared by a module. A test that kills workers starts its own.

    Its threads allocate and open files all the time, so it must not outlive its module.
    """
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, processes=True
    ) as started:
        yield started


@pytest.fixture
def client(cluster):
    """The active Dask client, for one test."""
    from distributed import Client

    with Client(cluster) as connected:
        yield connected


@pytest.fixture
def spark(monkeypatch):
    sql = pytest.importorskip("pyspark.sql")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java 17 or newer")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": False,
    }
    with sql.SparkSession.builder.master("local[1]").config(map=settings).getOrCreate() as session:
        yield session


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty folder that gets this test's scratch files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


@pytest.fixture
def hosts():
    """Three network namespaces, 10.9.0.1 to 3, on a bridge in a fourth. They reach nothing else."""

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    switch, *names = (f"ifn-{uuid.uuid4().hex[:8]}" for _ in range(4))
    with contextlib.ExitStack() as stack:
        try:
            for name in (switch, *names):
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {switch} link add name hub up type bridge")
            for number, name in enumerate(names, 1):
                ip(f"-n {switch} link add p{number} up master hub type veth peer wire netns {name}")
                ip(f"-n {name} address add 10.9.0.{number}/24 dev wire")
                ip(f"-n {name} link set wire up")
                ip(f"-n {name} link set lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs network namespaces: {getattr(error, 'stderr', error)}")
        yield [[shutil.which("ip"), "netns", "exec", name, sys.executable] for name in names]
