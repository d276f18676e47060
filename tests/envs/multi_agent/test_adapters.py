"""The real packages' environments, unchanged."""

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import shimmy
from gymnasium import spaces
from pettingzoo.utils.conversions import parallel_to_aec

import maskrl
from tests.team_toys import Duel, Picks
from tests.toys import Pick, box, collect, trainer


@pytest.mark.parametrize("where", ["obs", "info", "method", "dict"])
def test_a_parallel_environment_is_learnt_wherever_its_masks_are(where):
    config = {"where": where}
    team = trainer(Picks, env_config=config, lr=0.01).learn(5000).policy
    assert maskrl.evaluate(team, Picks, env_config=config, episodes=10).mean_return == 10


@pytest.mark.parametrize("where", ["obs", "info"])
def test_the_same_environment_is_learnt_in_turns(where):
    def make():
        return parallel_to_aec(Picks(where=where))

    team = trainer(make, lr=0.01).learn(5000).policy
    assert maskrl.evaluate(team, make, episodes=10).mean_return == 10


@pytest.mark.parametrize("one_space", [False, True])
@pytest.mark.parametrize("where", ["obs", "info"])
def test_rllibs_environment_with_one_agent_acting_on_a_step(where, one_space):
    from ray.rllib.env.multi_agent_env import MultiAgentEnv  # Importing it starts nothing.

    class Relay(MultiAgentEnv):
        def __init__(self, config):
            super().__init__()
            self.agents = self.possible_agents = [0, 1]
            self.inner = Pick(where, n=config["n"], length=4)
            if one_space:
                self.observation_space = self.inner.observation_space
                self.action_space = self.inner.action_space
            else:
                self.observation_spaces = dict.fromkeys([0, 1], self.inner.observation_space)
                self.action_spaces = dict.fromkeys([0, 1], self.inner.action_space)

        def reset(self, *, seed=None, options=None):
            obs, info = self.inner.reset(seed=seed)
            return {0: obs}, {0: info, "__common__": {}}

        def step(self, actions):
            ((mover, action),) = actions.items()
            assert mover == self.inner.t % 2
            obs, reward, done, _, info = self.inner.step(action)
            ends = {"__all__": done}, {"__all__": False}
            return {1 - mover: obs}, {mover: reward}, *ends, {1 - mover: info}

    team = trainer(Relay, env_config={"n": 3}, policies="{agent}", lr=0.01).learn(6000).policy
    result = maskrl.evaluate(team, Relay, env_config={"n": 3}, episodes=10)
    assert {seat: x.mean_return for seat, x in result.by_seat.items()} == {0: 2, 1: 2}
    assert list(team) == ["0", "1"]


def payoffs_of(env, episodes=60):
    seen = []
    maskrl.evaluate("random", env, episodes=episodes, callbacks=lambda x: seen.append(x.returns))
    return seen


def test_shimmys_repeated_final_rewards_count_once():
    def make():
        return shimmy.OpenSpielCompatibilityV0(game_name="connect_four")

    assert {tuple(sorted(x.values())) for x in payoffs_of(make)} <= {(-1, 1), (0, 0)}
    ppo = trainer(make, rollout_steps=50, num_envs=2)
    rollout = collect(ppo).rollouts["shared"]
    assert set(rollout.rewards[rollout.dones]) == {-1, 1}
    assert not rollout.rewards[~rollout.dones].any()


def test_a_leduc_player_who_never_acts_is_paid():
    payoffs = payoffs_of("classic/leduc_holdem-v4")
    assert all(len(x) == 2 and sum(x.values()) == 0 for x in payoffs)
    result = maskrl.evaluate(
        lambda mask: 2 if mask[2] else mask.argmax(), "classic/leduc_holdem-v4"
    )
    assert set(result.lengths) == {1}  # The first to move folds.
    assert all(len(x.returns) == 100 and 0 not in x.returns for x in result.by_seat.values())


@pytest.mark.parametrize(
    "env",
    ["classic/tictactoe-v3", "pettingzoo.classic.connect_four.connect_four:env", "classic/rps-v2"],
)
def test_pettingzoos_games_train_by_name(env):
    ppo = trainer(env, num_envs=2, eval_episodes=4).learn(100)
    assert ppo.metrics["return"] == 0
    assert sum(ppo.metrics[f"eval/{x}"] for x in ("wins", "draws", "losses")) == 1


def test_an_instance_is_used_as_it_is(capsys):
    env = pettingzoo.make("aec", "classic/tictactoe-v3")
    assert trainer(env).learn(32).steps == 32
    assert "needs eval_env" in capsys.readouterr().err


def test_an_empty_mask_on_ones_turn_is_an_error():
    with pytest.raises(maskrl.EmptyMaskError, match="agent 'A' in environment 0"):
        trainer(Duel, mask=lambda obs, info: np.zeros(3)).learn(1)


def test_an_environment_that_wants_an_action_from_a_waiting_agent_gets_a_fallback():
    def mask(obs, info):
        return obs * (obs[0] == 0)

    class Lenient(Picks):
        def step(self, actions):
            self.masks = dict.fromkeys(self.agents, np.ones(4))
            return super().step(actions)

    settings = {"env_config": {"where": "none"}, "mask": mask}
    with pytest.raises(maskrl.EmptyMaskError, match=r"agent 'agent_.*waiting"):
        trainer(Lenient, **settings).learn(1)
    assert trainer(Lenient, on_empty_mask=0, **settings).learn(1).metrics["empty_masks"] > 0


def test_one_controller_of_several_robots_is_one_agent():
    class Robots(gym.Env):
        agents = possible_agents = ("left", "right")
        observation_space = spaces.Dict(left=box(2), right=box(2))
        action_space = spaces.MultiDiscrete([2, 2])

        def reset(self, *, seed=None, options=None):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), 0.0, True, False, {}

    assert isinstance(trainer(Robots).learn(1).policy, maskrl.Policy)
