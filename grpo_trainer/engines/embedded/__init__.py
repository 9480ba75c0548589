"""A small inference engine on transformers, for machines without vLLM."""
