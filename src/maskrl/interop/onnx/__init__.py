"""Export to ONNX: `graph` is what is traced, `check` tests the result, and `export` writes it."""
