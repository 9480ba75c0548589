"""GRPO post-training with one shared copy of the weights. docs/architecture.md is the map."""
