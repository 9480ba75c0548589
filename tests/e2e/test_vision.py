"""A real vision model learns from what it sees, and a run on text pays nothing for that."""

import json
import random
import re
import subprocess
import sys

import pytest

from grpo_trainer.envs.shapes import MOST_WANTED, Shapes
from tests.support.demonstrations import write_rows
from tests.support.roles import ROOT, Role, read_metrics, with_torchvision


def test_no_role_imports_an_image_library_before_it_meets_an_image():
    roles = ("launcher.main", "envs.main", "rollout_api.service", "grading.calling", "engines.generate")
    code = f"import sys, {', '.join(f'grpo_trainer.{each}' for each in roles)}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "grpo_trainer.wire.images" in imported and not {"PIL", "torchvision", "cv2"} & set(imported)


@pytest.mark.slow
def test_the_manuals_run_learns_to_count_and_needs_the_pictures(tmp_path):
    [command] = re.findall(r"grpo-run (.*--env shapes.*)", (ROOT / "docs/vision.md").read_text().replace("\\\n", ""))
    flags = {"engine": "vllm", "single_copy": True, "save_path": "run", "seed": 0, "env": with_torchvision()}
    Role(tmp_path, "grpo-run", *command.split(), **flags).succeeds(3600)
    steps, (before, *_, after) = read_metrics(tmp_path / "run")
    assert after["eval/accuracy"] >= before["eval/accuracy"] + 0.2
    assert max(each["policy/logprob_gap_max"] for each in steps) < 1e-3

    problems = list(Shapes().eval_problems())
    shuffled = random.Random(0).sample(problems, len(problems))
    rows = [
        {"prompt": a.prompt, "answer": a.answer, "images": b.images} for a, b in zip(problems, shuffled, strict=True)
    ]
    data = write_rows(tmp_path / "shuffled.jsonl", rows)
    flags = {"data": data, "eval_data": data, "reward": "last_number", "max_new_tokens": 8, "json": True}
    evaluation = Role(tmp_path, "grpo-eval", model=f"run/step_{len(steps)}", engine="transformers", **flags)
    evaluation.succeeds(1200)
    accuracy = json.loads(evaluation.output.splitlines()[-1])["accuracy"]
    print(f"from {before['eval/accuracy']} to {after['eval/accuracy']}, and {accuracy} with shuffled pictures")
    assert accuracy < 1 / MOST_WANTED + 0.1
