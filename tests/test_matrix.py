"""Combinations of features.

First every kind of environment with every kind of action: record, clone, train, resume, load, play.
Then every cell of the table in docs/algorithms.md.
"""

import re
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec
from torch import nn

import maskrl
from maskrl import rules
from tests.set_toys import Nearest
from tests.team_toys import Duel
from tests.toys import box, same_weights, trainer

ACTIONS = {
    "plain": (spaces.Discrete(4, start=-1), (4,), None),
    "mixed": (spaces.Dict(pick=spaces.Discrete(4), spend=box(1)), (4,), None),
    "joint": (spaces.MultiDiscrete([3, 4]), (3, 4), None),
    "parts": (spaces.MultiDiscrete([4, 4]), (8,), None),
    "ruled": (spaces.MultiDiscrete([4, 4]), (8,), rules.NoRepeat()),
}
"""(the space, the shape of its mask, its rule)."""


class Strict(gym.Env):
    """Raises on an illegal action. Two of every four options are legal."""

    def __init__(self, action):
        self.kind, (self.action_space, self.shape, _) = action, ACTIONS[action]
        self.observation_space = spaces.Dict(x=box(2), action_mask=spaces.MultiBinary(self.shape))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        assert self.action_space.contains(action) and self._allows(action), (action, self.mask)
        self.t += 1
        return self._draw(), self.np_random.random(), self.t == 4, False, {"dt": 0.5}

    def _allows(self, action):
        if self.kind == "ruled":
            return self.mask[action[0]] and self.mask[4 + action[1]] and action[0] != action[1]
        if self.kind == "parts":
            return self.mask[action[0]] and self.mask[4 + action[1]]
        if self.kind == "joint":
            return self.mask[tuple(action)]
        return self.mask[action["pick"] if self.kind == "mixed" else action + 1]

    def _draw(self):
        rows = np.resize(np.int8([1, 1, 0, 0]), self.shape).reshape(-1, 4)
        self.mask = self.np_random.permuted(rows, axis=1).reshape(self.shape)
        return {"x": self.np_random.random(2, np.float32), "action_mask": self.mask}


