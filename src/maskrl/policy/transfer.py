"""Moves a policy's weights into a network that is laid out for an environment's own spaces.

The keys of dict spaces are matched by name. Spaces that were inferred from a log may be widened.
Here "old" is what the policy was made for, and "new" is what the copy is made for.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import SpaceError
from maskrl.networks.trunk import Linear
from maskrl.policy.checkpoint import StateDict
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.unseen import UNSEEN_LOGIT, release
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.labels import Labels
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import Keys, children, label, leaves, pick
from maskrl.spec.spec import PolicySpec

_MAX_CATEGORIES = 2**16
"""The most values that a scalar Box may span to be read as a category that a log suggested."""


def transfer_weights(
    policy: Policy,
    observation_space: Space,
    action_space: Space,
    source: MaskSource,
    rule: rules.RuleArgument = None,
    keep_greedy: bool = False,
    **placement: Any,
) -> Policy:
    """Return a copy of the policy for these spaces, which gives the same probabilities.

    Args:
        policy: The policy to copy.
        observation_space, action_space: The environment's.
        source: Where the environment has its mask.
        rule: Rules to add to the policy's own.
        keep_greedy: Whether the copy makes every greedy choice as the policy does. If not, it
            chooses among candidates as a new policy would, and may try the options that a clone's
            log never allowed. That suits the start of a run.
        **placement: The copy's `device` and `fast`, where they differ from the policy's.
    """
    old = policy._model.spec
    model = policy._model
    new = _new_spec(old, observation_space, action_space, source, rule)
    arrays = model.state_dict()
    if not keep_greedy:
        release(arrays)
    _warn_of_labels_as_numbers(old, new)

    if not new.actions.matches(old.actions):
        has_plain_head = isinstance(model.network.head, Linear) and model.network.spread is None
        has_user_network = model.architecture.has_user_network
        if not (has_plain_head or has_user_network) or old.mask_as_input or old.structure.tables:
            raise _mismatch("action", old.actions.space, action_space)
        transfer = _transfer_columns if has_user_network else _transfer_head
        transfer(arrays, old.actions, new.actions, may_widen="action" in old.inferred)
        # A mask with an entry for each option has shown the size of the only discrete part.
        size_is_known = (
            old.source.masked and not old.source.listed and old.actions.discrete_count == 1
        )
        if size_is_known and old.actions.width != new.actions.width:
            raise _mismatch("action", old.actions.space, action_space)

    bounds_differ = new.actions.squashed.sum() != old.actions.squashed.sum()
    order_differs = model.architecture.autoregressive and new.order != old.order
    if bounds_differ or order_differs:
        raise SpaceError(
            "rule= changes the bounds or the order that the policy was trained with. Train it with "
            "that rule from the start."
        )
    _widen_embeddings(arrays, old, new)

    user_module = model.network.user_module
    module = None if user_module is None else user_module.module
    placement.setdefault("device", model.device)
    placement.setdefault("fast", model.fast)
    architecture = model.architecture
    if not keep_greedy:
        architecture = replace(architecture, pools_candidates=True, unseen_extras=())
    new_model = Model(new, architecture, module, **placement)
    new_model.load_state_dict(arrays)
    new_model.gamma = model.gamma
    return Policy(new_model)


def _new_spec(
    old: PolicySpec,
    observation_space: Space,
    action_space: Space,
    source: MaskSource,
    rule: rules.RuleArgument,
) -> PolicySpec:
    """Return the spec that reads the environment into the features that the network knows."""
    all_rules = list(old.structure.rules)
    for extra_rule in rules.as_rules(rule):
        if not any(_is_same_rule(extra_rule, old_rule) for old_rule in old.structure.rules):
            all_rules.append(extra_rule)
    trained_source = _trained_source(old, observation_space, source)
    spec = PolicySpec(
        _merged_observation_space(old, observation_space, trained_source),
        action_space,
        trained_source,
        binary_mask=old.binary_mask,
        mask_as_input=old.mask_as_input,
        on_empty_mask=old.on_empty_mask,
        structure=replace(old.structure, rules=tuple(all_rules)),
        mask_copy=old.mask_copy or None,
        # The action space and the mask are the environment's from here on, and the leaves of the
        # observation are still the policy's.
        inferred=["observation"] if "observation" in old.inferred else [],
    )
    return spec.with_mask_source(source)


def _warn_of_labels_as_numbers(old: PolicySpec, new: PolicySpec) -> None:
    """Warn where the policy has a log's labels and the environment has numbers.

    Only their order can join the two. Labels that differ are refused.
    """
    for root, old_leaves, new_leaves in [
        ("obs", old.features.leaves, new.features.leaves),
        ("action", old.actions.leaves, new.actions.leaves),
    ]:
        new_spaces = {leaf.keys: leaf.space for leaf in new_leaves}  # type: ignore[attr-defined]
        for leaf in old_leaves:  # type: ignore[attr-defined]
            new_space = new_spaces.get(leaf.keys)
            if isinstance(new_space, Labels) and new_space != leaf.space:
                raise _mismatch(root, leaf.space, new_space)
            if isinstance(leaf.space, Labels) and not isinstance(new_space, Labels):
                warnings.warn(
                    f"The policy has labels for {label(root, leaf.keys)}, and the environment has "
                    f"numbers. 0, 1 and so on are taken for {leaf.space}, in that order. If it has "
                    "another, put its numbers in the log and clone again.",
                    stacklevel=1,
                )


def _is_same_rule(first: rules.Rule, second: rules.Rule) -> bool:
    both_are_data = isinstance(first, rules.ReadyRule) and isinstance(second, rules.ReadyRule)
    is_same_kind = both_are_data or type(first) is type(second)
    return rules.to_json(first) == rules.to_json(second) and is_same_kind


def _trained_source(old: PolicySpec, env_space: Space, source: MaskSource) -> MaskSource:
    """Return the source that decides which part of the observation is kept from the network.

    What the network does not read stays the same, wherever the mask comes from in the environment.
    """
    trained = old.trained_source
    if trained.place == "tail":
        return trained
    if trained.place == "obs" and _has_path(env_space, trained.keys):
        return trained
    depth = len(source.keys)
    network_reads_mask = any(leaf.keys[:depth] == source.keys for leaf in old.features.leaves)
    if source.place == "obs" and network_reads_mask:
        return trained
    return source


def _has_path(space: Space, keys: Keys) -> bool:
    for key in keys:
        subspaces = children(space) or {}
        if key not in subspaces:
            return False
        space = subspaces[key]
    return True


def _mask_paths(source: MaskSource) -> list[Keys]:
    """Return a list of the mask's path in the observation, which is empty if it is elsewhere."""
    return [source.keys] if source.place == "obs" else []


