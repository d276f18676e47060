"""tanh, the sigmoid and exp, in arithmetic that compiles to SIMD. The C library's do not."""

import math

import numpy as np
from numpy import float32, ndarray

from maskrl.kernels.jit import inner, kernel

# A minimax fit of tanh(x) / x on [0, 9] as a ratio of polynomials in x * x, good to 2.2e-8.
_TANH_LIMIT = float32(9)
_NUMERATOR = tuple(
    np.array([1.34198272e-08, 2.06612663e-05, 3.4989963e-03, 0.133839805, 1], float32)
)
_DENOMINATOR = tuple(
    np.array([7.80473151e-07, 3.29103874e-04, 2.58902072e-02, 0.467173019, 1], float32)
)

LEAST_EXPONENT = float32(-87)
"""Below this, exp is no normal float32, and counts as 0."""
TAYLOR = tuple(float32(math.log(2) ** n / math.factorial(n)) for n in range(7, -1, -1))
"""The Taylor coefficients of 2 ** x, the highest first."""


@inner
def tanh_of(value: float32) -> float32:
    """Return tanh to within 4e-7. NaN stays NaN."""
    x = _TANH_LIMIT if value > _TANH_LIMIT else value
    x = -_TANH_LIMIT if x < -_TANH_LIMIT else x
    square = x * x
    numerator = _NUMERATOR[0]
    denominator = _DENOMINATOR[0]
    for k in range(1, 5):
        numerator = numerator * square + _NUMERATOR[k]
        denominator = denominator * square + _DENOMINATOR[k]
    return x * numerator / denominator


@inner
def sigmoid_of(value: float32) -> float32:
    return float32(0.5) * tanh_of(float32(0.5) * value) + float32(0.5)


@kernel
def tanh(values: ndarray) -> None:
    """Apply tanh in place."""
    for i in range(len(values)):
        values[i] = tanh_of(values[i])


@kernel
def exp(values: ndarray, out: ndarray) -> None:
    """Fill `out` with exp of values up to 0, to within 2e-7.

    It is 2 ** whole, written as bits, times 2 ** rest.
    """
    for i in range(len(values)):
        is_normal = values[i] > LEAST_EXPONENT
        power = (values[i] if is_normal else LEAST_EXPONENT) * float32(1 / math.log(2))
        whole = np.floor(power + float32(0.5))
        rest = power - whole
        series = TAYLOR[0]
        for k in range(1, 8):
            series = series * rest + TAYLOR[k]
        scale = np.int32((np.int32(whole) + 127) << 23).view(float32)
        out[i] = series * scale if is_normal else float32(0)
