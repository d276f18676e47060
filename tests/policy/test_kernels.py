"""The building blocks of the CPU engine, against NumPy in float64."""

import itertools
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces

import maskrl
from maskrl.policy import elementary
from maskrl.policy.products import add_product, add_product_turned
from tests.toys import Fixed, box


@numba.njit
def plain(a, b, out):
    add_product(a, b, out)


@numba.njit
def turned(a, b, out):
    add_product_turned(a, b, out)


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
            (turned, fenced(a)[0], b.T),
        ]:
            out, buffer = fenced(start)
            multiply(left, fenced(right)[0], out)
            np.testing.assert_allclose(out, start + a @ b, atol=1e-4)
            assert np.isnan(buffer).sum() == 200


def test_products_on_a_processor_without_wide_vectors(tmp_path):
    script = "import tests.policy.test_kernels as own; own.test_products_at_every_kind_of_edge()"
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | generic).returncode == 0


def test_tanh():
    small = np.geomspace(1e-30, 1, 1000)
    values = np.r_[np.linspace(-12, 12, 400_001), small, 1e30, np.inf, -np.inf, np.nan]
    values = values.astype(np.float32)
    wanted = np.tanh(values.astype(float))
    elementary.tanh(values)
    np.testing.assert_allclose(values, wanted, rtol=4e-7)


def test_exp():
    values = np.r_[np.linspace(-110, 0, 400_001), -3e38, -np.inf].astype(np.float32)
    out = np.empty_like(values)
    elementary.exp(values, out)
    np.testing.assert_allclose(out, np.exp(values.astype(float)), rtol=0, atol=2e-7)
    np.testing.assert_allclose(out, np.exp(values.astype(float)), rtol=1e-5, atol=2e-38)
    assert out[-3:].tolist() == [1, 0, 0]


@pytest.mark.parametrize("width", [128, 720], ids=["kernels", "too heavy for them"])
def test_wide_networks_learn_as_the_reference_does(width):
    def weights(**settings):
        env = lambda: Fixed(box(20), spaces.Discrete(70))  # noqa: E731
        sizes = {"hidden": (width, width), "rollout_steps": 32, "minibatch_size": 512, "epochs": 2}
        with maskrl.PPO(env, seed=0, progress=False, **sizes, **settings) as ppo:
            return ppo.learn(1024).policy._model.network.weights

    alone, helped = weights(threads=1), weights(threads=2)
    torch.testing.assert_close(alone, weights(fast=False), rtol=0, atol=1e-4)
    torch.testing.assert_close(alone, helped, rtol=0, atol=0 if width == 128 else 1e-4)
