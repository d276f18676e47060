"""Logged decisions: a reader for each format, `Dataset`, and the writer."""
