"""The simulator of an OpenSpiel game, whose positions are its own states."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs import open_spiel
from maskrl.envs.mask_detection import FirstReset
from maskrl.errors import EnvError, EpisodePlace
from maskrl.search.simulator import ModelSource, Simulator, Steps, in_search
from maskrl.spec.spec import PolicySpec

_NEARLY = 0.95
"""The most that an unfinished game is worth, as a share of a win."""
_MOST_TRIED = 20
"""The most moves that are tried for a win at once. So many cost about one simulation."""


class OpenSpielSimulator(Simulator):
    """A simulator of a turn-based game of perfect information, with or without chance."""

    def __init__(self, game: Any, model_source: ModelSource, rng: np.random.Generator) -> None:
        super().__init__(model_source)
        check_game(game)
        self._game = game
        self._observer = open_spiel.Observer(game)
        self._rng = rng
        self._pays_at_end = game.get_type().reward_model.name == "TERMINAL"
        count = game.num_players()
        self._is_zero_sum = game.get_type().utility.name == "ZERO_SUM"
        self._is_common = game.get_type().utility.name == "IDENTICAL"
        is_duel = count == 2 and self._is_zero_sum
        self._win = game.max_utility() if is_duel and self._pays_at_end else None
        if self._win is not None:  # So a network never prefers losing now to maybe losing later.
            self.value_range = -_NEARLY * self._win, _NEARLY * self._win
        self.agents = [None] if count == 1 else [f"player_{player}" for player in range(count)]

    def start(self, seed: int) -> Any:
        state = self._game.new_initial_state()
        open_spiel.resolve_chance(state, np.random.default_rng(seed))
        return state

    def position_of(self, env: Any, obs: Any, info: Any, agent: Any) -> Any:
        return getattr(env, "game_state", env)

    def mover_of(self, position: Any) -> int:
        return position.current_player()

    def end_won_positions(self, steps: Steps, rows: list[int]) -> None:
        if self._win is None:
            return
        for row in rows:
            state = steps.positions[row]
            actions = state.legal_actions()
            if len(actions) > _MOST_TRIED:
                continue
            for action in actions:
                child = state.child(action)
                if child.is_terminal() and child.player_return(steps.movers[row]) == self._win:
                    steps.rewards[row] = child.returns()
                    steps.movers[row] = open_spiel.TERMINAL
                    break

    def read(self, spec: PolicySpec, positions: Sequence[Any]) -> ObsBatch:
        observer = self._observer
        features, flat_mask = spec.allocate(len(positions))
        columns = spec.features.columns_of("obs.observation")
        is_plain = spec.source.argument == "obs.action_mask" and not spec.structure.rules
        if not (is_plain and columns and spec.width == columns.stop + observer.tells_player):
            observations = [observer.observe(x, x.current_player()) for x in positions]
            for obs, *room in zip(observations, features, flat_mask, strict=True):
                spec.read(obs, {}, *room)
            return ObsBatch(spec, features, flat_mask, observations, spec.repair_mask, in_search)

        movers = [state.current_player() for state in positions]
        features[:, columns] = observer.tensors(positions, movers)
        firsts = range(0, flat_mask.size, observer.action_count)
        legal = [
            first + action
            for first, state in zip(firsts, positions, strict=True)
            for action in state.legal_actions()
        ]
        if observer.tells_player:
            features[:, -1] = movers
        flat_mask.fill(0)
        flat_mask.put(legal, 1)
        return ObsBatch(spec, features, flat_mask, (), spec.repair_mask, in_search)

    def advance(self, positions: Sequence[Any], options: list[int]) -> Steps:
        children = [state.child(option) for state, option in zip(positions, options, strict=True)]
        movers = [child.current_player() for child in children]
        rewards = np.zeros((len(children), len(self.agents)))
        is_random = np.zeros(len(children), bool)
        for row, mover in enumerate(movers):
            if mover == open_spiel.CHANCE:
                open_spiel.resolve_chance(children[row], self._rng)
                is_random[row] = True
                movers[row] = children[row].current_player()
            if not self._pays_at_end:
                rewards[row] = np.subtract(children[row].returns(), positions[row].returns())
            elif movers[row] == open_spiel.TERMINAL:
                rewards[row] = children[row].returns()
        return Steps(children, np.array(movers), rewards, is_random)

    def _first_reset(self, position: Any) -> FirstReset:
        observer = self._observer
        return FirstReset(
            observation_space=observer.observation_space,
            action_space=observer.action_space,
            obs=observer.observe(position, position.current_player()),
            info={},
            find_layers=list,
            has_attribute=lambda name: False,
            read_attribute=lambda name: None,
            place=EpisodePlace.of(0, 0, 0, None),
            watch=lambda *_: None,
        )


def check_game(game: Any) -> None:
    """Refuse a game in which search would see what a player cannot."""
    if open_spiel.has_hidden_information(game):
        raise EnvError(
            f"{game} has hidden information, which a search would see. Train with "
            "PPO(..., equilibrium=True), and play that policy as it is."
        )
    if not open_spiel.takes_turns(game):
        raise EnvError(
            f"In {game}, players move at once, and search is for those who take turns. Train with "
            "PPO(..., equilibrium=True), and play that policy as it is."
        )
    if game.get_type().chance_mode.name == "SAMPLED_STOCHASTIC":
        raise EnvError(
            f"{game} draws its chance from a generator of its own, so a search would see the "
            "future. Play the policy as it is."
        )
