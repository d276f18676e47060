"""Each kind of environment as a stream of decisions."""
