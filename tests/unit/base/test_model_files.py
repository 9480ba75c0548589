"""A model's files on a hub that comes and goes. The hub is a small server on loopback; the client is the real one."""

import hashlib
import json
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, hf_hub_url

from grpo_trainer.base.model_files import find_file, fingerprint, require_model, weight_files
from grpo_trainer.distributed.ranks import Ranks
from grpo_trainer.doctor.tiny import byte_tokenizer
from grpo_trainer.model.loading import load_model, meta_model
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.model.storage import save_model
from tests.support.errors import raising
from tests.support.models import random_model

NAME, COMMIT = "someone/small", "1" * 40
INDEX = "model.safetensors.index.json"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {each.name: each.read_bytes() for each in folder.iterdir()}
        self.shards = sorted(each for each in self.files if each.endswith(".safetensors"))
        self.statuses = {}
        """What to answer for a file instead of the file."""
        self.explains = True
        """False for a mirror, whose 404 does not say what is missing."""
        self.requests = []
        self.before_sending = lambda name: None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.requests.append((self.command, name))
        status = hub.statuses.get(name, 200 if name in hub.files else 404)
        content = hub.files[name] if status == 200 else b""
        self.send_response(status)
        if status == 404 and hub.explains:
            self.send_header("X-Error-Code", "EntryNotFound" if NAME in self.path else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            hub.before_sending(name)
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def only_loopback(look_up, host, *arguments, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a client was about to reach {host}")
    return look_up(host, *arguments, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    random_model("qwen2").save_pretrained(folder, max_shard_size="500KB")
    byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with Hub(folder) as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the endpoint that it was made with.
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_loopback, socket.getaddrinfo))
        no_backoff = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", no_backoff)
        monkeypatch.setattr("huggingface_hub.utils._http.close_session", lambda: None)  # A new one is slow to make.
        assert hf_hub_url(NAME, INDEX).startswith(url) and len(hub.shards) > 2
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def unplug(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("kind", ["hub", "mirror"])
def test_a_fingerprint_is_of_samples_from_every_shard_in_order_wherever_they_lie(hub, folder, kind):
    hub.explains = kind == "hub"
    shards = [hub.files[name] for name in hub.shards]
    samples = [each[part * len(each) // 256 :][:1024] for each in shards for part in range(256)]
    assert fingerprint(NAME) == fingerprint(str(folder)) == hashlib.sha256(b"".join(samples)).hexdigest()


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("failing", ["config.json", "model.safetensors", INDEX, "a shard"])
def test_an_outage_is_not_taken_for_a_missing_file(hub, folder, failing, status):
    name = hub.shards[1] if failing == "a shard" else failing
    hub.statuses[name] = status
    with raising("hub_unreachable", naming=rf"its {name} cannot be fetched .*\(status {status}\); try again"):
        fingerprint(NAME)
    hub.statuses.clear()
    assert fingerprint(NAME) == fingerprint(str(folder))


def test_a_hub_out_of_reach_is_told_from_a_wrong_name(hub):
    hub.statuses["config.json"] = 404
    with raising("model_not_found"):
        require_model("someone/smal")
    unplug(hub)
    with raising("hub_unreachable"):
        require_model(NAME)


def test_a_shard_that_the_index_lists_must_be_there(hub, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / hub.shards[1]).unlink()
    del hub.files[hub.shards[1]]
    for model in (NAME, str(copy)):
        with raising("model_incomplete", naming=f"lacks {hub.shards[1]}, which its {INDEX} lists"):
            weight_files(model)


def test_shards_are_fetched_together_and_once_for_all_ranks(hub):
    together = threading.Barrier(len(hub.shards), timeout=30)
    hub.before_sending = lambda name: name in hub.shards and together.wait()
    with ThreadPoolExecutor(4) as ranks:
        found = list(ranks.map(weight_files, [NAME] * 4))
    assert [[each.name for each in paths] for paths in found] == [hub.shards] * 4
    asked = sorted(each for each in hub.requests if each[1] in hub.shards)
    assert asked == [(method, name) for method in ("GET", "HEAD") for name in hub.shards]
    assert not together.broken


def test_a_check_of_the_name_and_a_weightless_model_fetch_only_the_config(hub):
    require_model(NAME)
    meta_model(NAME, torch.float32)
    assert {name for method, name in hub.requests if method == "GET"} & set(hub.files) == {"config.json"}


@pytest.mark.parametrize("told", [True, False], ids=["HF_HUB_OFFLINE", "unplugged"])
def test_a_cached_model_loads_and_saves_without_the_hub(hub, folder, tmp_path, monkeypatch, told):
    for name in hub.files:  # As `hf download` leaves the cache: with no note of the files that do not exist.
        hf_hub_download(NAME, name)
    unplug(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", told)
    assert fingerprint(NAME) == fingerprint(str(folder))
    save_model(load_model(str(require_model(NAME)), torch.float32), ModelSpec(NAME), Ranks(), tmp_path / "saved")
    assert (tmp_path / "saved/tokenizer.json").is_file()


def test_a_file_that_the_hub_once_lacked_is_still_missing_in_an_outage(hub):
    assert find_file(NAME, "generation_config.json") is None
    unplug(hub)
    assert find_file(NAME, "generation_config.json") is None


def test_a_cached_model_without_safetensors_goes_by_its_name_without_the_hub(hub):
    hub.files = {"config.json": json.dumps({}).encode(), "pytorch_model.bin": b"weights"}
    paths = [Path(hf_hub_download(NAME, name)) for name in hub.files]
    unplug(hub)
    assert fingerprint(NAME) == NAME
    paths[1].unlink()
    with raising("hub_unreachable"):
        fingerprint(NAME)
