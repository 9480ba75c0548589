"""Tells the user what a probe has shown of the chat template, and what that means for this task's episodes."""

from collections.abc import Iterator

from grpo_trainer.config.tasks import TaskOptions
from grpo_trainer.wire.prompts import ADD_TOOLS, TemplateCheck


def template_notes(check: TemplateCheck, options: TaskOptions) -> Iterator[str]:
    """For a task of several turns."""
    has_agent = options.agents.has_agent
    may_call = (has_agent or bool(options.tools)) and not check.refusal
    if may_call:
        several = "several at once" if check.parallel_calls else "one at a time"
        yield (
            f"a probe call survives the chat template, and its result reaches the model "
            f"(calls are written as {check.call_format}, {several})"
        )
        if check.missing_stop and check.missing_stop not in options.prompts.stop:
            yield f"a call ends with {check.missing_stop}, at which sampling does not stop; pass it to --stop"
    elif has_agent:
        yield f"{check.refusal}; an agent that sends tools needs --chat-template {ADD_TOOLS}".replace("The", "the", 1)

    causes = {
        "a tool's result": may_call and check.rewrites_after_result,
        "a user's message": not options.tools and check.rewrites_after_user,
    }
    if not (after := " or ".join(cause for cause, applies in causes.items() if applies)):
        yield "the chat template keeps history as it was written, so an episode that only appends is one sample"
    elif has_agent:
        yield (
            f"the chat template rewrites history after {after}, such as by dropping reasoning; each such call starts "
            "a new sample, so the trainer computes the chat so far again (see episode/samples_mean)"
        )
    else:
        yield (
            f"the chat template rewrites history after {after}, such as by dropping reasoning; here the ids stay as "
            "they were sampled, so an episode is one sample, but its context differs from what a chat client would send"
        )
