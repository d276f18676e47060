"""`Policy` and `Team`: acting on raw observations, and their checkpoints."""
