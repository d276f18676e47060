"""Environments with several agents: PettingZoo's two interfaces, and RLlib's."""
