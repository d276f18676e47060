"""Players without a network: the random legal one, and hand-written controllers."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.policy.acting import ObsBatch
from maskrl.spec.constraints.decoding import DecodingState
from maskrl.spec.spaces import describe
from maskrl.spec.spec import PolicySpec

_FOR_ONE = ("obs", "info", "env", "mask", "agent")
_FOR_ALL = {"observations": "obs", "infos": "info", "masks": "mask"}


class AgentView(NamedTuple):
    """What a controller may be shown of one decision, besides its mask."""

    obs: Any
    info: Any
    env: Any
    agent: Any


class Script(Protocol):
    def __call__(
        self, obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
    ) -> list[Any]: ...


@dataclass(frozen=True)
class ScriptedPolicy:
    """A team's member. The script is None if it was code, and has not been passed in again."""

    _spec: PolicySpec
    script: Script | None

    def __deepcopy__(self, memo: Any) -> "ScriptedPolicy":
        return self


def script_for(who: Any) -> Script:
    if isinstance(who, str) and who == "random":
        return random_legal
    act = getattr(who, "act", who)
    if not callable(act) or isinstance(who, type):
        raise SettingsError(
            f'Cannot play with {describe(who)}. Give a Policy, a Team, its folder, "random", '
            "a function such as lambda obs, info: action, or an object with such an act method."
        )
    return _Controller(act)


def random_legal(
    obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
) -> list[Any]:
    """Uniform over what is legal for each part in turn; normal for a number without bounds."""
    actions, (decoding, _) = obs_batch.spec.actions, obs_batch.decoding()
    for part in decoding:
        if (number := part - actions.discrete_count) < 0:
            options = decoding.options(part)
            decoding.discrete[:, part] = np.where(options, rng.random(options.shape), -1).argmax(1)
            continue
        low, high = decoding.range(part).T
        if actions.squashed[number]:
            values = low + (high - low) * rng.random(decoding.size)
        elif actions.ranged[number]:
            values = rng.uniform(-1, 1, decoding.size)
        else:
            values = rng.standard_normal(decoding.size)
        decoding.continuous[:, number] = np.clip(values, low, high)
    return actions.decode(decoding.discrete, decoding.continuous)


class _Controller:
    """Calls `act` for each decision, or with dicts by agent for each environment."""

    def __init__(self, act: Callable[..., Any]) -> None:
        self._act = act
        self._positional, self._keywords = _wanted_arguments(act)
        self._takes_dicts = any(x in _FOR_ALL for x in self._positional + self._keywords)

    def __call__(
        self, obs_batch: ObsBatch, views: Sequence[AgentView], rng: np.random.Generator
    ) -> list[Any]:
        walks = [obs_batch.take([row]).decoding()[0] for row in range(len(views))]
        known = [
            view._asdict() | {"mask": decoding.legal[0].copy()}
            for view, decoding in zip(views, walks, strict=True)
        ]
        if self._takes_dicts and views[0].agent is not None:
            chosen = self._for_teams(known, obs_batch)
        else:
            chosen = [self._call(x | {k: x[v] for k, v in _FOR_ALL.items()}) for x in known]
        for row, (decoding, action) in enumerate(zip(walks, chosen, strict=True)):
            try:
                _check_legal(decoding, action)
            except MaskRLError as error:
                raise error._at(obs_batch.locate(row)) from None
        return chosen

    def _for_teams(self, known: list[dict[str, Any]], obs_batch: ObsBatch) -> list[Any]:
        rows_by_env = defaultdict(list)
        for row, one in enumerate(known):
            rows_by_env[id(one["env"])].append(row)
        chosen: list[Any] = [None] * len(known)
        for rows in rows_by_env.values():
            dicts = {
                name: {known[row]["agent"]: known[row][one] for row in rows}
                for one in _FOR_ALL.values()
                for name in (one, *(k for k, v in _FOR_ALL.items() if v == one))
            }
            actions = self._call(known[rows[0]] | dicts)
            for row in rows:
                if not isinstance(actions, dict) or known[row]["agent"] not in actions:
                    raise SettingsError(
                        f"the controller returned {describe(actions)}. One that takes observations "
                        "returns a dict with an action for each of their agents."
                    )._at(obs_batch.locate(row))
                chosen[row] = actions[known[row]["agent"]]
        return chosen

    def _call(self, known: dict[str, Any]) -> Any:
        keywords = {name: known[name] for name in self._keywords}
        return self._act(*(known[name] for name in self._positional), **keywords)


def _wanted_arguments(act: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """What to pass by position and by keyword. Unknown names get obs, info and env in turn."""
    parameters = [
        p
        for p in inspect.signature(act).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    taken = [_FOR_ALL.get(p.name, p.name) for p in parameters]
    spare = [name for name in _FOR_ONE[:3] if name not in taken]
    positional: list[str] = []
    keywords: list[str] = []
    for p in parameters:
        required = p.default is p.empty and p.kind is not p.KEYWORD_ONLY
        if p.name in _FOR_ONE or p.name in _FOR_ALL:
            (positional if required else keywords).append(p.name)
        elif required and spare:
            positional.append(spare.pop(0))
        elif p.default is p.empty:
            raise SettingsError(
                f"The controller needs {p.name!r}, which cannot be supplied. "
                f"Its parameters may be any of {', '.join(_FOR_ONE)}."
            )
    takes_any = len(parameters) < len(inspect.signature(act).parameters)
    return (["obs", "info"] if takes_any and not parameters else positional), keywords


def _check_legal(decoding: DecodingState, action: Any) -> None:
    actions = decoding.actions
    discrete, continuous = actions.encode(action)
    if (discrete < 0).any():
        raise SpaceError(
            f"the controller chose {action!r}, which is not in {actions.space}. Return an element "
            "of it."
        )
    if (part := decoding.follow(discrete, continuous)) is not None:
        raise MaskError(
            f"the controller chose {action!r}, but that value of {actions.part_name(part)} is not "
            "legal. Obey the rules and the mask, which a parameter named mask receives."
        )
