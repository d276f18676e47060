"""Declarations that a run's first decisions show to be missing, or to be other than was meant."""

from collections.abc import Iterator

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.engine.set_normalizer import SetNormalizer
from maskrl.policy.model import Model
from maskrl.spec.doubt import Doubt
from maskrl.spec.spaces import dotted

_SAMPLE = 512
_ENOUGH = 20
"""From this many decisions on, a pattern that they all share is unlikely to be luck."""
_MOST_EXTRAS = 2
_LEAST_DISCOUNT = 0.05
_RISES_OF_A_CLOCK = 6


def doubts_about_rollout(model: Model, rollout: Rollout, gamma: float) -> Iterator[Doubt]:
    """Yield what a first rollout suggests is amiss with `candidates` and `duration`."""
    yield from _parts_that_seem_to_pick(model, rollout)
    place = model.spec.structure.duration
    if rollout.durations is not None and gamma < 1 and len(rollout) >= _ENOUGH:
        yield from _odd_durations(str(place), rollout, rollout.durations, gamma)


def _parts_that_seem_to_pick(model: Model, rollout: Rollout) -> Iterator[Doubt]:
    """Find a part whose options follow the rows of a set, though `candidates` does not say so."""
    spec = model.spec
    actions = spec.actions
    if spec.sets is None or not isinstance(model.normalizer, SetNormalizer):
        return
    rows = np.linspace(0, len(rollout) - 1, min(len(rollout), _SAMPLE)).astype(np.int64)
    counts = model.normalizer.count_rows(rollout.features[rows])
    picking = {part for pick in spec.picks for part in pick.parts}
    free_parts = [x for x in range(actions.discrete_count) if x not in picking][:_ENOUGH]
    for member, slots, count in zip(spec.sets.members, spec.sets.slots, counts.T, strict=True):
        if slots:
            continue
        for part in free_parts:
            size = int(actions.sizes[part])
            if member.is_padded:
                seems_to_pick = len(member.space.shape) > 1 and _fits(member.space.shape[0], size)
            else:
                legal = rollout.legal.dense(rows)[:, actions.offsets[part] :][:, :size]
                seems_to_pick = _follows(legal, count) or _fits(int(count.max()), size)
            if seems_to_pick:
                name = actions.part_name(part)
                place = dotted(("obs", *member.keys))
                key = actions.path_of(part)
                setting = f'{{"{key}": "{place}"}}' if len(spec.order) > 1 else f'"{place}"'
                yield Doubt(
                    "no candidates",
                    f"{name} seems to have a value for each row of {member.name}, but the networks "
                    "cannot tell which row is which, since a set has no order.",
                    f"If it picks a row, say so with candidates={setting}.",
                )
                break


def _fits(rows: int, size: int) -> bool:
    return rows > 2 and 0 <= size - rows <= 1


def _follows(legal: np.ndarray, counts: np.ndarray) -> bool:
    """Whether no option beyond the rows is ever legal, apart from the last few."""
    first_options = legal[:, : max(legal.shape[1] - _MOST_EXTRAS, 1)]
    is_beyond = np.arange(first_options.shape[1]) >= counts[:, None]
    later_options_are_used = (first_options.any(0) & is_beyond).any(1).sum() >= _ENOUGH
    return bool(later_options_are_used and not (first_options & is_beyond).any())


def _odd_durations(
    place: str, rollout: Rollout, durations: np.ndarray, gamma: float
) -> Iterator[Doubt]:
    order = np.argsort(rollout.slots, kind="stable")
    goes_on = ~rollout.dones[order[:-1]] & (np.diff(rollout.slots[order]) == 0)
    changes = np.diff(durations[order])[goes_on]
    trajectories = len(order) - goes_on.sum()
    if not durations.any():
        yield Doubt(
            "no time",
            f"{place} has been 0 in every step, so nothing is discounted.",
            "Give the time that each step took.",
        )
    elif (changes >= 0).all() and (changes > 0).sum() >= _RISES_OF_A_CLOCK * trajectories:
        yield Doubt(
            "clock",
            f"{place} only ever rose through an episode, like a clock.",
            "Give duration the time that each step took, which is the clock's difference.",
        )
    elif gamma and (gamma ** (usual := np.median(durations[durations > 0]))) < _LEAST_DISCOUNT:
        yield Doubt(
            "short sight",
            f"A step usually takes {usual:.4g} in {place}, so at gamma={gamma:g} next to nothing "
            "counts after it.",
            f"Give the time in a larger unit, or a gamma such as {0.97 ** (1 / usual):.8g}.",
        )
