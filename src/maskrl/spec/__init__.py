"""Spaces as parts, where the mask is and how to take it out. NumPy only."""
