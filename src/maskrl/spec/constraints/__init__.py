"""Constrained decoding: how rules and joint masks narrow an action, one part at a time.

`compiled_rules` turns rules into an ordered list of constraints, and `decoding` applies them. The
kinds of constraint are in `dependencies`, `sequences` and `functions`.
"""
