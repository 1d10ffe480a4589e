"""Hub downloads, against a mock of the hub on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from findsylls.io.download import DownloadError, MissingFileError, fetch_file, fetch_model

COMMIT = "0123456789" * 4
FILES = {"config.json": b"{}", "pytorch_model.bin": b"weights"}
ERRORS = {"gated": (403, "GatedRepo"), "misspelled": (404, "RepoNotFound"), "no-branch": (404, "RevisionNotFound")}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        status, code = next((error for name, error in ERRORS.items() if name in path), (200, ""))
        if "/tree/" in path:
            entries = ((name, len(data), hashlib.sha1(data).hexdigest()) for name, data in FILES.items())
            body = json.dumps([{"type": "file", "path": n, "size": s, "oid": oid} for n, s, oid in entries]).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif not (body := FILES.get(path.rpartition("/")[2], b"")) and not code:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": code}
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_url(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield url
        server.shutdown()


@pytest.mark.parametrize(
    ("repository", "revision", "cause"),
    [
        ("owner/gated", None, "is gated.*hf auth login"),
        ("owner/misspelled", None, "no such repository.*spelling"),
        ("owner/model", "no-branch", "no revision no-branch"),
    ],
)
def test_error_names_the_cause(repository, revision, cause, hub_url):
    with pytest.raises(DownloadError, match=cause):
        fetch_model(repository, revision)


def test_downloaded_repository_without_safetensors_loads_offline(hub_url, tmp_path, monkeypatch):
    snapshot = huggingface_hub.snapshot_download("owner/model", endpoint=hub_url)  # what `hf download` calls
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert [str(value) for value in fetch_model("owner/model")] == [snapshot, COMMIT]
    with pytest.raises(MissingFileError):
        fetch_file("owner/model", "processor_config.json")

    # Without the cached listing, only another serialization of the weights may replace a file.
    shutil.copytree(tmp_path / "models--owner--model", tmp_path / "models--owner--old", ignore=lambda *_: ["trees"])
    assert fetch_model("owner/old")[1] == COMMIT
    with pytest.raises(DownloadError, match="network access"):
        fetch_file("owner/old", "processor_config.json", "config.json")


def test_cached_file_is_used_when_its_request_fails(hub_url, monkeypatch):
    expected = fetch_file("owner/model", "config.json")

    def raise_overflow(*_, **__):
        raise OverflowError("timeout is too large")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_overflow)
    assert fetch_file("owner/model", "config.json") == expected
