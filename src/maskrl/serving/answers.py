"""From the JSON of one request to the JSON of its answer, with no HTTP in between."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.policy import inspection
from maskrl.policy.drift import describe_far_input
from maskrl.policy.inputs import read_one
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.serving.masks import ADVICE, mask_error
from maskrl.spec.doubt import Doubt
from maskrl.spec.spaces import Keys, children, describe, label, numeric, plain

FIELDS = ("obs", "info", "mask", "state", "deterministic", "probs")
LARGEST_STATE = 1e9
"""No number in a memory gets this large, as an LSTM's cell grows by at most 1 a step."""
_BY_AGENT = ("obs", "info", "mask", "state")
_MOST_LISTED_AGENTS = 20
_LARGEST_INTEGER = 2**64


def answer(player: Policy | Team, request: Any) -> dict[str, Any]:
    """Act on one request. For a team, its fields and those of the answer are dicts by agent."""
    if not isinstance(request, dict) or "obs" not in request:
        raise SpaceError(f'The request is {describe(request)}. Send {{"obs": ...}}.')
    for name in request.keys() - FIELDS:
        raise SettingsError(f"There is no field {name[:50]!r}, only {', '.join(FIELDS)}.")
    for name in ("deterministic", "probs"):
        if not isinstance(request.get(name), bool | None):
            raise SettingsError(f"{name} is {describe(request[name])}. Give true or false.")
    if isinstance(player, Policy):
        return _decide(player, request, may_wait=False)

    for name in _BY_AGENT:
        if not isinstance(request.get(name), dict | None) or request["obs"] is None:
            raise SpaceError(f"{name} is {describe(request.get(name))}. Give an object by agent.")
    for agent in (request.get("mask") or {}).keys() - request["obs"].keys():
        raise SpaceError(f"mask has the agent {agent[:50]!r}, and obs has not. Use the same names.")
    result: dict[str, Any] = {"action": {}}
    if request.get("state"):
        result["state"] = _carried_states(player, request["state"])
    for agent in request["obs"]:
        own = request | {name: (request.get(name) or {}).get(agent) for name in _BY_AGENT}
        policy = _policy_of(player, agent, "obs")
        try:
            decided = _decide(policy, own, may_wait=True)
        except MaskRLError as error:
            raise error._at(f"agent {agent[:50]!r}") from None
        for name, value in decided.items():
            result.setdefault(name, {})[agent] = value
    return result


def _policy_of(team: Team, agent: str, field: str) -> Policy:
    """Return the policy of an agent that the request names in `field`."""
    mapping = team._group.mapping
    name = mapping.find(agent)
    if name is not None and name in team:
        return team[name]
    served = [x for x, policy in mapping.name_by_agent.items() if policy in team]
    such_as = f", such as {', '.join(served[:_MOST_LISTED_AGENTS])}" if served else ""
    raise SpaceError(
        f"{field} has the agent {agent[:50]!r}, for which there is no policy. "
        f"Name the agents as in training{such_as}."
    )


def _carried_states(team: Team, states: dict[str, Any]) -> dict[str, list[float]]:
    """Return every agent's memory, so that those who do not act now keep theirs."""
    carried = {}
    for agent, state in states.items():
        size = _policy_of(team, agent, "state")._model.network.rnn_state_size
        try:
            memory = _memory(state, size)
        except MaskRLError as error:
            raise error._at(f"agent {agent[:50]!r}") from None
        if memory is not None:
            carried[agent] = memory[0].tolist()
    return carried


