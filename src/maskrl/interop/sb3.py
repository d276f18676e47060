"""Reads the zip of sb3-contrib's MaskablePPO, and of Stable-Baselines3's PPO and A2C."""

import base64
import json
import re
import zipfile
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import CheckpointError
from maskrl.interop import vec_normalize
from maskrl.interop.archives import open_zip, read_file
from maskrl.interop.imported import ImportedCheckpoint, ImportedPolicy, mask_in_observation
from maskrl.interop.mlp_import import CheckpointWeights, DenseLayer, ImportedMLP, check_action_space
from maskrl.interop.obs_filter import ObsFilter
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    load_with_stand_ins,
    name_of,
    other_algorithm,
    space_of,
    unsupported,
)
from maskrl.interop.torch_files import read_tensors
from maskrl.policy.policy import Policy
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import leaves
from maskrl.spec.spec import PolicySpec

_MASKED_POLICY = re.compile(r"sb3_contrib\.[\w.]+\.Mask(able|ed)(MultiInput)?ActorCriticPolicy")
"""MaskablePPO's policies, whose module and name were others in early versions."""
_UNMASKED_POLICIES = {
    "stable_baselines3.common.policies.ActorCriticPolicy",
    "stable_baselines3.common.policies.MultiInputActorCriticPolicy",
    "imitation.policies.base.FeedForward32Policy",  # The first, with other default sizes.
}
_FLATTENING_EXTRACTORS = {
    "stable_baselines3.common.torch_layers.FlattenExtractor",
    "stable_baselines3.common.torch_layers.CombinedExtractor",
}
_OTHER_ALGORITHM = re.compile(
    r"(?:stable_baselines3|sb3_contrib)\.(dqn|qrdqn|sac|td3|tqc|crossq|ars)\."
)
_EXPLN_OFFSET = 1e-6
"""What `use_expln` adds to a positive parameter."""


def read_sb3(path: Path, statistics: str | PathLike[str] | None = None) -> ImportedCheckpoint:
    """Read a zip. `statistics` is VecNormalize's pickle or "none", and is looked for by default."""
    with (
        as_checkpoint_errors(path, "a zip from Stable-Baselines3's save"),
        open_zip(path) as archive,
    ):
        _check_entries(archive.namelist())
        attributes = json.loads(read_file(zipfile.Path(archive, "data")))
        policy_class = name_of(_attribute(attributes, "policy_class"))
        if match := _OTHER_ALGORITHM.match(policy_class):
            raise other_algorithm(match[1].upper().replace("TD3", "TD3 or DDPG"))

        observation_space = space_of(_attribute(attributes, "observation_space"))
        # A policy class of the user's may have any name, so MaskablePPO's buffer tells too.
        buffer_class = name_of(_attribute(attributes, "rollout_buffer_class"))
        is_masked = "mask" in policy_class.lower() or "Maskable" in buffer_class
        policy = ImportedPolicy(
            path=path,
            parameters=read_tensors(read_file(zipfile.Path(archive, "policy.pth"))),
            observation_space=observation_space,
            action_space=space_of(_attribute(attributes, "action_space")),
            mask_source=_mask_source(observation_space) if is_masked else MaskSource("absent"),
            rebuild=partial(_rebuild, attributes, policy_class),
            obs_filter=_obs_filter(path, attributes, observation_space, statistics),
        )
    tool = "sb3-contrib" if is_masked else "Stable-Baselines3"
    return ImportedCheckpoint(policy, {"format": tool, "steps": attributes.get("num_timesteps")})


def _check_entries(names: list[str]) -> None:
    if {"data", "parameter_list"} <= set(names):
        raise unsupported("TensorFlow, in Stable-Baselines 2")
    if not {"data", "policy.pth"} <= set(names):
        raise CheckpointError(
            f"it holds {', '.join(names[:8])}, where a zip from Stable-Baselines3's save has data "
            "and policy.pth. It is cut short, or another kind of zip."
        )


def _obs_filter(
    path: Path, attributes: dict[str, Any], space: Space, statistics: str | PathLike[str] | None
) -> ObsFilter:
    """Return VecNormalize's filter, if the policy was trained under one or the user names one."""
    if statistics == "none":
        return {}
    if statistics is not None:
        return vec_normalize.read_statistics(Path(statistics).expanduser(), space)
    was_normalized = attributes.get("_last_original_obs") is not None
    cannot_tell = attributes.get("_last_obs") is None and not attributes.get("num_timesteps")
    if was_normalized or (cannot_tell and vec_normalize.pickles_beside(path)):
        return vec_normalize.read_statistics(vec_normalize.find_statistics(path), space)
    return {}


