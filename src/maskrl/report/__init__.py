"""What the user sees of a run: progress and metrics."""
