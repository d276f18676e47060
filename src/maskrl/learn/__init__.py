"""PPO and MARWIL: settings, losses and the run folder."""
