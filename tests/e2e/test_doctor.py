import re

import pytest

from grpo_trainer.bridge.trainer.broadcast import BucketPacker
from grpo_trainer.bridge.trainer.probe import Probe
from grpo_trainer.config.roles import DoctorConfig
from grpo_trainer.doctor.main import BRIDGES, main
from tests.support.roles import fault_switch, with_torchvision


def verdicts(output):
    lines = output.split("```")[1].splitlines()
    return {name: rest for name, _, rest in (line.partition(": ") for line in lines) if name in BRIDGES}


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_every_bridge_that_can_run_here_passes(start, engine):
    doctor = start("grpo-doctor", engine=engine)
    doctor.succeeds(seconds=900)
    print(doctor.output)
    expected = dict.fromkeys(BRIDGES, "passed") | ({"colocated": "cannot run"} if engine == "vllm" else {})
    assert {name: rest.partition(";")[0] for name, rest in verdicts(doctor.output).items()} == expected
    assert " lora-single-copy passed" in " ".join(doctor.output.split())  # The table's row, not cut short.


def failure(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(SystemExit, match="A bridge failed"):
        main(DoctorConfig.from_flags(engine="transformers", bridges=("broadcast",)))
    return verdicts(capsys.readouterr().out)["broadcast"]


def test_a_server_that_skips_one_tensor_fails_by_its_name(capsys, monkeypatch, tmp_path):
    (tmp_path / "fault").write_text("skip")
    for name, value in fault_switch(tmp_path / "fault").items():
        monkeypatch.setenv(name, value)
    assert "FAILED; After the update, the checksum of model.layers.0." in failure(capsys, monkeypatch, tmp_path)


def test_a_skipped_tensor_fails_even_if_every_proof_of_the_bridge_is_blind(capsys, monkeypatch, tmp_path):
    name, make = "model.layers.1.self_attn.o_proj.weight", BucketPacker.__init__

    def with_a_frozen_tensor(packer, model):
        make(packer, model)
        packer.tensors = packer.tensors | {name: packer.tensors[name].detach().clone()}

    monkeypatch.setattr(BucketPacker, "__init__", with_a_frozen_tensor)
    monkeypatch.setattr(Probe, "check", lambda *_: 0.0)
    assert "The server's log-probs differ from the checkpoint's" in failure(capsys, monkeypatch, tmp_path)


@pytest.mark.slow
def test_for_a_wrapped_hybrid_model_with_experts_it_says_which_bridges_work_and_why_not_the_others(start, model_folder):
    doctor = start("grpo-doctor", model=model_folder("qwen3_5_moe"), engine="vllm", env=with_torchvision())
    doctor.succeeds(seconds=900)
    print(doctor.output)
    found = verdicts(doctor.output)
    assert [name for name, rest in found.items() if rest.startswith("passed")] == ["broadcast", "lora", "restart"]
    for name, remedy in (("single-copy", "--use-shared-memory"), ("lora-single-copy", "--no-single-copy")):
        assert re.match(f"cannot run; .*rearranges the experts.*{remedy}", found[name])


@pytest.mark.slow
def test_a_model_that_the_engine_cannot_serve_is_no_failure_of_a_bridge(start, model_folder):
    doctor = start("grpo-doctor", model=model_folder("qwen3_5"), engine="transformers", bridges="broadcast")
    assert doctor.wait() == 1 and "None of these bridges can run here" in doctor.output
    assert re.match("cannot run; .*attention-only.*--engine vllm", verdicts(doctor.output)["broadcast"])
