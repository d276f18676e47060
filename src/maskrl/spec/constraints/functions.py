"""The constraints that call the user's rule functions, and the checks on what those return."""

from typing import Any

import numpy as np

from maskrl.errors import MaskRLError, RuleError, note_raised_by_rule
from maskrl.spec import rules
from maskrl.spec.constraints.decoding import Constraint, DecodingState, Narrow
from maskrl.spec.features import FeatureSpec
from maskrl.spec.spaces import describe, numeric


class FunctionConstraint(Constraint):
    """A rule function, which is called for each decision and each part that is not settled."""

    def __init__(self, function: rules.RuleFunction) -> None:
        self.compiled_from = [function]
        self.function = function

    def start(self, decoding: DecodingState) -> Narrow:
        function = self.function
        chosen: list[tuple[Any, ...]] = [()] * decoding.size

        def narrow(part: int) -> None:
            if decoding.picked_count:
                latest = decoding.values(decoding.order[decoding.picked_count - 1]).tolist()
                chosen[:] = [(*prefix, x) for prefix, x in zip(chosen, latest, strict=True)]
            is_discrete = part < decoding.actions.discrete_count
            shape = (int(decoding.actions.sizes[part]),) if is_discrete else None
            for row, is_settled in enumerate(decoding.settled[:, part].tolist()):
                if is_settled:
                    continue
                try:
                    result = function(decoding.observations[row], chosen[row])
                    if type(result) is np.ndarray and (result.shape, result.dtype) == (shape, bool):
                        options = decoding.options(part)[row]  # The usual result needs no checks.
                        options &= result
                    else:
                        _apply_result(decoding, part, row, result, batch_shape=())
                except MaskRLError as error:
                    error._at(f"after choosing {chosen[row]}")
                    raise error._at(decoding.locate(row)) from None
                except Exception as error:
                    note_raised_by_rule(error, chosen[row], decoding.locate(row))
                    raise

        return narrow


class BatchedFunctionConstraint(Constraint):
    """A `Batched` rule function, which is called once for each part with all the decisions."""

    def __init__(self, rule: rules.Batched, features: FeatureSpec) -> None:
        self.compiled_from = [rule]
        self.function = rule.function
        self.features = features

    def start(self, decoding: DecodingState) -> Narrow:
        observations = self.features.unpack(decoding.features)
        dtype = float if decoding.actions.continuous_count else np.int64
        chosen = np.zeros((decoding.size, len(decoding.order)), dtype)

        def narrow(part: int) -> None:
            count = decoding.picked_count
            if count:
                chosen[:, count - 1] = decoding.values(decoding.order[count - 1])
            result = self.function(observations, chosen[:, :count].copy())
            _apply_result(decoding, part, slice(None), result, batch_shape=(decoding.size,))

        return narrow


def _apply_result(
    decoding: DecodingState, part: int, rows: int | slice, result: Any, batch_shape: tuple[int, ...]
) -> None:
    """Narrow a part by what a rule function returned for it: a mask, (low, high) or None."""
    if result is None:
        return
    actions = decoding.actions
    if part < actions.discrete_count:
        mask = numeric(result)
        shape = (*batch_shape, int(actions.sizes[part]))
        if mask is None or mask.shape != shape:
            raise RuleError(
                f"the rule returned {describe(result)} for {actions.part_name(part)}. Return flags "
                f"of shape {shape}, or None to allow all."
            )
        if mask.dtype != bool and np.count_nonzero(mask) != np.count_nonzero(mask == 1):
            raise RuleError(
                f"the rule's mask for {actions.part_name(part)} holds other values than 0 and 1. "
                "Return 1 for legal and 0 for illegal."
            )
        options = decoding.options(part)[rows]
        options &= (mask != 0) | decoding.settled[rows, part, None]
        return

    if not actions.squashed[part - actions.discrete_count]:
        raise RuleError(
            f"the rule returned {describe(result)} for {actions.part_name(part)}, which is "
            "continuous. Return None; or to return (low, high), declare that by adding "
            "rules.Bounds(part) to rule=."
        )
    low = high = None
    if isinstance(result, tuple | list) and len(result) == 2:
        low, high = map(numeric, result)
    if low is None or high is None or not {low.shape, high.shape} <= {(), (1,), batch_shape}:
        raise RuleError(
            f"the rule returned {describe(result)} for {actions.part_name(part)}. "
            "Return (low, high)."
        )
    bounds = decoding.range(part)
    is_settled = decoding.settled[rows, part]
    bounds[rows, 0] = np.maximum(bounds[rows, 0], np.where(is_settled, -np.inf, low.squeeze()))
    bounds[rows, 1] = np.minimum(bounds[rows, 1], np.where(is_settled, np.inf, high.squeeze()))
