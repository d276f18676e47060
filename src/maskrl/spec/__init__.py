"""What a policy knows about its environment: spaces, masks and rules, laid out as flat arrays.

`spec.PolicySpec` is the entry. Nothing here needs PyTorch or Numba.
"""
