"""The rollout API: queues scored groups, paces their producers, and hands out batches."""
