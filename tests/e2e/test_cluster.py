"""Runs that spread over machines, and the token that guards them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import yaml

from grpo_trainer.bridge.server.updates import WeightUpdates
from grpo_trainer.config.options import QueueOptions
from grpo_trainer.engines import router as router
from grpo_trainer.engines.generate import generate_route
from grpo_trainer.engines.openai import OpenAiRoutes
from grpo_trainer.engines.prompts.routes import PromptRoutes
from grpo_trainer.envs import data_service as data
from grpo_trainer.grading import main as reward
from grpo_trainer.rollout_api.service import RolloutService
from tests.support.chaos import steps_done
from tests.support.cluster import TOKEN, Cluster
from tests.support.models import gap, load
from tests.support.roles import ROOT, read_metrics
from tests.support.training import ENVIRONMENTS

JOB_GROUP = ROOT / "scripts/skypilot.yaml"
PROMPT = list(range(40))


@pytest.fixture
def cluster(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        yield cluster


def assert_serves(cluster, node, url, checkpoint, base):
    status, body = cluster.call(node, f"{url}/generate", {"prompt": PROMPT, "ignore_eos": True})
    assert status == 200, body
    [ids], [positions] = json.loads(body)["token_ids"], json.loads(body)["logprobs"]
    logprobs = [next(iter(each[0].values())) for each in positions]
    gaps = [gap(load(each), PROMPT, ids, logprobs) for each in (checkpoint, base)]
    print("{}: gap {:.1e}, from the base {:.1e}".format(url, *gaps))
    assert gaps[0] < 1e-3 and gaps[1] > 0.02


def assert_guarded(cluster, node, url, routes):
    basic, wrong = f'user = "anyone:{TOKEN}"', TOKEN[:-1] + "x"
    for method, path in {*routes, ("GET", "/no/such/route")} - {("GET", "/health")}:
        for credentials in ("", f'header = "Authorization: Bearer {wrong}"', f'user = "{TOKEN}:{wrong}"'):
            assert cluster.call(node, url + path, None, method, credentials)[0] == 401, (url, path, credentials)
    assert cluster.call(node, f"{url}/health", credentials="")[0] == 200
    assert cluster.call(node, f"{url}/no/such/route", credentials=basic)[0] == 404
    print(f"{url}: {len(routes)} routes are guarded")


def table(routes):
    return [(each.method, each.path) for each in routes]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_the_job_group_trains_behind_its_token_and_outlives_a_preemption(
    cluster, engine, model_folder, store, tmp_path
):
    header, *tasks = yaml.safe_load_all(JOB_GROUP.read_text())
    rows = [{"prompt": f"Say {number}.", "answer": "1"} for number in range(60)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model, run = model_folder("qwen2"), tmp_path / "run/trainer"
    chosen = {"MODEL": model, "ENGINE": engine, "DATA": tmp_path / "rows.json", "ENVIRONMENT": "dataset", "LR": 1e-3}
    chosen |= {"REWARD": f"{ENVIRONMENTS}:noise", "RUN": run.parent, "MAX_LEN": 128, "MAX_NEW_TOKENS": 8}
    chosen |= {"EPOCHS": 1.5, "BATCH_SIZE": 4, "GROUP_SIZE": 4}
    assert set(chosen) <= {name for task in tasks for name in task["envs"]}
    (checkout := tmp_path / "checkout").mkdir()
    (checkout / "scripts").symlink_to(ROOT / "scripts")
    hosts = {task["name"]: [f"{task['name']}-{at}.grpo" for at in range(task.get("num_nodes", 1))] for task in tasks}
    for host in (each for names in hosts.values() for each in names):
        cluster.add(host)

    def launch(task):
        names = hosts[task["name"]]
        variables = {name: chosen.get(name, usual) for name, usual in task["envs"].items()}
        variables |= {"SKYPILOT_JOBGROUP_NAME": header["name"], "SKYPILOT_NUM_NODES": len(names)}
        variables |= {"SKYPILOT_NUM_GPUS_PER_NODE": 0, "OMP_NUM_THREADS": 1}
        return [
            cluster.start(each, task["run"], checkout, SKYPILOT_NODE_RANK=at, **variables)
            for at, each in enumerate(names)
        ]

    [primary] = [task for task in tasks if task["name"] in header["primary_tasks"]]
    others = {task["name"]: launch(task) for task in tasks if task is not primary}
    here, servers = "trainer-0.grpo", [f"http://{each}:9001" for each in hosts["rollout"]]
    served = OpenAiRoutes(None, None, "name"), PromptRoutes(None), WeightUpdates(None, None)
    tables = {
        "http://data-0.grpo:8001": table(data.routes(None, None, "dataset")),
        "http://reward-0.grpo:8002": table(reward.routes(None)),
        "http://api-0.grpo:8000": table(RolloutService(store, QueueOptions()).routes()),
        servers[0]: table([generate_route(None), *(route for part in served for route in part.routes())]),
        "http://rollout-0.grpo:9000": table(router.routes(None)),
    }
    for url, routes in tables.items():
        others["rollout"][0].until(lambda: cluster.call(here, f"{url}/health")[0] == 200)  # noqa: B023
        if engine == "vllm" and url in servers:  # Its own routes too.
            paths = json.loads(cluster.call(here, f"{url}/openapi.json")[1])["paths"]
            routes += [
                (method.upper(), path.replace("{", "").replace("}", "")) for path in paths for method in paths[path]
            ]
        assert_guarded(cluster, here, url, routes)
    for method, path in set(tables[servers[0]]) - set(tables["http://rollout-0.grpo:9000"]):
        assert cluster.call(here, f"http://rollout-0.grpo:9000{path}", None, method)[0] in (404, 405)

    trainers = launch(primary)
    trainers[0].until(lambda: steps_done(run) >= 11)
    assert not any(TOKEN in " ".join(each.cmdline()) for each in cluster.processes())
    for role in trainers:  # A preemption takes the whole machine.
        for process in (*psutil.Process(role.process.pid).children(recursive=True), role.process):
            process.kill()
    assert steps_done(run) < 20
    for role in (trainers := launch(primary)):
        role.succeeds()
    assert "resumed from" in trainers[0].output

    steps, evaluations = read_metrics(run)
    assert [each["step"] for each in steps] == list(range(1, 21))  # 1.5 epochs of 54 prompts, 4 a step.
    assert sum(each["replay/share"] for each in steps) > 3 and evaluations[-1]["eval/prompts"] == 6
    assert max(each["staleness/max"] for each in steps) <= 1
    for url in servers:
        assert_serves(cluster, here, url, run / "step_20", model)
    served = json.loads(cluster.call(here, "http://rollout-0.grpo:9000/health")[1])["answered"]
    print(f"answered by each server: {served}")
    assert len(served) == 2 and min(served) > 0
    for role in others.pop("environment"):
        role.succeeds()
    for role in (each for roles in others.values() for each in roles):
        os.killpg(role.process.pid, signal.SIGTERM)
    psutil.wait_procs(cluster.processes(), timeout=30)
    assert cluster.processes() == []
    written = [each for each in tmp_path.rglob("*") if each.is_file() and "checkout" not in each.parts]
    assert not [each for each in written if TOKEN.encode() in each.read_bytes()]


@pytest.mark.slow
def test_skypilots_own_loader_accepts_the_job_group(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "sky"], check=True)
    subprocess.run([tmp_path / "sky/bin/pip", "install", "--quiet", "skypilot==0.14.1"], check=True)
    script = f"""
