"""Whoever picks actions without learning from them: a policy, or a script."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from maskrl.engine.legal_sets import LegalSets
from maskrl.envs.mask_detection import FirstReset, check_reachable, find_mask, with_joint_masks
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.errors import MaskError, SpaceError
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import AgentView, Script, ScriptedPolicy, script_for
from maskrl.policy.team import Member, script_of
from maskrl.policy.transfer import transfer_weights
from maskrl.rollout.rollout import decide, situation
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import ActionStructure, PolicySpec
from maskrl.validation import SHARED

ActFn = Callable[[ObsReader, DecisionBatch, np.random.Generator], list[Any]]


def act_fn_for(who: Any, deterministic: bool, name: str = "") -> ActFn:
    if isinstance(who, Policy):
        return _policy_player(who, deterministic)
    return _script_player(
        script_of(name, who) if isinstance(who, ScriptedPolicy) else script_for(who)
    )


def spec_for_env(policy: Member, mask: MaskArgument, first_reset: FirstReset) -> PolicySpec:
    """How to read this environment for a policy: as in training, unless `mask` says otherwise."""
    spec = policy._spec
    if spec.candidates and (
        max_candidates := spec.candidates.count_in_space(first_reset.observation_space)
    ):
        spec = spec.with_max_candidates(max_candidates)
    spec.check_fits(first_reset.observation_space, first_reset.action_space)
    if mask is not None or spec.source.place == "absent":
        spec = spec.with_mask_source(find_mask(mask, first_reset, spec.binary_mask))
    check_reachable(spec.source, first_reset)
    return with_joint_masks(spec, first_reset, trained=True)


def adapt_to_env(
    policy: Policy, mask: MaskArgument, first_reset: FirstReset, rule: RuleArgument = None
) -> Policy:
    """The policy as it acts in this environment. It shares its weights, unless it needs others."""
    if not (policy._spec.inferred or rule):
        with suppress(SpaceError):  # Its keys may only be in another order.
            return Policy(policy._model, spec_for_env(policy, mask, first_reset))
    return copy_for_env(policy, mask, first_reset, rule)


def copy_for_env(
    policy: Policy,
    mask: MaskArgument,
    first_reset: FirstReset,
    rule: RuleArgument,
    **placement: Any,
) -> Policy:
    """A copy for this environment's own spaces."""
    spec = policy._spec
    if spec.candidates and (
        max_candidates := spec.candidates.count_in_space(first_reset.observation_space)
    ):
        policy = Policy(policy._model, spec := spec.with_max_candidates(max_candidates))
    source = spec.source
    is_lost = source.place == "obs" and not isinstance(first_reset.observation_space, Dict | Tuple)
    if mask is not None or source.place == "absent" or "mask" in spec.inferred or is_lost:
        source = find_mask(mask, first_reset, spec.binary_mask)
        if spec.source.masked and source.place == "absent":
            raise MaskError(
                "The policy was trained with masks, and none is found in the environment. Name it "
                'with mask=, or pass mask="none".'
            )
    check_reachable(source, first_reset)
    own = transfer_weights(
        policy, first_reset.observation_space, first_reset.action_space, source, rule, **placement
    )
    own._spec = own._model.spec = with_joint_masks(own._spec, first_reset, trained=True)
    return own


def spec_for_script(
    mask: MaskArgument, binary: BinaryMask, structure: ActionStructure, first_reset: FirstReset
) -> PolicySpec:
    """How to read this environment for a player that has no network."""
    source = find_mask(mask, first_reset, binary)
    spec = PolicySpec(
        first_reset.observation_space,
        first_reset.action_space,
        source,
        binary_mask=binary,
        structure=structure,
    )
    return with_joint_masks(spec, first_reset, trained=False)


def mapping_by_spaces(adapter: MultiAgentAdapter) -> PolicyMapping:
    """One policy for all, or for each pair of spaces one named after its first agent."""
    firsts: list[tuple[Any, str]] = []
    names = {}
    for agent in adapter.possible_agents():
        spaces = adapter.spaces(agent)
        names[agent] = next((name for other, name in firsts if other == spaces), str(agent))
        if names[agent] == str(agent):
            firsts.append((spaces, str(agent)))
    return PolicyMapping(names if len(firsts) > 1 else SHARED)


def _policy_player(policy: Policy, deterministic: bool) -> ActFn:
    model = policy._model

    def play(runner: ObsReader, due: DecisionBatch, rng: np.random.Generator) -> list[Any]:
        actions, count = runner.spec.actions, len(due.slots)
        noise = None if deterministic else model.noise(rng, count)
        drawn, *_ = decide(model, runner, due, LegalSets(actions, count), noise)
        return actions.decode(drawn.discrete, drawn.continuous)

    return play


def _script_player(script: Script) -> ActFn:
    def play(runner: ObsReader, due: DecisionBatch, rng: np.random.Generator) -> list[Any]:
        slots = [runner.slots[index] for index in due.slots]
        views = [AgentView(slot.obs, slot.info, slot.env, slot.agent) for slot in slots]
        return script(situation(runner, due), views, rng)

    return play
