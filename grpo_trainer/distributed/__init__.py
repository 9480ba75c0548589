"""A trainer of several processes, each with a shard of the model."""
