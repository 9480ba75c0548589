"""How the trainer's weights reach the servers, and the proof that they did.

`trainer` and `server` are its two sides, which share `common` and never import each other.
"""
