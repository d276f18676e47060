"""Sets of rows in an observation: `Sequence` and `Graph` spaces, and padded Boxes."""
