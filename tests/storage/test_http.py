"""A file on a web server of this machine, through fsspec."""

import threading
import time
import types

import flask
import pytest
from werkzeug.serving import make_server

import inputfns as ifn
from tests.helpers import rows, write


@pytest.fixture
def site(tmp_path):
    app, state = flask.Flask("site"), types.SimpleNamespace(down_until=0.0)

    @app.get("/<name>")
    def serve(name):
        if time.monotonic() < state.down_until:
            flask.abort(503)
        return flask.send_from_directory(tmp_path, name)

    write(tmp_path / "t.parquet", {"id": [1, 2]})
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    state.url = f"http://127.0.0.1:{server.server_port}"
    yield state
    server.shutdown()
    thread.join()
    server.server_close()


def test_a_server_that_is_down_for_a_moment_is_asked_again(site):
    site.down_until = time.monotonic() + 0.4
    fn = ifn.parquet_input_fn(f"{site.url}/t.parquet")
    site.down_until = time.monotonic() + 0.4
    assert rows(fn) == {"id": [1, 2]}
    with pytest.raises(FileNotFoundError, match="no file matches"):
        ifn.parquet_input_fn(f"{site.url}/absent.parquet")
