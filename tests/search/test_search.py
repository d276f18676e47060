"""`Search` on problems whose best action is known, and on environments that resist copying."""

import copy
import random
import threading
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pyspiel
import pytest
from gymnasium import spaces

import maskrl
from benchmarks.taxi import taxi_id
from tests.set_toys import Nearest
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, trainer


def untrained(env, **settings):
    return trainer(env, **settings).policy


@cache
def minimax(history):
    """The first player's payoff in tic-tac-toe under perfect play."""
    state = state_after("tic_tac_toe", history)
    if state.is_terminal():
        return state.returns()[0]
    values = [minimax((*history, action)) for action in state.legal_actions()]
    return min(values) if state.current_player() else max(values)


def state_after(name, history):
    state = pyspiel.load_game(name).new_initial_state()
    for action in history:
        state.apply_action(action)
    return state


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", ["open_spiel", "pettingzoo"])
def test_it_plays_endings_as_minimax_does_and_leaves_the_game_as_it_was(kind, fast):
    env_id = "open_spiel/tic_tac_toe" if kind == "open_spiel" else "classic/tictactoe-v3"
    search = maskrl.Search(untrained(env_id, fast=fast, policies="{agent}"), 200)
    for history in [(0, 4, 1), (0, 4, 8, 2), (4, 1, 0, 8), (0, 1, 3, 6), (4, 0, 8, 1, 2)]:
        env = state_after("tic_tac_toe", history)
        if kind == "pettingzoo":
            env = pettingzoo.make("aec", env_id)
            env.reset()
            for action in history:
                env.step(action)
        before = str(env if kind == "open_spiel" else env.observe(env.agent_selection))
        assert minimax((*history, search.act(env))) == minimax(history)
        assert str(env if kind == "open_spiel" else env.observe(env.agent_selection)) == before


class Coin(gym.Env):
    """Call a coin, which `source` tosses. With `sure`, a third action pays that for certain."""

    observation_space = box(1)

    def __init__(self, source="np_random", sure=None):
        self.source, self.sure = source, sure
        self.action_space = spaces.Discrete(2 + (sure is not None))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.own = {"legacy": np.random.RandomState(seed), "python": random.Random(seed)}
        self.dealt = self.np_random.random()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        generators = {"np_random": self.np_random, "numpy": np.random, "random": random, **self.own}
        toss = self.dealt if self.source == "deck" else generators[self.source].random()
        reward = self.sure if action == 2 else float(action == (toss < 0.5))
        return np.zeros(1, np.float32), reward, True, False, {}


class ClonedCoin(Coin):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def clone(self):
        other = object.__new__(ClonedCoin)
        vars(other).update(vars(self))
        return other


@pytest.mark.filterwarnings("error:Copies of")
@pytest.mark.parametrize("source", ["np_random", "legacy", "python", "numpy", "random", "clone"])
def test_it_does_not_see_the_future_nor_change_it(source):
    env = ClonedCoin if source == "clone" else partial(Coin, source)
    search = maskrl.Search(untrained(env), 6)
    calls = []

    def play(env):
        calls.append(search.act(env))
        return calls[-1]

    result = maskrl.evaluate(play, env, episodes=100)
    assert 0.33 < result.mean_return < 0.67
    again = iter(calls)
    assert maskrl.evaluate(lambda obs: next(again), env, episodes=100).returns == result.returns


@pytest.mark.parametrize(("sure", "is_taken"), [(0.3, False), (0.7, True)])
def test_it_weighs_a_gamble_by_its_mean(sure, is_taken):
    env = Coin(sure=sure)
    env.reset(seed=0)
    search = maskrl.Search(untrained(partial(Coin, sure=sure)), 200)
    assert [search.act(env) == 2 for _ in range(5)] == [is_taken] * 5


def test_a_deck_that_is_shuffled_at_reset_gets_a_warning():
    env = partial(Coin, "deck")
    with pytest.warns(UserWarning, match="Copies of .*Coin agree on something"):
        maskrl.evaluate(maskrl.Search(untrained(env), 4), env, episodes=2)