from sky.utils import dag_utils
dag = dag_utils.load_job_group_from_yaml("{JOB_GROUP}", secrets_overrides=[("GRPO_TOKEN", "{TOKEN}")])
print(dag.is_job_group(), dag.primary_tasks, sorted(each.name for each in dag.tasks))
"""
    variables = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = ["unshare", "--map-root-user", "--net", tmp_path / "sky/bin/python", "-c", script]
    said = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert said.splitlines()[-1] == "True ['trainer'] ['api', 'data', 'environment', 'reward', 'rollout', 'trainer']"


@pytest.mark.slow
@pytest.mark.parametrize("bridge", ["shared_vllm", "lora_only"])
def test_two_trainer_nodes_and_an_inference_node_that_shares_no_disk(cluster, model_folder, tmp_path, bridge):
    for name in ("trainer-0", "trainer-1", "inference"):
        cluster.add(name)
    (tmp_path / "debian").write_text(
        "127.0.1.1 trainer-0\n" + (tmp_path / "hosts").read_text().replace(" trainer-0", " other")
    )
    cluster.run("trainer-0", f"mount --bind {tmp_path}/debian /etc/hosts")  # Its own name is on loopback.
    for name in ("run", "elsewhere"):
        (tmp_path / name).mkdir()
    model = Path(model_folder("qwen2"))
    cluster.run(
        "inference",
        f"cd {tmp_path}; mount -t tmpfs none run; mount -t tmpfs none elsewhere; mount -t tmpfs none /var/tmp",
    )
    cluster.run("inference", f"cp -r {model} {tmp_path}/elsewhere")
    variables = {
        "MODEL": model,
        "ENGINE": "vllm",
        "ENVIRONMENT": f"{ENVIRONMENTS}:Noisy",
        "SAVE_PATH": "run",
        "STEPS": 3,
    }
    variables |= {"MAX_LEN": 128, "MAX_NEW_TOKENS": 8, "GPUS": 1, "TENSOR_PARALLEL": 1, "SERVERS_A_NODE": 1}
    variables |= {"SERVER_HOSTS": "inference", "TRAINER_HOSTS": "trainer-0 trainer-1", "OMP_NUM_THREADS": 1}
    recipe, elsewhere = (
        ROOT / "scripts/multi_node.sh",
        {"MODEL": tmp_path / "elsewhere" / model.name, "TMPDIR": "/var/tmp"},
    )
    cluster.start(
        "inference", f"exec {recipe} serve {'--enable-lora' * (bridge == 'lora_only')}", **variables | elsewhere
    )
    flags = f"--weight-bridge-mode {bridge} --max-staleness 0 --lr 1e-3 --gradient-accumulation-steps 16"
    for role in [cluster.start(f"trainer-{at}", f"exec {recipe} train {at} {flags}", **variables) for at in (0, 1)]:
        role.succeeds()
    steps, _ = read_metrics(tmp_path / "run")
    assert len(steps) == 3 and max(each["policy/logprob_gap_max"] for each in steps) < 1e-3
    assert_serves(cluster, "trainer-1", "http://inference:9001", next(tmp_path.glob("run/*step_3")), model)


def test_off_loopback_a_role_starts_only_with_a_token_or_a_waiver(cluster, tmp_path):
    cluster.add("node")
    assert (
        "GRPO_TOKEN or GRPO_TOKEN_FILE, or pass --trusted-network"
        in cluster.start("node", "grpo-api --host 0.0.0.0", GRPO_TOKEN="").refusal()
    )
    assert "16 or more" in cluster.start("node", "grpo-api --host 0.0.0.0", GRPO_TOKEN="short").refusal()
    assert "holds a password" in cluster.start("node", "grpo-env --atropos-url http://a:b@node:8000").refusal()
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    api = cluster.start(
        "node", "exec grpo-api --host 0.0.0.0 --port 8000", GRPO_TOKEN="", GRPO_TOKEN_FILE=tmp_path / "token"
    )
    waived = cluster.start("node", "exec grpo-api --host 0.0.0.0 --port 8001 --trusted-network")
    for role in (api, waived):
        role.until_it_says("listening")
    statuses = [cluster.call("node", f"http://node:{port}/status", credentials="")[0] for port in (8000, 8001)]
    assert (*statuses, cluster.call("node", "http://node:8000/status")[0]) == (401, 200, 200)
    env = cluster.start("node", "grpo-env --atropos-url http://node:8000", GRPO_TOKEN=TOKEN[::-1])
    assert "give both the same GRPO_TOKEN" in env.refusal()