def _merged_observation_space(old: PolicySpec, env_space: Space, source: MaskSource) -> Space:
    """Return the environment's tree with the leaves that the network was made for, in order."""
    old_mask_paths = _mask_paths(old.trained_source)
    env_mask_paths = _mask_paths(source)
    # Sets keep the policy's spaces, since their number of rows is free.
    sets = {} if old.sets is None else {x.keys: x.space for x in old.sets.members}
    flags = [keys for keys in old.hidden_keys if keys not in [*sets, *old.ignored]] if sets else []
    if old.sets is not None and not old.sets.fit(env_space):
        raise _mismatch("observation", old.observation_space, env_space)
    kept = {keys: pick(old.observation_space, keys, "obs") for keys in [*sets, *flags]}
    hidden = [*kept, *old.ignored]
    old_leaves = dict(leaves(old.observation_space, "obs", [*old_mask_paths, *hidden]))
    env_leaves = dict(leaves(env_space, "obs", [*env_mask_paths, *hidden]))
    is_inferred = "observation" in old.inferred

    # A lone array may be bare on one side, and in a container beside the mask on the other.
    has_one_leaf = len(old_leaves) == len(env_leaves) == 1
    is_bare = has_one_leaf and (() in old_leaves or () in env_leaves)
    has_mask_inside = old_mask_paths or env_mask_paths
    if is_bare and has_mask_inside and (is_inferred or "mask" in old.inferred):
        old_leaves = dict(zip(env_leaves, old_leaves.values(), strict=True))

    # A log has a tuple of scalars as a vector.
    is_scalars = isinstance(env_space, spaces.Tuple) and all(x.shape == () for x in env_space)
    if is_scalars and is_inferred and old.observation_space.shape == (len(env_leaves),):
        return old.observation_space

    if old_leaves.keys() != env_leaves.keys():
        raise _mismatch("observation", old.observation_space, env_space)
    new_leaves = {
        keys: _merged_leaf(keys, old_leaf, env_leaves[keys], is_inferred)
        for keys, old_leaf in old_leaves.items()
    }
    return _with_leaves(env_space, new_leaves | kept, env_mask_paths)


