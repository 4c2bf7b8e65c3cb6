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
from reading import WRITERS, asked, read

from data_utils.errors import DataError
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
            listed = [
                {"type": "file", "path": name, "size": len(file), "oid": sha(file)} for name, file in files.items()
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


def publish(config, answer):
    (COPY / config / "train").mkdir(parents=True, exist_ok=True)
    WRITERS["rows.parquet"](COPY / config / "train/0000.parquet", [{"question": "q", "human_answers": [answer]}])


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
    with pytest.raises(DataError, match="law"):
        read(f"{NAME}:law")


def test_a_config_may_be_left_out_only_if_there_is_no_choice(server, monkeypatch):
    entry = NAMED_DATASETS[NAME]
    monkeypatch.setitem(NAMED_DATASETS, NAME, entry._replace(config=None))
    publish("baike", "baike")
    assert read(NAME) == read(NAME) == [asked("q", "baike")]
    publish("law", "law")
    with pytest.raises(DataError, match='has the configs "baike", "law"'):
        read(NAME)
