"""A transformers model: its spec, loading, saving, LoRA, capabilities and memory plan, and its log-probs."""
