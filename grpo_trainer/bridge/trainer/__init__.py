"""The trainer's side of the bridges. `bridge` has the protocol, and `factory` picks a bridge."""
