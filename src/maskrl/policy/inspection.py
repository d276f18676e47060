"""What a policy makes of a decision, short of acting: probabilities, and a table to read."""

import math
from typing import Any

import numpy as np

from maskrl.engine.base import Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.obs_batch import ObsBatch
from maskrl.engine.torch_engine import is_decoded
from maskrl.errors import SpaceError
from maskrl.policy.likelihood import as_minibatch
from maskrl.policy.model import Model
from maskrl.spec.actions import ActionSpec

_MAX_SHOWN = 12
"""The most options that `explain` lists for one part."""
_BAR_WIDTH = 20


def has_dependent_parts(model: Model, obs: ObsBatch) -> bool:
    """Whether one part's distribution can depend on what was picked for another."""
    return is_decoded(model.network, obs.spec) and len(obs.spec.order) > 1


def log_prob(model: Model, obs: ObsBatch, action: Any) -> float:
    """Score one action in one decision, with continuous parts in their Box's own units."""
    actions = obs.spec.actions
    inputs = model.normalizer.apply(obs.features)
    legal = LegalSets(actions, 1)
    discrete, continuous = actions.encode(action)
    scales = actions.scale
    if is_decoded(model.network, obs.spec):
        decoding, _ = obs.decoding()
        if decoding.follow(discrete, continuous) is not None:
            return -math.inf
        legal.append_decoded(decoding)
        discrete = decoding.discrete[0]
        continuous = decoding.continuous[0]
        scales = scales[~decoding.unused[0, actions.discrete_count :]]
    else:
        legal.append(obs.flat_mask, obs.repair, obs.locate)
        if (discrete < 0).any():
            return -math.inf
    batch = Minibatch(inputs, legal, np.arange(1), discrete[None], continuous[None], obs.rnn_states)
    return float(model.engine.log_probs(batch)[0] - np.log(scales).sum())


def probs(model: Model, obs: ObsBatch) -> np.ndarray:
    """Return each option's probability in each decision."""
    if has_dependent_parts(model, obs):
        raise SpaceError(
            "The parts of this action depend on each other, so an option has no probability "
            "by itself. Use log_prob on whole actions."
        )
    inputs = model.normalizer.apply(obs.features, obs.locate)
    legal = LegalSets(obs.spec.actions, len(inputs))
    if is_decoded(model.network, obs.spec):
        decoding, _ = obs.decoding()
        next(iter(decoding))  # Apply the constraints to the only part.
        legal.append_decoded(decoding)
    else:
        legal.append(obs.flat_mask, obs.repair, obs.locate)
    return model.engine.probs(inputs, legal)


def probs_along(model: Model, obs: ObsBatch, action: Any) -> np.ndarray:
    """Return each option's probability in one decision, given the action's earlier parts."""
    discrete, continuous = obs.spec.actions.encode(action)
    taken = obs.follow(discrete[None], continuous[None])
    return model.engine.conditional_probs(as_minibatch(model, obs, taken))[0][0]


def explain(model: Model, obs: ObsBatch) -> str:
    """Show one decision as a table: what was allowed, and how likely each option was."""
    actions = obs.spec.actions
    legal = LegalSets(actions, 1)
    greedy = model.engine.sample(obs, None, legal)
    inputs = model.normalizer.apply(obs.features)
    rows = np.arange(1)
    batch = Minibatch(inputs, legal, rows, greedy.discrete, greedy.continuous, obs.rnn_states)
    option_probs, stds = model.engine.conditional_probs(batch)
    mask = legal.dense(rows)[0]
    bounds = legal.bounds_of(rows)[0]

    value = model.engine.values(inputs, obs.rnn_states)[0] * model.value_scale
    lines = [f"value {value:.4g}"]
    if has_dependent_parts(model, obs):
        lines.append("Each part is shown given the likeliest of those before it, marked *.")
    for part in obs.spec.order:
        lines.append("")
        if part < actions.discrete_count:
            lines += _discrete_lines(actions, part, mask, option_probs[0], greedy.discrete[0, part])
            if extras := model.network.extras[part]:
                pooled = option_probs[0, actions.offsets[part] : actions.offsets[part + 1] - extras]
                lines.append(f"  the candidates count together, with {pooled.sum():.1%}")
        else:
            lines.append(_continuous_line(actions, part, bounds, stds, greedy.continuous[0]))
    return "\n".join(lines)


def _discrete_lines(
    actions: ActionSpec, part: int, mask: np.ndarray, option_probs: np.ndarray, chosen: int
) -> list[str]:
    columns = slice(actions.offsets[part], actions.offsets[part + 1])
    mask = mask[columns]
    option_probs = option_probs[columns]
    values = np.array(actions.option_names(part), object)
    lines = [f"{actions.part_name(part)}: {mask.sum()} of {len(values)} allowed"]

    ranked = [option for option in np.argsort(-option_probs, kind="stable") if mask[option]]
    for option in ranked[:_MAX_SHOWN]:
        mark = "*" if option == chosen else " "
        bar = "#" * round(_BAR_WIDTH * float(option_probs[option]))
        lines.append(f"{mark} {values[option]:>6}  {option_probs[option]:6.1%}  {bar}".rstrip())
    rest = ranked[_MAX_SHOWN:]
    if rest:
        lines.append(f"  {len(rest):,} more, {option_probs[rest].sum():.1%} together")

    illegal = values[~mask]
    if len(illegal):
        shown = ", ".join(map(str, illegal[:_MAX_SHOWN]))
        if len(illegal) > _MAX_SHOWN:
            shown += f", and {len(illegal) - _MAX_SHOWN:,} more"
        lines.append(f"  not allowed: {shown}")
    return lines


def _continuous_line(
    actions: ActionSpec, part: int, bounds: np.ndarray, stds: np.ndarray, medians: np.ndarray
) -> str:
    index = part - actions.discrete_count
    value = actions.in_own_units(medians[index], index)
    low, high = bounds[index]
    if low == high:
        freedom = "fixed"
    elif actions.squashed[index]:
        freedom = f"allowed from {low:.4g} to {high:.4g}"
    else:
        freedom = f"spread {stds[index] * actions.scale[index]:.3g}"
    return f"{actions.part_name(part)}: {value:.4g}, {freedom}"
