"""From the JSON of one request to the JSON of its answer, with no HTTP in between."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import MaskRLError, SettingsError, SpaceError
from maskrl.policy import inspection
from maskrl.policy.drift import describe_far_input
from maskrl.policy.group import spec_of
from maskrl.policy.inputs import read_one
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.spec.spaces import children, describe, numeric, plain

FIELDS = ("obs", "info", "mask", "state", "deterministic", "probs")
_BY_AGENT = ("obs", "info", "mask", "state")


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
            raise SpaceError(f"{name} is {describe(request.get(name))}. Give a dict by agent.")
    for agent in (request.get("mask") or {}).keys() - request["obs"].keys():
        raise SpaceError(f"mask has the agent {agent[:50]!r}, and obs has not. Use the same names.")
    result: dict[str, Any] = {"action": {}}
    if request.get("state"):
        result["state"] = _carried_states(player, request["state"])
    for agent in request["obs"]:
        own = request | {name: (request.get(name) or {}).get(agent) for name in _BY_AGENT}
        try:
            decided = _decide(player.policy_of(agent), own, may_wait=True)
        except MaskRLError as error:
            raise error._at(f"agent {agent[:50]!r}") from None
        for name, value in decided.items():
            result.setdefault(name, {})[agent] = value
    return result


def _carried_states(team: Team, states: dict[str, Any]) -> dict[str, list[float]]:
    """Return every agent's memory, so that those who do not act now keep theirs."""
    carried = {}
    for agent, state in states.items():
        try:
            memory = _memory(state, team.policy_of(agent)._model.network.rnn_state_size)
        except MaskRLError as error:
            raise error._at(f"agent {agent[:50]!r}") from None
        if memory is not None:
            carried[agent] = memory[0].tolist()
    return carried


def _decide(policy: Policy, request: Mapping[str, Any], may_wait: bool) -> dict[str, Any]:
    model = policy._model
    obs = _as_arrays(request["obs"], spec_of(policy).observation_space)
    if not isinstance(request.get("info"), dict | None):
        raise SpaceError(f"info is {describe(request['info'])}. Give a dict.")
    batch = read_one(model.spec, obs, request.get("info"), request.get("mask"), "error")
    batch.rnn_states = _memory(request.get("state"), model.network.rnn_state_size)
    if may_wait and batch.spec.mask_validator.empty_rows(batch.masks).all():
        return {}

    (action,), rnn_states = policy._sample(batch, request.get("deterministic"))
    result = {"action": plain(action)}
    if request.get("probs"):
        result["probs"] = inspection.probs_along(model, batch, action).tolist()
    if rnn_states is not None:
        result["state"] = rnn_states[0].tolist()
    if (warning := describe_far_input(model, batch)) is not None:
        result["warning"] = warning
    return result


def _memory(state: Any, size: int) -> np.ndarray | None:
    """Check the memory that the client has carried. Without any, an episode begins."""
    if state is None:
        return None
    if not size:
        raise SettingsError("This policy has no memory. Leave state out.")
    array = numeric(state)
    if array is None or array.shape != (size,) or not (np.abs(array) < 1e30).all():
        raise SpaceError(
            f"state is {describe(state)}. Send the {size} numbers of the last answer, or leave it "
            "out at an episode's first step."
        )
    return array.astype(np.float32)[None]


def _as_arrays(value: Any, space: Space) -> Any:
    """Turn lists of numbers into arrays, as a rule gets them from an environment.

    Whatever does not fit the space stays as it is, for the usual messages to name.
    """
    subspaces = children(space)
    if isinstance(value, dict) and isinstance(space, spaces.Dict):
        keys = {str(key): key for key in space}  # In JSON, every key is text.
        return {
            keys.get(name, name): _as_arrays(x, space[keys[name]]) if name in keys else x
            for name, x in value.items()
        }
    if isinstance(value, list) and subspaces is not None and len(value) == len(subspaces):
        is_tuple = isinstance(space, spaces.Tuple)
        return tuple(map(_as_arrays, value, subspaces.values())) if is_tuple else value
    array = numeric(value) if isinstance(value, list) and space.shape is not None else None
    return value if array is None else array
