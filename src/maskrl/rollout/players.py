"""Acting in a running environment, and fitting a policy to one.

A player is whoever picks actions without learning from them: a policy, or a script.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs.mask_detection import FirstReset, check_reachable, find_mask, with_joint_masks
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.errors import MaskError, SpaceError
from maskrl.policy.group import Member, script_of, spec_of
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import AgentView, Script, ScriptedPolicy, script_for
from maskrl.policy.transfer import transfer_weights
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure
from maskrl.validation import SHARED

ActFn = Callable[[ObsReader, DecisionBatch, np.random.Generator], list[Any]]
"""A player at work: it gives an action for each decision that is due."""


def obs_batch_of(reader: ObsReader, due: DecisionBatch, rnn_state_size: int = 0) -> ObsBatch:
    """Return the decisions that are due as an engine takes them, with their recurrent state."""
    spec = reader.spec
    indices = due.slots.tolist()
    observations = [reader.slots[index].obs for index in indices] if spec.constraints else ()

    def locate(row: int) -> str:
        return reader.slots[due.slots[row]].place

    obs = ObsBatch(spec, due.features, due.masks, observations, spec.repair_mask, locate)
    if rnn_state_size:
        blank = np.zeros(rnn_state_size, np.float32)
        states = [reader.slots[index].rnn_state for index in indices]
        obs.rnn_states = np.array([blank if state is None else state for state in states])
    return obs


def keep_rnn_states(reader: ObsReader, due: DecisionBatch, rnn_states: np.ndarray | None) -> None:
    """Leave each slot its recurrent state for the next decision."""
    if rnn_states is not None:
        for index, state in zip(due.slots.tolist(), rnn_states, strict=True):
            reader.slots[index].rnn_state = state


def act_fn_for(player: Any, deterministic: bool, name: str = "") -> ActFn:
    """Return how a policy, a team's scripted member, a controller or "random" acts."""
    if isinstance(player, Policy):
        return _policy_act_fn(player._model, deterministic)
    if isinstance(player, ScriptedPolicy):
        return _script_act_fn(script_of(name, player))
    return _script_act_fn(script_for(player))


def _policy_act_fn(model: Model, deterministic: bool) -> ActFn:
    def act(reader: ObsReader, due: DecisionBatch, rng: np.random.Generator) -> list[Any]:
        noise = None if deterministic else model.noise(rng, len(due.slots))
        sample = model.engine.sample(obs_batch_of(reader, due, model.network.rnn_state_size), noise)
        keep_rnn_states(reader, due, sample.rnn_states)
        return reader.spec.actions.decode(sample.discrete, sample.continuous)

    return act


def _script_act_fn(script: Script) -> ActFn:
    def act(reader: ObsReader, due: DecisionBatch, rng: np.random.Generator) -> list[Any]:
        slots = [reader.slots[index] for index in due.slots]
        views = [AgentView(slot.obs, slot.info, slot.env, slot.agent) for slot in slots]
        return script(obs_batch_of(reader, due), views, rng)

    return act


def spec_for_env(member: Member, mask: MaskArgument, first_reset: FirstReset) -> PolicySpec:
    """Say how a policy reads this environment: as in training, unless `mask` says otherwise."""
    spec = spec_of(member).for_spaces(first_reset.observation_space, first_reset.action_space)
    spec.check_fits(first_reset.observation_space, first_reset.action_space)
    if mask is not None or spec.source.place == "absent":
        spec = spec.with_mask_source(find_mask(mask, first_reset, spec.binary_mask))
    check_reachable(spec.source, first_reset)
    return with_joint_masks(spec, first_reset, trained=True)


def spec_for_script(
    mask: MaskArgument, binary_mask: BinaryMask, structure: Structure, first_reset: FirstReset
) -> PolicySpec:
    """Say how a player that has no network reads this environment."""
    spec = PolicySpec(
        first_reset.observation_space,
        first_reset.action_space,
        find_mask(mask, first_reset, binary_mask),
        binary_mask=binary_mask,
        structure=structure,
    )
    return with_joint_masks(spec, first_reset, trained=False)


def adapt_to_env(
    policy: Policy, mask: MaskArgument, first_reset: FirstReset, rule: RuleArgument = None
) -> Policy:
    """Return the policy as it acts in this environment. It shares its weights, if they fit."""
    model = policy._model
    if not (model.spec.inferred or rule):
        with suppress(SpaceError):  # Its keys may only be in another order.
            return Policy(model.with_spec(spec_for_env(policy, mask, first_reset)))
    return copy_for_env(policy, mask, first_reset, rule, keep_greedy=True)


def copy_for_env(
    policy: Policy,
    mask: MaskArgument,
    first_reset: FirstReset,
    rule: RuleArgument,
    keep_greedy: bool = False,
    **placement: Any,
) -> Policy:
    """Copy the policy into a network for this environment's own spaces.

    `keep_greedy` and `placement` are as for `transfer_weights`.
    """
    spec = policy._model.spec.for_spaces(first_reset.observation_space, first_reset.action_space)
    source = spec.source
    has_keys = isinstance(first_reset.observation_space, spaces.Dict | spaces.Tuple)
    is_unknown = source.place == "absent" or "mask" in spec.inferred
    is_gone = source.place == "obs" and not has_keys
    if mask is not None or is_unknown or is_gone:
        source = find_mask(mask, first_reset, spec.binary_mask)
        if spec.source.masked and source.place == "absent":
            raise MaskError(
                "The policy was trained with masks, and none is found in the environment. Name it "
                'with mask=, or pass mask="none".'
            )
    check_reachable(source, first_reset)
    copy = transfer_weights(
        Policy(policy._model.with_spec(spec)),
        first_reset.observation_space,
        first_reset.action_space,
        source,
        rule,
        keep_greedy,
        **placement,
    )
    model = copy._model
    model.set_spec(with_joint_masks(model.spec, first_reset, trained=True))
    return copy


def mapping_by_spaces(adapter: MultiAgentAdapter) -> PolicyMapping:
    """Give agents with equal spaces one policy, which is named after the first of them."""
    first_agents: list[tuple[Any, str]] = []
    names = {}
    for agent in adapter.possible_agents():
        agent_spaces = adapter.spaces(agent)
        alike = (name for other_spaces, name in first_agents if other_spaces == agent_spaces)
        names[agent] = next(alike, str(agent))
        if names[agent] == str(agent):
            first_agents.append((agent_spaces, str(agent)))
    return PolicyMapping(names if len(first_agents) > 1 else SHARED)
