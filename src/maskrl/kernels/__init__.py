"""Every function that Numba compiles. Kernels take arrays, and import nothing else of maskrl."""
