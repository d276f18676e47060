"""What the user sees of a run: progress, metrics and the HTML page."""