def _with_leaves(tree: Space, new_leaves: dict[Keys, Space], mask_paths: list[Keys]) -> Space:
    """Return the tree with these leaves in place of its own, and its dicts in their order."""
    first_leaf_under: dict[Keys, int] = {}
    for position, keys in enumerate(new_leaves):
        for depth in range(len(keys) + 1):
            first_leaf_under.setdefault(keys[:depth], position)

    def rebuild(space: Space, keys: Keys) -> Space:
        subspaces = None if keys in mask_paths else children(space)
        if subspaces is None:
            return new_leaves.get(keys, space)
        rebuilt = {key: rebuild(subspace, (*keys, key)) for key, subspace in subspaces.items()}
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(list(rebuilt.values()))
        in_order = sorted(rebuilt, key=lambda key: first_leaf_under.get((*keys, key), -1))
        return spaces.Dict([(key, rebuilt[key]) for key in in_order])

    return rebuild(tree, ())


def _merged_leaf(keys: Keys, old_leaf: Any, env_leaf: Any, is_inferred: bool) -> Space:
    """Return the space to read a leaf by: the policy's, with more categories if a log had few."""
    if isinstance(env_leaf, Labels):
        if old_leaf != env_leaf:
            raise _mismatch(f"observation ({label('obs', keys)})", old_leaf, env_leaf)
        return old_leaf
    categorical = spaces.Discrete | spaces.MultiDiscrete
    has_categories = isinstance(old_leaf, categorical) or isinstance(env_leaf, categorical)
    if is_inferred and isinstance(old_leaf, spaces.Discrete):
        if isinstance(env_leaf, spaces.Discrete) and env_leaf.start >= old_leaf.start:
            return spaces.Discrete(max(old_leaf.n, env_leaf.start + env_leaf.n))
        if isinstance(env_leaf, spaces.Box | spaces.MultiBinary) and _is_scalar(env_leaf):
            # A MultiBinary has no `low` and `high`.
            low = np.ravel(getattr(env_leaf, "low", 0))[0]
            high = np.ravel(getattr(env_leaf, "high", 1))[0]
            if low >= 0 and high < _MAX_CATEGORIES:
                return spaces.Discrete(max(old_leaf.n, int(high) + 1))
    elif is_inferred or not has_categories:
        if old_leaf.shape == env_leaf.shape or (_is_scalar(old_leaf) and _is_scalar(env_leaf)):
            return old_leaf
    elif old_leaf == env_leaf:
        return old_leaf
    raise _mismatch(f"observation ({label('obs', keys)})", old_leaf, env_leaf)


def _is_scalar(space: Any) -> bool:
    """Return whether the space holds one value, in whatever shape."""
    return np.prod(space.shape) == 1


def _widen_embeddings(arrays: StateDict, old: PolicySpec, new: PolicySpec) -> None:
    """Give each category that the log never showed the mean embedding of those that it did."""
    old_sizes = old.features.category_sizes
    new_sizes = new.features.category_sizes
    tables = [
        f"network.{x}.{y}" for x in ("actor", "critic") for y in ("table", "sets.context.table")
    ]
    for name in arrays.keys() & set(tables) if len(old_sizes) else ():
        first_row = len(arrays[name]) - old_sizes.sum()  # Numbers may come before.
        *widened, rest = np.split(arrays[name], [first_row])
        by_feature = np.split(rest, old_sizes.cumsum()[:-1])
        for embeddings, new_size in zip(by_feature, new_sizes, strict=True):
            added_rows = int(new_size) - len(embeddings)
            widened.append(np.pad(embeddings, ((0, added_rows), (0, 0)), "mean"))
        arrays[name] = np.concatenate(widened)


