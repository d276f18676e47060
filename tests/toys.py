"""Small environments with known answers. Each raises on an illegal action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import maskrl
from maskrl.engine.legal_sets import LegalSets
from maskrl.policy.inputs import read_many

QUICK = {"progress": False, "seed": 0, "rollout_steps": 16, "minibatch_size": 32, "hidden": (16,)}


def trainer(env, **settings):
    return maskrl.PPO(env, **{**QUICK, **settings})


class Pick(gym.Env):
    """The observation shows which of `n` actions pays 1. About half of the others are illegal.

    `where` says how the mask is offered. `spoil(env, obs, reward)` may change what a step returns.
    """

    def __init__(self, where="obs", n=6, length=5, truncate=False, offset=0.0, spoil=None):
        self.where, self.n, self.length, self.truncate = where, n, length, truncate
        self.offset, self.spoil = offset, spoil
        self.steps, self.seeds, self.closed = 0, [], False
        self.action_space = spaces.Discrete(n)
        width = 2 * n if where == "tail" else n
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        if where == "obs":
            mask = spaces.Box(0, 1, (n,), np.int8)
            self.observation_space = spaces.Dict(x=self.observation_space, action_mask=mask)
        if where == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.t = 0
        return self._draw()

    def step(self, action):
        if not self.mask[action]:
            raise AssertionError(f"illegal action {action} under {self.mask}")
        reward = float(action == self.best)
        self.t, self.steps = self.t + 1, self.steps + 1
        obs, info = self._draw()
        if self.spoil:
            obs, reward = self.spoil(self, obs, reward)
        over = self.t == self.length
        return obs, reward, over and not self.truncate, over and self.truncate, info

    def close(self):
        self.closed = True

    def _draw(self):
        self.best = int(self.np_random.integers(self.n))
        self.mask = (self.np_random.random(self.n) < 0.5).astype(np.int8)
        self.mask[self.best] = 1
        x = np.eye(self.n, dtype=np.float32)[self.best] + np.float32(self.offset)
        if self.where == "obs":
            return {"x": x, "action_mask": self.mask.copy()}, {}
        if self.where == "tail":
            return np.concatenate([x, self.mask], dtype=np.float32), {}
        if self.where == "list":
            return x, {"moves": np.flatnonzero(self.mask).tolist()}
        if self.where.startswith("info"):
            return x, {self.where.partition(".")[2] or "action_mask": self.mask.copy()}
        return x, {}


class Fixed(gym.Env):
    """Any spaces, with random observations and a constant info. Keeps the actions it gets."""

    def __init__(self, observation_space, action_space, info=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.info, self.actions = info or {}, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observation_space.sample(), self.info

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        return (
            self.observation_space.sample(),
            self.np_random.random(),
            self.t == 4,
            False,
            self.info,
        )


class Counter(gym.Env):
    """Observes (episode, step) and reuses its arrays in place. Only one action is ever legal.

    The mask is in `info`, and is empty at the end of an episode.
    """

    def __init__(self, length=3, truncate=True):
        self.length, self.truncate, self.episode = length, truncate, -1
        self.observation_space = spaces.Box(0, np.inf, (2,), np.float32)
        self.action_space = spaces.Discrete(5)
        self._obs, self._mask = np.zeros(2, np.float32), np.zeros(5, np.int8)

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._observe()

    def step(self, action):
        assert action == (self.episode + self.t) % 5
        self.t += 1
        obs, info = self._observe()
        over = self.t == self.length
        return obs, 1.0, over and not self.truncate, over and self.truncate, info

    def _observe(self):
        self._obs[:] = self.episode, self.t
        self._mask[:] = (np.arange(5) == (self.episode + self.t) % 5) * (self.t < self.length)
        return self._obs, {"action_mask": self._mask}


def box(*shape, low=-1.0, high=1.0):
    return spaces.Box(low, high, shape, np.float32)


def observations(env, count, seed=0):
    """(observations, infos) from that many resets."""
    pairs = [env.reset(seed=seed + index) for index in range(count)]
    return [obs for obs, _ in pairs], [info for _, info in pairs]


def engine_inputs(policy, batch, masks):
    """The networks' inputs and the legal sets, as an engine takes them."""
    obs_batch = read_many(policy._model.spec, batch, None, masks, "error")
    legal = LegalSets(obs_batch.spec.actions, len(batch))
    legal.append(obs_batch.flat_mask, obs_batch.repair, obs_batch.locate)
    return policy._model.normalizer.apply(obs_batch.features), legal


def roughened(policy):
    """The policy with noise on its weights, so that it is far from uniform."""
    rng, arrays = np.random.default_rng(0), weights(policy)
    for name, array in arrays.items():
        if name.startswith("network.") and "log_std" not in name:
            array += rng.normal(0, 0.05, array.shape)
    policy._model.load_state_dict(arrays)
    return policy


def weights(policy):
    return policy._model.state_dict()


def collect(ppo):
    """The next rollouts of a trainer, which it does not learn from."""
    return ppo._collector.collect(None, lambda steps: None)


def learner_state(trainer):
    """Everything that a run saves about its learners."""
    return trainer._learners.to_checkpoint()[1]


def same_weights(one, other):
    one, other = (x if isinstance(x, dict) else weights(x) for x in (one, other))
    return one.keys() == other.keys() and all(np.array_equal(one[k], other[k]) for k in one)
