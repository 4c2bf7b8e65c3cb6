"""A data set with a loading script, on a mock Hub on loopback, through the real clients."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest
from huggingface_hub import constants
from reading import WRITERS, asked, read, source_of

from data_utils.errors import DataError
from data_utils.sources.hub import HubSource
from data_utils.sources.named import NAMED_DATASETS

NAME = "Hello-SimpleAI/HC3-Chinese"
COPY = Path("hub/refs/convert/parquet")
ROUTE = re.compile(rf"(?:/api)?/datasets/{NAME}(?:/(resolve|revision|tree)/([^/]+)/?(.*))?")


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sha(content):
    return hashlib.sha1(repr(content).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if not route:
            return self.reply(404)
        kind, revision, path = route[1], unquote(route[2] or "main"), unquote(route[3] or "")
        branches = {"main": files_of(Path("hub/main")), "refs/convert/parquet": files_of(COPY)}
        files = next(files for name, files in branches.items() if revision in (name, sha(files)))
        commit = {"X-Repo-Commit": sha(files)}
        if kind == "tree":
            folders = {str(folder): None for name in files for folder in Path(name).parents[:-1]}
            is_deep = "recursive=true" in self.path.lower()
            listed = [
                {"type": "file" if file else "directory", "path": name, "size": len(file or ""), "oid": sha(file)}
                for name, file in (folders | files).items()
                if Path(path) in Path(name).parents[: None if is_deep else 1]
            ]
            return self.reply(200, json.dumps(listed).encode())
        if kind != "resolve":
            info = {"id": NAME, "sha": sha(files), "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if path not in files:
            return self.reply(404, **commit, **{"X-Error-Code": "EntryNotFound"})
        return self.reply(200, files[path], **commit, ETag=sha(files[path]))

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def publish(config, answer, column="question"):
    (COPY / config / "train").mkdir(parents=True, exist_ok=True)
    WRITERS["rows.parquet"](COPY / config / "train/0000.parquet", [{column: "q", "human_answers": [answer]}])


@pytest.fixture
def server(monkeypatch, tmp_path):
    Path("hub/main").mkdir(parents=True)
    Path("hub/main/README.md").write_text("A data set")
    Path("hub/main/HC3-Chinese.py").write_text("open('ran', 'w')")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        client = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        client |= {"HF_HUB_CACHE": str(tmp_path / ".cache/hub"), "HF_HUB_OFFLINE": False}
        for name, value in (client | {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        library = {"HF_ENDPOINT": url, "HF_DATASETS_CACHE": tmp_path / "datasets", "HF_HUB_OFFLINE": False}
        for name, value in (library | {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        yield server
        server.shutdown()
    assert not Path("ran").exists()


@pytest.mark.parametrize("lost", ["offline mode", "no connection"])
def test_each_config_loads_every_time_and_follows_the_hub(server, monkeypatch, lost):
    for config in ("all", "baike", "law"):
        publish(config, config)
    for name, answer in 2 * [(NAME, "all"), (f"{NAME}:baike", "baike")]:
        assert read(name) == [asked("q", answer)]
    with pytest.raises(DataError, match='no config named laws, only "all", "baike", "law"'):
        read(f"{NAME}:laws")
    publish("all", "newer")
    assert read(NAME) == [asked("q", "newer")]
    assert read(f"{NAME}:baike") == [asked("q", "baike")]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", lost == "offline mode")
    server.shutdown()
    server.server_close()
    assert read(NAME) == [asked("q", "newer")]
    assert read(f"{NAME}:baike") == [asked("q", "baike")]
    with pytest.raises(DataError, match="cache has no config named law"):
        read(f"{NAME}:law")


@pytest.fixture
def no_config(monkeypatch):
    monkeypatch.setitem(NAMED_DATASETS, NAME, NAMED_DATASETS[NAME]._replace(config=None))


def go_offline(monkeypatch):
    for settings in (constants, datasets.config):
        monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)


def test_with_no_config_named_all_are_read_unless_one_is_the_default(server, no_config, monkeypatch, caplog):
    publish("baike", "baike")
    assert read(NAME) == read(NAME) == [asked("q", "baike")]
    assert "together" not in caplog.text
    publish("law", "law")
    assert read(NAME) == read(NAME) == [asked("q", "baike"), asked("q", "law")]
    assert '"baike", "law", are read together' in caplog.text
    publish("other", "other", column="title")
    with pytest.raises(DataError, match=r"cannot be read together\. Name one"):
        read(NAME)
    publish("default", "default")
    assert read(NAME) == [asked("q", "default")]
    go_offline(monkeypatch)
    assert read(NAME) == [asked("q", "default")]


def test_offline_one_cached_config_does_not_stand_for_all(server, no_config, monkeypatch):
    for config in ("baike", "law"):
        publish(config, config)
    read(f"{NAME}:law")
    go_offline(monkeypatch)
    with pytest.raises(DataError, match="cannot be loaded from the Hub"):
        read(NAME)


@pytest.mark.parametrize("offline", [False, True])
def test_what_the_first_release_read_is_the_same_data(server, no_config, monkeypatch, offline):
    """Or its runs would not resume."""

    def as_released(_):
        with pytest.raises(RuntimeError, match="scripts are no longer supported"):
            datasets.load_dataset(NAME)
        return datasets.load_dataset(NAME, revision="refs/convert/parquet")

    for config in ("baike", "law"):
        publish(config, config)
    with monkeypatch.context() as patch:
        patch.setattr(HubSource, "_load", as_released)
        then = source_of(NAME).fingerprint()
    if offline:
        go_offline(monkeypatch)
    assert source_of(NAME).fingerprint() == then
