"""Opens environments, finds their masks, and runs every kind of them as batches of decisions."""
