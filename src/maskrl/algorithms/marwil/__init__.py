"""MARWIL and behaviour cloning. Start with `marwil.py`."""
