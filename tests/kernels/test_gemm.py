"""The matrix products, against NumPy in float64."""

import itertools

import numba
import numpy as np

from maskrl.kernels.gemm import add_dots, add_product, add_product_transposed
from tests.kernels.scripts import run


@numba.njit
def plain(a, b, out):
    add_product(a, b, out)


@numba.njit
def transposed(a, b, out):
    add_product_transposed(a, b, out)


@numba.njit
def dots(a, b, out):
    add_dots(a, b, out)


def fenced(values):
    """(a copy between NaNs, which spoil a result if read, the whole buffer)."""
    buffer = np.full(values.size + 200, np.nan, np.float32)
    inside = buffer[100:-100].reshape(values.shape)
    inside[:] = values
    return inside, buffer


def test_products_at_every_kind_of_edge():
    rng = np.random.default_rng(0)
    sizes = [0, 1, 5, 6, 7, 55], [0, 1, 9, 128, 131], [1, 7, 8, 16, 17, 33, 64, 65, 100, 300]
    for rows, terms, columns in itertools.product(*sizes):
        a, b, start = (
            rng.normal(size=x) for x in [(rows, terms), (terms, columns), (rows, columns)]
        )
        spare = np.pad(a, ((0, 2), (0, 3)), constant_values=np.nan)
        for multiply, left, right in [
            (plain, fenced(spare)[0], b),
            (plain, fenced(a.T)[0].T, b),
            (transposed, fenced(a)[0], b.T),
            (dots, fenced(a)[0], b.T),
        ]:
            out, buffer = fenced(start)
            multiply(left, fenced(right)[0], out)
            np.testing.assert_allclose(out, start + a @ b, atol=1e-4)
            assert np.isnan(buffer).sum() == 200


def test_products_on_a_processor_without_wide_vectors(tmp_path):
    script = "import tests.kernels.test_gemm as own; own.test_products_at_every_kind_of_edge()"
    run(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))
