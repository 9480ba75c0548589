"""A stranger, a web page or a bad request gets a refusal, and nothing else."""

import gzip
import json
import os
import pickle
import random
import shutil
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection
from itertools import product

import msgspec
import pytest
import requests
import torch
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.bridge.common.shared_memory import open_block
from grpo_trainer.bridge.server.engine_model import export
from grpo_trainer.bridge.trainer.single_copy import mapped_views
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import UserError
from grpo_trainer.model.loading import distinct_tensors, load_model, meta_model
from grpo_trainer.trainer.metrics import rollout_metrics
from grpo_trainer.wire import limits
from grpo_trainer.wire.atropos import PostedGroup, to_group
from grpo_trainer.wire.posted_checks import malformed, unfit_for
from grpo_trainer.wire.rollouts import EnvRegistration, Registration
from grpo_trainer.wire.weights import Manifest, SharedFile, WeightVersion
from tests.support.errors import raising
from tests.support.fuzz import API_REQUESTS, GROUP, SERVER_REQUESTS, VERSION, WEIGHT_REQUESTS, mutated, mutated_bytes
from tests.support.groups import TRAINER, assert_conserved, posted, registration
from tests.support.learning import config_of, samples_of
from tests.support.models import gap, load
from tests.support.training import bridge_to

CHROME = "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0"
PAGES = {
    "an image": {"User-Agent": CHROME, "Sec-Fetch-Site": "cross-site"},
    "a script": {"Origin": "http://page.example"},
    "a page on another local port": {"Sec-Fetch-Site": "same-site"},
    "an old browser": {"User-Agent": CHROME},
    "a name that was pointed at loopback": {"Host": "page.example:8000"},
}


@pytest.fixture
def reward_service(start):
    return start("grpo-reward", "--reward", "exact", "length").ready()


def test_no_web_page_can_drive_a_role(server, api, reward_service):
    api.post("/scored_data", posted())
    calls = [(api, "GET", "/reset_data"), (api, "POST", "/scored_data"), (reward_service, "POST", "/score")]
    calls += [(server, "POST", path) for path in ("/sleep", "/generate", "/v1/completions")]
    for name, headers in PAGES.items():
        for role, method, path in calls:
            assert requests.request(method, role.url + path, headers=headers).status_code == 403, (name, path)
    typed = {"User-Agent": CHROME, "Sec-Fetch-Site": "none"}
    assert requests.get(f"{api.url}/reset_data", headers=typed).status_code == 403
    assert requests.get(f"{api.url}/status", headers=typed).json()["accepted"] == 1
    assert requests.get(f"http://localhost:{server.port}/health").ok


