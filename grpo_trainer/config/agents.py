"""The flags that hand episodes to a program of the user's."""

import shlex
from dataclasses import dataclass

from grpo_trainer.config.checks import in_range, require
from grpo_trainer.config.options import Options
from grpo_trainer.errors import UserError

AGENT_MAX_TURNS = 64
"""--max-turns for an agent, whose sub-agents and retries count too."""


@dataclass(frozen=True, kw_only=True)
class AgentOptions(Options):
    """An agent, which calls the model through any OpenAI client. It runs with your rights."""

    agent: str | None = None
    """FILE.py:FUNCTION, plain or async. It gets by name any of prompt, answer, the row's columns, base_url, api_key
    and model, and returns its reward, or a text for the graders."""
    agent_command: str | None = None
    """A command to run for each episode, without a shell. It gets OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL,
    and the problem as JSON on its input. Its last line of output is JSON, with reward or completion."""
    max_agents: int | None = None
    """The most agents that run at once, each in a process. By default 256, or fewer where memory is short."""

    def __post_init__(self) -> None:
        super().__post_init__()
        in_range(self, "max_agents", low=1, high=4096)
        require(
            self.agent is None or self.agent_command is None,
            "--agent and --agent-command are both given",
            "choose one",
            code="flags_conflict",
        )
        require(
            self.agent is None or self.agent.rpartition(":")[0].endswith(".py"),
            f"--agent is '{self.agent}'",
            "give FILE.py:FUNCTION, or for a program --agent-command",
            code="flag_invalid",
        )
        require(
            self.agent_command is None or bool(self.command_words),
            "--agent-command is empty",
            "give a program and its arguments, in quotes",
            code="flag_invalid",
        )

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.agent_command)

    @property
    def command_words(self) -> list[str]:
        """--agent-command, split as a shell would split it."""
        try:
            return shlex.split(self.agent_command or "")
        except ValueError as error:
            raise UserError(
                f"--agent-command cannot be read ({error})", "check its quotes", code="flag_invalid"
            ) from None
