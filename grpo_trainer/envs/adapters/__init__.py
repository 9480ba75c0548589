"""Others' environments, which --env names as KIND:NAME."""
