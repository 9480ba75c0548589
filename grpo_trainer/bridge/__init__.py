"""How the trainer's weights reach the server, and the proof that they did."""
