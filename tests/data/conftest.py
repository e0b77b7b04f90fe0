import http.server
import os
import threading
from pathlib import Path

import pooch
import pytest

from ipujax.data import _fashion_mnist, _imdb


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.lstrip("/")
        self.server.requested.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if name in self.server.cut_off else content)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def loopback():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture(scope="session")
def real_sources():
    """Where the real data sets are, read before `server` hides them."""
    folder = os.environ.get("IPUJAX_DATA")
    return {"environment": Path(folder) if folder else None, "debian": _fashion_mnist.DEBIAN_FOLDER}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache" / "ipujax"


@pytest.fixture(autouse=True)
def server(loopback, real_sources, cache, tmp_path, monkeypatch):
    """Gives every test a machine with no data, whose downloads go to an empty server on loopback."""
    loopback.files, loopback.cut_off, loopback.requested = {}, set(), []
    url = f"http://127.0.0.1:{loopback.server_port}/"
    monkeypatch.setattr(_fashion_mnist, "URL", url)
    monkeypatch.setattr(_imdb, "URL", url + "aclImdb_v1.tar.gz")
    monkeypatch.setattr(_fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setattr(pooch, "os_cache", lambda project: cache.parent / project)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("IPUJAX_DATA", raising=False)
    return loopback


@pytest.fixture(scope="session")
def real_reviews(real_sources):
    folder = real_sources["environment"]
    if folder is None or not (folder / "imdb-train.csv.gz").is_file():
        pytest.skip("needs real data: set IPUJAX_DATA to a folder with imdb-train.csv.gz")
    return folder / "imdb-train.csv.gz"


@pytest.fixture(scope="session")
def real_fashion(real_sources):
    for folder in real_sources.values():
        if folder is not None and (folder / "train-images-idx3-ubyte.gz").is_file():
            return folder
    pytest.skip("needs real data: install dataset-fashion-mnist, or put its files in IPUJAX_DATA")
