"""The environment that environments/gsm8k_server.py offers for copying."""

import json

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.task import load_task
from tests.support.roles import ROOT


def test_the_example_poses_the_built_in_prompts_and_pays_for_the_right_number(tmp_path, monkeypatch):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(
            json.dumps({"question": f"{split}?", "answer": "So.\n#### 1,200"}) + "\n"
        )
    monkeypatch.setenv("GSM8K_DIR", str(tmp_path))
    own = load_task(TaskOptions.from_flags(env=f"{ROOT}/environments/gsm8k_server.py:Gsm8k"))
    built_in = load_task(TaskOptions.from_flags(env="gsm8k", data=str(tmp_path)))
    for ours, theirs in zip(own.train + own.held_out, built_in.train + built_in.held_out, strict=True):
        assert (ours.prompt, ours.answer) == (theirs.prompt, "1200")
    assert [own.environment.reward(own.train[0], each) for each in ("#### $1200.0", "#### 12", "1200")] == [1, 0.1, 0]