def peak_bytes(role):
    with open(f"/proc/{role.process.pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def test_past_a_limit_of_the_api_the_refusal_names_it_and_memory_stays_capped(api):
    before, deep = peak_bytes(api), json.loads("[" * 40 + "]" * 40)
    bomb = gzip.compress(bytes(2**24)) * 256  # 4 GiB.
    reply = requests.post(f"{api.url}/scored_data", bomb, headers={"Content-Encoding": "gzip"})
    assert (reply.status_code, peak_bytes(api) - before < 2.2 * limits.BODY_BYTES) == (413, True)
    assert "too deeply" in requests.post(f"{api.url}/scored_data", b'{"images":' + b"[" * 10**6).text
    for path, body, named in [
        ("/scored_data", posted(generation_params={"a": deep}), "over 32 levels"),
        ("/scored_data", posted(tokens=[[1]] * 4097), "limit of 4096 a group"),
        ("/scored_data", posted(tokens=[[1] * (2**20 + 1)] * 2), "limit of 1048576"),
        ("/register", TRAINER | {"batch_size": 10**9}, "<= 65536"),
    ]:
        reply = api.request("POST", path, body)
        assert (reply.status_code, named in reply.text) == (422, True), reply.text
    assert api.get("/status")["accepted"] == 0


def test_past_a_limit_of_another_service_the_refusal_names_it(server, reward_service):
    for role, path in ((server, "/generate"), (server, "/v1/completions"), (reward_service, "/score")):
        with closing(HTTPConnection("127.0.0.1", role.port, timeout=60)) as connection:  # The body is never sent.
            connection.request("POST", path, headers={"Content-Length": str(limits.BODY_BYTES + 1)})
            assert connection.getresponse().status == 413
    assert "<= 4096" in server.request("POST", "/generate", {"prompt": [1], "n": 4097}).text
    assert "characters" in server.request("POST", "/generate", {"prompt": "a" * 2**21}).text
    assert "<= 4096" in reward_service.request("POST", "/score", {"items": [{}] * 4097}).text


def batter(role, examples, count, between=lambda: None):
    rng, statuses, logged = random.Random(0), Counter(), len(role.output)
    with requests.Session() as session:
        for number in range(count):
            if number % 100 == 0:
                between()
            method, path, example = rng.choice(examples)
            body = mutated_bytes(example, rng)
            reply = session.request(method, role.url + path, data=body, timeout=60)
            assert reply.status_code != 500, f"{path} {body[:900]} {reply.text}"
            statuses[reply.status_code] += 1
    print(dict(statuses))
    assert role.process.poll() is None and "Traceback" not in role.output[logged:], role.output[-3000:]
    assert sum(count for status, count in statuses.items() if status >= 400) >= count * 2 / 3


MANY = pytest.mark.parametrize("count", [400, pytest.param(15_000, marks=pytest.mark.slow)])


@MANY
def test_bad_requests_do_not_harm_the_api(api, count):
    def new_run():
        assert_conserved(api)
        api.request("GET", "/reset_data")
        api.post("/register", TRAINER | {"weight_version": {"attempt": "a", "number": 0}})
        api.post("/register-env", {"group_size": 2})

    batter(api, API_REQUESTS, count, new_run)


def test_no_integer_of_a_registration_fails_a_later_request(api):
    """What is accepted once is computed with at every poll, and an integer can be too large for a float."""
    good = {"/register": TRAINER | {"weight_version": VERSION, "max_staleness": 1}, "/register-env": {"group_size": 2}}
    later = [
        ("GET", "/status-env", {"env_id": 0}),
        ("POST", "/reserve", {"env_id": 0, "holding": [], "limit": 1}),
        ("POST", "/scored_data_list", [posted(env_id=0, weight_version=VERSION)] * 4),
        *(("GET", path, None) for path in ("/batch", "/status", "/info", "/metrics")),
    ]
    for path, kind in (("/register", Registration), ("/register-env", EnvRegistration)):
        fields = [each.name for each in msgspec.structs.fields(kind) if "int" in str(each.type)]
        assert len(fields) >= 2
        for name, value in product(fields, (10**400, -(10**400))):
            api.request("GET", "/reset_data")
            bodies = good | {path: good[path] | {name: value}}
            if all(api.request("POST", *each).ok for each in bodies.items()):
                assert [each[1] for each in later if api.request(*each).status_code == 500] == [], name
    assert "Traceback" not in api.output


@MANY
def test_bad_requests_do_not_harm_the_reward_service(reward_service, count):
    batter(
        reward_service, [("POST", "/score", {"items": [{"prompt": "a", "completion": "#### 1", "answer": "1"}]})], count
    )


@MANY
def test_bad_requests_do_not_harm_a_server(server, count):
    """vLLM's own routes are not ours to mend."""
    ours = [each for each in SERVER_REQUESTS if server.engine != "vllm" or each[1] == "/generate"]
    batter(server, ours, count // 2)
    with bridge_to(server) as bridge:
        own = [(method, path, {"attempt": bridge.version.attempt} | body) for method, path, body in WEIGHT_REQUESTS]
        batter(server, own, count // 2)
    with bridge_to(server):
        [(ids, logprobs)], _ = server.generate([1, 2, 3])
    assert gap(load(server.model), [1, 2, 3], ids, logprobs) < 1e-4


def test_a_group_that_the_api_accepts_never_trips_the_trainer():
    rng, run, accepted = random.Random(0), registration(vocab_size=300, max_token_len=99), 0
    for _ in range(5000):
        try:
            group = msgspec.json.decode(json.dumps(mutated(GROUP, rng)), type=PostedGroup, strict=False)
        except (msgspec.MsgspecError, UnicodeError):
            continue
        if not (malformed(group) or unfit_for(run, group)):
            accepted += 1
            msgspec.json.encode(rollout_metrics([to_group(group, 1.0)], WeightVersion("a", 0)))
            for sample in samples_of([group], config_of(mask_truncated=True, objective="dr_grpo"))[0]:
                advantages = sample.arrays["advantages"].tolist()
                numbers = torch.tensor([sample.temperature, *sample.arrays["weights"].tolist(), *advantages])
                assert numbers.isfinite().all() and len(advantages) == len(sample.positions)
    assert accepted > 500


def test_a_damaged_manifest_is_refused_or_maps_every_tensor_apart(model_folder):
    served, rng, refused = load(model_folder("qwen2")), random.Random(0), 0
    manifest = msgspec.to_builtins(export(served.parameters(), lambda: distinct_tensors(served)))
    outline = meta_model(model_folder("qwen2"), torch.float32)
    for _ in range(400):
        try:
            views = mapped_views(outline, msgspec.json.decode(json.dumps(mutated(manifest, rng)), type=Manifest))
        except (UserError, msgspec.MsgspecError):
            refused += 1
        else:
            torch.testing.assert_close(views, served.state_dict(), rtol=0, atol=0)
    assert refused > 300


@given(
    st.lists(
        st.sampled_from(
            [
                "lr",
                "reward",
                "resume",
                "seed",
                "env",
                ":",
                " ",
                "\n",
                "- ",
                "[",
                "]",
                "{",
                "}",
                "&a",
                "*a",
                "!!x",
                "?",
                "'",
                "1",
                "nan",
                "~",
                "é",
                "\0",
                "9" * 400,
            ]
        )
    )
)
def test_a_config_file_is_read_or_explained(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzzed.yaml"
    path.write_text("model: m\n" + "".join(pieces))
    try:
        assert parse(RunConfig, "grpo-run", ["--config", str(path)]).model_name.startswith("m")
    except SystemExit as ending:  # The parser has printed what is wrong.
        assert ending.code == 2
    except UserError as error:
        assert str(error)


def test_a_handle_opens_only_memory_that_a_role_made(tmp_path):
    with open(tmp_path / "grpo-weights-secret", "w+b") as file:
        file.write(b"secret")
        file.flush()
        for name in ("", "grpo-weights-secret"):
            with raising("memory_unreachable"):
                open_block(SharedFile(os.getpid(), file.fileno(), name, 6))


def test_shared_weights_are_their_owners_alone(embedded_server):
    with bridge_to(embedded_server):
        folder = f"/proc/{embedded_server.process.pid}/fd"
        paths = [
            each.path
            for each in os.scandir(folder)
            if os.path.exists(each.path) and "grpo-weights" in os.readlink(each.path)
        ]
        assert {os.stat(each).st_mode & 0o777 for each in paths} == {0o600}


class Marks:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_route_and_no_model_file_is_unpickled(server, model_folder, tmp_path):
    for _, path, _ in WEIGHT_REQUESTS:
        assert requests.post(server.url + path, pickle.dumps(Marks(tmp_path / "ran"))).status_code == 400
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(Marks(tmp_path / "ran"), folder / "pytorch_model.bin")
    with raising("pickled_weights"):
        load_model(str(folder), torch.float32)
    assert not (tmp_path / "ran").exists()


def test_a_models_own_code_runs_only_when_it_is_trusted(start, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    (folder / "mine.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'mine'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    flags = {"model": str(folder), "engine": "transformers", "env": {"HF_MODULES_CACHE": str(tmp_path / "modules")}}
    assert "pass --trust-remote-code" in start("grpo-serve", **flags).refusal()
    assert not (tmp_path / "ran").exists()
    start("grpo-serve", trust_remote_code=True, **flags).ready().generate([1, 2])
    assert (tmp_path / "ran").exists()
