"""What every algorithm shares: the trainer, its settings, and the parts of an update."""
