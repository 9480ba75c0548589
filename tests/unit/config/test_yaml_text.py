"""Whatever a config file holds, it gives a config or a UserError."""

import json
import os
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.config.fields import flags_of
from grpo_trainer.config.files import plain_values, save_config
from grpo_trainer.config.roles import RunConfig
from grpo_trainer.errors import UserError
from tests.support.errors import raising
from tests.support.fuzz import ODD
from tests.unit.config.test_config import from_file, run_config

ROUNDS = int(os.environ.get("GRPO_FUZZ_ROUNDS", "100"))
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
SCRAPS = [
    *(
        "1e400",
        "9" * 400,
        "9" * 5000,
        ".inf",
        "~",
        "~nobody/x",
        "~/x",
        "true",
        "--",
        "-h",
        "x" * 5000,
        "{{ a }}",
        "[",
        "!!int",
    ),
    *(
        r'"\ud83d"',
        r'"\udca9"',
        r'"\0"',
        r'"\U99999999"',
        "&a [*a]",
        "*b",
        "? [a]",
        "<<: {a: 1}",
        "%YAML 1.1",
        "---",
        "\t",
    ),
    *("[--config]", "[--save-path]", "[--resume, a]", "[--lr]", "http://[", "model:", ":", "a.py:", "/", "|\n  a", "é"),
]


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        ("stop: " + "[" * 100_000, "config_malformed", 2),
        ("".join(f"{' ' * n}a:\n" for n in range(2000)), "config_malformed", 33),
        (CHAIN, "config_malformed", 33),
        (BOMB, "config_malformed", 6),
        ("stop: &a [*a]", "config_malformed", 2),
        ("? [a]\n: 1", "config_malformed", 2),
        (r'system_prompt: "half \ud83d"', "config_malformed", 2),
        (r'data: "a\0b"', "config_malformed", 2),
        (r'data: "\U99999999"', "config_malformed", 2),
        ("training_steps: " + "9" * 5000, "flag_invalid", 2),
        ("optimization:\n  lr: 1e400", "flag_invalid", 3),
        ("reward: [exact]\nreward_weights:\n- 1e400", "flag_invalid", 4),
        ("chat_template_kwargs:\n  a: 1e400", "flag_invalid", 3),
    ],
    ids=lambda each: str(each)[:20],
)
def test_what_no_config_can_hold_gets_its_line(tmp_path, text, code, line):
    with raising(code, naming=f"line {line}:") as raised:
        from_file(tmp_path, f"model: m\n{text}")
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize("bad", ["\U0001f600".encode()[:2], b"\x1b"])
def test_bytes_that_are_no_text_get_their_line(tmp_path, bad):
    with raising("config_malformed", naming="line 3:"):
        from_file(tmp_path, "model: éééééééééééééééé\nlr: 1\ndata: ".encode() + bad + b"\n" * 20)


def test_a_huge_number_on_the_command_line_is_refused_by_its_flag():
    with raising("flag_invalid", naming="--training-steps"):
        run_config("--model", "m", "--training-steps", "9" * 400)


def test_aliases_an_escaped_emoji_and_a_stored_name_that_is_no_utf_8_are_read(tmp_path):
    config = from_file(tmp_path, 'model: &a m\nwandb_group: *a\nsystem_prompt: "\\ud83d\\ude00"')
    assert (config.records.wandb_group, config.system_prompt) == ("m", "\U0001f600")
    save_config(config := config.with_flags(data=os.fsdecode(b"caf\xe9.csv")), tmp_path / "saved.yaml")
    assert run_config("--config", str(tmp_path / "saved.yaml")) == config


@pytest.mark.parametrize("form", ["chat_template_kwargs: {}", "template:\n  chat-template-kwargs: {}"])
def test_a_mapping_of_template_variables_becomes_json(tmp_path, form):
    mapping = "{enable_thinking: false, a: [1, -2.5, 1e-5, null, True], b: {c: 'false', d: 007, e: high}}"
    found = from_file(tmp_path, f"model: m\n{form.format(mapping)}").template.chat_template_kwargs
    expected = {
        "enable_thinking": False,
        "a": [1, -2.5, 1e-5, None, True],
        "b": {"c": "false", "d": "007", "e": "high"},
    }
    assert found == json.dumps(expected)


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(SCALARS | st.text(st.characters(exclude_categories=["Cs", "Cc"])), st.lists, max_leaves=5)


@settings(max_examples=25)
@given(st.dictionaries(st.text("ab_-é", min_size=1), VALUES))
def test_template_variables_that_are_written_as_json_keep_their_values(tmp_path_factory, variables):
    config = from_file(tmp_path_factory.getbasetemp(), f"model: m\nchat_template_kwargs: {json.dumps(variables)}")
    assert config.template.template_variables() == variables


def test_a_fuzzed_config_is_refused_or_can_be_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, accepted = random.Random(0), 0
    keys = [each.field for each in flags_of(RunConfig)] + [
        "vllm_args",
        "format_version",
        "config",
        "help",
        "lora",
        '""',
    ]
    for _ in range(ROUNDS):
        values = [
            rng.choice([*SCRAPS, json.dumps(rng.choice(ODD))] if rng.random() < 0.5 else list(map(json.dumps, ODD)))
            for _ in range(rng.randint(1, 2))
        ]
        text = ("model: m\n" + "".join(f"{rng.choice(keys)}: {each}\n" for each in values)).encode()
        at = rng.randrange(len(text))
        text = rng.choices([text, text[:at], text[:at] + rng.randbytes(1) + text[at + 1 :]], [8, 1, 1])[0]
        print(text[:300])
        with suppress(UserError):
            config = from_file(tmp_path, text, *["--resume"] * (rng.random() < 0.2))
            json.dumps(plain_values(config), ensure_ascii=False, allow_nan=False).encode()
            accepted += 1
    assert 0 < accepted < ROUNDS
