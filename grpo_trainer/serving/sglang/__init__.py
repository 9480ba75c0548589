"""SGLang behind our routes. This is the only code that imports it."""
