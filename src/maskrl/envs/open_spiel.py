"""OpenSpiel's games as environments, with their chance, simultaneous moves and own payoffs."""

import difflib
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from maskrl.errors import EnvError

PREFIX = "open_spiel/"

# What `current_player` gives where no one player is to move.
CHANCE = -1
SIMULTANEOUS = -2
TERMINAL = -4

NO_ACTION = -1
"""What `apply_actions` takes for a player who does not move."""


def is_open_spiel(thing: Any, kind: str) -> bool:
    """Whether this is a `pyspiel.Game` or `pyspiel.State`, as `kind` says. Imports nothing."""
    return isinstance(thing, getattr(sys.modules.get("pyspiel"), kind, ()))


def game_of(env: Any) -> Any:
    """Return the `pyspiel.Game` of a `pyspiel.State` or of an environment from here, or None."""
    if is_open_spiel(env, "State"):
        return env.get_game()
    return env.game if isinstance(env, OpenSpielEnv | OpenSpielSoloEnv) else None


def has_hidden_information(game: Any) -> bool:
    return game.get_type().information.name == "IMPERFECT_INFORMATION"


def takes_turns(game: Any) -> bool:
    return game.get_type().dynamics.name == "SEQUENTIAL"


def load_game(env_id: str, parameters: Mapping[str, Any]) -> Any:
    """Load "open_spiel/NAME". Parameters may also follow the name, as in "go(board_size=9)"."""
    try:
        import pyspiel
    except ImportError:
        raise EnvError(f'{env_id} needs OpenSpiel: pip install "maskrl[open-spiel]"') from None
    in_id = pyspiel.game_parameters_from_string(env_id.removeprefix(PREFIX))
    name = in_id.pop("name", "")
    if name not in pyspiel.registered_names():
        nearest = difflib.get_close_matches(name, pyspiel.registered_names())
        hint = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
        raise EnvError(
            f"OpenSpiel has no game {name!r}. {hint or 'See pyspiel.registered_names().'}"
        )
    return pyspiel.load_game(name, in_id | dict(parameters))


def resolve_chance(state: Any, rng: np.random.Generator) -> None:
    """Draw the outcomes of chance until a player is to move, or the game is over."""
    while state.is_chance_node():
        draw = rng.random()
        for outcome, probability in state.chance_outcomes():  # noqa: B007
            draw -= probability
            if draw < 0:
                break
        state.apply_action(outcome)


class Observer:
    """A reader of what each player sees in a game's states, with the spaces of that.

    A player sees the information state where something is hidden, and else the observation tensor.
    If players see the same at the start, "player" tells each who it is.
    """

    def __init__(self, game: Any) -> None:
        from open_spiel.python import observation

        kind = game.get_type()
        if kind.dynamics.name == "MEAN_FIELD":
            raise EnvError(
                f"{game} is a mean-field game, which has no episodes of its own to play."
            )
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise EnvError(f"{game} has no tensor for a network to read. Choose a game with one.")
        remembers = has_hidden_information(game) or not kind.provides_observation_tensor
        if remembers and kind.provides_information_state_tensor:
            self.shape = tuple(game.information_state_tensor_shape())
            self._reader = observation.make_observation(game, observation.INFO_STATE_OBS_TYPE)
        else:
            self._reader = observation.make_observation(game)
            self.shape = self._reader.tensor.shape
            with suppress(RuntimeError):  # A few games give none.
                self.shape = tuple(game.observation_tensor_shape())
        self.action_count = game.num_distinct_actions()

        start = game.new_initial_state()
        resolve_chance(start, np.random.default_rng(0))
        views = {self.tensor(start, player).tobytes() for player in range(game.num_players())}
        self.tells_player = len(views) < game.num_players()
        parts: dict[str, spaces.Space] = {
            "observation": spaces.Box(-np.inf, np.inf, self.shape, np.float32),
            "action_mask": spaces.MultiBinary(self.action_count),
        }
        if self.tells_player:
            parts["player"] = spaces.Discrete(game.num_players())
        self.observation_space = spaces.Dict(parts)
        self.action_space: spaces.Space = spaces.Discrete(self.action_count)

    def tensor(self, state: Any, player: int) -> np.ndarray:
        """Return a flat array that is valid until the next call."""
        self._reader.set_from(state, player)
        return self._reader.tensor

    def tensors(self, states: Sequence[Any], players: Sequence[int]) -> np.ndarray:
        """Return a row for each state. Joining bytes takes half the time of filling rows."""
        set_from = self._reader.set_from
        as_bytes = self._reader.tensor.tobytes
        rows = []
        for state, player in zip(states, players, strict=True):
            set_from(state, player)
            rows.append(as_bytes())
        return np.frombuffer(b"".join(rows), self._reader.tensor.dtype).reshape(len(rows), -1)

    def observe(self, state: Any, player: int) -> dict[str, Any]:
        mask = np.zeros(self.action_count, np.int8)
        mask[state.legal_actions(player)] = 1
        tensor = self.tensor(state, player).reshape(self.shape).copy()
        obs: dict[str, Any] = {"observation": tensor, "action_mask": mask}
        if self.tells_player:
            obs["player"] = player
        return obs


