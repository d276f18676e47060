"""Tree search: stepping copies of an environment, and valuing them with a policy."""
