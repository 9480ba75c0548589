"""SGLang behind our routes. This is the only code that imports it."""

CANNOT_SLEEP = "The SGLang engine does not sleep", "use --use-shared-memory, or colocate with --engine vllm"