class OpenSpielEnv:
    """A game for several players, with RLlib's interface. `game_state` is the `pyspiel.State`."""

    game_state: Any

    def __init__(self, game: Any) -> None:
        self.game = game
        self.observer = Observer(game)
        self.observation_space = self.observer.observation_space
        self.action_space = self.observer.action_space
        self.possible_agents = [f"player_{player}" for player in range(game.num_players())]
        self.np_random = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None:
            self.np_random = _seeded(self.np_random, seed)
        self.game_state = self.game.new_initial_state()
        self._paid = [0.0] * len(self.possible_agents)
        resolve_chance(self.game_state, self.np_random)
        return self._observations(), {}

    def step(self, actions: Mapping[str, Any]) -> tuple[dict, dict, dict, dict, dict]:
        state = self.game_state
        mover = state.current_player()
        if mover == SIMULTANEOUS:
            state.apply_actions([actions.get(x, NO_ACTION) for x in self.possible_agents])
        else:
            state.apply_action(actions[self.possible_agents[mover]])
        resolve_chance(state, self.np_random)
        terminated = {"__all__": state.is_terminal()}
        return self._observations(), self.collect_rewards(), terminated, {"__all__": False}, {}

    def observe(self, agent: str) -> dict[str, Any]:
        return self.observer.observe(self.game_state, self.possible_agents.index(agent))

    def collect_rewards(self) -> dict[str, float]:
        """Return what the game's returns have gained since the last call, so that none is lost."""
        paid, self._paid = self._paid, self.game_state.returns()
        by_agent = zip(self.possible_agents, self._paid, paid, strict=True)
        return {agent: now - before for agent, now, before in by_agent}

    def _observations(self) -> dict[str, Any]:
        state = self.game_state
        mover = state.current_player()
        if mover >= 0:
            return {self.possible_agents[mover]: self.observer.observe(state, mover)}
        agents = enumerate(self.possible_agents if mover == SIMULTANEOUS else [])
        return {
            agent: self.observe(agent) for player, agent in agents if state.legal_actions(player)
        }


class OpenSpielSoloEnv(gym.Env):
    """A game for one player, with Gymnasium's interface. `game_state` is the `pyspiel.State`."""

    game_state: Any

    def __init__(self, game: Any) -> None:
        self.game = game
        self.observer = Observer(game)
        self.observation_space = self.observer.observation_space
        self.action_space = self.observer.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.game_state = self.game.new_initial_state()
        self._paid = 0.0
        resolve_chance(self.game_state, self.np_random)
        obs = self.observer.observe(self.game_state, 0)
        obs["action_mask"][0] |= self.game_state.is_terminal()  # It takes a step to be paid.
        return obs, {}

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        state = self.game_state
        if not state.is_terminal():
            state.apply_action(action)
            resolve_chance(state, self.np_random)
        paid, self._paid = self._paid, state.player_return(0)
        return self.observer.observe(state, 0), self._paid - paid, state.is_terminal(), False, {}


class GameFactory(NamedTuple):
    """A factory for the environment of a `pyspiel.Game`."""

    game: Any

    def __call__(self) -> OpenSpielEnv | OpenSpielSoloEnv:
        if self.game.get_type().chance_mode.name == "SAMPLED_STOCHASTIC":
            warnings.warn(
                f"{self.game} draws its chance from a generator of its own, which no seed reaches. "
                "So evaluations do not repeat their episodes, and copies may get the same deals.",
                stacklevel=1,
            )
        return (OpenSpielEnv if self.game.num_players() > 1 else OpenSpielSoloEnv)(self.game)


def _seeded(rng: np.random.Generator, seed: int) -> np.random.Generator:
    """Move a generator to the seed's own place in one stream. A new one costs more than a hand."""
    rng.bit_generator.state = _STREAM
    rng.bit_generator.advance(int(seed) * _STRIDE)  # type: ignore[attr-defined]
    return rng


_STREAM = np.random.PCG64(0).state
_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835
"""The golden ratio's share of the period, which is how NumPy's `jumped` keeps streams apart."""
