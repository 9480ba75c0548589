"""What reaches each role from a recipe's variables and arguments, and from Atropos's command line. No role starts."""

import re
import subprocess

import pytest
from atroposlib.envs.base import BaseEnvConfig
from atroposlib.envs.server_handling.server_baseline import APIServerConfig
from atroposlib.envs.server_handling.server_manager import ServerManagerConfig

from grpo_trainer.cli.commands import COMMANDS
from grpo_trainer.config.engines import EngineOptions
from grpo_trainer.config.fields import flags_of
from grpo_trainer.config.flags import parse
from grpo_trainer.config.prompts import TemplateOptions
from grpo_trainer.config.roles import EnvConfig
from grpo_trainer.config.sft import DemonstrationOptions
from grpo_trainer.config.tasks import DataOptions
from grpo_trainer.envs import atropos_flags
from grpo_trainer.errors import UserError
from tests.support.recipes import RECIPES, SCRIPTS, calls_of, recipe
from tests.support.roles import BIN, ROOT

LORA = "scripts/lora_quick_test.sh"


def config_of(calls, *commands):
    """The config of the first of these commands that was started."""
    return next(calls[each].config for each in ("grpo-run", *commands) if each in calls)


def test_every_script_that_starts_a_trainer_counts_as_a_recipe():
    trains = r"(?m)^[^#]*(grpo-run|grpo-train --|^\s*(\S+ )?train --|/multi_node\.sh)"
    files = [each for each in (ROOT / "scripts").iterdir() if each.is_file() and not each.name.startswith("test")]
    shell = [each for each in files if each.suffix != ".py" and re.search(trains, each.read_text())]
    assert {f"scripts/{each.name}" for each in shell} == set(SCRIPTS)


def test_the_recipes_have_the_ranks_that_their_layouts_call_for():
    ranks = {path.partition("/")[2]: recipe(path).ranks for path in RECIPES}
    assert {name: count for name, count in ranks.items() if count > 1} == {
        "broadcast_14b.sh": 6,
        "multi_node.sh": 16,
        "multi_node_72b.sh": 48,
        "single_copy_14b.sh": 2,
        "skypilot.yaml": 2,
        "slurm.sh": 16,
        "split_node.sh": 4,
        "two_nodes.sh": 8,
    }


@pytest.mark.parametrize("path", RECIPES)
def test_a_server_on_gpus_of_its_own_is_given_its_share_and_one_gpu_is_left_to_the_plan(path):
    found = recipe(path)
    share = (found.serve or found.train).serving.gpu_memory_utilization
    assert share is None if found.gpus == 1 else found.run or share == 0.85
    assert not (found.train.uses_lora and re.search(r"--lr|^lr:", (ROOT / path).read_text(), re.M))


@pytest.mark.parametrize("path", SCRIPTS)
def test_a_recipe_takes_a_users_data_reward_and_dtype(path, tmp_path):
    (tmp_path / "my reward.py").touch()
    data, reward = "my questions.csv", f"{tmp_path}/my reward.py:reward"
    on_cluster = {"ENVIRONMENT": "dataset"} if path in ("scripts/slurm.sh", "scripts/skypilot.yaml") else {}
    calls = calls_of(path, folder=tmp_path, DATA=data, REWARD=reward, DTYPE="float16", EVAL_LIMIT=7, **on_cluster)
    source = config_of(calls, "grpo-data", "grpo-env")
    assert (source.dataset.data, source.env or "dataset") == (data, "dataset")
    assert config_of(calls, "grpo-reward", "grpo-env").graders.reward == (reward,)
    assert config_of(calls, "grpo-env").eval_limit == 7
    assert config_of(calls, "grpo-serve", "grpo-train").serving.dtype == "float16"
    assert on_cluster or {each.folder for each in calls.values()} == {str(tmp_path)}


