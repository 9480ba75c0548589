"""From a chat or a raw text to ids, in the same way on every engine."""