def _rebuild(attributes: dict[str, Any], policy_class: str, saved: ImportedPolicy) -> Policy:
    """Build the policy of one of the libraries' own classes."""
    if not (_MASKED_POLICY.fullmatch(policy_class) or policy_class in _UNMASKED_POLICIES):
        raise unsupported(f"the policy class {policy_class}")
    policy_kwargs = _attribute(attributes, "policy_kwargs") or {}
    _check_supported(policy_kwargs)
    mlp = _imported_mlp(saved, policy_kwargs.get("activation_fn", "tanh"))
    if attributes.get("use_sde"):
        mlp.noise_log_std = _noise_log_std(mlp, policy_kwargs.get("use_expln", False))
        mlp.log_std = np.zeros(mlp.spec.actions.continuous_count)
    return mlp.to_policy()


def _check_supported(policy_kwargs: dict[str, Any]) -> None:
    extractor = policy_kwargs.get("features_extractor_class")
    if extractor is not None and name_of(extractor) not in _FLATTENING_EXTRACTORS:
        raise unsupported(f"the features extractor {name_of(extractor)}")
    if policy_kwargs.get("squash_output"):
        raise unsupported("actions that tanh squashes (squash_output)")


def _noise_log_std(mlp: ImportedMLP, use_expln: bool) -> np.ndarray:
    """Return gSDE's log standard deviations: (continuous parts, last hidden layer's width)."""
    if len(mlp.actor) == 1:
        raise unsupported("state-dependent exploration (use_sde) with no hidden layer")
    log_std = np.asarray(mlp.log_std, float).T
    if use_expln:  # Above 0, the standard deviation is then 1 + log(1 + x) and not exp(x).
        above_zero = np.log1p(np.log1p(log_std.clip(0) + _EXPLN_OFFSET))
        log_std = np.where(log_std > 0, above_zero, log_std)
    # Without full_std, all parts share one row.
    return np.broadcast_to(log_std, mlp.actor[-1].weight.shape)


def _mask_source(observation_space: Space) -> MaskSource:
    """Return the likeliest place of the mask, which the zip does not tell."""
    return mask_in_observation(observation_space) or MaskSource("info", ("action_mask",))


def _policy_spec(saved: ImportedPolicy) -> PolicySpec:
    """Build the spec. A mask's source is marked as inferred, so each environment is searched."""
    both_spaces = saved.observation_space, saved.action_space
    check_action_space(saved.action_space)
    if any(_is_image(leaf) for _, leaf in leaves(saved.observation_space, "obs")):
        raise unsupported("images")

    source = saved.mask_source
    if source.place == "obs":
        # The network reads this key too, so it is laid out as a feature first.
        spec = PolicySpec(*both_spaces, MaskSource("absent"), inferred=["mask"])
        return spec.with_mask_source(source)
    return PolicySpec(*both_spaces, source, inferred=["mask"] if source.masked else [])


def _is_image(leaf: Any) -> bool:
    """Tell whether Stable-Baselines3 would take this space for an image, and rescale it."""
    return leaf.dtype == np.uint8 and len(leaf.shape) == 3 and bool(np.all(leaf.high == 255))


def _imported_mlp(saved: ImportedPolicy, activation: Any) -> ImportedMLP:
    spec = _policy_spec(saved)
    weights = CheckpointWeights(saved.parameters)
    shared = weights.take_layers("mlp_extractor.shared_net", activation)
    actor = shared + weights.take_layers("mlp_extractor.policy_net", activation)
    actor += weights.take_layers("action_net")
    critic = shared + weights.take_layers("mlp_extractor.value_net", activation)
    critic += weights.take_layers("value_net")
    if not saved.mask_source.masked and isinstance(spec.actions.space, spaces.MultiBinary):
        actor[-1] = _with_two_logits_per_bit(actor[-1])
    log_std = weights.take("log_std")
    weights.check_all_used()
    return ImportedMLP(
        spec=spec,
        input_order=[keys for keys, _ in leaves(spec.observation_space, "obs")],
        output_order=[()],
        actor=actor,
        critic=critic,
        log_std=log_std,
        obs_filter=saved.obs_filter,
    )


def _with_two_logits_per_bit(head: DenseLayer) -> DenseLayer:
    """Turn each bit's one logit into two: 0 for off, and itself for on."""

    def after_zeros(rows: np.ndarray) -> np.ndarray:
        return np.stack([0 * rows, rows], axis=1).reshape(-1, *rows.shape[1:])

    return DenseLayer(after_zeros(head.weight), after_zeros(head.bias))


def _attribute(attributes: dict[str, Any], name: str) -> Any:
    """Return one of the model's saved attributes. What JSON cannot hold is a pickle in base64."""
    value = attributes.get(name)
    if isinstance(value, dict) and ":serialized:" in value:
        return load_with_stand_ins(base64.b64decode(value[":serialized:"]))
    return value
