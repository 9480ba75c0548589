"""What the roles send each other."""
