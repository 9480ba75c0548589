"""What every role needs to know about a transformers model. `files` needs no torch."""
