"""Making the policies of a run: new, from `init=` or from a checkpoint."""
