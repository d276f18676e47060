import json
import os
import re
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import maskrl
from benchmarks.taxi import taxi_id
from examples.dispatch import Dispatch
from maskrl.cli.main import main
from maskrl.diagnostics import env_checker
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box

BRIEF = {"steps": 1500, "seconds": 30}


def at_step_3(change):
    def spoil(env, obs, reward):
        return change(obs, reward) if env.t == 3 else (obs, reward)

    return lambda: Pick(spoil=spoil)


class Lying(Pick):
    def _draw(self):
        obs, info = super()._draw()
        return obs | {
            "action_mask": np.ones(6, np.int8) if self.t == 3 else obs["action_mask"]
        }, info


class Unseeded(Pick):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class Global(Pick):
    def __init__(self):
        super().__init__(spoil=lambda env, obs, reward: (obs, np.random.random()))


class Narrow(Pick):
    def __init__(self):
        super().__init__("info", spoil=lambda env, obs, reward: (obs + 5 * (env.t == 3), reward))
        self.observation_space = box(6)


FAULTS = {
    "allows no action": (at_step_3(lambda obs, r: (obs | {"action_mask": np.zeros(6)}, r)), 3),
    "holds 0.5": (at_step_3(lambda obs, r: (obs | {"action_mask": np.full(6, 0.5)}, r)), 3),
    "shape (5,)": (at_step_3(lambda obs, r: (obs | {"action_mask": np.ones(5)}, r)), 3),
    "was allowed, but raised AssertionError": (Lying, 3),
    "is NaN": (at_step_3(lambda obs, r: (obs | {"x": obs["x"] * np.nan}, r)), 3),
    "the reward is inf": (at_step_3(lambda obs, r: (obs, np.inf)), 3),
    "1e+09, which is wildly large": (at_step_3(lambda obs, r: (obs | {"x": obs["x"] * 1e9}, r)), 3),
    "the reward is -1e+08": (at_step_3(lambda obs, r: (obs, -1e8)), 3),
    "which is not in Box": (Narrow, 3),
    "reset ignores its seed": (Global, 1),
    "two constructions differ": (lambda: Pick(offset=np.random.random()), 0),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_found_with_its_seed_step_and_remedy(cause):
    env, step = FAULTS[cause]
    (problem,) = maskrl.check_env(env, **BRIEF).problems
    assert cause in problem.cause and problem.step == step
    assert problem.seed is not None and len(problem.remedy) > 10


def test_a_reset_that_drops_its_seed_a_dead_end_and_an_endless_episode():
    assert "ignores its seed" in maskrl.check_env(Unseeded, **BRIEF).problems[0].cause
    env = Fixed(box(2), spaces.MultiDiscrete([2, 2]))
    (problem,) = maskrl.check_env(
        env, rule=lambda obs, chosen: [chosen != (1,)] * 2, **BRIEF
    ).problems
    assert "after choosing (1,)" in problem.cause
    (problem,) = maskrl.check_env(Pick(length=-1), steps=2600, seconds=60).problems
    assert "has not ended" in problem.cause


def test_a_slow_constructor_does_not_use_up_the_time():
    def env():
        time.sleep(0.5)
        return Lying()

    assert "was allowed" in maskrl.check_env(env, seconds=0.1).problems[0].cause


@pytest.mark.skipif(os.name != "posix", reason="needs an alarm signal")
def test_a_stuck_step_is_a_problem(monkeypatch):
    maskrl.check_env(Pick, steps=10)
    monkeypatch.setattr(env_checker, "_STALL_SECONDS", 2)
    (problem,) = maskrl.check_env(at_step_3(lambda obs, r: time.sleep(99)), seconds=1).problems
    assert "stood still" in problem.cause and __file__ in problem.cause and problem.step == 2


def test_a_fault_of_the_second_copy_alone_is_a_problem():
    spoils = iter([None, lambda env, obs, reward: (obs, np.nan)])
    (problem,) = maskrl.check_env(lambda: Pick(spoil=next(spoils)), **BRIEF).problems
    assert "the reward is" in problem.cause


def test_errors_from_different_lines_are_kept_apart():
    def spoil(env, obs, reward):
        if env.np_random.random() < 0.5:
            raise ValueError("invalid action: machine busy")
        raise ValueError("invalid action: job done")

    assert len(maskrl.check_env(lambda: Pick(spoil=spoil), **BRIEF).problems) == 2


def test_one_fault_of_numbered_agents_is_one_problem():
    class Unpaid(Picks):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            rewards[self.possible_agents[self.rng.integers(2)]] = np.nan
            return observations, rewards, *rest

    (problem,) = maskrl.check_env(Unpaid, **BRIEF).problems
    assert re.fullmatch(r"agent 'agent_\d': the reward is NaN\.", problem.cause)


def test_a_place_in_the_users_own_message_is_not_taken_for_ours():
    def spoil(obs, reward):
        raise ValueError("environment 7, step 8 (step 9 of the episode with seed 10)")

    (problem,) = maskrl.check_env(at_step_3(spoil), **BRIEF).problems
    assert problem.step == 2 and problem.seed != 10


def test_a_long_episode_and_a_single_licence_are_no_problems():
    held = []

    class Licensed(Pick):
        def __init__(self):
            assert not held
            held.append(super().__init__(length=10_500))

        def close(self):
            held.clear()

    result = maskrl.check_env(Licensed, steps=10_100, seconds=60)
    assert result.problems == [] and "second copy" not in str(result)


def test_a_mask_at_the_tail_is_suggested():
    assert 'try mask="tail"' in str(maskrl.check_env(Tailed, steps=50))
    assert "tail" not in str(maskrl.check_env("CartPole-v1", steps=50))


class Tailed(gym.Env):
    observation_space, action_space = box(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.float32([0.3, 0.5, 1, 0]), {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


def test_comparing_on_episodes_that_do_not_repeat_warns():
    with pytest.warns(match="two different episodes"):
        maskrl.evaluate("random", Unseeded, baseline="random", episodes=5)
    with pytest.warns(match="two different episodes"):
        maskrl.best_of("random", Global, 8)


def open_spiel():
    import shimmy

    return shimmy.OpenSpielCompatibilityV0(game_name="connect_four")


@pytest.mark.parametrize(
    "env",
    [
        *(taxi_id(), "CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1"),
        *("classic/connect_four-v3", "classic/leduc_holdem-v4", open_spiel, Dispatch, Picks),
        lambda: gym.make_vec(taxi_id(), 2),
    ],
    ids=lambda env: getattr(env, "__name__", env),
)
def test_no_false_alarm(env):
    result = maskrl.check_env(env, steps=600, seconds=30)
    assert result.problems == [] and result.found["steps_per_second"] > 0
    assert "No problems found" in str(result)


def test_notes_are_kept_apart_in_an_environment_with_older_habits():
    from JSSEnv import envs

    config = {"instance_path": Path(envs.__file__).parent / "instances" / "ta01"}
    result = maskrl.check_env("JSSEnv:jss-v1", env_config=config, **BRIEF)
    assert result.problems == [] and result.found["mask"] == 'obs["action_mask"]'
    assert all(
        any(x in note for note in result.notes) for x in ("Reused in place", "takes no seed")
    )
    notes = maskrl.check_env(
        Fixed(box(1, high=np.inf), spaces.Discrete(3), {"action_mask": [1, 1, 0]}), **BRIEF
    ).notes
    assert notes[0] == "Never legal here: action = 2." and "Unbounded Box: obs" in notes[1]


def test_the_command_exits_by_its_result():
    valid, faulty = (
        CliRunner().invoke(main, ["check", f"{__name__}:{name}", "--steps", "500", "--json"])
        for name in ("Pick", "Lying")
    )
    assert (valid.exit_code, faulty.exit_code) == (0, 1)
    assert json.loads(valid.stdout)["found"]["legal_share"] == pytest.approx(7 / 12, abs=0.03)
    assert json.loads(faulty.stdout)["problems"][0]["step"] == 3
