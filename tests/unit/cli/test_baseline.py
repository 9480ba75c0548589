"""A verdict is on the weights: what else differs between its two sides is evened out, or named."""

import pytest

from grpo_trainer.cli.evaluate import _as_trained, _notes_on_templates
from grpo_trainer.config.roles import EvalConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.envs.evaluation import shaping_flags
from grpo_trainer.runs.prompting import save_prompting
from grpo_trainer.wire.prompts import Prompting


@pytest.mark.parametrize("sides", [("model_name", "baseline"), ("baseline", "model_name")])
def test_a_checkpoints_variables_go_to_both_models_and_its_template_gets_a_note(tmp_path, sides):
    save_prompting(Prompting(chat_template="{{ x }}", chat_template_kwargs={"x": 1, "y": 2}), tmp_path)
    config = EvalConfig.from_flags(**dict(zip(sides, (str(tmp_path), "base"), strict=True)))
    assert _as_trained(config).template.template_variables() == {"x": 1, "y": 2}
    given = config.with_flags(chat_template_kwargs='{"y": 3}', chat_template="{{ y }}")
    assert _as_trained(given).template.template_variables() == {"x": 1, "y": 3}
    assert (len(list(_notes_on_templates(config))), list(_notes_on_templates(given))) == (1, [])


@pytest.mark.parametrize("sides", [("model_name", "baseline"), ("baseline", "model_name")])
def test_both_models_see_images_at_the_checkpoints_size(tmp_path, sides):
    save_prompting(Prompting(images=True, image_size=32), tmp_path)
    config = EvalConfig.from_flags(**dict(zip(sides, (str(tmp_path), "base"), strict=True)))
    assert (_as_trained(config).images, _as_trained(config).image_size) == (True, 32)
    assert _as_trained(config.with_flags(images=False)).image_size is None


def test_a_run_notes_another_template_or_tool_but_not_a_file_that_has_moved(tmp_path):
    def flags_in(folder, template, tool):
        (tmp_path / folder).mkdir()
        (path := tmp_path / folder / "template.jinja").write_text(template)
        return shaping_flags(TaskOptions.from_flags(chat_template=str(path), tools=(f"{path.parent}/t.py:{tool}",)))

    first, moved, other = flags_in("a", "{{ x }}", "f"), flags_in("b", "{{ x }}", "f"), flags_in("c", "{{ y }}", "g")
    assert first == moved and {name for name in first if first[name] != other[name]} == {"--chat-template", "--tools"}
