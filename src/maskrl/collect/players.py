"""Whoever picks actions without learning from them: a policy, or a script."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Tuple

from maskrl.collect.rollout import decide, situation
from maskrl.envs.detection import FirstLook, check_reachable, find_mask, with_joint_masks
from maskrl.envs.games import Game
from maskrl.envs.reader import Decisions, Reader
from maskrl.errors import MaskError, SpaceError
from maskrl.policy.adapting import adapted
from maskrl.policy.legal import LegalSets
from maskrl.policy.policy import Policy
from maskrl.policy.roster import Roster
from maskrl.policy.scripts import Script, Scripted, View, script_for
from maskrl.policy.team import Member, script_of
from maskrl.spec.arguments import SHARED
from maskrl.spec.mask_forms import BinaryMask
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure

Player = Callable[[Reader, Decisions, np.random.Generator], list[Any]]


def player_for(who: Any, deterministic: bool, name: str = "") -> Player:
    if isinstance(who, Policy):
        return _policy_player(who, deterministic)
    return _script_player(script_of(name, who) if isinstance(who, Scripted) else script_for(who))


def policy_spec(policy: Member, mask: MaskArgument, look: FirstLook) -> Spec:
    """How to read this environment for a policy: as in training, unless `mask` says otherwise."""
    spec = policy._spec
    if spec.candidates and (slots := spec.candidates.slots_of(look.observation_space)):
        spec = spec.with_slots(slots)
    spec.check_fits(look.observation_space, look.action_space)
    if mask is not None or spec.source.place == "absent":
        spec = spec.reading(find_mask(mask, look, spec.binary_mask))
    check_reachable(spec.source, look)
    return with_joint_masks(spec, look, trained=True)


def fitted(
    policy: Policy, mask: MaskArgument, look: FirstLook, rule: RuleArgument = None
) -> Policy:
    """The policy as it acts in this environment. It shares its weights, unless it needs others."""
    if not (policy._spec.inferred or rule):
        with suppress(SpaceError):  # Its keys may only be in another order.
            return Policy(policy._model, policy_spec(policy, mask, look))
    return refitted(policy, mask, look, rule)


def refitted(
    policy: Policy, mask: MaskArgument, look: FirstLook, rule: RuleArgument, **placement: Any
) -> Policy:
    """A copy for this environment's own spaces."""
    spec = policy._spec
    if spec.candidates and (slots := spec.candidates.slots_of(look.observation_space)):
        policy = Policy(policy._model, spec := spec.with_slots(slots))
    source = spec.source
    is_lost = source.place == "obs" and not isinstance(look.observation_space, Dict | Tuple)
    if mask is not None or source.place == "absent" or "mask" in spec.inferred or is_lost:
        source = find_mask(mask, look, spec.binary_mask)
        if spec.source.masked and source.place == "absent":
            raise MaskError(
                "The policy was trained with masks, and none is found in the environment. Name it "
                'with mask=, or pass mask="none".'
            )
    check_reachable(source, look)
    own = adapted(policy, look.observation_space, look.action_space, source, rule, **placement)
    own._spec = own._model.spec = with_joint_masks(own._spec, look, trained=True)
    return own


def own_spec(mask: MaskArgument, binary: BinaryMask, structure: Structure, look: FirstLook) -> Spec:
    """How to read this environment for a player that has no network."""
    source = find_mask(mask, look, binary)
    spec = Spec(
        look.observation_space, look.action_space, source, binary_mask=binary, structure=structure
    )
    return with_joint_masks(spec, look, trained=False)


def roster_by_spaces(game: Game) -> Roster:
    """One policy for all, or for each pair of spaces one named after its first agent."""
    firsts: list[tuple[Any, str]] = []
    names = {}
    for agent in game.possible_agents():
        spaces = game.spaces(agent)
        names[agent] = next((name for other, name in firsts if other == spaces), str(agent))
        if names[agent] == str(agent):
            firsts.append((spaces, str(agent)))
    return Roster(names if len(firsts) > 1 else SHARED)


def _policy_player(policy: Policy, deterministic: bool) -> Player:
    model = policy._model

    def play(stream: Reader, due: Decisions, rng: np.random.Generator) -> list[Any]:
        actions, count = stream.spec.actions, len(due.seats)
        noise = None if deterministic else model.noise(rng, count)
        drawn, *_ = decide(model, stream, due, LegalSets(actions, count), noise)
        return actions.decode(drawn.choices, drawn.numbers)

    return play


def _script_player(script: Script) -> Player:
    def play(stream: Reader, due: Decisions, rng: np.random.Generator) -> list[Any]:
        seats = [stream.seats[index] for index in due.seats]
        views = [View(seat.obs, seat.info, seat.env, seat.agent) for seat in seats]
        return script(situation(stream, due), views, rng)

    return play
