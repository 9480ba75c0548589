from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from grpo_trainer.config.engines import choose_engine
from grpo_trainer.config.files import save_config
from grpo_trainer.config.flags import parse
from grpo_trainer.config.roles import EnvConfig, RunConfig, ServeConfig
from grpo_trainer.errors import UserError
from tests.support.errors import raising
from vllm_patching.versions import check_version


def run_config(*words):
    return parse(RunConfig, "grpo-run", list(words))


def from_file(folder, content, *words):
    (folder / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return run_config("--config", str(folder / "config.yaml"), *words)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_the_same_flags_mean(tmp_path, encoding):
    text = "model: '007'\r\nlr: 2e-5\r\nsingle-copy: Yes\r\ntraining_steps: 010\r\nseed: null\r\nmax-num-seqs: 4\r\n"
    flags = ["--model-name", "007", "--lr", "0.00002", "--single-copy", "--training-steps", "10", "--max-num-seqs=4"]
    assert from_file(tmp_path, text.encode(encoding)) == run_config(*flags)


def test_resume_may_stand_alone(tmp_path):
    assert run_config("--resume", "--model", "m") == run_config("--model", "m", "--resume")
    assert run_config("--resume", "--model", "m").records.resume == "newest"
    found = [from_file(tmp_path, f"model: m\nresume: {each}").records.resume for each in ("true", "no", "a/b")]
    assert found == ["newest", None, "a/b"]


def test_a_file_may_name_the_home_folder(tmp_path):
    assert from_file(tmp_path, "model: a\nsave_path: ~/runs").records.save_path == Path.home() / "runs"


def test_the_command_line_overrides_the_file(tmp_path):
    config = from_file(tmp_path, "model_name: a\nlr: 1\nsingle_copy: true", "--model", "b", "--no-single-copy")
    assert (config.model_name, config.optimization.lr, config.bridge.single_copy) == ("b", 1.0, False)


@given(
    st.builds(
        RunConfig.from_flags,
        model_name=st.text("ab/-_ :#=é0.", min_size=1),
        lr=st.floats(0, 1),
        single_copy=st.booleans(),
        lora_target_modules=st.sampled_from([(), ("q_proj",), ("q_proj", "v_proj")]),
        seed=st.none() | st.integers(-9, 9),
        save_path=st.sampled_from(["null", "a b/c", "1e5", "-x"]).map(Path),
        vllm_args=st.sampled_from([(), ("--max-num-seqs", "4"), ("--hf-overrides", '{"a": 1}')]),
    )
)
def test_a_saved_config_reads_back_equal(tmp_path_factory, config):
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    save_config(config, path)
    assert run_config("--config", str(path)) == config


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("model: a\nlr: 1\nlr: 2", "line 3: 'lr' is set twice"),
        ("model: a\n\tlr: 1", "line 2"),
        ("model: a\nmax_staleness:", "'max_staleness' has no value"),
        ("- model", "does not hold settings"),
        ("model: a\ntrain:\n  lr: 1", "'train' holds nested settings"),
        ("model: a\nsingle_copy: maybe", "write true or false"),
        ("model: a\ntraining_step: 5", "did you mean --training-steps"),
        ("model: a\nformat_version: 2", "format_version 2"),
        ("model: caf\xe9".encode("cp1252"), "in UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, named):
    with pytest.raises(UserError, match=named):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    "words",
    [
        "--lr nan",
        "--training-steps 0",
        "--max-staleness -1",
        "--temperature 0",
        "--top-p 1.5",
        "--group-size 1",
        "--group-size 7",
        "--vllm-port 70000",
        "--atropos-url localhost:8000",
        "--dual-clip 1",
        "--kl-coef -1",
        "--reward gsm8k --reward format",
        "--reward-weights 1 2 --reward gsm8k",
        "--updates-per-batch 0",
        "--train-layer-indices 1 --weight-bridge-mode lora_only",
        "--port 9000",
        "--host 127.0.0.2",
        "--replay-fraction 1",
        "--gpu-memory-utilization 45",
        "--colocate --single-copy",
        "--use-shared-memory --weight-bridge-mode lora_only",
        "--single-copy --weight-bridge-mode none",
        "--vllm-restart-interval 3 --sync-every 2",
        "--lora-layer-indices 3-1",
        "--lora-layer-indices first",
    ],
)
def test_a_bad_value_is_refused_by_its_flag(words):
    with pytest.raises(UserError, match=words.split()[0]):
        run_config("--model", "m", *words.split())


def test_other_flags_go_to_vllm_and_nowhere_else():
    config = parse(ServeConfig, "grpo-serve", ["--model", "m", "--max-num-seqs", "4", "--enforce-eager"])
    assert (config.serving.vllm_args, choose_engine(config.serving)) == (
        ("--max-num-seqs", "4", "--enforce-eager"),
        "vllm",
    )
    with raising("flag_unknown", naming="takes none of vLLM's"):
        choose_engine(config.with_flags(engine="transformers").serving)
    with raising("flag_unknown", naming="does not take '--max-num-seqs'"):
        parse(EnvConfig, "grpo-env", ["--max-num-seqs", "4"])


def test_an_untested_vllm_is_named():
    assert [check_version(each) for each in ("0.32.1+cpu", "0.33.0", "0.34.2", "0.35.0")] == [None] * 4
    assert "has not been tested" in check_version("0.36.0")
    with raising("engine_too_old", naming=r"vLLM 0\.9\.2 is older than 0\.32"):
        check_version("0.9.2")


def test_a_file_may_put_flags_under_their_groups_name(tmp_path):
    def read(text):
        (tmp_path / "run.yaml").write_text(f"model: m\n{text}")
        return parse(RunConfig, "grpo-run", ["--config", str(tmp_path / "run.yaml")])

    nested = read("optimization:\n  lr: 1e-4\n  adam-beta2: 0.95\nlora:\n  lora_r: 4")
    assert nested == read("lr: 1e-4\nadam_beta2: 0.95\nlora_r: 4")
    assert (nested.optimization.lr, nested.optimization.adam_beta2, nested.lora.lora_r) == (1e-4, 0.95, 4)
    for wrong in ("lr: 1\noptimization:\n  lr: 0.5", "lora:\n  lr: 0.5"):
        with raising("config_malformed"):
            read(wrong)


def test_a_moved_run_finds_its_own_inputs_and_leaves_other_paths_alone(tmp_path):
    for folder in ("moved/inputs", "users/inputs"):
        (tmp_path / folder).mkdir(parents=True)
        for name in ("data.jsonl", "reward.py"):
            (tmp_path / folder / name).touch()
    stored = {"model_name": "m", "data": f"{tmp_path}/users/inputs/data.jsonl"}
    stored["reward"] = [f"{tmp_path}/gone/inputs/reward.py:f", f"{tmp_path}/gone/inputs/other.py:f"]
    (tmp_path / "moved/config.yaml").write_text(yaml.safe_dump(stored))
    found = parse(RunConfig, "grpo-run", ["--resume", "--save-path", f"{tmp_path}/moved"]).flag_values()
    assert found["data"] == stored["data"]
    assert found["reward"] == (f"{tmp_path}/moved/inputs/reward.py:f", stored["reward"][1])
