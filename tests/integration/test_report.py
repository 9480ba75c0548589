"""A run's report in a real browser."""

import subprocess
import sys

from tests.unit.runs.test_report import make_run

SCRIPT = "</div></details><script>document.title = 'ran'</script><img src='http://127.0.0.1:9/x'>"
SOUND_STEP = {
    "reward/tied_share": 0.2,
    "completion/length_mean": 12.5,
    "completion/length_max": 16,
    "completion/cut_off_share": 0.1,
    "policy/entropy": 1.2,
    "policy/kl": None,
    "policy/logprob_gap_mean": 1e-6,
    "policy/logprob_gap_max": 3e-5,
    "train/grad_norm": 0.8,
    "train/skipped": None,
    "queue/dropped": 0,
    "time/step": 10.0,
    "time/wait": 6.0,
    "time/train": 2.5,
    "time/sync": 1.0,
}


def test_a_run_is_drawn_and_what_a_model_wrote_stays_text(tmp_path, visit):
    parts = {f"reward/part/{SCRIPT}": 0.5, "reward/part/$\\frac$": 0.1}
    run = make_run(
        tmp_path / "<b>run", figures=lambda _: parts, answers=("\x1b[2J\ud800", SCRIPT), system_prompt=SCRIPT
    )
    (run / "logs").mkdir()
    (run / "logs/env.log").write_text("".join(f"12:00:00 grpo-env: warning: {n} of {SCRIPT}\n" for n in (1, 2)))
    done = subprocess.run([sys.executable, "-m", "grpo_trainer.cli", "report", run], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{run / 'report.html'}\n"), done.stderr

    page = visit(run / "report.html")
    assert page.title() == "<b>run · GRPO report" and page.locator("script, img").count() == 0
    assert page.inner_text("#state") == "tiny · finished"
    assert page.locator("#summary b").all_inner_texts() == [
        *("20 of 20", "0.075 → 0.975", "0.250 → 0.750", "200", "3.0e-05", "10.0 s", "3 min 20 s")
    ]
    drawn = page.locator("figure:has(svg) h3").all_inner_texts()
    assert {"Reward", "Held-out accuracy", "Answer length", "Entropy", "Log-prob gap"} < set(
        drawn
    ) and "KL" not in drawn
    assert page.locator("figure:has-text('time went') .legend span").all_inner_texts() == [
        *("waiting for groups 60%", "training 25%", "weight updates 10%", "the rest 5%")
    ]
    assert page.locator(".warnings li").all_inner_texts() == [f"From the log of env: 2 of {SCRIPT}"]
    group = page.locator(".group").last
    assert "Step 20" in group.inner_text() and group.locator(".prompt").inner_text() == "2 + 2?"
    best, worst = group.locator(".answer").all()
    assert [each.locator("b, .text").all_inner_texts() for each in (best, worst)] == [
        ["reward 1", SCRIPT],
        ["reward 0", r"\x1b[2J\ud800"],
    ]
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]
