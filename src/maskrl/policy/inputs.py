"""From the arguments of `Policy`'s methods to a `ObsBatch`."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces

from maskrl.errors import Locate, MaskRLError, SpaceError, nowhere
from maskrl.policy.acting import ObsBatch
from maskrl.spec.masks.joint import UnexpectedJointMask
from maskrl.spec.masks.parser import mask_rows
from maskrl.spec.masks.validator import WHEN_ACTING
from maskrl.spec.spaces import describe, info_row, unstack
from maskrl.spec.spec import PolicySpec

_WRAP_IT = "This method takes many observations at once; put a single one in a list."


def read_one(spec: PolicySpec, obs: Any, info: Any, mask: Any, on_empty: Any) -> ObsBatch:
    return read_rows(spec, (obs,), (info,), (mask,), on_empty, nowhere)


def read_many(
    spec: PolicySpec,
    observations: Any,
    infos: Any,
    masks: Any,
    on_empty: Any,
    with_mask: bool = True,
) -> ObsBatch:
    observations = _rows(
        observations, "observations", isinstance(spec.observation_space, spaces.Tuple)
    )
    count = len(observations)
    if isinstance(infos, Mapping):
        try:
            infos = [info_row(infos, row) for row in range(count)]
        except IndexError:
            raise SpaceError(
                f"infos has fewer rows than the {count} observations. Give one each."
            ) from None
    infos = [None] * count if infos is None else _rows(infos, "infos", False)
    if len(infos) != count:
        raise SpaceError(f"infos has {len(infos)} rows for {count} observations. Give one each.")
    masks = (
        [None] * count if masks is None else mask_rows(masks, count, spec.actions.space, "mask=")
    )
    return read_rows(spec, observations, infos, masks, on_empty, _in_batch, with_mask)


def read_rows(
    spec: PolicySpec,
    observations: Sequence[Any],
    infos: Sequence[Any],
    masks: Sequence[Any],
    on_empty: Any,
    locate: Locate,
    with_mask: bool = True,
) -> ObsBatch:
    row = 0
    try:
        if spec.candidates is not None and observations:
            spec = spec.with_max_candidates(spec.candidates.count_in_obs(observations[0]))
        features, flat_mask = spec.allocate(len(observations))
        for row, obs in enumerate(observations):
            if not with_mask:
                spec.features.write(obs, features[row])
            elif masks[row] is None:
                spec.read(obs, infos[row], features[row], flat_mask[row])
            else:
                spec.read_with_mask(obs, masks[row], features[row], flat_mask[row])
    except UnexpectedJointMask as table:  # A joint mask is honoured also if training had none.
        return read_rows(
            spec.with_joint_mask(table.parts), observations, infos, masks, on_empty, locate
        )
    except MaskRLError as error:
        if row == 0 and locate is _in_batch:
            error.args = (f"{error}\n{_WRAP_IT}",)
        raise error._at(locate(row)) from None

    def repair(row_flags: Any) -> None:
        name = spec.source.name if masks[0] is None else "mask="
        spec.mask_validator.repair(row_flags, on_empty, name, WHEN_ACTING)

    return ObsBatch(spec, features, flat_mask, observations, repair, locate)


def _in_batch(row: int) -> str:
    return f"row {row} of the batch"


def _rows(batch: Any, name: str, tuple_is_columns: bool) -> Sequence[Any]:
    try:
        return list(batch) if isinstance(batch, tuple) and not tuple_is_columns else unstack(batch)
    except (TypeError, ValueError):
        raise SpaceError(f"{name} is {describe(batch)}, which has no rows. {_WRAP_IT}") from None
