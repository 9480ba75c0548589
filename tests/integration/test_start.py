"""An adapter that peft made is the start of a run: the server samples from it before a trainer comes, and after."""

import json

import pytest
from transformers import AutoTokenizer

from grpo_trainer.errors import UserError
from tests.support.adapters import NEW_TOKEN, TEMPLATE, save_adapter
from tests.support.errors import raising
from tests.support.models import gap, load
from tests.support.roles import read_metrics
from tests.support.training import ENVIRONMENTS, SMALL_STEPS, bridge_to, update

CHAT = [{"role": "user", "content": "Hi"}]
PROMPT = [5, 6, NEW_TOKEN, 7]
ON_VLLM = pytest.param("vllm", marks=pytest.mark.slow)


def gaps(server, *models):
    """From each model's log-probs of one sample to the server's."""
    [(ids, logprobs)], _ = server.generate(PROMPT, max_tokens=16, ignore_eos=True)
    return [gap(model, PROMPT, ids, logprobs) for model in models]


@pytest.mark.parametrize("engine", ["transformers", ON_VLLM])
def test_a_server_samples_from_the_adapter_until_a_trainer_has_changed_it(start, model_folder, tmp_path, engine):
    sft, base = save_adapter(tmp_path / "sft", model_folder("llama"), use_rslora=True), load(model_folder("llama"))
    server = start("grpo-serve", model=str(tmp_path / "sft"), engine=engine).ready()
    own, plain = gaps(server, sft, base)
    print(f"before a trainer: {own:.1e} from the adapter, {plain:.1e} from the base")
    assert own < 1e-4 and plain > 0.1

    expected = AutoTokenizer.from_pretrained(server.model).encode("Q: Hi<stop>A:", add_special_tokens=False)
    assert NEW_TOKEN in expected and server.post("/tokenize", {"messages": CHAT})["tokens"] == expected
    [(ids, _)], _ = server.generate(PROMPT, max_tokens=4, logit_bias={NEW_TOKEN: 100})
    assert ids == [NEW_TOKEN]  # The adapter's own EOS ends a completion.

    for kind in ("lora-single-copy", "lora"):  # The second trainer finds the first one's adapter in the server.
        with bridge_to(server, kind) as bridge:
            assert gaps(server, sft)[0] < 1e-4
            for _ in range(4):  # More versions than vLLM has slots.
                update(bridge)
            bridge.model.save(tmp_path / kind)
            trained, started = gaps(server, load(tmp_path / kind), sft)
            assert trained < 1e-4 and started > 0.1
            bridge._servers.links[0].pause()  # As a trainer does before its first adapter, which leaves a gap.
            bridge._servers.links[0].publish(bridge.version.next())
            assert gaps(server, sft)[0] < 1e-4

    with raising("merge_first", UserError), bridge_to(server, "broadcast"):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_run_starts_from_an_adapter_and_resumes(start, model_folder, tmp_path, engine):
    save_adapter(tmp_path / "sft", model_folder("llama"))
    flags = {"env": f"{ENVIRONMENTS}:Noisy", "engine": engine, "group_size": 4, "max_new_tokens": 8, "kl_coef": 0.1}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in (flags | SMALL_STEPS).items()]
    start("grpo-run", *words, model="sft", training_steps=2, max_staleness=0).succeeds()
    start("grpo-run", save_path="run", resume=True, training_steps=4).succeeds()

    steps, _ = read_metrics(tmp_path / "run")
    print([(each["policy/logprob_gap_mean"], each["policy/kl"]) for each in steps])
    assert len(steps) == 4 and max(each["policy/logprob_gap_mean"] for each in steps) < 1e-4
    assert steps[0]["policy/kl"] < 1e-8 < 1e-6 < min(each["policy/kl"] for each in steps[1:])
    saved = tmp_path / "run/adapter_step_4"
    assert AutoTokenizer.from_pretrained(saved).chat_template == TEMPLATE
    assert json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"] == model_folder("llama")
    start("grpo-eval", words[0], model=saved, engine="transformers", max_new_tokens=4).succeeds()
