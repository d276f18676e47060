"""Running policies in environments, to learn from or to score."""