class Locked(Coin):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class KeptOutside(Pick):
    total = 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        KeptOutside.total += 1
        return obs, float(KeptOutside.total), *rest


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (Locked, "copies of .*Locked, but that raised TypeError"),
        (KeptOutside, "copies of .*KeptOutside, but one plays differently"),
        (Picks, "2 agents are due at once"),
        ("open_spiel/kuhn_poker", r"kuhn_poker\(\) has hidden information"),
        ("open_spiel/matrix_rps", "players move at once"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name(env, reason):
    with pytest.raises(maskrl.EnvError, match=reason):
        maskrl.evaluate(maskrl.Search(untrained(env)), env, episodes=1)
    with pytest.raises(maskrl.EnvError, match=reason):
        maskrl.AlphaZero(env, num_envs=1)


@pytest.mark.parametrize(
    ("space", "settings"), [(box(1), {}), (spaces.Discrete(2), {"memory": "lstm"})]
)
def test_a_policy_that_cannot_search_is_refused(space, settings):
    with pytest.raises(maskrl.MaskRLError, match="best_of"):
        maskrl.Search(untrained(Fixed(box(1), space), **settings))


@pytest.mark.parametrize("where", ["obs", "info", "method", "list", "tail"])
def test_it_finds_what_pays_wherever_the_mask_is(where):
    env = partial(Pick, where)
    mask = {"list": "list:info.moves", "tail": "tail"}.get(where)
    policy = untrained(env, mask=mask, gamma=0.1)
    assert maskrl.evaluate(maskrl.Search(policy, 12), env, episodes=3).mean_return == 5


def test_it_picks_from_a_set():
    env = partial(Nearest, "sequence")
    policy = untrained(env, gamma=0.1, **Nearest.settings("sequence"))
    assert maskrl.evaluate(maskrl.Search(policy, 12), env, episodes=3).mean_return == 4


def test_a_live_environment_is_enough_where_it_keeps_its_observation():
    env = gym.make(taxi_id())
    search = maskrl.Search(untrained(taxi_id()), 4)
    for seed in range(3):
        obs, info = env.reset(seed=seed)
        assert info["action_mask"][search.act(env)] and env.unwrapped.s == obs


def test_it_asks_for_an_observation_that_it_cannot_find():
    env = Pick()
    obs, info = env.reset(seed=0)
    search = maskrl.Search(untrained(Pick, gamma=0.1), 12)
    with pytest.raises(maskrl.SettingsError, match=r"search.act\(env, obs, info\)"):
        search.act(env)
    assert search.act(env, obs, info) == env.best


def test_it_discounts_by_time_and_with_the_policys_own_gamma(tmp_path):
    from tests.algorithms.q_learning.test_dqn import Detour

    for dt, action in [(1, 1), (20, 0)]:
        untrained(partial(Detour, dt), gamma=0.9, duration="info.dt").save(tmp_path)
        env = Detour(dt)
        assert maskrl.Search(tmp_path, 100).act(env, *env.reset()) == action


def test_it_plays_a_game_of_dice_better_than_its_policy():
    game = "open_spiel/pig(winscore=12)"
    team = untrained(game)
    assert maskrl.evaluate(maskrl.Search(team, 100), game, opponent="random", episodes=40).wins > 24


class Viewed(gym.Env):
    """Two steps fill cells through a view. The second pays the first's cell, which 1 makes 5."""

    observation_space = box(2, high=9)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.grid = np.zeros((1, 2), np.float32)
        self.flat = self.grid.reshape(-1)

    def reset(self, *, seed=None, options=None):
        self.grid[:], self.t = 0, 0
        return self.flat.copy(), {}

    def step(self, action):
        self.flat[self.t] = 1 + 4 * action
        self.t += 1
        self.action_space.sample()
        return self.flat.copy(), float(self.grid[0, 0]) * (self.t == 2), self.t == 2, False, {}


def test_a_view_stays_a_view_in_copies():
    env = Viewed()
    search = maskrl.Search(untrained(Viewed), 30)
    assert search.act(env, *env.reset()) == 1 and not env.grid.any()


class Nested(Coin):
    def __init__(self):
        super().__init__("python")

    def clone(self):
        return copy.copy(self)  # It shares the dict that holds its generator.


def test_a_clones_nested_generators_are_replaced_too():
    search = maskrl.Search(untrained(Nested), 6)
    assert 0.33 < maskrl.evaluate(search, Nested, episodes=100).mean_return < 0.67


def test_it_reads_the_mask_that_an_evaluation_names():
    search = maskrl.Search(untrained(partial(Pick, "info"), gamma=0.1), 12)
    result = maskrl.evaluate(search, partial(Pick, "info.ok"), mask="info.ok", episodes=2)
    assert result.mean_return == 5


class Logged(Coin):
    def __init__(self):
        super().__init__()
        self.calls = []

    def step(self, action):
        self.calls.append(action)
        return super().step(action)

    def clone(self):
        return copy.copy(self)


def test_a_clone_that_shares_what_changes_is_refused_and_the_original_is_unharmed():
    env = Logged()
    env.reset(seed=0)
    with pytest.raises(maskrl.EnvError, match=r"clone\(\) shares calls"):
        maskrl.Search(untrained(Coin)).act(env)
    assert env.calls == []