def _transfer_head(arrays: StateDict, old: ActionSpec, new: ActionSpec, may_widen: bool) -> None:
    """Lay out a linear head and `log_std` for the new action space, in place in `arrays`.

    Without `may_widen`, each part must have the same options or bounds as before.
    """
    # A row for each output: its weights, and then its bias.
    old_rows = np.column_stack([arrays["network.head.weight"], arrays["network.head.bias"]])
    option_rows = []
    mean_rows = []
    log_stds = []
    for is_discrete, old_part, new_part in _matching_parts(old, new):
        if is_discrete:
            part_rows = old_rows[old.offsets[old_part] : old.offsets[old_part + 1]]
            # Each new option as an old one. A log's options are counted from 0, though the
            # environment's may start higher.
            options = new.starts[new_part] + np.arange(new.sizes[new_part]) - old.starts[old_part]
            is_same = np.array_equal(options, np.arange(len(part_rows)))
            reaches_last_option = options[-1] >= len(part_rows) - 1
            if not (is_same or (may_widen and reaches_last_option)):
                raise _mismatch("action", old.space, new.space)
            option_rows.append(_rows_for_options(part_rows, options))
        else:
            old_bounds = (old.low[old_part], old.high[old_part])
            new_bounds = (new.low[new_part], new.high[new_part])
            if not (old_bounds == new_bounds or may_widen):
                raise _mismatch("action", old.space, new.space)
            # The Gaussian is over stored units, whose centre and scale follow the bounds.
            ratio = old.scale[old_part] / new.scale[new_part]
            mean_row = old_rows[old.width + old_part] * ratio
            mean_row[-1] += (old.centre[old_part] - new.centre[new_part]) / new.scale[new_part]
            mean_rows.append(mean_row[None])
            log_stds.append(arrays["network.log_std"][old_part] + np.log(ratio))

    new_rows = np.concatenate(option_rows + mean_rows, dtype=np.float32)
    arrays["network.head.weight"] = new_rows[:, :-1]
    arrays["network.head.bias"] = new_rows[:, -1]
    arrays["network.log_std"] = np.array(log_stds, np.float32)


def _transfer_columns(arrays: StateDict, old: ActionSpec, new: ActionSpec, may_widen: bool) -> None:
    """Do as `_transfer_head` for the layers after the user's network, which has no new options."""
    options: list[int] = []
    numbers: list[int] = []
    for is_discrete, old_part, new_part in _matching_parts(old, new):
        if is_discrete:
            options += range(old.offsets[old_part], old.offsets[old_part + 1])
            old_range = old.starts[old_part], old.sizes[old_part]
            fits = old_range == (new.starts[new_part], new.sizes[new_part])
        else:
            numbers.append(old_part)
            old_bounds = old.low[old_part], old.high[old_part]
            fits = may_widen or old_bounds == (new.low[new_part], new.high[new_part])
        if not fits:
            raise _mismatch("action", old.space, new.space)

    outputs = options + [old.width + number for number in numbers]
    for name in arrays:
        if name.startswith("network.head."):
            arrays[name] = arrays[name][outputs]
        elif name.startswith(("network.spread.", "network.log_std")):
            arrays[name] = arrays[name][numbers]

    # The Gaussian is over stored units, whose centre and scale follow the bounds.
    ratio = old.scale[numbers] / new.scale
    arrays["network.head.weight"][new.width :] *= ratio
    arrays["network.head.bias"][new.width :] *= ratio
    arrays["network.head.bias"][new.width :] += (old.centre[numbers] - new.centre) / new.scale
    arrays["network.log_std"] += np.log(ratio)


def _matching_parts(old: ActionSpec, new: ActionSpec) -> Iterator[tuple[bool, int, int]]:
    """Yield for each new part whether it is discrete, and its old and new index among its kind."""
    old_leaves = {leaf.keys: leaf for leaf in old.leaves}
    for leaf in new.leaves:
        old_leaf = old_leaves.get(leaf.keys)
        if (
            old_leaf is None
            or len(old_leaves) != len(new.leaves)
            or old_leaf.is_discrete != leaf.is_discrete
            or np.prod(old_leaf.space.shape) != np.prod(leaf.space.shape)
        ):
            raise _mismatch("action", old.space, new.space)
        for offset in range(leaf.parts.stop - leaf.parts.start):
            yield leaf.is_discrete, old_leaf.parts.start + offset, leaf.parts.start + offset


def _rows_for_options(part_rows: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Return `part_rows[options]`, with an unlikely option's row where the index is outside."""
    bias_shift = np.zeros(part_rows.shape[1])
    bias_shift[-1] = UNSEEN_LOGIT
    unseen_row = part_rows.mean(0) + bias_shift
    is_seen = (options >= 0) & (options < len(part_rows))
    return np.where(is_seen[:, None], part_rows[options.clip(0, len(part_rows) - 1)], unseen_row)


def _mismatch(what: str, old_space: Space, env_space: Space) -> SpaceError:
    return SpaceError(
        f"The policy was made for the {what} space {old_space}, but the environment has "
        f"{env_space}. Use the environment that it was made for, or if it is a clone, clone with "
        "env=."
    )
