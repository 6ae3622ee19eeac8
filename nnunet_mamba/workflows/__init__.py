"""Commands that tie the other parts together."""
