"""Decisions to learn from: rollouts, logs, and the minibatches that are cut from them."""
