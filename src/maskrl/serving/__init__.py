"""`maskrl serve`: a policy or a team over HTTP."""
