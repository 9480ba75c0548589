"""Turns the rows of --data into episodes to imitate, under the prompts that an environment would build."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import msgspec
from transformers import AutoTokenizer

from grpo_trainer.base.model_files import GENERATION_FILE, base_of, end_tokens, find_file, tokenizer_of
from grpo_trainer.config.derived import part
from grpo_trainer.config.roles import TrainConfig
from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.data.demonstrations import Demonstration, is_taught, load_demonstrations
from grpo_trainer.data.tables import placed
from grpo_trainer.engines.prompts.forms import text_of
from grpo_trainer.engines.prompts.probe import ProbedTemplate
from grpo_trainer.engines.prompts.template import ChatTemplate
from grpo_trainer.engines.prompts.written import Written, written_text, written_turn
from grpo_trainer.envs.prompts import Prompts
from grpo_trainer.envs.recorder import Recorder, Turn
from grpo_trainer.envs.tools.toolbox import load_tools
from grpo_trainer.errors import Refused, UserError
from grpo_trainer.model.base import processor_of
from grpo_trainer.model.loading import context_length
from grpo_trainer.model.spec import ModelSpec
from grpo_trainer.runs.prompting import read_prompting
from grpo_trainer.wire.episodes import Episode
from grpo_trainer.wire.problems import Messages
from grpo_trainer.wire.prompts import TEMPLATE_PATH, Prompting, PromptRequest, TemplateInfo

log = logging.getLogger(__name__)

LENGTH_REMEDY = "shorten the rows, or raise --seq-len as far as the model's context allows"
ROWS_CHECKED = 1000
"""How many are encoded before the first step. A later one that the template refuses is counted and passed over."""
ROWS_WITH_IMAGES_CHECKED = 20


class Demonstrations:
    """A run's demonstrations, and the template that encodes them."""

    def __init__(self, config: TrainConfig) -> None:
        options = part(TaskOptions, config)
        train, held_out = load_demonstrations(
            config.dataset, options.prompts.prompt_format == "continue", not config.has_servers, bool(config.images)
        )
        self.train: Sequence[Demonstration] = train
        self.held_out: Sequence[Demonstration] = held_out[: options.eval_limit]
        """Empty where an environment evaluates, which reads them as problems."""
        context = context_length(config.model_name, config.trust_remote_code)
        self._longest, self._warned = min(config.seq_len, context), set[str]()
        self.limit = f"--seq-len {config.seq_len}" if config.seq_len <= context else f"the model's context of {context}"
        """What a sample must fit, in words."""
        self._rows_checked = ROWS_WITH_IMAGES_CHECKED if config.images else ROWS_CHECKED
        self._saved_variables = read_prompting(config.model_name).chat_template_kwargs
        self._prompts = Prompts(self._answer_as_server, options)
        try:
            self.template = _load_template(config)
        except Refused as error:
            raise UserError(error.cause, error.remedy, code=error.code) from None
        asyncio.run(self._settle(options))
        self.prompting: dict[str, Any] = msgspec.to_builtins(self._prompts.prompting)
        """The flags that shape the prompts, for the checkpoints."""

    def episode(self, demonstration: Demonstration, is_held_out: bool = False) -> Episode:
        """A turn joins the sample that its prompt extends. Under a template that rewrites history, it starts one."""
        problem, recorder = demonstration.problem, Recorder(temperature=1.0)
        try:
            opening = self._prompts.opening(problem, problem.messages, is_held_out)
            turns = self._written(opening.request, demonstration.turns)
        except (UserError, Refused) as error:
            raise placed(demonstration.place, UserError(error.cause, error.remedy, code=error.code)) from None
        for turn in turns:
            recorder.add(
                Turn(turn.prompt, turn.ids, [0.0] * len(turn.ids), "", "stop", None, turn.images), "history_rewritten"
            )
            for warning in set(turn.warnings) - self._warned:
                self._warned.add(warning)
                log.warning("%s, and perhaps others: %s", demonstration.place, warning)
        samples = recorder.samples()
        for sample in samples:
            sample.arrays.clear()  # Nothing has sampled them.
        messages = [{"content": None} | each for each in (*opening.messages, *demonstration.turns)]
        return Episode(samples, 0.0, messages, "stop", supervised=True, scored=False, forks=recorder.forks)

    def fits(self, episode: Episode) -> bool:
        """False if a sample is over the limit. A demonstration is never cut, which would teach a turn with no end."""
        return all(len(sample.tokens) <= self._longest for sample in episode.samples)

    def fitting(self, demonstrations: Sequence[Demonstration], is_held_out: bool) -> list[Episode]:
        """The episodes of those that fit. It refuses a row that the template does, and says how many are too long."""
        episodes = [self.episode(each, is_held_out) for each in demonstrations]
        too_long = [each for each, episode in zip(demonstrations, episodes, strict=True) if not self.fits(episode)]
        if too_long:
            longest = max(len(sample.tokens) for episode in episodes for sample in episode.samples)
            which = "held-out" if is_held_out else "checked"
            cause = (
                f"{len(too_long)} of {len(episodes)} {which} demonstrations are over {self.limit}, such "
                f"as {too_long[0].place}, and the longest has {longest} tokens"
            )
            if len(too_long) == len(episodes):
                raise UserError(cause, LENGTH_REMEDY, code="prompt_too_long")
            log.warning("%s; they are never cut, but passed over for the next rows", cause)
        return list(filter(self.fits, episodes))

    def check(self) -> list[Episode]:
        """Encode rows from all over the data, so that a template's refusal comes before any training."""
        return self.fitting(self.train[:: -(-len(self.train) // self._rows_checked)], is_held_out=False)

    def _written(self, request: PromptRequest, turns: Messages) -> list[Written]:
        if request.messages is None:
            if len(turns) > 1 or turns[0].get("tool_calls"):
                remedy = "give a --chat-template, and leave out --prompt-format raw"
                raise UserError("Several turns or a tool call cannot be raw text", remedy, code="chat_refused")
            return [written_text(self.template, request.text, text_of(turns[0].get("content")))]
        history, variables, found = list(request.messages), request.chat_template_kwargs, []
        for at, message in enumerate(turns):
            continued = request.continue_final_message and at == 0
            if is_taught(message):
                found.append(written_turn(self.template, history, message, variables, continued))
            if continued:
                begun = text_of(history.pop().get("content"))
                message = message | {"content": begun + text_of(message.get("content"))}
            history.append(message)
        return found

    async def _settle(self, options: TaskOptions) -> None:
        first = ((each.problem for each in islice(rows, self._rows_checked)) for rows in (self.train, self.held_out))
        await self._prompts.settle(*first)
        if options.tools:
            await self._prompts.offer_tools([tool.schema for tool in load_tools(options.tools).values()])

    async def _answer_as_server(self, path: str, given: Prompting, reply_type: Any) -> Any:
        """The two routes by which `Prompts` asks about a server's template."""
        given.chat_template_kwargs = self._saved_variables | given.chat_template_kwargs
        if path == TEMPLATE_PATH:
            given.chat_template = given.chat_template and self.template.source
            return TemplateInfo(given, bool(self.template.source), self.template.openings)
        return ProbedTemplate(self.template, given.chat_template_kwargs).check


def _load_template(config: TrainConfig) -> ChatTemplate:
    model = config.model_name
    try:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_of(model), trust_remote_code=config.trust_remote_code)
    except (OSError, ValueError) as error:
        cause = f"Cannot load the tokenizer of '{model}' ({str(error).splitlines()[0]})"
        raise UserError(cause, "give a whole model", code="model_unloadable") from error
    spec = ModelSpec(base_of(model), trust_remote_code=config.trust_remote_code)
    processor = processor_of(replace(spec, images=bool(config.images), image_size=config.image_size))
    stop_ids = end_tokens(find_file(model, GENERATION_FILE))
    return ChatTemplate(tokenizer, config.template.template_text(), stop_ids, processor)
