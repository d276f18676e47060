"""RLlib's checkpoints and configs."""
