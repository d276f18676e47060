"""`Search`: a policy that looks ahead before it acts."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.envs import open_spiel
from maskrl.envs.make import is_instance
from maskrl.envs.mask_detection import FirstReset
from maskrl.errors import SettingsError
from maskrl.interop.load import load_player
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team, group_of
from maskrl.rollout.players import adapt_to_env
from maskrl.search.copied import CopyingSimulator, Position
from maskrl.search.current_decision import Getters, find_getters
from maskrl.search.forest import legal_sets_of, search
from maskrl.search.simulator import check_searchable
from maskrl.search.trials import decision_in, simulator_for
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.spaces import describe
from maskrl.validation import is_number, whole_number

_MOST_GAMES = 64
"""For how many games or environments a simulator is cached."""
_USUAL_GAMMA = 0.99
"""The discount for a policy whose checkpoint does not say what it was trained with."""


class Search:
    """A player that improves on a policy by tree search, for one agent or for players in turn.

    It is accepted wherever a controller is. It looks ahead on copies of the environment, which
    draw their own chance but see all else, so it is not for games with hidden information.

    Args:
        policy: A `Policy` or `Team`, or its folder. Its action is one discrete choice.
        simulations: How many steps to try for each decision.
        gamma: The discount. Default: the one that the policy was trained with.
        seed: The seed of the chance events in those copies.
    """

    def __init__(
        self, policy: Any, simulations: int = 100, *, gamma: float | None = None, seed: int = 0
    ) -> None:
        self.policy: Policy | Team = load_player(policy)
        if not isinstance(self.policy, Policy | Team):
            raise SettingsError(
                f"Search needs a Policy, a Team or a folder, not {describe(policy)}."
            )
        for member in group_of(self.policy).policies().values():
            check_searchable(member._model.spec, member._model.architecture)
        if gamma is not None and not (is_number(gamma) and 0 <= gamma <= 1):
            raise SettingsError(f"gamma is {gamma!r}. Give a number from 0 to 1.")
        self.simulations = whole_number("simulations", simulations, 1)
        """How many steps the search tries for each move."""
        self._gamma = gamma
        self._mask: MaskArgument = None
        self._rng = np.random.default_rng(whole_number("seed", seed, 0))
        self._games: dict[Any, _Game] = {}

    def act(self, env: Any, obs: Any = None, info: Any = None, agent: Any = None) -> Any:
        """Return the action of whoever is to move. The environment stays as it is.

        Args:
            env: A live environment, or a `pyspiel.State`.
            obs: The observation that it has last returned. PettingZoo's turn-based games and
                OpenSpiel's need none, nor do environments that keep it in an attribute or a method.
            info: The info that came with that observation, under the same conditions.
            agent: Who is to move, if `obs` is that agent's alone and no dict by agent.
        """
        key = _kind_of(env)
        if key not in self._games:
            if len(self._games) >= _MOST_GAMES:
                self._games.clear()
            self._games[key] = _Game(self.policy, self._mask, env, self._rng)
        game = self._games[key]
        position = game.position_of(env, obs, info, agent)
        simulator = game.simulator
        model = simulator.model_at(position)
        game.follow_training()

        if isinstance(position, Position) and position.obs is None:
            decision = None
            legal = game.legal_without_obs(position)
        else:
            decision = decision_in(simulator, position)
            legal = legal_sets_of(model, decision)
        _, options = legal.columns(np.arange(1))
        if len(options) > 1:
            gamma = next(x for x in (self._gamma, model.gamma, _USUAL_GAMMA) if x is not None)
            found = search(simulator, [position], decision, self.simulations, gamma, legal=legal)
            options = found.chosen
        return model.spec.actions.decode_option(options[0])

    def _with_mask(self, mask: MaskArgument) -> "Search":
        """Return this search, reading masks from another place than its policy does."""
        other = copy.copy(self)
        other._mask = mask
        return other

    def __repr__(self) -> str:
        return f"Search({self.policy!r}, simulations={self.simulations})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_games": {}}


def policy_behind(player: Any) -> Policy | Team | None:
    """Return the policy whose masks and rules a player has, if it has any."""
    player = player.policy if isinstance(player, Search) else player
    return player if isinstance(player, Policy | Team) else None


def _kind_of(env: Any) -> Any:
    """Return a key that is the same for environments that one simulator serves."""
    game = open_spiel.game_of(env)
    if game is not None:
        return str(game)
    if not is_instance(env):
        raise SettingsError(
            f"Search.act got {describe(env)}. It looks ahead in the environment, so give it that, "
            "or a pyspiel.State."
        )
    return id(env)  # Another instance may have other rules.


class _Game:
    """One game or environment, with the policy fitted to it."""

    def __init__(
        self, policy: Policy | Team, mask: MaskArgument, env: Any, rng: np.random.Generator
    ) -> None:
        self._policy = policy
        self._mask = mask
        self._env = env  # While it is held, no other has its id.
        self._fitted: dict[Policy, Model] = {}
        self.simulator = simulator_for(env, self._model_of, rng)

    def _model_of(self, agent: Any, first_reset: FirstReset) -> Model:
        group = group_of(self._policy)
        policies = group.policies()
        if len(policies) == 1:  # It also stands in for a team's scripted players.
            (policy,) = policies.values()
        else:
            assert isinstance(self._policy, Team)
            policy = self._policy.policy_of(agent)
        if policy not in self._fitted:
            self._fitted[policy] = adapt_to_env(policy, self._mask, first_reset)._model
        return self._fitted[policy]

    def follow_training(self) -> None:
        """Update the value scale of each fitted model that shares its policy's weights."""
        for policy, model in self._fitted.items():
            if model.network is policy._model.network:
                model.value_scale = policy._model.value_scale

    def position_of(self, env: Any, obs: Any, info: Any, agent: Any) -> Any:
        """Return where a live environment is. What the caller left out is read from it."""
        simulator = self.simulator
        if isinstance(simulator, CopyingSimulator):
            if simulator.has_agents:
                obs, info, agent = _movers_view(env, obs, info, agent)
            elif obs is None or (info is None and self._getters.info is not None):
                obs = self._getters.obs(env) if obs is None and self._getters.obs else obs
                if info is None and self._getters.info is not None:
                    info = self._getters.info(env, obs)
        position = simulator.position_of(env, obs, info, agent)
        if simulator.mover_of(position) < 0:
            raise SettingsError(
                "No player is to move. Either the game is over, or chance has to move first."
            )
        return position

    def legal_without_obs(self, position: Position) -> LegalSets:
        """Return what is legal at a root whose observation is unknown, if that takes none."""
        simulator = self.simulator
        spec = simulator.model_at(position).spec
        place = spec.source.place
        has_mask = place in ("env", "none", "absent") or (place == "info" and position.info)
        if not has_mask or spec.constraints or spec.picks:
            raise SettingsError(
                "Search cannot tell from the environment what it has last returned, and so what is "
                "legal. Pass that: search.act(env, obs, info)."
            )
        stand_in = Position(position.env, 0, simulator.start(0).obs, position.info)
        return legal_sets_of(simulator.model_at(position), decision_in(simulator, stand_in))

    @cached_property
    def _getters(self) -> Getters:
        assert isinstance(self.simulator, CopyingSimulator)
        return find_getters(self.simulator)


def _movers_view(env: Any, obs: Any, info: Any, agent: Any) -> tuple[Any, Any, Any]:
    """Return the observation, the info and the id of the agent that is to move."""
    if agent is not None and obs is not None:
        return obs, info, agent
    if hasattr(env, "agent_selection"):
        agent = env.agent_selection
        if agent not in env.agents or env.terminations[agent] or env.truncations[agent]:
            raise SettingsError(f"The episode is over for {agent!r}, whose action is None.")
        return env.observe(agent), env.infos.get(agent), agent
    if isinstance(obs, Mapping) and len(obs) == 1:
        ((agent, movers_obs),) = obs.items()
        return movers_obs, (info or {}).get(agent), agent
    raise SettingsError(
        "Search cannot tell who is to move. Reset the environment, and pass the dicts that it has "
        "last returned, with one agent due: search.act(env, observations, infos)."
    )
