"""Batches as users give and get them: from a method's arguments to an `ObsBatch`, and back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import Locate, MaskRLError, SpaceError, nowhere
from maskrl.spec.doubt import Doubt, warn_of
from maskrl.spec.labels import Labels
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.parser import mask_rows
from maskrl.spec.rows import put
from maskrl.spec.spaces import describe, info_row, unstack
from maskrl.spec.spec import PolicySpec

_BATCH_HINT = "This method takes many observations at once; put a single one in a list."


class MaskAdvice(NamedTuple):
    """The words of the error for a mask with bad values, which depend on who is asking."""

    given_name: str
    """What a mask is called that was given beside the observation."""
    when_empty: str
    """The end of the message for a mask that allows nothing."""
    when_malformed: str | None = None
    """The end of that for a value other than 0 and 1. By default it guesses what was meant."""


_FOR_PYTHON = MaskAdvice(
    given_name="mask=",
    when_empty=(
        ".\nDo not ask for an action once the episode has ended, or pass "
        'on_empty_mask="allow_all" or on_empty_mask=<a fallback action> to this call.'
    ),
)


def read_one(
    spec: PolicySpec,
    obs: Any,
    info: Any,
    mask: Any,
    on_empty_mask: Any,
    advice: MaskAdvice = _FOR_PYTHON,
    report: Callable[[Doubt], None] = warn_of,
) -> ObsBatch:
    """Read one decision as `read_rows` would. Its loop would add a tenth to the time of `act`."""
    if mask is not None:
        obs = spec.whole_observation(obs, mask)
    if spec.picks:
        spec = spec.for_decision(obs, info, mask, report)
    features, flat_mask = spec.allocate_for_sampling(1)
    try:
        if mask is None:
            written = spec.read(obs, info, features[0], flat_mask[0])
        else:
            written = spec.read_with_mask(obs, mask, features[0], flat_mask[0])
    except UnexpectedJointMask as joint_mask:
        wider = spec.with_joint_mask(joint_mask.parts)
        return read_one(wider, obs, info, mask, on_empty_mask, advice, report)
    if spec.sets is not None:
        features = written[None]
    repair = partial(_repair, spec, mask is not None, on_empty_mask, advice)
    return ObsBatch(spec, features, flat_mask, (obs,), repair, nowhere)


def read_many(
    spec: PolicySpec,
    observations: Any,
    infos: Any,
    masks: Any,
    on_empty_mask: Any,
    for_value: bool = False,
) -> ObsBatch:
    """Read lists with an entry for each decision, or a vector environment's arrays."""
    observations = as_rows(observations, "observations", spec.observation_space)
    count = len(observations)
    infos = _info_rows(infos, count)
    if masks is None:
        masks = [None] * count
    else:
        masks = mask_rows(masks, count, spec.actions.space, "mask=")
    return read_rows(spec, observations, infos, masks, on_empty_mask, _in_batch, for_value)


def read_rows(
    spec: PolicySpec,
    observations: Sequence[Any],
    infos: Sequence[Any],
    masks: Sequence[Any],
    on_empty_mask: Any,
    locate: Locate,
    for_value: bool = False,
) -> ObsBatch:
    """Read sequences of equal length. A mask that is None is looked for as in training.

    With `for_value`, masks are read only if the features need them.
    """
    with_mask = spec.features_need_mask or not for_value
    observations = [
        obs if mask is None and with_mask else spec.whole_observation(obs, mask)
        for obs, mask in zip(observations, masks, strict=True)
    ]
    row = 0
    try:
        if spec.picks and observations:
            spec = spec.for_decision(observations[0], infos[0], masks[0])
        features, flat_mask = spec.allocate_for_sampling(len(observations))
        for row, obs in enumerate(observations):
            if spec.candidates is not None and row:
                spec.candidates.check_count(obs)
            if not with_mask:
                written = spec.read_without_mask(obs, features[row])
            elif masks[row] is None:
                written = spec.read(
                    obs, infos[row], features[row], flat_mask[row], is_decision=not for_value
                )
            else:
                written = spec.read_with_mask(
                    obs, masks[row], features[row], flat_mask[row], is_decision=not for_value
                )
            if len(written) > features.shape[1]:
                features = put(features, row, written)
    except UnexpectedJointMask as joint_mask:  # It is honoured also if training had none.
        wider = spec.with_joint_mask(joint_mask.parts)
        return read_rows(wider, observations, infos, masks, on_empty_mask, locate, for_value)
    except MaskRLError as error:
        if row == 0 and locate is _in_batch:
            error.args = (f"{error}\n{_BATCH_HINT}",)
        raise error._at(locate(row)) from None
    is_given = len(masks) > 0 and masks[0] is not None
    repair = partial(_repair, spec, is_given, on_empty_mask, _FOR_PYTHON)
    return ObsBatch(spec, features, flat_mask, observations, repair, locate)


def _repair(
    spec: PolicySpec, is_given: bool, on_empty_mask: Any, advice: MaskAdvice, mask_row: np.ndarray
) -> None:
    name = advice.given_name if is_given else spec.source.name
    spec.mask_validator.repair(
        mask_row, on_empty_mask, name, advice.when_empty, advice.when_malformed
    )


def as_rows(batch: Any, name: str, space: Space | None) -> Sequence[Any]:
    """Split a batch into its rows. A tuple is a batch of a Tuple space, or else a list of rows."""
    if isinstance(batch, tuple) and not isinstance(space, spaces.Tuple):
        return list(batch)
    try:
        return unstack(batch, space)
    except (TypeError, ValueError):
        message = f"{name} is {describe(batch)}, which has no rows. {_BATCH_HINT}"
        raise SpaceError(message) from None


def stack_actions(actions: list[Any], space: Space) -> Any:
    """Make one array of the actions, unless they are of a Dict or Tuple space."""
    if space.shape is None:
        return actions
    dtype = object if isinstance(space, Labels) else space.dtype
    return np.array(actions, dtype).reshape(len(actions), *space.shape)


def _info_rows(infos: Any, count: int) -> Sequence[Any]:
    if infos is None:
        return [None] * count
    if isinstance(infos, Mapping):
        try:
            return [info_row(infos, row) for row in range(count)]
        except IndexError:
            raise SpaceError(
                f"infos has fewer rows than the {count} observations. Give one each."
            ) from None
    rows = as_rows(infos, "infos", space=None)
    if len(rows) != count:
        raise SpaceError(f"infos has {len(rows)} rows for {count} observations. Give one each.")
    return rows


def _in_batch(row: int) -> str:
    return f"row {row} of the batch"
