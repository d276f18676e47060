"""Networks, the distribution, its CPU kernels, `Policy` and the checkpoint."""
