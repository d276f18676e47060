"""Constrained decoding: how rules and joint masks narrow an action, one part at a time."""
