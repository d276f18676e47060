"""Builds a `Policy` from another tool's custom model, whose code the user passes as `network=`."""

import warnings
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from maskrl.envs.mask_code import about_masks
from maskrl.errors import CheckpointError, say
from maskrl.interop.mlp_import import change_of_units, check_action_space
from maskrl.interop.obs_filter import LeafFilter
from maskrl.interop.parameter_names import ParameterMatch
from maskrl.interop.pickle_access import unsupported
from maskrl.networks.architecture import Architecture
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.user_module import ModuleArgument, build_module
from maskrl.networks.user_network import UserNetwork, asks_for_mask, output_layers
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.spec.masks.source import MaskArgument, MaskSource
from maskrl.spec.spaces import dotted, label, leaves
from maskrl.spec.spec import PolicySpec

if TYPE_CHECKING:
    from maskrl.interop.imported import ImportedPolicy

_CRITIC_HIDDEN = (64, 64)
"""The hidden layers of the critic that a network without a value is given."""
_LOG_STD = "log_std"
"""Stable-Baselines3's name for the log standard deviations, which it keeps beside the network."""


@with_torch_defaults
def policy_around_network(
    saved: "ImportedPolicy", network: ModuleArgument, mask: MaskArgument
) -> Policy:
    """Return the policy that acts as the tool did, with a filled copy of the user's module."""
    _check_actions(saved)
    spec = _policy_spec(saved, mask, mask_as_input=False)
    with torch.random.fork_rng(devices=[]):
        module = build_module("network", network, spec.features, saved.action_space)
    if asks_for_mask(module):
        spec = _policy_spec(saved, mask, mask_as_input=True)

    match = ParameterMatch(module, saved.parameters)
    match.fill(also_used=[_LOG_STD])
    architecture = Architecture(
        hidden=_CRITIC_HIDDEN,
        normalize_obs=False,
        has_user_network=True,
        fixed_obs_filter=bool(saved.obs_filter),
    )
    model = Model(spec, architecture, module, seed=0)
    user_network = model.network.user_module
    assert isinstance(user_network, UserNetwork)

    if user_network.gives_value:
        match.check_all_used(also_used=[] if user_network.gives_log_stds else [_LOG_STD])
    else:
        left_out = [name for name in match.unused if name != _LOG_STD]
        names = f" Left out of the checkpoint: {', '.join(left_out)}." if left_out else ""
        say(f"the network gives no value, so values are 0 until PPO has trained a critic.{names}")
        nn.init.zeros_(model.network.value.weight)
    _read_outputs_as_the_tool(model, user_network, saved)
    if saved.obs_filter:
        _load_filter(model, saved)
    return Policy(model)


def _check_actions(saved: "ImportedPolicy") -> None:
    check_action_space(saved.action_space)
    if saved.custom_distribution:
        warnings.warn(
            f"{saved.path} was trained with the action distribution {saved.custom_distribution}. "
            "The network's outputs are read as those of categoricals and Gaussians, so check that "
            "it acts as it did.",
            stacklevel=1,
        )


def _policy_spec(saved: "ImportedPolicy", mask: MaskArgument, mask_as_input: bool) -> PolicySpec:
    """Build the spec. Its source says which part of the observation the network is spared."""
    source = saved.mask_source
    inferred = ["mask"] if source.masked else []
    if mask is not None:
        named = MaskSource.parse(mask, saved.observation_space)
        if named.place in ("obs", "tail", "none") or source.place != "obs":
            source = named
        inferred = []
    elif not (source.masked or mask_as_input):
        _warn_of_unused_mask(saved)
    if mask_as_input and not source.masked:
        raise CheckpointError(
            "the network's forward takes a mask, and the checkpoint does not say where that is. "
            'Name it, as in mask="obs.KEY" or mask="tail".'
        )
    return PolicySpec(
        saved.observation_space,
        saved.action_space,
        source,
        mask_as_input=mask_as_input or None,
        inferred=inferred,
    )


def _warn_of_unused_mask(saved: "ImportedPolicy") -> None:
    for keys, _ in leaves(saved.observation_space, "obs"):
        if keys and about_masks([str(keys[-1])]):
            place = dotted(("obs", *keys))
            warnings.warn(
                f"{saved.path} opens without a mask, so only the network itself can keep actions "
                f'legal. If {label("obs", keys)} marks what is, pass mask="{place}".',
                stacklevel=1,
            )
            return


@torch.no_grad()
def _read_outputs_as_the_tool(model: Model, network: UserNetwork, saved: "ImportedPolicy") -> None:
    """Take the action's keys in sorted order, and each Box in the tool's units."""
    actions = model.spec.actions
    in_order = sorted(actions.leaves, key=lambda leaf: leaf.keys)
    head, spread = output_layers(network, actions, in_order)
    log_std = np.zeros(actions.continuous_count)
    if actions.continuous_count and spread is None:
        log_std += _saved_log_std(saved, actions.continuous_count)

    for leaf in actions.leaves:
        if not leaf.is_discrete:
            factor, shift = change_of_units(actions, leaf, saved.rescales_actions)
            head.weight[actions.width :][leaf.parts] = torch.from_numpy(factor)
            head.bias[actions.width :][leaf.parts] = torch.from_numpy(shift)
            log_std[leaf.parts] += np.log(factor.clip(1e-30))
    model.network.head = head
    model.network.spread = spread
    model.network.log_std.copy_(torch.from_numpy(log_std))


def _saved_log_std(saved: "ImportedPolicy", count: int) -> np.ndarray:
    log_std = saved.parameters.get(_LOG_STD)
    if log_std is None:
        raise CheckpointError(
            "the network gives only means, and the checkpoint has no log_std beside it. Return the "
            "model's whole output, which has log standard deviations after each Box's means."
        )
    if np.shape(log_std) != (count,):
        raise unsupported("state-dependent exploration (use_sde)")
    return log_std


def _load_filter(model: Model, saved: "ImportedPolicy") -> None:
    """Give the tool's statistics to the model's `FixedNormalizer`."""
    spec = model.spec
    state = model.normalizer.state_dict()

    def put(columns: slice, leaf_filter: LeafFilter, entries: np.ndarray | slice) -> None:
        state["mean"][columns] = leaf_filter.mean[entries]
        state["variance"][columns] = leaf_filter.std[entries] ** 2
        state["clip"][columns] = leaf_filter.clip

    source = spec.trained_source
    for leaf in spec.features.leaves:
        leaf_filter = saved.obs_filter.get(leaf.keys)
        if leaf_filter is None:
            continue
        if leaf.kind in ("category", "image"):
            what = "the one-hot code" if leaf.kind == "category" else "the pixels"
            raise unsupported(
                f"a custom model behind a filter on {what} of {label('obs', leaf.keys)}"
            )
        entries = np.arange(len(leaf_filter.mean))
        if source.place == "tail":
            entries = entries.reshape(spec.observation_space.shape or ())[..., : leaf.shape[-1]]
        put(leaf.columns, leaf_filter, entries.ravel())

    # A model that read the mask as a feature saw it filtered like the others.
    mask_filter = saved.obs_filter.get(source.keys) if source.place in ("obs", "tail") else None
    if spec.mask_copy and mask_filter is not None:
        put(spec.features.mask_columns, mask_filter, slice(-spec.mask_copy, None))
    model.normalizer.load_state_dict(state)