def test_several_graders_are_listed_with_spaces_and_an_empty_limit_evaluates_everything():
    env = calls_of(LORA, REWARD="gsm8k last_number", EVAL_LIMIT="")["grpo-env"].config
    assert (env.graders.reward, env.eval_limit) == (("gsm8k", "last_number"), None)


def test_an_argument_goes_to_the_role_that_takes_it():
    arguments = [
        "--data",
        "my folder",
        "--lr=1e-4",
        "--reward",
        "gsm8k",
        "length",
        "--dtype",
        "float16",
        "--seed",
        "-3",
    ]
    arguments += ["--replay_fraction", "0.5", "--model", "mine", "--", "--enforce-eager"]
    calls = calls_of(LORA, *arguments, ENVIRONMENT="gsm8k", REWARD="exact", SERVER_SHARE=0.3)
    api, env, serve, train = (calls[f"grpo-{role}"].config for role in ("api", "env", "serve", "train"))
    assert (env.env, env.dataset.data, env.graders.reward, env.eval_limit) == (
        "gsm8k",
        "my folder",
        ("gsm8k", "length"),
        200,
    )
    assert (serve.serving.dtype, serve.serving.gpu_memory_utilization, serve.serving.vllm_args) == (
        "float16",
        0.3,
        ("--enforce-eager",),
    )
    assert (train.optimization.lr, train.serving.dtype, api.queue.replay_fraction) == (1e-4, "auto", 0.5)
    assert (env.sampling.seed, train.flag_values()["seed"], serve.model_name, train.model_name) == (
        -3,
        -3,
        "mine",
        "mine",
    )


@pytest.mark.parametrize("path", ["scripts/quickstart.sh", "scripts/split_node.sh", "scripts/legacy.sh"])
def test_an_argument_replaces_its_variable(path):
    calls = calls_of(path, "--env=dataset", "--data", "b.csv", "--dtype=float32", DATA="a.csv", ENVIRONMENT="gsm8k")
    env = config_of(calls, "grpo-env")
    assert (env.env, env.dataset.data, config_of(calls, "grpo-train").serving.dtype) == ("dataset", "b.csv", "float32")


def test_the_recipes_know_the_roles_of_every_flag():
    def names(config_type):
        return {name for each in flags_of(config_type) if not each.hidden for name in each.names}

    taken = {role: names(COMMANDS[role].config_type) for role in ("api", "env", "serve", "train")}
    taken["train"] -= names(EngineOptions) | names(TemplateOptions)  # Only a trainer that starts the server uses them.
    taken["train"] -= names(DemonstrationOptions) | names(DataOptions)  # Under SFT, which needs no recipe of roles.
    # A recipe chooses where its roles listen, and waits for a trainer, which a dry run would starve.
    flags = sorted(set().union(*taken.values()) - {"--host", "--port", "--trusted-network", "--dry-run"})
    script = f'source {ROOT}/scripts/roles.sh; for flag; do roles_taking "$flag"; done'
    said = subprocess.check_output(["bash", "-c", script, "-", *flags], env={"PATH": f"{BIN}:/usr/bin:/bin"}, text=True)
    expected = {flag: " ".join(role for role in taken if flag in taken[role]) for flag in flags}
    assert dict(zip(flags, said.splitlines(), strict=True)) == expected, "list it in roles_taking, in scripts/roles.sh"


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({"RANK": 8}, 8), ({"RANK": 0}, 16), ({"RANK": 3, "WORLD_SIZE": 4}, 16), ({"RANK": 8, "LORA_RANK": 32}, 32)],
)
def test_the_adapters_rank_is_not_a_torch_launchers(variables, rank):
    calls = calls_of(LORA, **variables)
    assert calls["grpo-train"].config.lora.lora_r == calls["grpo-serve"].config.serving.max_lora_rank == rank


