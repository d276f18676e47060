"""A policy's weights in a network for an environment's own spaces.

Keys are matched by name. Spaces that were inferred from a log may be widened.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SpaceError
from maskrl.networks.actor_critic import Linear
from maskrl.networks.encoders import UserEncoder
from maskrl.policy.model import Arrays, Model
from maskrl.policy.policy import Policy
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import Keys, children, label, leaves
from maskrl.spec.spec import PolicySpec

UNSEEN_LOGIT = -4.0
"""An option that the log never showed starts this far below the mean logit of its part."""
_ADVICE = "Use the environment that it was made for, or if it is a clone, clone with env=."


def transfer_weights(
    policy: Policy,
    observation_space: Space,
    action_space: Space,
    source: MaskSource,
    rule: rules.RuleArgument = None,
    **placement: Any,
) -> Policy:
    """A copy that gives the same probabilities. `placement` is the model's `device` and `fast`."""
    old, model = policy._spec, policy._model
    given = [
        x for x in rules.as_rules(rule) if not any(_is_same(x, y) for y in old.structure.rules)
    ]
    cut_out = _cut_out(old, observation_space, source)
    spec = PolicySpec(
        _observation_space(old, observation_space, cut_out),
        action_space,
        cut_out,
        binary_mask=old.binary_mask,
        mask_as_input=old.mask_as_input,
        on_empty_mask=old.on_empty_mask,
        structure=replace(old.structure, rules=(*old.structure.rules, *given)),
        mask_copy=old.mask_copy or None,
        inferred=[what for what in old.inferred if what == "observation"],
    ).with_mask_source(source)
    encoder, arrays = model.network.actor.encoder, model.arrays()
    module = encoder.module if isinstance(encoder, UserEncoder) else None
    if not spec.actions.matches(old.actions):
        is_plain = isinstance(model.network.head, Linear) and model.network.spread is None
        if not is_plain or old.mask_as_input or old.structure.tables:
            raise _mismatch("action", old.actions.space, action_space)
        _move_head(arrays, old.actions, spec.actions, "action" in old.inferred)
        if (
            old.source.masked
            and old.actions.width != spec.actions.width
            and old.actions.discrete_count == 1
            and not old.source.listed
        ):
            raise _mismatch("action", old.actions.space, action_space)  # The mask told its size.
    if (spec.actions.squashed.sum(), model.architecture.autoregressive and spec.order) != (
        old.actions.squashed.sum(),
        model.architecture.autoregressive and old.order,
    ):
        raise SpaceError(
            "rule= changes the bounds or the order that the policy was trained with. Train it with "
            "that rule from the start."
        )
    _widen_tables(arrays, old, spec)
    placement.setdefault("device", model.device)
    placement.setdefault("fast", model.fast)
    new = Model(spec, model.architecture, module, **placement)
    new.load(arrays)
    return Policy(new)


def _cut_out(old: PolicySpec, theirs: Space, source: MaskSource) -> MaskSource:
    """What the networks do not read stays the same, wherever the mask now comes from."""
    trained, node = old.trained_source, theirs
    for key in trained.keys:
        node = (children(node) or {}).get(key)  # type: ignore[assignment]
    is_read = any(x.keys[: len(source.keys)] == source.keys for x in old.features.leaves)
    is_there = trained.place == "obs" and node is not None
    return (
        trained
        if trained.place == "tail" or is_there or (source.place == "obs" and is_read)
        else source
    )


def _is_same(one: rules.Rule, other: rules.Rule) -> bool:
    is_data = isinstance(one, rules.Ready) and isinstance(other, rules.Ready)
    return rules.to_json(one) == rules.to_json(other) and (is_data or type(one) is type(other))


def _observation_space(old: PolicySpec, theirs: Space, source: MaskSource) -> Space:
    """The environment's tree, with the leaves that the network was made for, in its order."""
    skip = [source.keys] * (source.place == "obs")
    own_skip = [old.trained_source.keys] * (old.trained_source.place == "obs")
    mine, found = (
        dict(leaves(old.observation_space, "obs", own_skip)),
        dict(leaves(theirs, "obs", skip)),
    )
    is_bare = len(mine) == len(found) == 1 and (() in mine or () in found)
    if is_bare and (skip or own_skip) and {"observation", "mask"} & set(old.inferred):
        mine = dict(zip(found, mine.values(), strict=True))  # The mask came beside it, or went.
    is_numbers = isinstance(theirs, spaces.Tuple) and all(x.shape == () for x in theirs)
    if (
        is_numbers
        and "observation" in old.inferred
        and old.observation_space.shape == (len(found),)
    ):
        return old.observation_space  # A log has a tuple of numbers as a vector.
    if mine.keys() != found.keys():
        raise _mismatch("observation", old.observation_space, theirs)
    own = {
        keys: _leaf(keys, mine[keys], found[keys], "observation" in old.inferred) for keys in mine
    }
    position = {
        keys[:n]: i for i, keys in reversed(list(enumerate(own))) for n in range(len(keys) + 1)
    }

    def merged(space: Space, keys: Keys) -> Space:
        if keys in skip or (below := children(space)) is None:
            return own.get(keys, space)
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple([merged(child, (*keys, key)) for key, child in below.items()])
        in_order = sorted(below, key=lambda key: position.get((*keys, key), -1))
        return spaces.Dict([(key, merged(below[key], (*keys, key))) for key in in_order])

    return merged(theirs, ())


