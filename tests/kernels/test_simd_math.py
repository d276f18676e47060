import numpy as np

from maskrl.kernels import simd_math


def test_tanh():
    small = np.geomspace(1e-30, 1, 1000)
    values = np.r_[np.linspace(-12, 12, 400_001), small, 1e30, np.inf, -np.inf, np.nan]
    values = values.astype(np.float32)
    wanted = np.tanh(values.astype(float))
    simd_math.tanh(values)
    np.testing.assert_allclose(values, wanted, rtol=4e-7)


def test_exp():
    values = np.r_[np.linspace(-110, 0, 400_001), -3e38, -np.inf].astype(np.float32)
    out = np.empty_like(values)
    simd_math.exp(values, out)
    np.testing.assert_allclose(out, np.exp(values.astype(float)), rtol=0, atol=2e-7)
    np.testing.assert_allclose(out, np.exp(values.astype(float)), rtol=1e-5, atol=2e-38)
    assert out[-3:].tolist() == [1, 0, 0]
