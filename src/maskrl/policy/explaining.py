"""One decision as a table: what was allowed, and how likely each option was."""

import numpy as np

from maskrl.policy import acting
from maskrl.policy.acting import Situation
from maskrl.policy.engine import Batch
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Model

_MOST_ROWS, _BAR = 12, 20


def explain(model: Model, now: Situation) -> str:
    actions, legal = now.spec.actions, LegalSets(now.spec.actions, 1)
    drawn, _ = acting.choose(model, now, legal, None)
    inputs, row = model.normalizer.apply(now.features), np.arange(1)
    probs, spreads = model.reference.along(
        Batch(inputs, legal, row, drawn.choices, drawn.numbers, now.states)
    )
    flags, (bounds,) = legal.dense(row)[0], legal.bounds_of(row)
    lines = [f"value {model.engine.values(inputs, now.states)[0] * model.value_scale:.4g}"]
    if model.walks(now.spec) and len(now.spec.plan.order) > 1:
        lines.append("Each part is shown given the likeliest of those before it, marked *.")
    for part in now.spec.plan.order:
        name, number = actions.part_name(part), part - actions.choice_count
        if number < 0:
            own = slice(*actions.offsets[part : part + 2])
            values = actions.starts[part] + np.arange(actions.sizes[part])
            lines += ["", f"{name}: {flags[own].sum()} of {len(values)} allowed"]
            lines += _options(values, flags[own], probs[0, own], drawn.choices[0, part])
            continue
        value, (low, high) = actions.in_own_units(drawn.numbers[0, number], number), bounds[number]
        if low == high:
            how = "fixed"
        elif actions.squashed[number]:
            how = f"allowed from {low:.4g} to {high:.4g}"
        else:
            how = f"spread {spreads[number] * actions.scale[number]:.3g}"
        lines += ["", f"{name}: {value:.4g}, {how}"]
    return "\n".join(lines)


def _options(values: np.ndarray, flags: np.ndarray, probs: np.ndarray, chosen: int) -> list[str]:
    ranked = [x for x in np.argsort(-probs, kind="stable") if flags[x]]
    lines = []
    for x in ranked[:_MOST_ROWS]:
        mark, bar = "*" if x == chosen else " ", "#" * round(_BAR * float(probs[x]))
        lines.append(f"{mark} {values[x]:>6}  {probs[x]:6.1%}  {bar}".rstrip())
    if rest := ranked[_MOST_ROWS:]:
        lines.append(f"  {len(rest):,} more, {probs[rest].sum():.1%} together")
    if len(ruled_out := values[~flags]):
        more = f", and {len(ruled_out) - _MOST_ROWS:,} more" * (len(ruled_out) > _MOST_ROWS)
        lines.append(f"  not allowed: {', '.join(map(str, ruled_out[:_MOST_ROWS]))}{more}")
    return lines
