"""Sampling, scoring and gradients: one interface, on PyTorch or on the CPU kernels."""
