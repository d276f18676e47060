"""Whoever picks the actions in an evaluation: a policy, a random legal player or a controller."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from maskrl.collect.rollout import decide, locator
from maskrl.envs.detection import FirstLook, check_reachable, find_mask
from maskrl.envs.stream import Decisions, Stream
from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.policy.legal import LegalSets
from maskrl.policy.policy import Policy
from maskrl.spec.mask_forms import BinaryMask
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.spaces import describe
from maskrl.spec.spec import Spec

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
    spec.check_fits(look.observation_space, look.action_space)
    if mask is not None or spec.source.place == "absent":
        return spec.reading(find_mask(mask, look, spec.binary_mask))
    check_reachable(spec.source, look)
    return spec


def own_spec(mask: MaskArgument, binary: BinaryMask, look: FirstLook) -> Spec:
    """How to read this environment for a player that has no network."""
    source = find_mask(mask, look, binary)
    return Spec(look.observation_space, look.action_space, source, binary_mask=binary)


def _policy_player(policy: Policy, deterministic: bool) -> Player:
    model = policy._model

    def play(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
        actions, count = model.spec.actions, len(due.seats)
        noise = None if deterministic else model.noise(rng, count)
        drawn, _ = decide(model, stream, due, LegalSets(actions, count), noise)
        return actions.decode(drawn.choices, drawn.numbers)

    return play


def _legal_flags(stream: Stream, due: Decisions) -> np.ndarray:
    legal = LegalSets(stream.spec.actions, len(due.seats))
    legal.admit(due.flags, stream.spec.mend_live, locator(stream, due))
    return due.flags != 0


def _random_player(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
    """Uniform over each part's legal options and each bounded number's range."""
    actions, flags = stream.spec.actions, _legal_flags(stream, due)
    choices = np.empty((len(flags), actions.choice_count), np.int64)
    lots = np.where(flags, rng.random(flags.shape), -1)
    for part in range(actions.choice_count):
        choices[:, part] = lots[:, actions.offsets[part] : actions.offsets[part + 1]].argmax(1)
    shape = len(flags), actions.number_count
    numbers = np.where(actions.ranged, rng.uniform(-1, 1, shape), rng.standard_normal(shape))
    return actions.decode(choices, numbers)


def _controller_player(act: Callable[..., Any]) -> Player:
    positional, keywords = _wanted_arguments(act)

    def play(stream: Stream, due: Decisions, rng: np.random.Generator) -> list[Any]:
        chosen = []
        for index, flags in zip(due.seats, _legal_flags(stream, due), strict=True):
            seat = stream.seats[index]
            known = {"obs": seat.obs, "info": seat.info, "env": seat.env, "mask": flags.copy()}
            action = act(*(known[name] for name in positional), **{k: known[k] for k in keywords})
            try:
                _check_legal(stream.spec, action, flags)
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


def _check_legal(spec: Spec, action: Any, flags: np.ndarray) -> None:
    actions = spec.actions
    choices, _ = actions.encode(action)
    if (choices < 0).any():
        raise SpaceError(f"the controller chose {action!r}, which is not in {actions.space}.")
    for part in np.flatnonzero(~flags[actions.offsets[:-1] + choices]).tolist():
        raise MaskError(
            f"the controller chose {action!r}, but {spec.source.name} forbids that value of "
            f"{actions.part_name(part)}. Give the controller a parameter named mask, and obey it."
        )
