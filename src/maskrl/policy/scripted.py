"""Players without a network: the random legal one, and hand-written controllers."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.policy.likelihood import encode_all
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.spaces import describe
from maskrl.spec.spec import PolicySpec

_PARAMETERS = ("obs", "info", "env", "mask", "agent")
"""The names by which a controller's parameters ask for something about a decision."""
_PLURAL_PARAMETERS = {"observations": "obs", "infos": "info", "masks": "mask"}
"""The names that ask for a dict by agent, each with what the dict holds."""
_POSITIONAL_DEFAULTS = ("obs", "info", "env")
"""What required parameters with any other names get, in turn."""


class AgentView(NamedTuple):
    """What a controller may be shown of one decision, besides its mask."""

    obs: Any
    info: Any
    env: Any
    agent: Any
    """The agent's id, or None in an environment with one agent."""


class Script(Protocol):
    """A player without a network, as a function from a batch of decisions to an action for each."""

    def __call__(
        self, obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
    ) -> list[Any]: ...


@dataclass(frozen=True)
class ScriptedPolicy:
    """A script that takes the place of a policy in a team, with the spec to read its agents by."""

    spec: PolicySpec
    script: Script | None
    """None after loading, if it was the user's code and has not been passed in again."""

    def __deepcopy__(self, memo: Any) -> "ScriptedPolicy":
        """Return this policy itself, so that a team's copies share the user's controller."""
        return self


def script_for(player: Any) -> Script:
    """Return the script for "random", a function, or an object with an `act` method."""
    if isinstance(player, str) and player == "random":
        return random_legal
    act = getattr(player, "act", player)
    if not callable(act) or isinstance(player, type):
        raise SettingsError(
            f'Cannot play with {describe(player)}. Give a Policy, a Team, its folder, "random", '
            "a function such as lambda obs, info: action, or an object with such an act method."
        )
    return _Controller(act)


def needs_env(script: Script) -> bool:
    """Return whether this is a controller that cannot act without its environment."""
    return isinstance(script, _Controller) and "env" in script.required


def random_legal(
    obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
) -> list[Any]:
    """Do as `draw_uniformly`, as a `Script`."""
    return obs_batch.spec.actions.decode(*draw_uniformly(obs_batch, rng))


