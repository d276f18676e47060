import pytest
import torch
from gymnasium import spaces

import maskrl
from tests.kernels.scripts import run
from tests.toys import Fixed, box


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


def test_training_outlives_the_main_thread():
    script = """
import threading, maskrl
ppo = maskrl.PPO("CartPole-v1", hidden=(128, 128), threads=2, progress=False)
threading.Thread(target=lambda: print(ppo.learn(4096).steps)).start()
"""
    assert run(script) == "4096"
