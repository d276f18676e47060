"""A reader for each format, and what they share. Each yields `Chunk`s of unparsed columns."""