def _decide(policy: Policy, request: Mapping[str, Any], may_wait: bool) -> dict[str, Any]:
    model = policy._model
    spec = model.spec
    mask = _with_keys_of(spec.actions.space, request.get("mask"))
    obs = _with_keys_of(spec.observation_space, request["obs"])
    if mask is not None:
        obs = spec.whole_observation(obs, mask)
    obs = _as_arrays(obs, spec.observation_space, (), spec.ignored)
    info = request.get("info")
    if not isinstance(info, dict | None):
        raise SpaceError(f"info is {describe(info)}. Give an object.")
    doubts: list[Doubt] = []
    try:
        batch = read_one(spec, obs, info, mask, "error", ADVICE, doubts.append)
    except MaskError as error:
        raise mask_error(error, spec, obs, info, mask) from None
    batch.rnn_states = _memory(request.get("state"), model.network.rnn_state_size)
    if may_wait and batch.spec.mask_validator.empty_rows(batch.masks).all():
        return {}

    (action,), rnn_states = policy._sample(batch, request.get("deterministic"))
    result = {"action": plain(action)}
    if request.get("probs"):
        result["probs"] = inspection.probs_along(model, batch, action).tolist()
    if rnn_states is not None:
        result["state"] = rnn_states[0].tolist()
    warnings = [str(doubt) for doubt in dict.fromkeys(doubts)]
    if (far_input := describe_far_input(model, batch)) is not None:
        warnings.append(far_input)
    if warnings:
        result["warning"] = " ".join(warnings)
    return result


def _memory(state: Any, size: int) -> np.ndarray | None:
    """Check the memory that the client has carried. Without any, an episode begins."""
    if state is None:
        return None
    if not size:
        raise SettingsError("This policy has no memory. Leave state out.")
    array = numeric(state)
    if array is None or array.shape != (size,) or not (np.abs(array) <= LARGEST_STATE).all():
        raise SpaceError(
            f"state is {describe(state)}. Send the {size} numbers of the last answer, or leave it "
            "out at an episode's first step."
        )
    return array.astype(np.float32)[None]


def _as_arrays(value: Any, space: Space, keys: Keys, ignored: Collection[Keys]) -> Any:
    """Turn the lists of numbers at `keys` of an observation into arrays, as a rule expects them.

    Whatever does not fit the space stays as it is, for the usual messages to name. Those for sets
    would ask for Python's types, so sets are checked here.
    """
    if keys not in ignored:
        _check_set(value, space, keys)
    subspaces = children(space) or {}

    def child(key: Any, subvalue: Any) -> Any:
        if key not in subspaces:
            return subvalue
        return _as_arrays(subvalue, subspaces[key], (*keys, key), ignored)

    if isinstance(value, dict) and isinstance(space, spaces.Dict):
        return {key: child(key, x) for key, x in _with_keys_of(space, value).items()}
    if isinstance(value, list) and isinstance(space, spaces.Tuple) and len(value) == len(space):
        return tuple(child(index, x) for index, x in enumerate(value))
    if type(value) is int and abs(value) > _LARGEST_INTEGER:
        raise SpaceError(f"{label('obs', keys)} is too large. Send an integer of up to 64 bits.")
    array = numeric(value) if isinstance(value, list) and space.shape is not None else None
    return value if array is None else array


def _check_set(value: Any, space: Space, keys: Keys) -> None:
    if isinstance(space, spaces.Sequence) and not isinstance(value, list | dict):
        raise SpaceError(f"{label('obs', keys)} is {describe(value)}. Send a list of its rows.")
    if isinstance(space, spaces.Graph):
        is_object = isinstance(value, dict) and isinstance(value.get("nodes"), list)
        if not (is_object or (isinstance(value, list) and len(value) == 3)):
            raise SpaceError(
                f"{label('obs', keys)} is {describe(value)}. Send an object with the lists "
                "nodes, edges and edge_links."
            )


def _with_keys_of(space: Space, value: Any) -> Any:
    """Give an object the keys of its Dict space back. In JSON, every key is text."""
    if not (isinstance(value, dict) and isinstance(space, spaces.Dict)):
        return value
    keys = {str(key): key for key in space}
    return {
        keys.get(name, name): _with_keys_of(space[keys[name]], x) if name in keys else x
        for name, x in value.items()
    }
