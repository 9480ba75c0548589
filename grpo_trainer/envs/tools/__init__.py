"""--tools: functions that the model calls through its own chat template."""
