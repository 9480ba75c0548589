"""What both sides of a bridge must do alike."""
