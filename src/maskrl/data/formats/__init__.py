"""One module for each format. Each yields `Chunk`s and interprets no column."""
