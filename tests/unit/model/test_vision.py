"""A pack with images gives the gradient of transformers' own forward pass, one sequence at a time."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.loop import Loss, Sample, make_learner
from grpo_trainer.model.processor import ImageProcessor
from grpo_trainer.wire.images import images_in, part_by_url, with_image_parts
from tests.support.errors import raising
from tests.support.learning import distance
from tests.support.models import load
from tests.support.ranks import gradient_of_samples
from tests.support.vision import image, logprobs_after, picture, plain_inputs, question

CHATS = [
    question(picture(0), "What is it?"),
    question(picture(1), "What is it?"),
    question("Compare", picture(2, 16, 56), "with", picture(0), "please."),
    question("No picture."),
]
ANSWERS = {(7, 8, 9): 1.0, (7, 8, 20, 21, 22): -0.5, (30,): 0.25}


class Weighted(Loss):
    def __call__(self, tokens):
        return -(tokens.logprobs * tokens.arrays["weight"]).sum(), {}


def prompt_of(folder, chat, **settings):
    """Our ids and images."""
    template = ChatTemplate(AutoTokenizer.from_pretrained(folder), processor=ImageProcessor(folder, **settings))
    chat = with_image_parts(chat, part_by_url)
    return template.encode(chat, {}).ids, images_in(chat)


def samples_of(folder, chats=CHATS):
    return [
        Sample([*ids, *answer], len(ids) + np.arange(len(answer)), {"weight": [weight] * len(answer)}, images=images)
        for ids, images in (prompt_of(folder, chat) for chat in chats)
        for answer, weight in ANSWERS.items()
    ]


def compare(folder, trains_tower):
    """The gradients' distance, the number of micro-batches, and how often the tower has run."""
    learner, _ = make_learner(
        folder, images=True, train_vision_tower=trains_tower, max_grad_norm=1e9, micro_batch_tokens=4096
    )
    samples, module = samples_of(folder), learner.model.module
    with patch.object(module.base_model, "get_image_features", wraps=module.base_model.get_image_features) as encode:
        ours, _ = gradient_of_samples(learner, samples, Weighted())

    plain = load(folder)
    for chat in CHATS:
        inputs = plain_inputs(folder, chat)
        assert inputs["input_ids"][0].tolist() == prompt_of(folder, chat)[0]
        for answer, weight in ANSWERS.items():
            (-weight * logprobs_after(plain, inputs, answer).sum()).backward()
    trained = [plain.get_parameter(name) for name, each in module.named_parameters() if each.requires_grad]
    assert (len(trained) == len(list(plain.parameters()))) == trains_tower
    expected = torch.cat([(torch.zeros_like(x) if x.grad is None else x.grad).flatten() for x in trained])
    return distance(ours, expected), len(learner._policy.split(samples, 4096)), encode.call_count


@pytest.mark.parametrize("trains_tower", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_5", "qwen2_5_vl"])
def test_equal_texts_with_other_images_in_one_pack(vision_folder, family, trains_tower):
    apart, micro_batches, encodings = compare(vision_folder(family), trains_tower)
    print(f"{family}: {apart:.1e}")
    assert apart < 1e-5 and encodings == 3
    assert micro_batches == (2 if family == "gemma3" else 1)  # Gemma's image tokens see each other both ways.


def test_a_group_shares_the_tokens_of_its_image(vision_folder):
    learner, _ = make_learner(folder := vision_folder("idefics3"), images=True)
    samples = samples_of(folder, CHATS[:2])
    [pack] = learner._policy.split(samples, 4096)
    assert len(pack.positions) == 2 * (samples[0].positions[0] + 4)


@pytest.mark.parametrize(
    "images", [(), (image(0), image(1)), (image(0, 8, 64),)], ids=["none", "too many", "another size"]
)
def test_a_sample_whose_images_do_not_fit_its_ids_is_refused(vision_folder, images):
    learner, _ = make_learner(folder := vision_folder("idefics3"), images=True)
    sample = samples_of(folder, CHATS[:1])[0]
    with raising("image_misplaced"):
        learner.logprobs([Sample(sample.tokens, sample.positions, images=images)])


def test_a_model_that_is_loaded_for_text_refuses_an_image(vision_folder):
    learner, _ = make_learner(folder := vision_folder("idefics3"))
    with raising("images_unsupported"):
        learner.logprobs(samples_of(folder, CHATS[:1]))


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_text_that_spells_an_images_token_stays_text(vision_folder, family):
    processor = ImageProcessor(folder := vision_folder(family))
    ids, images = prompt_of(folder, question(" ".join(processor.tokens), picture(0)))
    assert ids.count(processor.token_id) == len(processor.slots(np.array(ids), images)[0])


def test_the_image_size_sets_the_number_of_tiles(vision_folder):
    folder, chat = vision_folder("idefics3"), question(picture(0, 300, 300))
    token = ImageProcessor(folder).token_id
    tiles = [prompt_of(folder, chat, image_size=size)[0].count(token) // 4 for size in (32, None, 96)]
    assert tiles == [1, 2 * 2 + 1, 3 * 3 + 1]