def draw_uniformly(obs_batch: ObsBatch, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw the discrete and continuous parts in turn, each uniformly over what is legal.

    A continuous part without bounds is drawn from a standard normal.
    """
    actions = obs_batch.spec.actions
    decoding, _ = obs_batch.decoding()
    for part in decoding:
        if part < actions.discrete_count:
            legal = decoding.options(part)
            scores = np.where(legal, rng.random(legal.shape), -1)
            decoding.discrete[:, part] = scores.argmax(1)
            continue
        index = part - actions.discrete_count
        low, high = decoding.range(part).T
        if actions.squashed[index]:
            values = low + (high - low) * rng.random(decoding.size)
        elif actions.ranged[index]:
            values = rng.uniform(-1, 1, decoding.size)  # Its stored units span its Box.
        else:
            values = rng.standard_normal(decoding.size)
        decoding.continuous[:, index] = np.clip(values, low, high)
    return decoding.discrete, decoding.continuous


class _Controller:
    """The `Script` around a user's function, which passes what it asks for and checks its actions.

    The function is called for each decision, or if it has a plural parameter, once for each
    environment with dicts by agent.
    """

    def __init__(self, act: Callable[..., Any]) -> None:
        self._act = act
        self._positional, self._keywords = _wanted_arguments(act)
        self.required = tuple(self._positional)
        self._takes_dicts = any(x in _PLURAL_PARAMETERS for x in self._positional + self._keywords)

    def __call__(
        self, obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
    ) -> list[Any]:
        decoding, _ = obs_batch.decoding()
        # What each decision has to offer, by the names in `_PARAMETERS`.
        decisions = [
            view._asdict() | {"mask": mask.copy()}
            for view, mask in zip(views, decoding.legal, strict=True)
        ]
        if self._takes_dicts and views[0].agent is not None:
            actions = self._act_by_env(decisions, obs_batch)
        else:
            actions = []
            for decision in decisions:
                # With one agent, a plural name is only another name for the same value.
                for plural, singular in _PLURAL_PARAMETERS.items():
                    decision[plural] = decision[singular]
                actions.append(self._call(decision))

        if len(views) > 1 and _are_all_legal(decoding, actions):
            return actions
        for row, action in enumerate(actions):
            try:
                _check_legal(
                    obs_batch.take([row]).decoding()[0] if len(views) > 1 else decoding, action
                )
            except MaskRLError as error:
                raise error._at(obs_batch.locate(row)) from None
        return actions

    def _act_by_env(self, decisions: list[dict[str, Any]], obs_batch: ObsBatch) -> list[Any]:
        """Call the function once for each environment, and return an action for each decision."""
        rows_by_env = defaultdict(list)
        for row, decision in enumerate(decisions):
            rows_by_env[id(decision["env"])].append(row)

        actions: list[Any] = [None] * len(decisions)
        for rows in rows_by_env.values():
            available = decisions[rows[0]].copy()
            for plural, singular in _PLURAL_PARAMETERS.items():
                by_agent = {decisions[row]["agent"]: decisions[row][singular] for row in rows}
                available[plural] = by_agent
                available[singular] = by_agent.copy()
            action_by_agent = self._call(available)
            for row in rows:
                agent = decisions[row]["agent"]
                if not isinstance(action_by_agent, dict) or agent not in action_by_agent:
                    raise SettingsError(
                        f"the controller returned {describe(action_by_agent)}. One that takes "
                        "observations returns a dict with an action for each of their agents."
                    )._at(obs_batch.locate(row))
                actions[row] = action_by_agent[agent]
        return actions

    def _call(self, available: dict[str, Any]) -> Any:
        """Call the function with those of the available values that it asks for."""
        positional = [available[name] for name in self._positional]
        keywords = {name: available[name] for name in self._keywords}
        return self._act(*positional, **keywords)


def _wanted_arguments(act: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """Return the names of what to pass to a controller by position, and of what by keyword."""
    parameters = inspect.signature(act).parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    if parameters and not named:  # It has only *args, **kwargs or both.
        has_args = any(x.kind is x.VAR_POSITIONAL for x in parameters)
        return (["obs", "info"], []) if has_args else ([], list(_PARAMETERS))

    asked_for = [_PLURAL_PARAMETERS.get(x.name, x.name) for x in named]
    spare = [name for name in _POSITIONAL_DEFAULTS if name not in asked_for]
    positional: list[str] = []
    keywords: list[str] = []
    for parameter in named:
        is_known = parameter.name in _PARAMETERS or parameter.name in _PLURAL_PARAMETERS
        is_required = parameter.default is parameter.empty
        by_position = is_required and parameter.kind is not parameter.KEYWORD_ONLY
        if is_known and by_position:
            positional.append(parameter.name)
        elif is_known:
            keywords.append(parameter.name)
        elif by_position and spare:
            positional.append(spare.pop(0))
        elif is_required:
            raise SettingsError(
                f"The controller needs {parameter.name!r}, which cannot be supplied. "
                f"Its parameters may be any of {', '.join(_PARAMETERS)}."
            )
    return positional, keywords


def _are_all_legal(decoding: DecodingState, actions: list[Any]) -> bool:
    """Check a batch of actions at once. Where this is False, `_check_legal` has the last word."""
    if decoding.actions.squashed.any():  # Logged numbers get a tolerance, and these must not.
        return False
    try:
        discrete, continuous = encode_all(decoding.actions, actions)
        is_in_space = (discrete >= 0).all() and np.isfinite(continuous).all()
        return bool(is_in_space) and decoding.follow_all(discrete, continuous) is None
    except MaskRLError:
        return False


def _check_legal(decoding: DecodingState, action: Any) -> None:
    """Raise if the action is outside the space, or breaks the one decision's mask or rules."""
    actions = decoding.actions
    discrete, continuous = actions.encode(action)
    if (discrete < 0).any():
        raise SpaceError(
            f"the controller chose {action!r}, which is not in {actions.space}. Return an element "
            "of it."
        )
    illegal_part = decoding.follow(discrete, continuous)
    if illegal_part is not None:
        raise MaskError(
            f"the controller chose {action!r}, but that value of "
            f"{actions.part_name(illegal_part)} is not legal. Obey the rules and the mask, which a "
            "parameter named mask receives."
        )
