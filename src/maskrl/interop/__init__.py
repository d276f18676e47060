"""Opening what was saved, whichever format it has."""
