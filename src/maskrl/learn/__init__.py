"""PPO, its settings, its loss and its run folder."""
