import random

import gymnasium as gym
import numpy as np
import pytest

import maskrl
from maskrl.envs.make import make_envs
from tests.toys import Pick, same_weights, trainer


def made(env, config=None, count=None):
    return [one.unwrapped for one in make_envs(env, config, count).envs]


class FromConfig(Pick):
    def __init__(self, config):
        super().__init__(n=config.get("n", 6))
        self.copy = config.vector_index


def test_every_way_to_name_an_environment(tmp_path):
    (folder := tmp_path / "my envs").mkdir()
    (folder / "neighbour_of_shop.py").write_text("from tests.toys import Pick")
    (folder / "random.py").write_text("from neighbour_of_shop import Pick as Shop")
    gym.register("Pick-v0", Pick)
    gym.register("FromConfig-v0", FromConfig)
    for env in (
        "Pick-v0",
        "FromConfig-v0",
        "tests.toys:Pick",
        "tests.toys:Pick-v0",
        f"{folder / 'random.py'}:Shop",
        Pick,
        FromConfig,
        lambda n: Pick(n=n),
        lambda cfg: Pick(**cfg),
    ):
        assert [one.n for one in made(env, {"n": 3}, 2)] == [3, 3]
    assert __import__("random") is random


def test_each_copy_learns_its_number():
    assert [env.n for env in made(lambda index: Pick(n=index + 2), count=3)] == [2, 3, 4]
    assert [env.copy for env in made(FromConfig, count=3)] == [0, 1, 2]


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: lambda: env])
def test_an_instance_is_the_only_environment_and_stays_open(wrap):
    env = Pick()
    with trainer(wrap(env)) as ppo:
        assert ppo.learn(20).steps == env.steps == 32
    assert not env.closed
    with pytest.raises(maskrl.SettingsError, match=r"lambda: MyEnv\(...\), num_envs=4"):
        trainer(wrap(env), num_envs=4)


def test_copies_are_closed_also_when_construction_fails():
    envs = []

    def make():
        envs.append(Pick())
        return envs[-1]

    with trainer(make, num_envs=2) as ppo:
        assert not any(env.closed for env in envs)
    with pytest.raises(maskrl.SettingsError, match="closed"):
        ppo.learn(1)
    with pytest.raises(maskrl.MaskError):
        trainer(make, num_envs=2, mask="info.nope")
    assert [env.closed for env in envs] == [True] * 4


@pytest.mark.parametrize(
    ("env", "config", "words"),
    [
        ("CartPol-v1", None, "CartPole"),
        ("no_such_module:Env", None, "Cannot import"),
        ("tests.toys:Pik", None, "It defines: .*Pick"),
        ("no_such_file.py:Env", None, "does not exist"),
        (Pick, {"size": 3}, "'size'"),
        (Pick(), {"n": 3}, "already built"),
        (lambda: 3, None, "no reset and step"),
        (lambda index: Pick(n=3 + index), None, "same spaces"),
    ],
)
def test_what_cannot_be_opened_is_explained(env, config, words):
    with pytest.raises(maskrl.MaskRLError, match=words):
        trainer(env, env_config=config)


def test_a_step_or_reset_of_no_known_form_is_explained():
    class NoInfo(Pick):
        def step(self, action):
            return super().step(action)[:4]

    class ThreeValues(Pick):
        def reset(self, *, seed=None, options=None):
            return *super().reset(seed=seed), 0

    for env, words in [(NoInfo, "terminated, truncated"), (ThreeValues, r"\(observation, info\)")]:
        with pytest.raises(maskrl.EnvError, match=words):
            trainer(env).learn(1)


def test_every_episode_gets_its_own_seed_from_the_runs():
    seeds = []
    for seed in (0, 0, 1):
        trainer(env := Pick(), seed=seed).learn(200)
        seeds.append(env.seeds)
    assert seeds[0] == seeds[1] and not set(seeds[0]) & set(seeds[2])
    assert len(set(seeds[0])) == len(seeds[0]) > 40 and None not in seeds[0]


def test_global_generators_are_repeatable_inside_and_untouched_outside():
    def noisy(env, obs, reward):
        return obs, reward + np.random.random() + random.random()

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert same_weights(*(trainer(Pick(spoil=noisy)).learn(64).policy for _ in range(2)))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_an_instance_used_between_calls_is_reset_and_otherwise_plays_on():
    env = Pick(length=1000, n=30)
    ppo = trainer(env).learn(16).learn(16)
    assert env.t == 32
    for seed in range(20):  # A stale mask would soon make `Pick` raise.
        env.reset(seed=seed)
        ppo.learn(16)
        assert env.t == 16 and env.seeds[-1] != seed


@pytest.mark.parametrize("use", ["evaluate", "reset"])
def test_an_instance_used_by_a_callback_is_reset(use):
    env = Pick(n=30, length=1000)

    class Meddle(maskrl.Callback):
        def on_update(self, trainer, metrics):
            if use == "reset":
                env.reset()
            else:
                maskrl.evaluate(trainer.policy, lambda: env, episodes=1, max_steps=2)

    with trainer(lambda: env, num_envs=1, callbacks=Meddle()) as ppo:
        assert ppo.learn(320).steps == 320
    assert not env.closed


class OldGym(Pick):
    def __init__(self):
        super().__init__("method", truncate=True)

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        obs, reward, _, truncated, _ = super().step(action)
        return obs, reward, truncated, {"TimeLimit.truncated": truncated}


def test_a_reset_without_seed_or_info_and_a_step_of_four_are_accepted():
    def ending(episode):
        return {"cut": episode.truncated and not episode.terminated}

    assert trainer(OldGym, callbacks=ending).learn(1).metrics["custom/cut"] == 1
    assert maskrl.evaluate("random", OldGym) == maskrl.evaluate(
        "random", gym.wrappers.OrderEnforcing(OldGym())
    )
