"""grpo_trainer.train: a whole run from Python."""
