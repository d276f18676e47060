"""Q-learning under masks: `DQN` in an environment and `CQL` from a log, on one learner."""
