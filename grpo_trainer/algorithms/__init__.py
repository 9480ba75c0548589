"""What a step learns from its groups: advantages, objectives and the loss. Start here to change the algorithm."""
