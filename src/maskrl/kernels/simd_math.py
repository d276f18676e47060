"""tanh and exp of whole arrays, in arithmetic that compiles to SIMD. The C library's do not."""

import math

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels.jit import kernel

# A minimax fit of tanh(x) / x on [0, 9] as a ratio of polynomials in x * x, good to 2.2e-8.
_TANH_LIMIT = float32(9)
_NUMERATOR = tuple(
    np.array([1.34198272e-08, 2.06612663e-05, 3.4989963e-03, 0.133839805, 1], float32)
)
_DENOMINATOR = tuple(
    np.array([7.80473151e-07, 3.29103874e-04, 2.58902072e-02, 0.467173019, 1], float32)
)

_LEAST_EXPONENT = float32(-87)
"""Below this, exp is no normal float32, and counts as 0."""
_TAYLOR = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
"""The Taylor coefficients of 2 ** x, the highest first."""


@kernel
def tanh(values: ndarray) -> None:
    """Apply tanh in place, to within 4e-7. NaN stays NaN."""
    for i in range(len(values)):
        x = _TANH_LIMIT if values[i] > _TANH_LIMIT else values[i]
        x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
        square = x * x
        numerator = _NUMERATOR[0]
        denominator = _DENOMINATOR[0]
        for k in range(1, 5):
            numerator = numerator * square + _NUMERATOR[k]
            denominator = denominator * square + _DENOMINATOR[k]
        values[i] = x * numerator / denominator


@kernel
def exp(values: ndarray, out: ndarray) -> None:
    """Fill `out` with exp of values up to 0, to within 2e-7.

    It is 2 ** whole, written as bits, times 2 ** rest.
    """
    for i in range(len(values)):
        is_normal = values[i] > _LEAST_EXPONENT
        power = (values[i] if is_normal else _LEAST_EXPONENT) * float32(1 / math.log(2))
        whole = np.floor(power + float32(0.5))
        rest = power - whole
        series = _TAYLOR[0]
        for k in range(1, 8):
            series = series * rest + _TAYLOR[k]
        scale = np.int32((np.int32(whole) + 127) << 23).view(float32)
        out[i] = series * scale if is_normal else float32(0)
