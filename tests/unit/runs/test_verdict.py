"""The verdict: which problems it pairs, what it says, and how it follows from a run directory."""

import json

import pytest

from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.envs.evaluation import PROBLEMS_WITH_TEXT, evaluation_of
from grpo_trainer.runs.directory import RunDirectory
from grpo_trainer.runs.evaluations import run_verdict
from grpo_trainer.runs.report.findings import findings
from grpo_trainer.runs.report.main import write_report
from grpo_trainer.runs.report.records import read_run
from grpo_trainer.runs.verdict import judge
from grpo_trainer.wire.episodes import Episode, Sample
from grpo_trainer.wire.problems import Problem
from grpo_trainer.wire.rollouts import EvaluationResult


def episode(score, text="An answer."):
    """A score of None stands for an episode that a tool broke off."""
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
    outcome = {"failure": "a tool raised"} if score is None else {"reward_parts": {"exact": score}}
    return Episode([], messages=chat, prompt_messages=1, **outcome)


def results(scores, env="sums", grader="exact"):
    """`scores` has, for each problem's number, a score or a list of them."""
    listed = {number: each if isinstance(each, list) else [each] for number, each in dict(scores).items()}
    groups = [(Problem(f"Say {number}.", str(number)), list(map(episode, each))) for number, each in listed.items()]
    return evaluation_of(groups, env, grader).problems


def first_right(count, total=32):
    return results({number: float(number < count) for number in range(total)})


def test_32_problems_cannot_tell_a_small_gain_and_can_a_large_one():
    assert judge(first_right(10), first_right(14)).lines[0].startswith("32 problems cannot tell the two apart")
    verdict = judge(first_right(10), first_right(26))
    figures = verdict.as_dict()
    assert [figures[name] for name in ("finding", "gain", "won", "lost", "problems")] == ["better", 0.5, 16, 0, 32]
    low, high = figures["interval_95"]
    assert 0 < low < 0.5 < high and f"+0.500 (95% interval {low:+.3f} to {high:+.3f})" in verdict.sentence
    assert verdict.sentence.startswith("Better") and not verdict.notes
    assert judge(first_right(26), first_right(10)).sentence.startswith("Worse")


def test_problems_are_paired_by_content_when_the_set_has_changed():
    before = results({number: number % 2 for number in range(30)})
    after = results({number: number % 2 for number in reversed(range(10, 45))})
    verdict = judge(before, after)
    assert (verdict.accuracy.problems, verdict.accuracy.won, verdict.accuracy.lost) == (20, 0, 0)
    assert verdict.notes == ["25 problem(s) are in only one of the two evaluations, and are left out."]


def test_any_part_of_a_problem_tells_it_from_another_and_the_order_of_its_columns_does_not():
    def identity(problem, env="sums", grader="exact"):
        return evaluation_of([(problem, [episode(1)])], env, grader).problems[0].id

    columns = {"a": {"x", "y", "z"}, "b": {1: "one", "two": 2}}
    usual = Problem("?", "1", columns)
    others = [
        Problem("!", "1", columns),
        Problem("?", "2", columns),
        Problem("?", "1"),
        Problem("?", "1", columns, {"c": 1}),
    ]
    assert len({*map(identity, [usual, *others]), identity(usual, env="other"), identity(usual, grader="math")}) == 7
    assert identity(Problem("?", "1", dict(reversed(columns.items())))) == identity(usual)
    assert identity(usual) == "02573f3696e99d50274b"  # Stored runs hold it, so it must never change.


def test_replicas_and_repeated_rows_add_no_evidence():
    verdict = judge(first_right(10) * 3, first_right(14) * 3)
    assert verdict.accuracy == judge(first_right(10), first_right(14)).accuracy


def test_two_environments_with_the_same_prompts_are_kept_apart():
    right, wrong = dict.fromkeys(range(10), 1), dict.fromkeys(range(10), 0)
    found = judge(results(right, "a") + results(wrong, "b"), results(right, "b") + results(wrong, "a")).accuracy
    assert (found.problems, found.won, found.lost) == (20, 10, 10)
    assert judge(results(right, "a"), results(right, "b")).as_dict()["gain"] is None


def test_a_failed_episode_keeps_its_place_counts_as_the_worst_and_is_named():
    verdict = judge(results({0: -3, 1: -1, 2: 1}), results({0: -3, 1: None, 2: 1}))
    assert (verdict.accuracy.problems, verdict.accuracy.gain) == (3, 0)
    assert (verdict.score.won, verdict.score.lost, verdict.score.gain) == (0, 1, pytest.approx(-2 / 3))
    assert "0 episode(s) before and 1 after" in verdict.notes[-1]


def test_partial_credit_is_compared_beside_the_accuracy_on_any_scale():
    for scale in (1e-4, 0.02):
        before, after = (results({at: scale * (at % 10 + gain) for at in range(100)}) for gain in (0, 2))
        verdict = judge(before, after)
        assert (verdict.accuracy.finding, verdict.score.finding) == ("undecided", "better")
        assert verdict.score.interval_95[0] < 2 * scale < verdict.score.interval_95[1]
        assert verdict.notes[0].startswith("Better: the first grader's mean score")


