"""The only code that imports vLLM. It reaches vLLM's own server through its plugin points."""
