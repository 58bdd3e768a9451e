"""Fetching through huggingface_hub, from a small hub on 127.0.0.1 that records what it is asked for."""

import errno
import hashlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
import torch
from huggingface_hub import constants

from helpers import K25, noise
from moonvit3d import CheckpointError, Encoder, plan
from moonvit3d.vlm import VideoLM, load_language_model

COMMIT = "1" * 40
WHOLE = {path.name: path.read_bytes() for path in K25.iterdir()} | {"model-00001-of-000003.safetensors": b"595 GB"}
VISION_SHARDS = {"model-00002-of-000003.safetensors", "model-00003-of-000003.safetensors"}
CONFIGS = {"config.json", "processor_config.json", "preprocessor_config.json"}
REPOSITORIES = {
    "lab/whole": WHOLE,
    "lab/extract": {"config.json": WHOLE["config.json"]} | {f"part-{name}": WHOLE[name] for name in VISION_SHARDS},
    "lab/sized": WHOLE | {"preprocessor_config.json": b'{"media_proc_cfg": {"in_patch_limit": 4}}'},
    "lab/renamed": {name.replace("config", "vision_config", name == "config.json"): WHOLE[name] for name in WHOLE},
    "lab/gguf": {"Q4/model-00001-of-00013.gguf": b"never fetched"},
    "lab/pickle": {"config.json": WHOLE["config.json"], "pytorch_model.bin": b"never fetched"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).strip("/").split("/")
        listing = parts[:2] == ["api", "models"]
        owner, name, _, revision, *file = parts[2:] if listing else parts
        files, file = REPOSITORIES.get(f"{owner}/{name}"), "/".join(file)
        self.server.asked.append(file)
        if refusal := self.server.refusals.get(file, self.server.refusals.get("*")):
            self.answer(*refusal)
        elif files is None:
            self.answer(404, error="RepoNotFound")
        elif revision not in self.server.revisions or (listing and self.server.is_bare_mirror):
            self.answer(404, error="RevisionNotFound")
        elif listing:
            entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            self.answer(200, json.dumps(entries).encode())
        elif file in files:
            self.answer(200, files[file])
        else:
            self.answer(404, error="EntryNotFound")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"X-Repo-Commit": self.server.commit, "ETag": hashlib.sha1(body).hexdigest(), "X-Error-Code": error}
        headers = {name: value for name, value in headers.items() if name not in self.server.omitted}
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def use_hub(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


def cut_off_the_hub(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed_again:
        use_hub(monkeypatch, closed_again.getsockname()[1])


@pytest.fixture
def refusals(monkeypatch):
    """By file name, or "*" for all: the status, body and error code that the hub answers instead."""
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's waits between retries
    return {}


@pytest.fixture
def hub(monkeypatch, tmp_path, refusals):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.refusals, server.omitted = [], refusals, ()
        server.commit, server.revisions, server.is_bare_mirror = COMMIT, ["main", COMMIT], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield server
        server.shutdown()


@pytest.fixture
def asked(hub):
    return hub.asked


def test_only_the_vision_shards_are_asked_for(asked, tiny):
    identity = Encoder.from_pretrained("lab/whole").model.identity
    assert set(asked) == {*CONFIGS, "model.safetensors.index.json", *VISION_SHARDS}
    assert (identity.source, identity.revision) == ("lab/whole", COMMIT)
    assert identity.fingerprint == tiny.model.identity.fingerprint


def test_plan_asks_for_no_weights(asked):
    assert plan(noise(61, 100), "lab/whole").tokens == 12
    assert set(asked) == CONFIGS


@pytest.mark.parametrize("repository", ["lab/whole", "lab/extract"])
def test_the_cache_serves_without_the_hub(asked, monkeypatch, repository):
    online = Encoder.from_pretrained(repository).model.identity
    asked.clear()
    assert Encoder.from_pretrained(repository, local_files_only=True).model.identity == online
    assert asked == []
    cut_off_the_hub(monkeypatch)
    assert Encoder.from_pretrained(repository).model.identity == online


def test_a_tower_alone_is_known_to_be_no_vlm_without_the_hub(asked, monkeypatch):
    plan(noise(61, 100), "lab/whole")
    cut_off_the_hub(monkeypatch)
    with pytest.raises(CheckpointError, match="has no language model"):
        VideoLM.from_pretrained("lab/whole")


def test_an_unreachable_hub_points_to_a_local_folder(asked, monkeypatch):
    cut_off_the_hub(monkeypatch)
    with pytest.raises(CheckpointError, match=r"lab/whole.*local folder"):
        Encoder.from_pretrained("lab/whole")


@pytest.mark.parametrize(
    ("repository", "revision", "message"),
    [
        ("lab/absent", None, "no model on the hub"),
        ("lab/whole", "v9", "no revision 'v9'"),
        ("lab/pickle", None, "pickle"),
        ("lab/no good", None, "valid hub id"),
    ],
)
def test_refusals(asked, repository, revision, message):
    with pytest.raises(CheckpointError, match=message):
        Encoder.from_pretrained(repository, revision=revision)
    assert "pytorch_model.bin" not in asked


@pytest.mark.parametrize(
    ("status", "code", "token", "message"),
    [
        (403, "", False, r"forbidden \(HTTP 403\)"),
        (429, "", False, r"rate limit is reached \(HTTP 429\)"),
        (503, "", False, r"unavailable \(HTTP 503\)"),
        (401, "", "hf_expired", "rejects your token"),
        (401, "", False, "no model on the hub that you may read"),
        (401, "GatedRepo", False, "Accept its terms.*hf auth login"),
        (403, "GatedRepo", "hf_valid", r"no access yet.*Accept its terms on its hub page\.$"),
    ],
)
@pytest.mark.parametrize("file", ["*", "processor_config.json", "model.safetensors.index.json", min(VISION_SHARDS)])
def test_a_hub_error_keeps_its_cause(asked, refusals, file, status, code, token, message):
    refusals[file] = status, b"", code
    with pytest.raises(CheckpointError, match=f"lab/whole: .*{message}"):
        Encoder.from_pretrained("lab/whole", token=token)


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_hub_error_keeps_its_cause_for_a_language_model(asked, refusals, status):
    refusals["*"] = (status,)
    with pytest.raises(CheckpointError, match=f"HTTP {status}"):
        load_language_model("lab/whole", device=torch.device("cpu"), dtype=torch.float32)


@pytest.mark.parametrize("status", [429, 503, None])
def test_a_complete_cache_without_a_preprocessor_config(asked, refusals, monkeypatch, tmp_path, status):
    online = Encoder.from_pretrained("lab/extract").model.identity
    shutil.rmtree(tmp_path / "models--lab--extract" / ".no_exist")  # `hf download` keeps no record of absent files
    if status:
        refusals["*"] = (status,)
    else:
        cut_off_the_hub(monkeypatch)
    for offline in (True, False):
        with pytest.warns(UserWarning, match="default preprocessing"):
            assert Encoder.from_pretrained("lab/extract", local_files_only=offline).model.identity == online


@pytest.mark.parametrize("is_bare_mirror", [False, True])
@pytest.mark.parametrize("repository", ["lab/whole", "lab/sized"])
def test_a_mirrors_plain_404_is_an_absent_file(hub, tmp_path, repository, is_bare_mirror):
    expected = Encoder.from_pretrained(repository, cache_dir=tmp_path / "from the hub")
    hub.omitted, hub.is_bare_mirror = ["X-Error-Code"], is_bare_mirror
    for _ in ("empty cache", "full cache"):
        encoder = Encoder.from_pretrained(repository)
        assert (encoder.config, encoder.model.identity) == (expected.config, expected.model.identity)
    assert (encoder.config.max_image_patches == 4) == (repository == "lab/sized")


def test_a_404_never_replaces_the_models_own_preprocessing(hub, refusals):
    hub.omitted, refusals["preprocessor_config.json"] = ["X-Error-Code"], (404,)
    with pytest.raises(CheckpointError, match=r"does not serve preprocessor_config\.json"):
        plan(noise(61, 100), "lab/sized")
    refusals.clear()
    hub.revisions = ["main"]  # a mirror that knows branches only
    with pytest.raises(CheckpointError, match="does not serve"):
        plan(noise(61, 100), "lab/sized")


def test_a_mirror_without_commit_headers_is_named(hub):
    hub.omitted = ["X-Repo-Commit"]
    with pytest.raises(CheckpointError, match=r"X-Repo-Commit.*HF_ENDPOINT"):
        Encoder.from_pretrained("lab/whole")


def test_a_read_only_cache_serves_its_own_commit(hub, monkeypatch):
    cached = Encoder.from_pretrained("lab/whole").model.identity
    hub.commit = "2" * 40
    hub.revisions.append(hub.commit)

    def refuse(path, *_, **__):  # permissions do not stop root
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setattr("os.makedirs", refuse)
    assert Encoder.from_pretrained("lab/whole").model.identity == cached
    with pytest.raises(CheckpointError, match="Read-only file system"):
        Encoder.from_pretrained("lab/extract")


@pytest.mark.parametrize("omitted", [(), ("X-Error-Code",)], ids=["hub", "mirror"])
def test_an_extract_whose_config_is_vision_config_json(hub, tiny, omitted):
    hub.omitted = omitted
    for local_files_only in (False, True):
        identity = Encoder.from_pretrained("lab/renamed", local_files_only=local_files_only).model.identity
        assert (identity.fingerprint, identity.revision) == (tiny.model.identity.fingerprint, COMMIT)


def test_a_gguf_repository_is_refused_before_any_download(hub):
    with pytest.raises(CheckpointError, match="lab/gguf: is a GGUF conversion"):
        Encoder.from_pretrained("lab/gguf")
    assert not any(name.endswith(".gguf") for name in hub.asked)
