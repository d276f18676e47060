"""The building blocks of the CPU engine, against NumPy in float64."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces

import maskrl
from maskrl.kernels import simd_math
from maskrl.kernels.gemm import add_product, add_product_transposed
from tests.toys import Fixed, box


@numba.njit
def plain(a, b, out):
    add_product(a, b, out)


@numba.njit
def turned(a, b, out):
    add_product_transposed(a, b, out)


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
    script = "import tests.kernels.test_kernels as own; own.test_products_at_every_kind_of_edge()"
    run(script, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))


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


def run(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_change_to_a_called_kernel_reaches_its_callers(tmp_path):
    own = shutil.copytree(
        Path(maskrl.__file__).parent,
        tmp_path / "maskrl",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    header = "from maskrl.kernels.jit import kernel\n"
    outer = "from maskrl.kernels.called import one\n@kernel\ndef two(): return 2 * one()"
    (own / "kernels/caller.py").write_text(header + outer)
    for value in (1, 50):
        (own / "kernels/called.py").write_text(f"{header}@kernel\ndef one(): return {value}")
        script = "from maskrl.kernels.caller import two; print(two())"
        assert run(script, PYTHONPATH=str(tmp_path)) == str(2 * value)


def test_training_outlives_the_main_thread():
    script = """
import threading, maskrl
ppo = maskrl.PPO("CartPole-v1", hidden=(128, 128), threads=2, progress=False)
threading.Thread(target=lambda: print(ppo.learn(4096).steps)).start()
"""
    assert run(script) == "4096"


def test_training_with_compilation_switched_off():
    script = "import maskrl; print(maskrl.PPO('CartPole-v1', rollout_steps=2).learn(1).steps)"
    assert run(script, NUMBA_DISABLE_JIT="1").endswith("32")


def test_an_environment_may_compile_code_of_its_own():
    @numba.experimental.jitclass([("count", numba.int64)])
    class Tally:
        def __init__(self):
            self.count = 1

    class Counting(Fixed):
        def step(self, action):
            self.count = Tally().count
            return super().step(action)

    env = Counting(box(1), spaces.Discrete(2))
    maskrl.PPO(env, rollout_steps=4).learn(1)
    assert env.count == 1