def _leaf(keys: Keys, mine: Any, theirs: Any, is_inferred: bool) -> Space:
    categories = spaces.Discrete | spaces.MultiDiscrete
    if is_inferred and isinstance(mine, spaces.Discrete):
        if isinstance(theirs, spaces.Discrete) and theirs.start >= mine.start:
            return spaces.Discrete(max(mine.n, theirs.start + theirs.n))
        is_one = isinstance(theirs, spaces.Box | spaces.MultiBinary) and np.prod(theirs.shape) == 1
        low, high = (np.ravel(getattr(theirs, x, y))[0] for x, y in [("low", 0), ("high", 1)])
        if is_one and low >= 0 and high < 2**16:
            return spaces.Discrete(max(mine.n, int(high) + 1))
    elif is_inferred or not (isinstance(mine, categories) or isinstance(theirs, categories)):
        if mine.shape == theirs.shape or np.prod(mine.shape) == 1 == np.prod(theirs.shape):
            return mine
    elif mine == theirs:
        return mine
    raise _mismatch(f"observation ({label('obs', keys)})", mine, theirs)


def _widen_tables(arrays: Arrays, old: PolicySpec, new: PolicySpec) -> None:
    """A category that the log never showed reads as the mean of those that it did."""
    layouts = [(x.features, x.features.category_columns) for x in (old, new)]
    sizes = [own.most[columns] - own.least[columns] + 1 for own, columns in layouts]
    for name in arrays.keys() & {"network.actor.table", "network.critic.table"}:
        tables = np.split(arrays[name], sizes[0].cumsum().astype(int)[:-1])
        padded = [
            np.pad(table, ((0, int(size) - len(table)), (0, 0)), "mean")
            for table, size in zip(tables, sizes[1], strict=True)
        ]
        arrays[name] = np.concatenate(padded)


def _move_head(arrays: Arrays, old: ActionSpec, new: ActionSpec, may_widen: bool) -> None:
    rows = np.column_stack([arrays["network.head.weight"], arrays["network.head.bias"]])
    by_keys, log_std = {leaf.keys: leaf for leaf in old.leaves}, arrays["network.log_std"]
    options, means, spreads = [], [], []
    for leaf in new.leaves:
        own = by_keys.get(leaf.keys)
        if own is None or len(by_keys) != len(new.leaves) or own.is_discrete != leaf.is_discrete:
            raise _mismatch("action", old.space, new.space)
        if np.prod(own.space.shape) != np.prod(leaf.space.shape):
            raise _mismatch("action", old.space, new.space)
        for was, now in enumerate(range(leaf.parts.start, leaf.parts.stop), own.parts.start):
            if leaf.is_discrete:
                seen = rows[old.offsets[was] : old.offsets[was + 1]]
                # A log's choices are counted from 0 though the environment may start higher.
                values = new.starts[now] + np.arange(new.sizes[now]) - old.starts[was]
                is_seen = (values >= 0) & (values < len(seen))
                fits = values[-1] >= len(seen) - 1
                is_equal = is_seen.all() and len(values) == len(seen)
                unseen = seen.mean(0) + np.append(np.zeros(rows.shape[1] - 1), UNSEEN_LOGIT)
                options.append(
                    np.where(is_seen[:, None], seen[values.clip(0, len(seen) - 1)], unseen)
                )
            else:
                ratio = old.scale[was] / new.scale[now]
                means.append(rows[None, old.width + was] * ratio)
                means[-1][0, -1] += (old.centre[was] - new.centre[now]) / new.scale[now]
                spreads.append(log_std[was] + np.log(ratio))
                fits = True
                is_equal = (old.low[was], old.high[was]) == (new.low[now], new.high[now])
            if not (is_equal or (may_widen and fits)):
                raise _mismatch("action", old.space, new.space)
    rows = np.concatenate(options + means, dtype=np.float32)
    arrays["network.head.weight"], arrays["network.head.bias"] = rows[:, :-1], rows[:, -1]
    arrays["network.log_std"] = np.array(spreads, np.float32)


def _mismatch(what: str, mine: Space, theirs: Space) -> SpaceError:
    return SpaceError(
        f"The policy was made for the {what} space {mine}, but the environment has {theirs}. "
        f"{_ADVICE}"
    )
