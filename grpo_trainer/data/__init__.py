"""From a user's file or a hub name to problems."""
