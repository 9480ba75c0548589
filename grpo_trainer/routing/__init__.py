"""grpo-router: one address for several servers."""
