import random

import gymnasium as gym
import pytest

import maskrl
from maskrl.envs.make import make_envs
from tests.toys import Pick, trainer


def copies_of(env, config=None, count=None):
    return [built.unwrapped for built in make_envs(env, config, count).envs]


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
        assert [built.n for built in copies_of(env, {"n": 3}, 2)] == [3, 3]
    assert __import__("random") is random


def test_each_copy_learns_its_number():
    assert [env.n for env in copies_of(lambda index: Pick(n=index + 2), count=3)] == [2, 3, 4]
    assert [env.copy for env in copies_of(FromConfig, count=3)] == [0, 1, 2]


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
