"""CQL pieces a policy together from a log, and stays near a log that shows one way only."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.buffers.replay import ReplayBuffer
from tests.algorithms.q_learning.test_dqn import Detour, Gate, Pairs
from tests.set_toys import Nearest
from tests.toys import learner_state, same_weights

QUIET = {"progress": False, "seed": 0}


class Ladder(gym.Env):
    """Climb six rungs, at a cost of 1 a step. On each, one action is illegal and one leads down."""

    observation_space = spaces.Discrete(7)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung, self.t = int(self.np_random.integers(6) if options is None else 0), 0
        return self.rung, self._info()

    def step(self, action):
        assert self._info()["action_mask"][action]
        self.rung = self.rung + 1 if action == self.rung % 3 else max(self.rung - 1, 0)
        self.t += 1
        return self.rung, -1.0, self.rung == 6, self.t == 4, self._info()

    def _info(self):
        return {"action_mask": np.int8(np.arange(3) != (self.rung + 1) % 3)}


def climbs(policy):
    masks = [np.arange(3) != (rung + 1) % 3 for rung in range(6)]
    return policy.act_batch(list(range(6)), mask=masks).tolist() == [0, 1, 2, 0, 1, 2]


@pytest.fixture(scope="module")
def ladder_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    maskrl.record("random", Ladder, folder, episodes=500, seed=0)
    return folder


def test_it_finds_a_way_that_no_episode_shows_and_others_go_on_from_it(ladder_log):
    policy = maskrl.CQL(ladder_log, **QUIET).learn(60).policy
    assert climbs(policy)
    assert climbs(maskrl.DQN(Ladder, init=policy, **QUIET).learn(2000).policy)
    assert climbs(maskrl.PPO(Ladder, init=policy, **QUIET).learn(8000).policy)


def test_it_does_not_believe_in_actions_that_were_never_taken(tmp_path):
    maskrl.record(lambda obs: int(obs) % 3, Ladder, tmp_path, episodes=300, seed=0)
    assert climbs(maskrl.CQL(tmp_path, **QUIET).learn(60).policy)


@pytest.mark.parametrize("where", ["info", "method"])
def test_a_recorded_truncation_has_the_mask_of_its_last_observation(where, tmp_path):
    maskrl.record("random", partial(Gate, where), tmp_path, episodes=5)
    trainer = maskrl.CQL(tmp_path, **QUIET)
    (buffer,) = trainer._buffers.values()
    (window,) = buffer.windows(buffer.training)
    steps = ReplayBuffer.of(trainer.policy._model.spec, window).transitions(np.arange(5), 0.9, 1)
    assert (steps.next_states.flat_mask == [0, 0, 1]).all() and (steps.discounts == 0.9).all()


def test_it_learns_under_a_joint_mask(tmp_path):
    maskrl.record("random", Pairs, tmp_path, episodes=2000)  # Each mask is a state of its own.
    policy = maskrl.CQL(tmp_path, **QUIET).learn(20).policy
    assert maskrl.evaluate(policy, Pairs, episodes=20).mean_return == 3


def test_it_learns_to_pick_from_a_set(tmp_path):
    env = partial(Nearest, "sequence", slots=4)
    maskrl.record("random", env, tmp_path, episodes=600, **Nearest.settings("sequence"))
    policy = maskrl.CQL(tmp_path, gamma=0, attention_layers=1, **QUIET).learn(25).policy
    assert maskrl.evaluate(policy, env, episodes=100).mean_return > 3.4


@pytest.mark.parametrize(("dt", "action"), [(1, 1), (20, 0)])
def test_it_discounts_by_duration(dt, action, tmp_path):
    maskrl.record("random", partial(Detour, dt), tmp_path, episodes=600, duration="info.dt")
    policy = maskrl.CQL(tmp_path, gamma=0.9, duration="info.dt", **QUIET).learn(60).policy
    assert policy.act(0) == action


def test_a_resumed_run_ends_as_one_that_never_stopped(ladder_log, tmp_path):
    whole = maskrl.CQL(ladder_log, validation=0.2, **QUIET).learn(4)
    maskrl.CQL(ladder_log, validation=0.2, out=tmp_path, **QUIET).learn(2)
    resumed = maskrl.CQL.resume(tmp_path, ladder_log, progress=False).learn(2)
    assert same_weights(whole.policy, resumed.policy)
    assert same_weights(learner_state(whole), learner_state(resumed))
    assert resumed.metrics["validation/td_loss"] > 0


def test_a_log_without_rewards_is_refused():
    log = {"obs": np.eye(2)[[0, 1] * 5], "action": [0, 1] * 5, "done": [0, 1] * 5}
    with pytest.raises(maskrl.DataError, match="no rewards, which CQL needs"):
        maskrl.CQL(log)


def test_the_mask_alone_may_tell_two_states_apart_and_ids_alone_may_end_episodes():
    """The first action pays 2 or 0. It leaves only itself legal, which then pays 1 or 10."""
    first = np.arange(400) % 2
    log = {
        "episode": np.arange(400).repeat(2),
        "obs": np.tile([0, 1], 400),
        "action": first.repeat(2),
        "action_mask": np.stack([np.ones((400, 2)), np.eye(2)[first]], 1).reshape(-1, 2),
        "reward": np.array([[2, 1], [0, 10]])[first].ravel(),
    }
    assert maskrl.CQL(log, **QUIET).learn(60).policy.act(0, mask=[1, 1]) == 1
