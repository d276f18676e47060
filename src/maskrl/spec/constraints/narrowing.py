"""What joint masks, parameters, changing bounds and rule functions allow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maskrl.errors import MaskRLError, RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import Constraint, DecodingState, Narrow
from maskrl.spec.features import FeatureSpec
from maskrl.spec.spaces import describe, numeric


def joint(tables: dict[tuple[int, ...], slice]) -> Constraint:
    """Keep the values that some entry of every table still supports.

    Repeating that until nothing changes leaves no dead end as long as the tables form no loop,
    which holds for one joint mask and for any tree of indexed parts.
    """
    involved = {part for parts in tables for part in parts}

    def start(decoding: DecodingState) -> Narrow:
        sizes, rows = decoding.actions.sizes, np.arange(decoding.size)
        left = [
            (
                list(parts),
                decoding.flat_mask[:, columns].reshape(decoding.size, *sizes[list(parts)]),
            )
            for parts, columns in tables.items()
        ]

        def narrow(part: int) -> None:
            if decoding.done and (last := decoding.order[decoding.done - 1]) in involved:
                for index, (parts, table) in enumerate(left):
                    if last in parts:  # Only the slice of what was just picked still matters.
                        table = np.moveaxis(table, parts.index(last) + 1, 1)
                        left[index] = (
                            [x for x in parts if x != last],
                            table[rows, decoding.discrete[:, last]],
                        )
            if part in involved or not decoding.done:
                while sum(_project(decoding, *table) for table in left) and len(left) > 1:
                    pass

        return narrow

    return start


def _project(decoding: DecodingState, parts: list[int], table: np.ndarray) -> bool:
    """Narrow each part to the values that the table supports. Returns whether any changed."""
    axes, changed = range(1, table.ndim), False
    others = [tuple(x for x in axes if x != axis) for axis in axes]
    for part, rest in zip(parts, others, strict=True):
        table = table & np.expand_dims(decoding.options(part), rest)
    for part, rest in zip(parts, others, strict=True):
        supported, options = table.any(rest), decoding.options(part)
        changed |= bool((options & ~supported).any())
        options &= supported
    return changed


def parameter(actions: ActionSpec, parts: list[int], when: int, rule: rules.OnlyIf) -> Constraint:
    values = actions.starts[when] + np.arange(actions.sizes[when])
    wanted = rule._values
    if not wanted or not np.isin(wanted, values).all():
        raise RuleError(
            f"OnlyIf waits for {actions.part_name(when)} to equal {rule.equals!r}, but its values "
            f"are {values[0]} to {values[-1]}. Give one of those."
        )
    applies = np.isin(values, wanted)

    def start(decoding: DecodingState) -> Narrow:
        for part in parts:  # A choice whose parameter has no legal value would be a dead end.
            if part < actions.discrete_count:
                decoding.options(when)[~decoding.options(part).any(1)] &= ~applies

        def narrow(part: int) -> None:
            if part not in parts:
                return
            unused = ~applies[decoding.discrete[:, when]] | decoding.unused[:, when]
            decoding.unused[:, part] |= unused
            decoding.settled[:, part] |= unused

        return narrow

    return start


def placeholders(decoding: DecodingState) -> Narrow:
    """An unused parameter takes its first legal value, or the number in its range nearest 0."""
    actions = decoding.actions

    def narrow(part: int) -> None:
        unused, number = np.flatnonzero(decoding.unused[:, part]), part - actions.discrete_count
        if number < 0:
            options = decoding.options(part)
            first = options[unused].argmax(1)
            options[unused] = False
            options[unused, first] = True
        else:
            nearest = np.clip(0, actions.low[number], actions.high[number])
            value = (nearest - actions.centre[number]) / actions.scale[number]
            decoding.range(part)[unused] = np.clip(value, *decoding.range(part)[unused].T)[:, None]

    return narrow


def bounded(
    actions: ActionSpec, features: FeatureSpec, parts: list[int], rule: rules.Bounds
) -> Constraint:
    name, continuous = actions.name_of(parts), [part - actions.discrete_count for part in parts]
    read_low = _bound(rule.low, -np.inf, features, name, len(parts))
    read_high = _bound(rule.high, np.inf, features, name, 1 if rule.total else len(parts))

    def start(decoding: DecodingState) -> Narrow:
        lows, highs = decoding.bounds[..., 0], decoding.bounds[..., 1]
        lows[:, continuous] = np.maximum(lows[:, continuous], read_low(decoding.features))
        if not rule.total:
            highs[:, continuous] = np.minimum(highs[:, continuous], read_high(decoding.features))

        def narrow(part: int) -> None:
            if not rule.total or part not in parts:
                return
            index = parts.index(part)
            spent = decoding.continuous[:, continuous[:index]].sum(1, dtype=float)
            owed = lows[:, continuous[index + 1 :]].sum(1, dtype=float)
            total = read_high(decoding.features)[:, 0]
            room, limits = total - spent - owed, decoding.range(part)
            # Keep back enough for rounding that the sum fits in whichever order it is added.
            safe = room - len(parts) * np.finfo(np.float32).eps * np.abs(total)
            fits = (room >= limits[:, 0]) | (index > 0)
            limits[:, 1] = np.minimum(
                limits[:, 1], np.where(fits, np.maximum(safe, limits[:, 0]), room)
            )

        return narrow

    return start


def _bound(
    bound: Any, default: float, features: FeatureSpec, name: str, count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from rows of raw features to this bound, of shape (rows, 1 or `count`)."""
    if isinstance(bound, str):
        columns = features.columns_of(bound)
        if columns is not None and columns.stop - columns.start in (1, count):
            return lambda rows: rows[:, columns]
    elif (values := numeric(default if bound is None else bound)) is not None and values.size in (
        1,
        count,
    ):
        return lambda rows: np.tile(values.ravel(), (len(rows), 1))
    raise RuleError(
        f"A bound of {name} is {bound!r}. Give a number, or a place in {features.space} such as "
        f'"obs.KEY" or "obs.3" that holds one value{f" or {count}" * (count > 1)}. '
        "For a bound that is not observed, return it from a rule function."
    )


