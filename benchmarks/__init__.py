"""Timings and long learning runs. Run a module with `python -m benchmarks.NAME`."""
