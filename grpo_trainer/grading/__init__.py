"""From an answer to its reward: the graders, the processes that they run in, and grpo-reward."""
