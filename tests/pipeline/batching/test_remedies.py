"""The rows run out before their count, and the case then does what the message says."""

import pyarrow as pa
import pytest

import inputfns as ifn
from inputfns.input_fn import RowsInputFn
from inputfns.pipeline.assembly import assembled
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.options import Options
from inputfns.sources.base import BaseSource, with_locations
from tests.helpers import rows

pytestmark = pytest.mark.slow


class ListSource(BaseSource):
    """Unlike the sources of the factories, it does not itself notice that its data has changed."""

    name, schema = "the list", pa.schema({"id": pa.int64()})

    def __init__(self, ids):
        self._ids, self.piece_rows, self.problems = ids, [len(ids)], {}

    def read(self, piece, columns, start, chunk_rows):
        yield from with_locations([pa.record_batch({"id": self._ids})], self.name, 0, start)

    def fingerprint(self):
        return {}


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_input_is_made_again_from_data_that_has_shrunk(shuffle):
    def make():
        return RowsInputFn(
            Pipeline(assembled(TableFeed(ListSource(ids), Options(shuffle=shuffle))))
        )

    ids = [1, 2, 3]
    fn = make()
    ids.pop()
    with pytest.raises(ifn.InputError, match=r"were counted\.\nMake the input_fn again"):
        rows(fn)
    assert sorted(rows(make())["id"]) == [1, 2]
