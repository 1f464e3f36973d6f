import itertools
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import inputfns as ifn
from tests.all_sources import SOURCES, row_groups
from tests.helpers import quiet_env, write

torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|set_vital).*")

TABLE = pa.table({"id": range(23), "word": [f"w{n}" for n in range(23)]})
FILES = [row_groups(TABLE[:9], 4), row_groups(TABLE[9:], 4)]
LOADERS = {
    "here": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def ids_of(batches):
    return [batch["id"].tolist() for batch in batches]


def loader_of(fn, how, kind=torch.utils.data.DataLoader):
    return kind(fn.for_torch(), batch_size=None, **LOADERS[how])


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_its_epochs_on_every_shard(source, how, tmp_path):
    fn = SOURCES[source](FILES, tmp_path, batch_size=2, shuffle=True, remainder="keep")
    seen = []
    for index in range(2):
        shard = fn.replace(shard=(index, 2))
        loader = loader_of(shard, how)
        epochs = ids_of(loader), ids_of(loader)
        assert epochs[0] + epochs[1] == ids_of(shard.replace(num_epochs=2).as_numpy_iterator())
        assert epochs[0] != epochs[1]
        seen += itertools.chain(*epochs[1])
    assert sorted(seen) == list(range(23))


def test_batches_are_tensors_and_the_loader_has_a_length():
    loader = loader_of(ifn.arrow_input_fn(TABLE, label="id", batch_size=10), "here")
    features, labels = next(iter(loader))
    assert (len(loader), labels.dtype, features["word"][1]) == (3, torch.int64, "w1")


def test_a_loaders_worker_can_have_worker_processes_of_ours():
    fn = ifn.arrow_input_fn(TABLE, batch_size=23).map(lambda c: {"id": 2 * c["id"]}, workers=1)
    assert ids_of(loader_of(fn, "workers")) == [list(range(0, 46, 2))]


def test_spawned_workers_see_the_epoch_too():
    fn = ifn.arrow_input_fn(TABLE, columns=["id"], batch_size=5, shuffle=True)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(fn.for_torch(), **options)
    assert ids_of(loader) + ids_of(loader) == ids_of(fn.replace(num_epochs=2).as_numpy_iterator())


@pytest.mark.parametrize("how", LOADERS)
@pytest.mark.parametrize("taken", [0, 3, 12, 99])
def test_a_stateful_loader_resumes_exactly(how, taken):
    fn = ifn.arrow_input_fn(TABLE, batch_size=2, shuffle=True)
    first, second = (loader_of(fn, how, stateful.StatefulDataLoader) for _ in range(2))
    seen = ids_of(first) + ids_of(itertools.islice(iter(first), taken))
    second.load_state_dict(first.state_dict())
    while len(seen) < 36:
        seen += ids_of(second)
    assert seen == ids_of(fn.replace(num_epochs=3).as_numpy_iterator())


def test_a_stateful_loader_refuses_a_changed_input_and_takes_in_a_new_file(tmp_path):
    def loader(**options):
        fn = ifn.parquet_input_fn(tmp_path, batch_size=2, **options)
        return loader_of(fn, "here", stateful.StatefulDataLoader)

    write(tmp_path / "1.parquet", {"id": range(4)})
    next(iter(first := loader()))
    state = first.state_dict()
    with pytest.raises(ifn.InputError, match="shuffle was False"):
        (changed := loader(shuffle=True)).load_state_dict(state)
        list(changed)
    write(tmp_path / "2.parquet", {"id": [4, 5]})
    (grown := loader()).load_state_dict(state)
    with pytest.warns(ifn.InputWarning, match="files were added"):
        assert ids_of(grown) == [[2, 3]]
    assert ids_of(grown) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.slow
def test_two_ranks_of_a_gloo_job_share_the_rows(tmp_path):
    path = write(tmp_path / "t.parquet", {"id": np.arange(101)}, 10)
    command = [
        sys.executable,
        Path(__file__).parent / "programs" / "ranks.py",
        path,
        tmp_path / "m",
    ]
    env = quiet_env(GLOO_SOCKET_IFNAME="lo")
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=env) for rank in "01"]
    try:
        [output] = {rank.communicate(timeout=90)[0] for rank in ranks}
    finally:
        for rank in ranks:
            rank.kill()
    first, second = json.loads(output)
    assert sorted(first) == sorted(second) == list(range(101))
    assert first != second
