"""The GRPO trainer."""
