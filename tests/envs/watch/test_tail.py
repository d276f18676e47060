import gymnasium as gym
import numpy as np
import pytest

import maskrl
from examples.nan_free_ppo import Admission
from tests.envs.watch.watched import Doors, TwoHalls, warnings_of
from tests.toys import trainer


def one_hot(rng, size):
    return np.eye(size)[rng.integers(size)]


def bits_and_then_a_mask_that_may_be_empty(rng):
    return [*(rng.random(30) < 0.5), *((rng.random(30) < 0.5) * (rng.random() > 0.1))]


class AfterBits(Doors):
    def _draw(self):
        obs, info = super()._draw()
        obs[:3] = obs[:3].round()
        return obs, info


class Unpaid(Doors):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 0.0, *rest


@pytest.mark.parametrize(
    "env",
    [
        lambda: Doors("tail"),
        lambda: Doors("tail", n=2),
        lambda: Unpaid("tail"),
        lambda: Unpaid("tail", flags=lambda rng: rng.random(4) < 0.6),
        lambda: AfterBits("tail"),
        lambda: Unpaid("tail", n=30, flags=bits_and_then_a_mask_that_may_be_empty),
        lambda: TwoHalls("tail"),
        lambda: gym.vector.SyncVectorEnv([lambda: Doors("tail")] * 8),
        lambda: gym.wrappers.FrameStackObservation(Doors("tail"), 2),
    ],
)
def test_a_mask_at_the_tail_is_warned_of_once(env):
    (message,) = warnings_of(env)
    assert 'mask="tail"' in message and 'mask="none"' in message


@pytest.mark.parametrize("mask", ["none", "tail"])
def test_saying_what_it_is_ends_the_doubt(mask):
    assert warnings_of(lambda: Doors("tail"), mask=mask) == []


@pytest.mark.parametrize(
    "flags",
    [
        lambda rng: one_hot(rng, 4),
        lambda rng: one_hot(rng, 7),
        lambda rng: [*one_hot(rng, 3), *one_hot(rng, 2)],
        lambda rng: rng.random(4) < 0.5,
        lambda rng: rng.random(9) < 0.8,
        lambda rng: np.ones(4),
        lambda rng: np.zeros(4),
        lambda rng: [1, 1, 0.5, 1],
    ],
)
def test_features_at_the_tail_are_no_mask(flags):
    assert warnings_of(lambda: Doors("tail", flags=flags), steps=256) == []


def test_flags_of_what_does_not_pay_are_no_mask():
    class Visited(Doors):
        def _draw(self):
            obs, info = super()._draw()
            obs[-8:] = 1 - obs[-8:]
            return obs, info

    assert warnings_of(lambda: Visited("tail", n=8), steps=512) == []


def test_a_mask_that_a_wrapper_has_normalised_is_seen_under_it():
    def make():
        return gym.wrappers.NormalizeObservation(Doors("tail"))

    (message,) = warnings_of(make)
    assert "Doors's own observation" in message and 'mask="tail"' in message
    assert "Doors's own observation" in str(maskrl.check_env(make, steps=300))


def test_an_environment_that_raises_at_the_first_illegal_action_gets_the_hint_too():
    ppo = trainer(Admission)
    with pytest.warns(match="last 30 values"), pytest.raises(ValueError, match="does not fit"):
        ppo.learn(2048)


class Lenient(Admission):
    def step(self, action):
        self.fits &= self.fits[action]
        return super().step(action)


def test_a_converted_config_does_not_train_unmasked_without_a_word():
    config = {"train_batch_size": 1600, "num_sgd_iter": 1, "model": {"custom_model": "mine"}}
    converted = maskrl.from_rllib_config(config)
    assert 'mask="tail"' in converted.different["custom_model"]
    (message,) = warnings_of(Lenient, steps=1, **converted.settings)
    assert "last 30 values" in message and "on_empty_mask" in message
