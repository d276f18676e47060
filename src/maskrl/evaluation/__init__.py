"""Playing whole episodes without learning: to score, to keep the best, or to record."""
