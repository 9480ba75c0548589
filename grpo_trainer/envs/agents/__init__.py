"""Outside agents: an OpenAI endpoint that records what it samples, and the processes that call it."""
