"""SGLang behind our routes. This is the only code that imports it."""

CANNOT_SLEEP = "The SGLang engine does not sleep", "choose another bridge, or colocate with --engine vllm"
