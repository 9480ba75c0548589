"""The server's side of the bridges, for any engine."""
