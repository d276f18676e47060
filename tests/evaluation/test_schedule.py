"""Episodes that are played side by side come out as they do one at a time."""

import random
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3

import maskrl
from maskrl.evaluation.copies import Copies
from tests.toys import box, trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The greedy policy")


@pytest.fixture(autouse=True)
def copies_are_free(monkeypatch):
    monkeypatch.setattr(Copies, "count_worth_building", lambda self, _, episodes: min(episodes, 8))


class Walk(gym.Env):
    """Episodes of random length, whose reward is the action times what was observed."""

    observation_space, action_space = box(2), spaces.Discrete(4)
    steps_by_copy: ClassVar[list[int]] = []

    def __init__(self):
        self.copy = len(self.steps_by_copy)
        self.steps_by_copy.append(0)

    def draw(self):
        return self.np_random.random(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def observe(self):
        self.state = self.draw()
        return np.float32(self.state[:2]), {"action_mask": np.arange(4) != int(4 * self.state[0])}

    def step(self, action):
        self.steps_by_copy[self.copy] += 1
        reward, ends = action * self.state[1], self.state[2] < 0.1
        obs, info = self.observe()
        return obs, reward, ends, False, info


def copies_used(play):
    Walk.steps_by_copy.clear()
    result = play()
    return result, np.count_nonzero(Walk.steps_by_copy)


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("kind", ["plain", "memory", "random"])
def test_results_and_paired_intervals_are_the_same(kind, deterministic):
    memory = "lstm" if kind == "memory" else None
    player = "random" if kind == "random" else trainer(Walk, memory=memory).policy
    keywords = {"episodes": 60, "deterministic": deterministic, "baseline": "random"}
    results, counts = zip(
        *(
            copies_used(lambda n=n: maskrl.evaluate(player, Walk, num_envs=n, **keywords))
            for n in (1, None, 5)
        ),
        strict=True,
    )
    assert counts == (1, 9, 5)
    assert results[0] == results[1] == results[2]
    assert results[0].difference.interval == results[1].difference.interval


def test_recordings_and_best_attempts_are_the_same(tmp_path):
    policy = trainer(Walk).policy
    for n in (1, None, 7):
        maskrl.record(policy, Walk, tmp_path / f"{n}.parquet", deterministic=False, num_envs=n)
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1
    first, *others = (maskrl.best_of(policy, Walk, 40, num_envs=n) for n in (1, None, 7))
    assert others == [first] * 2 and len(set(first.scores)) > 2


@pytest.mark.parametrize("opening", [0, 3])
def test_games_are_the_same_from_each_seat(opening, tmp_path):
    team = trainer(tictactoe_v3.env).policy
    keywords = {"episodes": 41, "opponent": team, "random_opening": opening}
    first, *others = (
        maskrl.evaluate(team, tictactoe_v3.env, num_envs=n, **keywords) for n in (1, None, 6)
    )
    assert others == [first] * 2
    for n in (1, None):
        maskrl.record("random", tictactoe_v3.env, tmp_path / f"{n}.parquet", num_envs=n)
    assert len({file.read_bytes() for file in tmp_path.iterdir()}) == 1


class Global(Walk):
    def draw(self):
        return np.array([random.random(), *np.random.random(2)])


class OwnGenerator(Walk):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def draw(self):
        return self.rng.random(3)


class RareBreakdowns(OwnGenerator):
    def draw(self):
        return self.np_random.random(3) * (self.rng.random() > 0.002)


class Counting(Walk):
    """Goes through a list of instances."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=self.resets % 17)


class OneSimulator(Walk):
    """All copies drive the same simulator."""

    def reset(self, *, seed=None, options=None):
        OneSimulator.simulator = np.random.default_rng(seed)
        return self.observe()

    def draw(self):
        return OneSimulator.simulator.random(3)


class OnlyOnce(Walk):
    def __init__(self):
        if self.steps_by_copy:
            raise OSError("the port is in use")
        super().__init__()


class SamplesItsSpace(Walk):
    """All copies share the class's space, and so its generator."""

    observation_space = spaces.Box(0, 1, (2,))

    def draw(self):
        return np.array([*self.observation_space.sample(), self.np_random.random()])


class Shown(Walk):
    render_mode = "human"


@pytest.mark.parametrize(
    "env", [Global, OwnGenerator, RareBreakdowns, Counting, OnlyOnce, SamplesItsSpace, Shown]
)
def test_an_environment_that_copies_would_change_stays_alone(env):
    alone, _ = copies_used(lambda: maskrl.evaluate("random", env, num_envs=1))
    assert copies_used(lambda: maskrl.evaluate("random", env))[0] == alone
    assert Walk.steps_by_copy[0] == sum(alone.lengths)


class Curriculum(Walk):
    """Pays more from its 31st episode on."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def draw(self):
        return super().draw() * [1, 1 if self.resets > 30 else 0.5, 1]


def test_a_count_of_episodes_keeps_an_environment_alone():
    alone = maskrl.evaluate("random", Curriculum, num_envs=1)
    assert maskrl.evaluate("random", Curriculum) == alone


@pytest.mark.parametrize("kind", ["class", "list", "iterator"])
def test_no_instance_of_a_shared_supply_is_skipped(kind):
    class Supplied(Walk):
        taken = 0

        def __init__(self, supply):
            super().__init__()
            self.supply = supply

        def step(self, action):
            obs, _, ends, cut, info = super().step(action)
            return obs, float(self.instance * ends), ends, cut, info

        def reset(self, *, seed=None, options=None):
            if kind == "class":
                self.instance = Supplied.taken
                Supplied.taken += 1
            else:
                self.instance = self.supply.pop(0) if kind == "list" else next(self.supply)
            return super().reset(seed=seed)

    supply = iter(range(200)) if kind == "iterator" else list(range(200))
    assert list(maskrl.evaluate("random", lambda: Supplied(supply)).returns) == list(range(100))


def test_an_open_log_is_not_written_over(tmp_path):
    class Logging(Walk):
        def __init__(self):
            super().__init__()
            self.log = (tmp_path / "log").open("w")

        def step(self, action):
            self.log.write("x")
            return super().step(action)

        def close(self):
            self.log.close()

    result = maskrl.evaluate("random", Logging)
    assert (tmp_path / "log").read_text() == "x" * sum(result.lengths)


def test_a_generator_that_is_first_used_late_gets_a_warning():
    class Late(OwnGenerator):
        def draw(self):
            state = self.np_random.random(3)
            return state * self.rng.random() if state[0] > 0.998 else state

    with pytest.warns(UserWarning, match="depend on num_envs"):
        maskrl.evaluate("random", Late, episodes=300)


@pytest.mark.parametrize("num_envs", [None, 4])
def test_a_generator_that_only_built_the_problem_gets_no_warning(num_envs):
    class Built(OwnGenerator):
        draw = Walk.draw

    assert copies_used(lambda: maskrl.evaluate("random", Built, num_envs=num_envs))[1] > 1


def test_copies_that_share_a_simulator_do_not_disturb_the_first():
    assert maskrl.evaluate("random", OneSimulator) == maskrl.evaluate("random", Walk)


@pytest.mark.parametrize("env", [Global, OwnGenerator, OneSimulator])
def test_asking_for_copies_of_such_an_environment_gets_a_warning(env):
    with pytest.warns(UserWarning, match="depend on num_envs"):
        maskrl.evaluate("random", env, num_envs=4)


def test_controllers_and_callbacks_get_one_episode_at_a_time_unless_asked():
    def first_legal(mask):
        return mask.argmax()

    def length(episode):
        return {"length": episode.length}

    for player, callbacks in [(first_legal, None), ("random", length)]:
        (alone, one), (asked, four) = (
            copies_used(lambda n=n: maskrl.evaluate(player, Walk, callbacks=callbacks, num_envs=n))  # noqa: B023
            for n in (None, 4)
        )
        assert (one, four) == (1, 4) and alone == asked


def test_an_instance_has_no_copies():
    with pytest.raises(maskrl.SettingsError, match="num_envs=4 needs copies"):
        maskrl.evaluate("random", Walk(), num_envs=4)
