"""Checkpoints of any format, RLlib's configs, and export to ONNX."""
