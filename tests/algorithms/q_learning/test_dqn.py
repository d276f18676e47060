"""DQN on small problems with known answers, and with each feature of the trainer."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import maskrl
from maskrl import rules
from tests.set_toys import Nearest
from tests.team_toys import Duel
from tests.toys import Fixed, Pick, box, learner_state, same_weights

QUICK = {"progress": False, "seed": 0, "warmup_steps": 200, "exploration_steps": 1000}


def dqn(env, **settings):
    return maskrl.DQN(env, **QUICK | settings)


def replay_of(trainer):
    (learner,) = trainer._learners.by_name.values()
    return learner.replay


class Gate(gym.Env):
    """One step, which is truncated. What was legal then is not legal after it."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(3)

    def __init__(self, where="info"):
        self.where = where
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        return 0, self._offer([1, 1, 0])

    def step(self, action):
        assert self.mask[action]
        return 1, 0.0, False, True, self._offer([0, 0, 1])

    def _offer(self, mask):
        self.mask = np.int8(mask)
        return {"action_mask": self.mask} if self.where == "info" else {}


class Pairs(gym.Env):
    """The observation shows the one pair that pays, and a table says which pairs are legal."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw()

    def step(self, action):
        assert self.mask[tuple(action)]
        reward = float(3 * action[0] + action[1] == self.best)
        self.t += 1
        obs, info = self._draw()
        return obs, reward, self.t == 3, False, info

    def _draw(self):
        self.best = int(self.np_random.integers(6))
        self.mask = np.int8((self.np_random.random(6) < 0.5) | (np.arange(6) == self.best))
        self.mask = self.mask.reshape(2, 3)
        return self.best, {"action_mask": self.mask}


class Detour(gym.Env):
    """Take 1 now, or 2 after one step that lasts `dt`."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def __init__(self, dt):
        self.dt = dt

    def reset(self, *, seed=None, options=None):
        self.has_waited = False
        return 0, {"dt": 0}

    def step(self, action):
        if self.has_waited or action == 0:
            return 0, 1.0 + self.has_waited, True, False, {"dt": 1}
        self.has_waited = True
        return 1, 0.0, False, False, {"dt": self.dt}


@pytest.mark.parametrize("fast", [True, False])
def test_it_learns_without_an_illegal_action(fast):
    trainer = dqn(Pick, fast=fast).learn(3000)
    assert maskrl.evaluate(trainer.policy, Pick, episodes=20).mean_return == 5
    assert trainer.metrics["epsilon"] == pytest.approx(0.05)


def test_it_learns_under_a_joint_mask():
    policy = dqn(Pairs).learn(5000).policy
    assert maskrl.evaluate(policy, Pairs, episodes=20).mean_return == 3


@pytest.mark.parametrize("form", ["padded", "sequence"])
def test_it_learns_to_pick_from_a_set(form):
    env = partial(Nearest, form, slots=4)
    policy = dqn(env, gamma=0, attention_layers=1, **Nearest.settings(form)).learn(4000).policy
    assert maskrl.evaluate(policy, env, episodes=100).mean_return > 3.4


@pytest.mark.parametrize(("dt", "action"), [(1, 1), (20, 0)])
def test_it_discounts_by_duration(dt, action):
    policy = dqn(partial(Detour, dt), gamma=0.9, duration="info.dt").learn(2500).policy
    assert policy.act(0) == action  # 0.9 * 2 is more than 1, and 0.9^20 * 2 is less.


def test_players_who_take_turns_each_learn():
    team = dqn(Duel, policies="{agent}", exploration_steps=20_000).learn(5000).policy
    assert [team["B"].act(shown) for shown in (0, 1)] == [0, 1]


@pytest.mark.parametrize("kind", ["info", "method", "vector", "workers"])
def test_a_truncated_step_has_the_mask_of_its_last_observation(kind):
    envs = {
        "method": partial(Gate, "method"),
        "vector": lambda: gym.vector.SyncVectorEnv([Gate] * 2),
    }
    with dqn(envs.get(kind, Gate), workers=int(kind == "workers")) as trainer:
        replay = replay_of(trainer.learn(1))
    steps = replay.transitions(replay.sample(50, np.random.default_rng(0)), 0.9, n_step=3)
    assert (steps.states.flat_mask == [1, 1, 0]).all()
    assert (steps.next_states.flat_mask == [0, 0, 1]).all() and (steps.discounts == 0.9).all()


def test_exploration_is_uniform_over_the_legal_actions():
    env = Fixed(box(1), spaces.Discrete(5), {"action_mask": [0, 1, 0, 1, 1]})
    dqn(env, epsilon=1, final_epsilon=1, warmup_steps=10_000).learn(1500)
    shares = np.bincount(env.actions) / len(env.actions)
    assert shares == pytest.approx([0, 1 / 3, 0, 1 / 3, 1 / 3], abs=0.04)


def test_a_resumed_run_has_its_networks_optimiser_and_buffer(tmp_path):
    first = dqn(Pick, out=tmp_path).learn(1000)
    second = maskrl.DQN.resume(tmp_path, Pick, progress=False)
    assert same_weights(first.policy, second.policy)
    assert same_weights(learner_state(first), learner_state(second))
    assert second.learn(1).metrics["buffer"] > first.metrics["buffer"]
    with pytest.raises(maskrl.CheckpointError, match="run of DQN"):
        maskrl.PPO.resume(tmp_path, Pick)


def test_a_failed_update_leaves_the_run_as_it_was():
    trainer = dqn(Pick).learn(500)
    weights, state = trainer.policy._model.state_dict(), learner_state(trainer)
    (learner,) = trainer._learners.by_name.values()
    object.__setattr__(learner.settings, "lr", 1e30)
    with pytest.raises(maskrl.NonFiniteNetworkError):
        trainer.learn(1)
    assert same_weights(weights, trainer.policy) and same_weights(state, learner_state(trainer))


def test_it_goes_on_from_a_policy_of_ppo():
    start = maskrl.PPO(Pick, seed=0, progress=False).learn(8000).policy
    policy = maskrl.DQN(Pick, init=start, seed=0, progress=False).learn(3000).policy
    assert maskrl.evaluate(policy, Pick, episodes=20).mean_return > 4.8


def test_it_trains_the_users_own_network():
    env = partial(Pick, "info")
    policy = dqn(env, network=lambda: nn.Linear(6, 6), lr=0.01).learn(3000).policy
    assert maskrl.evaluate(policy, env, episodes=20).mean_return > 4.8


@pytest.mark.parametrize(
    ("space", "settings", "reason"),
    [
        (box(2), {}, "continuous number"),
        (spaces.MultiDiscrete([3, 3]), {}, "no joint mask"),
        (spaces.MultiDiscrete([3, 3]), {"rule": rules.NoRepeat()}, "a rule cannot be stored"),
        (spaces.Discrete(3), {"memory": "lstm"}, "memory needs whole histories"),
        (spaces.Discrete(3), {"limits": {"info.late": 1}}, "limits changes the rewards"),
    ],
)
def test_what_it_cannot_learn_is_refused_with_the_reason(space, settings, reason):
    with pytest.raises(maskrl.MaskRLError, match=reason):
        dqn(Fixed(box(2), space), **settings)