def function(rule: Callable[[Any, tuple[Any, ...]], Any]) -> Constraint:
    def start(decoding: DecodingState) -> Narrow:
        chosen: list[tuple[Any, ...]] = [()] * decoding.size

        def narrow(part: int) -> None:
            if decoding.done:
                latest = decoding.values(decoding.order[decoding.done - 1]).tolist()
                chosen[:] = [(*prefix, x) for prefix, x in zip(chosen, latest, strict=True)]
            for row in np.flatnonzero(~decoding.settled[:, part]).tolist():
                try:
                    _apply(decoding, part, row, rule(decoding.observations[row], chosen[row]), ())
                except MaskRLError as error:
                    raise error._at(f"after choosing {chosen[row]}")._at(
                        decoding.locate(row)
                    ) from None
                except Exception as error:
                    error.add_note(
                        f"maskrl: raised by the rule for {chosen[row]}. {decoding.locate(row)}"
                    )
                    raise

        return narrow

    return start


def batched(rule: rules.Batched, features: FeatureSpec) -> Constraint:
    def start(decoding: DecodingState) -> Narrow:
        observations = features.unpack(decoding.features)
        chosen = np.zeros(
            (decoding.size, len(decoding.order)),
            float if decoding.actions.continuous_count else np.int64,
        )

        def narrow(part: int) -> None:
            if decoding.done:
                chosen[:, decoding.done - 1] = decoding.values(decoding.order[decoding.done - 1])
            result = rule.function(observations, chosen[:, : decoding.done].copy())
            _apply(decoding, part, slice(None), result, (decoding.size,))

        return narrow

    return start


def _apply(
    decoding: DecodingState, part: int, rows: int | slice, result: Any, batch: Sequence[int]
) -> None:
    """Narrow a part by what a rule function returned for it."""
    if result is None:
        return
    actions, name = decoding.actions, decoding.actions.part_name
    if part < actions.discrete_count:
        mask, shape = numeric(result), (*batch, int(actions.sizes[part]))
        if mask is None or mask.shape != shape:
            raise RuleError(
                f"the rule returned {describe(result)} for {name(part)}. Return flags of shape "
                f"{shape}, or None to allow all."
            )
        if mask.dtype != bool and ((mask != 0) & (mask != 1)).any():
            raise RuleError(
                f"the rule's mask for {name(part)} holds other values than 0 and 1. Return 1 for "
                "legal and 0 for illegal."
            )
        decoding.options(part)[rows] &= (mask != 0) | decoding.settled[rows, part, None]
        return
    if not actions.squashed[part - actions.discrete_count]:
        raise RuleError(
            f"the rule returned {describe(result)} for {name(part)}, which is continuous. Return "
            "None; or to return (low, high), declare that by adding rules.Bounds(part) to rule=."
        )
    ends = [numeric(x) for x in result] if isinstance(result, tuple | list) else []
    low, high = ends if len(ends) == 2 else (None, None)
    if low is None or high is None or not {low.shape, high.shape} <= {(), (1,), tuple(batch)}:
        raise RuleError(
            f"the rule returned {describe(result)} for {name(part)}. Return (low, high)."
        )
    limits, settled = decoding.range(part), decoding.settled[rows, part]
    limits[rows, 0] = np.maximum(limits[rows, 0], np.where(settled, -np.inf, low.squeeze()))
    limits[rows, 1] = np.minimum(limits[rows, 1], np.where(settled, np.inf, high.squeeze()))
