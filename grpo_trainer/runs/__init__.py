"""What a run leaves and shows: its directory, records, metric sinks, health rules and report."""
