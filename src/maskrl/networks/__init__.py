"""The PyTorch modules, and the distribution over actions."""