def test_under_slurm_a_failed_node_ends_the_trainer_and_the_time_limit_leaves_time_to_save():
    trainer = calls_of("scripts/slurm.sh")["grpo-train"]
    assert "--kill-on-bad-exit=1" in trainer.srun_flags.split() and trainer.config.gradient_checkpointing
    opening = re.match(r"(#.*\n)+", (ROOT / "scripts/slurm.sh").read_text())[0]  # sbatch reads no further.
    assert {"--mem=0", "--signal=TERM@600"} <= set(" ".join(re.findall(r"(?m)^#SBATCH (.*)", opening)).split())


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(atropos_flags.log, "warning", lambda text, *values: said.append(text % values))
    return said


def test_atroposs_flags_are_translated_and_those_without_effect_are_named(warnings):
    line = (
        "serve --slurm False --openai.model_name Qwen --openai.base_url http://localhost:9005/v1 --data folder "
        "--openai.server_type vllm --openai.api_key secret --env.use_wandb False --env.total_steps -1 "
        "--env.group_size=4 --env.ensure_scores_are_not_same --env.max-token-length 99 --env.inference_weight 2 "
        "--env.rollout_server_url http://localhost:8005"
    )
    config = parse(EnvConfig, "grpo-env", atropos_flags.translate(line.split()))
    assert (config.server_urls, config.atropos_url) == (["http://localhost:9005"], "http://localhost:8005")
    assert (config.group_size, config.sampling.max_new_tokens, config.weight, config.dynamic_sampling) == (
        4,
        99,
        2,
        True,
    )
    assert config.dataset.data == "folder" and "secret" not in str(warnings)
    assert [each.split()[0] for each in warnings] == ["--openai.model_name", "--openai.api_key", "--env.total_steps"]


def test_no_flag_of_the_installed_atropos_passes_in_silence(warnings):
    groups = {"--env.": BaseEnvConfig, "--openai.": APIServerConfig, "--": ServerManagerConfig}
    for name in (prefix + field for prefix, model in groups.items() for field in model.model_fields):
        try:
            flags = atropos_flags.translate([name, "7"])
        except UserError as error:
            assert name in str(error) and "spelling" not in str(error)
        else:
            assert name not in flags and (flags[1:] == ["7"] or warnings.pop().startswith(f"{name} is not used"))


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("serve --slurm true", "--vllm-urls"),
        ("serve --env.thinking_mode", "--system-prompt"),
        ("serve --env.grup_size 4", "--env.grup_size is no flag"),
        ("serve --env.ensure_scores_are_not_same maybe", "true or false"),
        ("evaluate --slurm false", "grpo-eval"),
    ],
)
def test_what_atropos_would_do_otherwise_is_refused_with_a_remedy(line, remedy):
    with pytest.raises(UserError, match=remedy):
        atropos_flags.translate(line.split())


def test_the_gsm8k_server_refuses_in_one_sentence(start):
    script = ROOT / "environments/gsm8k_server.py"
    assert "--slurm has no counterpart" in start("python", script, "serve", "--slurm", "true").refusal()


@pytest.mark.parametrize("limit", [[], ["--eval-limit", "1319"]])
def test_the_gsm8k_server_warns_of_a_long_evaluation_that_nobody_chose(start, api, tmp_path, limit):
    for split, count in {"train": 8, "test": 1319}.items():
        rows = "".join(f'{{"question": "{split} {at}", "answer": "#### {at}"}}\n' for at in range(count))
        (tmp_path / f"{split}.jsonl").write_text(rows)
    # No server is needed so early, so the API's address stands for one.
    theirs = f"serve --slurm false --env.total_steps 5 --env.rollout_server_url {api.url} --openai.base_url {api.url}"
    env = start("python", ROOT / "environments/gsm8k_server.py", *theirs.split(), *limit, data=tmp_path)
    env.until_it_says("1319 held out")
    assert "grpo-env: warning: --env.total_steps is not used" in env.output
    assert bool(re.search(r"warning: .*all 1319 held-out problems.*--eval-limit", env.output)) == (not limit)