class Pair(ParallelEnv):
    """Two agents that act at once, each in its own copy of an environment."""

    metadata: ClassVar = {"name": "pair"}
    render_mode = None

    def __init__(self, make_env):
        self.possible_agents = ["a", "b"]
        self.envs = {agent: make_env() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return self._by_field(self.envs[x].reset(seed=seed + i) for i, x in enumerate("ab"))

    def step(self, actions):
        result = self._by_field(self.envs[x].step(actions[x]) for x in "ab")
        self.agents = [] if result[2]["a"] or result[3]["a"] else self.agents
        return result

    def _by_field(self, results):
        return tuple(dict(zip("ab", x, strict=True)) for x in zip(*results, strict=True))


ENVS = {
    "single": Strict,
    "vector": lambda action: gym.vector.SyncVectorEnv([partial(Strict, action)] * 2),
    "parallel": lambda action: Pair(partial(Strict, action)),
    "turns": lambda action: parallel_to_aec(Pair(partial(Strict, action))),
}
CASES = [
    *product(
        ENVS, ["plain", "mixed", "joint", "ruled"], [None, "lstm"], ["online", "offline"], [0]
    ),
    ("vector", "mixed", None, "offline", 1),
    ("parallel", "joint", "lstm", "online", 1),
]


@pytest.mark.parametrize(("kind", "action", "memory", "start", "workers"), CASES)
def test_a_combination(kind, action, memory, start, workers, tmp_path):
    env, rule = partial(ENVS[kind], action), ACTIONS[action][2]
    settings = {"hidden": (8,), "memory": memory, "rule": rule}
    if start == "offline":
        maskrl.record("random", env, tmp_path / "log", episodes=8, rule=rule)
        maskrl.MARWIL(tmp_path / "log", out=tmp_path / "clone", progress=False, **settings).learn(1)
        settings = {"hidden": None, "init": tmp_path / "clone", "warmup_steps": 0}
    size = {"num_envs": 2, "epochs": 1, "workers": workers}
    with trainer(env, out=tmp_path / "run", **size, **settings) as ppo:
        assert np.isfinite(list(ppo.learn(32).metrics.values())).all()

    loaded = maskrl.load(tmp_path / "run")
    kept, again = (
        maskrl.evaluate(x, env, episodes=4, deterministic=False, callbacks=LogActions())
        for x in (ppo.policy, loaded)
    )
    assert kept.episode_metrics == again.episode_metrics
    with maskrl.PPO.resume(tmp_path / "run", env, workers=0, progress=False) as resumed:
        assert resumed.learn(1).steps > ppo.steps
    before, after = (
        x[next(iter(x))] if isinstance(x, maskrl.Team) else x for x in (loaded, resumed.policy)
    )
    assert not same_weights(before, after)


class LogActions(maskrl.Callback):
    digest = 0

    def on_step(self, step):
        self.digest = hash((self.digest, repr(step.action))) % 10**9

    def on_episode_end(self, episode):
        return {"digest": self.digest}


@pytest.mark.parametrize(("kind", "action"), list(product(ENVS, ["plain", "joint"])))
def test_a_combination_with_q_learning(kind, action, tmp_path):
    env = partial(ENVS[kind], action)
    maskrl.record("random", env, tmp_path / "log", episodes=8)
    maskrl.CQL(tmp_path / "log", out=tmp_path / "clone", hidden=(8,), progress=False).learn(1)
    settings = {"num_envs": 2, "rollout_steps": 16, "warmup_steps": 0, "progress": False}
    folders = {"init": tmp_path / "clone", "out": tmp_path / "run"}
    with maskrl.DQN(env, **folders, **settings) as dqn:
        assert np.isfinite(list(dqn.learn(32).metrics.values())).all()

    kept, again = (
        maskrl.evaluate(x, env, episodes=4, callbacks=LogActions())
        for x in (dqn.policy, maskrl.load(tmp_path / "run"))
    )
    assert kept.episode_metrics == again.episode_metrics
    with maskrl.DQN.resume(tmp_path / "run", env, progress=False) as resumed:
        assert resumed.learn(1).metrics["buffer"] > dqn.metrics["buffer"]


# The table of docs/algorithms.md. To add a row, add its line to the page and its entry to `ROWS`.

PLAIN = partial(Strict, "plain")
NO_LIST = "a list of actions"


class Row:
    """What a row of the table stands for. A refusal must match the pattern `reason`.

    Equilibrium needs several agents. It gets a `Pair` of `env`, unless the row gives a `game`,
    which every column then plays.
    """

    def __init__(self, reason=None, env=PLAIN, game=None, **arguments):
        self.reason = reason
        self.env = game or env
        self.game = game or partial(Pair, env)
        self.arguments = arguments

    def env_for(self, column):
        return self.game if column == "Equilibrium" else self.env


def allow_all(obs, chosen):
    return None


class Network(nn.Linear):
    def __init__(self):
        super().__init__(2, 5)

    def forward(self, obs):
        outputs = super().forward(obs["x"])
        return outputs[:, :4], outputs[:, 4]


ROWS = {
    "One `Discrete`": Row(),
    "Several parts, a mask each": Row(NO_LIST, partial(Strict, "parts")),
    "Several parts, a joint mask": Row(NO_LIST, partial(Strict, "joint")),
    "Several parts, `rule=`": Row(
        f"{NO_LIST}|rule", partial(Strict, "ruled"), rule=rules.NoRepeat()
    ),
    "One `Discrete`, `rule=`": Row("rule", rule=allow_all),
    "A continuous part": Row(NO_LIST, partial(Strict, "mixed")),
    "A row of a set": Row(env=partial(Nearest, "sequence"), **Nearest.settings("sequence")),
    "One agent": Row("several agents", game=PLAIN),
    "A vector environment": Row("vector|several agents", game=partial(ENVS["vector"], "plain")),
    "Agents that take turns": Row(game=Duel),
    "Agents that act at once": Row("at once", game=partial(Pair, PLAIN)),
    "A game with hidden cards": Row("hid", game="open_spiel/kuhn_poker"),
    "`duration=`": Row(duration="info.dt"),
    "`memory=`": Row("memory", memory="lstm"),
    "`network=`": Row(network=Network, hidden=None),
    "`encoder=`": Row(encoder=lambda: nn.Linear(2, 4)),
    "`init=`": Row(init=True),
    "`limits=`": Row("limits.*PPO", limits={"info.dt": 9}),
    "`self_play=`": Row("self_play", game=Duel, self_play=True),
    "`frozen=`": Row("frozen", game=Duel, policies="{agent}", frozen={"B": "random"}),
    '`critic="central"`': Row("critic.*It is for PPO", game=partial(Pair, PLAIN), critic="central"),
    "`workers=`": Row("workers", game=Duel, workers=1),
    "`learners=`": Row(game=Duel, learners=2),
}
ONLINE = {
    "PPO": partial(maskrl.PPO, epochs=1),
    "Equilibrium": partial(maskrl.PPO, equilibrium=True, epochs=1),
    "DQN": partial(maskrl.DQN, warmup_steps=0),
    "AlphaZero": partial(maskrl.AlphaZero, simulations=2, symmetries=[]),
}
OFFLINE = {"BC": maskrl.BC, "MARWIL": maskrl.MARWIL, "CQL": maskrl.CQL}


def read_table():
    """Return the page's verdict for each (row, column). A row in bold is a heading."""
    page = (Path(__file__).parents[1] / "docs/algorithms.md").read_text(encoding="utf-8")
    section = page.partition("## What works with what")[2]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    (_, *columns), _, *rows = ([cell.strip() for cell in line] for line in lines)
    return {
        (re.sub(r"\[(.*)\]\(.*\)", r"\1", name), column): verdict.strip("*")
        for name, *verdicts in rows
        if not name.startswith("**")
        for column, verdict in zip(columns, verdicts, strict=True)
    }


TABLE = read_table()


@pytest.fixture(scope="module")
def log_of(tmp_path_factory):
    """A function that records random play in a row's environment, once."""

    @cache
    def record(row):
        folder = tmp_path_factory.mktemp("log")
        logged = {x: row.arguments[x] for x in ("rule", "duration") if x in row.arguments}
        maskrl.record("random", row.env, folder, episodes=8, **logged)
        return folder

    return record


def train_once(row, column, log_of):
    """Make one small update, and return the player."""
    if column == "Search":
        return maskrl.Search(train_once(row, "PPO", log_of), simulations=2)
    env = row.env_for(column)
    arguments = {"hidden": (8,), "seed": 0, "progress": False, **row.arguments}
    if "init" in arguments:  # It stands for a policy, which has to be built for this environment.
        arguments["init"] = trainer(env, hidden=(8,)).policy
    if column in OFFLINE:
        built = OFFLINE[column](log_of(row), **arguments)
    else:
        built = ONLINE[column](env, num_envs=2, rollout_steps=8, **arguments)
    with built:
        metrics = built.learn(1).metrics
    assert any(name.endswith("loss") for name in metrics)
    assert np.isfinite(list(metrics.values())).all()
    return built.policy


def play(player, env):
    """An illegal action would raise, in the environment or in `evaluate`."""
    assert min(maskrl.evaluate(player, env, episodes=2).lengths) > 0


def test_the_table_is_complete():
    assert TABLE.keys() == set(product(ROWS, [*ONLINE, *OFFLINE, "Search"]))
    for (_, column), verdict in TABLE.items():
        assert verdict in ("yes", "no") or (column, verdict) == ("Search", "n/a")


@pytest.mark.parametrize(("name", "column"), [x for x in TABLE if TABLE[x] == "yes"])
def test_what_the_table_allows_learns_and_plays(name, column, log_of):
    row = ROWS[name]
    play(train_once(row, column, log_of), row.env_for(column))


@pytest.mark.parametrize(("name", "column"), [x for x in TABLE if TABLE[x] == "no"])
def test_what_the_table_denies_is_refused_with_its_reason(name, column, log_of):
    row = ROWS[name]
    assert row.reason
    refusals = maskrl.SettingsError, maskrl.SpaceError, maskrl.EnvError
    with pytest.raises(refusals, match=row.reason):
        player = train_once(row, column, log_of)
        if column == "Search":  # It first meets the environment when it plays.
            play(player, row.env)


def test_alphazero_gives_a_network_without_a_value_a_critic():
    row = Row(network=lambda: nn.Linear(2, 4))
    policy = train_once(row, "AlphaZero", log_of=None)
    assert policy._model.network.critic is not None
