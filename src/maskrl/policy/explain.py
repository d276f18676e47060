"""One decision as a table: what was allowed, and how likely each option was."""

import numpy as np

from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.torch_engine import Minibatch
from maskrl.policy import acting
from maskrl.policy.acting import ObsBatch
from maskrl.policy.model import Model

_MOST_ROWS, _BAR = 12, 20


def explain(model: Model, obs_batch: ObsBatch) -> str:
    actions, legal = obs_batch.spec.actions, LegalSets(obs_batch.spec.actions, 1)
    drawn, _ = acting.choose(model, obs_batch, legal, None)
    inputs, row = model.normalizer.apply(obs_batch.features), np.arange(1)
    probs, spreads = model.reference.along(
        Minibatch(inputs, legal, row, drawn.discrete, drawn.continuous, obs_batch.rnn_states)
    )
    flat_mask, (bounds,) = legal.dense(row)[0], legal.bounds_of(row)
    lines = [
        f"value {model.engine.values(inputs, obs_batch.rnn_states)[0] * model.value_scale:.4g}"
    ]
    if model.walks(obs_batch.spec) and len(obs_batch.spec.order) > 1:
        lines.append("Each part is shown given the likeliest of those before it, marked *.")
    for part in obs_batch.spec.order:
        name, number = actions.part_name(part), part - actions.discrete_count
        if number < 0:
            own = slice(*actions.offsets[part : part + 2])
            values = actions.starts[part] + np.arange(actions.sizes[part])
            lines += ["", f"{name}: {flat_mask[own].sum()} of {len(values)} allowed"]
            lines += _options(values, flat_mask[own], probs[0, own], drawn.discrete[0, part])
            continue
        value, (low, high) = (
            actions.in_own_units(drawn.continuous[0, number], number),
            bounds[number],
        )
        if low == high:
            how = "fixed"
        elif actions.squashed[number]:
            how = f"allowed from {low:.4g} to {high:.4g}"
        else:
            how = f"spread {spreads[number] * actions.scale[number]:.3g}"
        lines += ["", f"{name}: {value:.4g}, {how}"]
    return "\n".join(lines)


def _options(
    values: np.ndarray, flat_mask: np.ndarray, probs: np.ndarray, chosen: int
) -> list[str]:
    ranked = [x for x in np.argsort(-probs, kind="stable") if flat_mask[x]]
    lines = []
    for x in ranked[:_MOST_ROWS]:
        mark, bar = "*" if x == chosen else " ", "#" * round(_BAR * float(probs[x]))
        lines.append(f"{mark} {values[x]:>6}  {probs[x]:6.1%}  {bar}".rstrip())
    if rest := ranked[_MOST_ROWS:]:
        lines.append(f"  {len(rest):,} more, {probs[rest].sum():.1%} together")
    if len(ruled_out := values[~flat_mask]):
        more = f", and {len(ruled_out) - _MOST_ROWS:,} more" * (len(ruled_out) > _MOST_ROWS)
        lines.append(f"  not allowed: {', '.join(map(str, ruled_out[:_MOST_ROWS]))}{more}")
    return lines