@pytest.mark.parametrize(
    ("after", "pass_at_4", "said"),
    [
        (lambda at: [at % 2] * 4, 0.5, "Sampling has narrowed"),
        (lambda at: [1, 1, 1, 0], 1, "may only have sharpened"),
        (lambda at: [0, 0, 0, 1], 1, "Nothing shows"),
        (lambda at: [0] * 4, 0, "more than a narrowing"),
    ],
)
def test_pass_at_k_shows_whether_sampling_has_narrowed(after, pass_at_4, said):
    before = results({at: [1, 0, 0, 0] for at in range(60)})
    verdict = judge(before, results({at: after(at) for at in range(60)}), samples=4)
    assert [each.before for each in verdict.pass_at.values()] == pytest.approx([0.25, 0.5, 1])
    assert verdict.pass_at[4].after == pass_at_4 and said in verdict.notes[-1]


def test_texts_are_kept_with_their_ends_and_bounded():
    long = Problem("Begin " + "x" * 10**5, "y" * 10**4)
    groups = [(long, [episode(1, "z" * 10**5 + " so 42\ud83d")])] * (PROBLEMS_WITH_TEXT + 1)
    first, *_, last = evaluation_of(groups, "sums", "exact").problems
    assert first.prompt.startswith("Begin x") and first.answer.endswith(" so 42?") and first.reference.endswith("y")
    assert len(first.prompt + first.reference + first.answer) < 3400
    assert (last.answer, last.scores) == (None, [1])


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(TrainConfig.from_flags(model_name="unused", save_path=tmp_path))


def evaluate(directory, step, count, kept=True, tokens="8"):
    result = EvaluationResult(
        0, "id", count, 32, "sums", problems=first_right(count), flags={"--max-new-tokens": tokens}
    )
    if kept:
        directory.record_problems(step, [result])
    directory.record_metrics({"step": step, "eval/accuracy": count / 32, "eval/prompts": 32})


def test_a_resume_forgets_the_evaluations_after_its_checkpoint(directory):
    for step, count in ((0, 10), (5, 12), (10, 30)):
        evaluate(directory, step, count)
    with open(directory.path / "evaluations.jsonl", "a") as file:
        file.write('{"step": 15, "fla')
    assert run_verdict(directory.path).sentence.startswith("Verdict on step 10 against step 0. Better")
    directory.rewind(7)
    assert run_verdict(directory.path).accuracy.won == 2
    evaluate(directory, 10, 2, tokens="4")
    verdict = run_verdict(directory.path)
    assert (verdict.accuracy.lost, verdict.accuracy.finding) == (8, "worse")
    assert len(verdict.notes) == 1 and "--max-new-tokens" in verdict.notes[0]
    stored = json.loads((directory.path / "evaluations.jsonl").read_text().splitlines()[0])["problems"][3]
    assert stored | {"id": ""} == {
        "id": "",
        "scores": [1],
        "prompt": "Say 3.",
        "reference": "3",
        "answer": "An answer.",
    }


def test_without_two_records_it_says_why_there_is_no_verdict(directory):
    assert run_verdict(directory.path).sentence.startswith("No verdict: no held-out answers were graded")
    evaluate(directory, 0, 10)
    assert run_verdict(directory.path).lines == ["No verdict: the only evaluation is that of step 0."]


def test_a_run_that_began_without_records_of_its_problems_says_so(directory):
    evaluate(directory, 0, 0, kept=False)
    evaluate(directory, 5, 20)
    verdict = run_verdict(directory.path)
    assert verdict.accuracy is None and "no record of each problem at step 0 (release 0.1.0" in verdict.sentence
    evaluate(directory, 10, 22)
    verdict = run_verdict(directory.path)
    assert "step 10 against step 5" in verdict.sentence and "no record of each problem at step 0" in verdict.notes[0]


def test_the_report_gives_the_verdict_and_warns_of_a_fall_that_only_pairing_shows(directory):
    evaluate(directory, 0, 20)
    evaluate(directory, 5, 13)
    assert ["Held-out accuracy fell" in each for each in findings(read_run(directory.path, "run"))] == [True]
    write_report(directory.path)
    assert run_verdict(directory.path).sentence in (directory.path / "report.html").read_text()


@pytest.mark.parametrize(("graded", "more"), [(None, ""), ("9.", ""), ("nine", "\nthe agent returned: nine")])
def test_a_held_out_answer_has_every_turn_of_the_model_and_none_of_the_prompt(graded, more):
    said = [("user", "1"), ("assistant", "2"), ("user", "3"), ("assistant", "call"), ("tool", "9"), ("assistant", "9.")]
    messages = [{"role": role, "content": text} for role, text in said]
    episode = Episode([Sample(range(9), [3, 7])], messages=messages, prompt_messages=5, reward_parts={"g": 1.0})
    episode.completion = graded
    [result] = evaluation_of([(Problem(messages[:3]), [episode])], "env", "g").problems
    assert result.answer == "assistant: call\ntool: 9\nassistant: 9." + more
