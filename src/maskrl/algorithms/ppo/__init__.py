"""Proximal policy optimisation. Start with `ppo.py`."""
