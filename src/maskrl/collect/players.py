"""Whoever picks the actions in an evaluation: a policy, a random legal player or a controller."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from maskrl.collect.rollout import decide, situation
from maskrl.envs.detection import FirstLook, check_reachable, find_mask, with_joint_masks
from maskrl.envs.stream import Decisions, Stream
from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.policy.legal import LegalSets
from maskrl.policy.policy import Policy
from maskrl.spec.mask_forms import BinaryMask
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.spaces import describe
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure
from maskrl.spec.walk import Walk

_CONTROLLER_ARGUMENTS = ("obs", "info", "env", "mask")


class Player(Protocol):
    def __call__(self, stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]: ...


def player_for(who: Any, deterministic: bool) -> Player:
    if isinstance(who, Policy):
        return _policy_player(who, deterministic)
    if isinstance(who, str) and who == "random":
        return _random_player
    act = getattr(who, "act", who)
    if not callable(act) or isinstance(who, type):
        raise SettingsError(
            f'Cannot evaluate {describe(who)}. Give a Policy, "random", a function such as '
            "lambda obs, info: action, or an object with such an act method."
        )
    return _controller_player(act)


def policy_spec(policy: Policy, mask: MaskArgument, look: FirstLook) -> Spec:
    """How to read this environment for a policy: as in training, unless `mask` says otherwise."""
    spec = policy._spec
    if spec.candidates and (slots := spec.candidates.slots_of(look.observation_space)):
        spec = spec.with_slots(slots)
    spec.check_fits(look.observation_space, look.action_space)
    if mask is not None or spec.source.place == "absent":
        spec = spec.reading(find_mask(mask, look, spec.binary_mask))
    check_reachable(spec.source, look)
    return with_joint_masks(spec, look, trained=True)


def own_spec(mask: MaskArgument, binary: BinaryMask, structure: Structure, look: FirstLook) -> Spec:
    """How to read this environment for a player that has no network."""
    source = find_mask(mask, look, binary)
    spec = Spec(
        look.observation_space, look.action_space, source, binary_mask=binary, structure=structure
    )
    return with_joint_masks(spec, look, trained=False)


def _policy_player(policy: Policy, deterministic: bool) -> Player:
    model = policy._model

    def play(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
        actions, count = stream.spec.actions, len(due.seats)
        noise = None if deterministic else model.noise(rng, count)
        drawn, *_ = decide(model, stream, due, LegalSets(actions, count), noise)
        return actions.decode(drawn.choices, drawn.numbers)

    return play


def _random_player(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
    """Uniform over what is legal for each part in turn; normal for a number without bounds."""
    actions, (walk, _) = stream.spec.actions, situation(stream, due).walk()
    for part in walk:
        if (number := part - actions.choice_count) < 0:
            options = walk.options(part)
            walk.choices[:, part] = np.where(options, rng.random(options.shape), -1).argmax(1)
            continue
        low, high = walk.range(part).T
        if actions.squashed[number]:
            values = low + (high - low) * rng.random(walk.size)
        elif actions.ranged[number]:
            values = rng.uniform(-1, 1, walk.size)
        else:
            values = rng.standard_normal(walk.size)
        walk.numbers[:, number] = np.clip(values, low, high)
    return actions.decode(walk.choices, walk.numbers)


def _controller_player(act: Callable[..., Any]) -> Player:
    positional, keywords = _wanted_arguments(act)

    def play(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
        chosen = []
        for row, index in enumerate(due.seats):
            seat = stream.seats[index]
            walk, _ = situation(stream, Decisions(*(x[row : row + 1] for x in due))).walk()
            known = {
                "obs": seat.obs,
                "info": seat.info,
                "env": seat.env,
                "mask": walk.legal[0].copy(),
            }
            action = act(*(known[name] for name in positional), **{k: known[k] for k in keywords})
            try:
                _check_legal(walk, action)
            except MaskRLError as error:
                raise error.at(seat.place) from None
            chosen.append(action)
        return chosen

    return play


def _wanted_arguments(act: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """What to pass by position and by keyword. Unknown names get obs, info and env in turn."""
    parameters = [
        p
        for p in inspect.signature(act).parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    spare = [name for name in _CONTROLLER_ARGUMENTS[:3] if name not in [p.name for p in parameters]]
    positional: list[str] = []
    keywords: list[str] = []
    for p in parameters:
        required = p.default is p.empty and p.kind is not p.KEYWORD_ONLY
        if p.name in _CONTROLLER_ARGUMENTS:
            (positional if required else keywords).append(p.name)
        elif required and spare:
            positional.append(spare.pop(0))
        elif p.default is p.empty:
            raise SettingsError(
                f"The controller needs {p.name!r}, which cannot be supplied. "
                f"Its parameters may be any of {', '.join(_CONTROLLER_ARGUMENTS)}."
            )
    takes_any = len(parameters) < len(inspect.signature(act).parameters)
    return (["obs", "info"] if takes_any and not parameters else positional), keywords


def _check_legal(walk: Walk, action: Any) -> None:
    actions = walk.actions
    choices, numbers = actions.encode(action)
    if (choices < 0).any():
        raise SpaceError(f"the controller chose {action!r}, which is not in {actions.space}.")
    if (part := walk.follow(choices, numbers)) is not None:
        raise MaskError(
            f"the controller chose {action!r}, but that value of {actions.part_name(part)} is not "
            "legal. Give the controller a parameter named mask, and obey it and the rules."
        )
