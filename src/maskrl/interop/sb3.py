"""Reads the zip of sb3-contrib's MaskablePPO, and of Stable-Baselines3's PPO and A2C."""

import base64
import json
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from maskrl import safe_pickle
from maskrl.errors import CheckpointError
from maskrl.interop.mlp_import import CheckpointWeights, DenseLayer, ImportedMLP, is_integer_box
from maskrl.interop.pickle_access import (
    as_checkpoint_errors,
    load_with_stand_ins,
    name_of,
    space_of,
    unsupported,
)
from maskrl.policy.policy import Policy
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import leaves
from maskrl.spec.spec import PolicySpec

_MASKED_POLICIES = {
    "sb3_contrib.common.maskable.policies.MaskableActorCriticPolicy",
    "sb3_contrib.common.maskable.policies.MaskableMultiInputActorCriticPolicy",
}
_UNMASKED_POLICIES = {
    "stable_baselines3.common.policies.ActorCriticPolicy",
    "stable_baselines3.common.policies.MultiInputActorCriticPolicy",
}
_FLATTENING_EXTRACTORS = {
    "stable_baselines3.common.torch_layers.FlattenExtractor",
    "stable_baselines3.common.torch_layers.CombinedExtractor",
}
_FLOAT32 = np.dtype("<f4")


def read_sb3(path: Path) -> tuple[Policy, dict[str, Any]]:
    """Return the policy in a zip, and what the zip says about its run."""
    with (
        as_checkpoint_errors(path, "a zip from Stable-Baselines3's save"),
        zipfile.ZipFile(path) as archive,
    ):
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise CheckpointError(
                f"it holds {', '.join(archive.namelist()[:8])}, where a zip from "
                "Stable-Baselines3's save has data and policy.pth. It is cut short, or another "
                "kind of zip."
            )
        attributes = json.loads(_read_entry(archive, "data"))
        policy_class = name_of(_attribute(attributes, "policy_class"))
        policy_kwargs = _attribute(attributes, "policy_kwargs") or {}
        if policy_class not in _MASKED_POLICIES | _UNMASKED_POLICIES:
            raise unsupported(f"the policy class {policy_class}")
        _check_supported(attributes, policy_kwargs)

        is_masked = policy_class in _MASKED_POLICIES
        spec = _policy_spec(attributes, is_masked)
        weights = CheckpointWeights(_read_tensors(_read_entry(archive, "policy.pth")))
        activation = policy_kwargs.get("activation_fn", "tanh")
        policy = _imported_mlp(spec, weights, activation, is_masked).to_policy()
        tool = "sb3-contrib" if is_masked else "Stable-Baselines3"
        return policy, {"format": tool, "steps": attributes.get("num_timesteps")}


def _check_supported(attributes: dict[str, Any], policy_kwargs: dict[str, Any]) -> None:
    extractor = policy_kwargs.get("features_extractor_class")
    if extractor is not None and name_of(extractor) not in _FLATTENING_EXTRACTORS:
        raise unsupported(f"the features extractor {name_of(extractor)}")
    if attributes.get("use_sde"):
        raise unsupported("state-dependent exploration (use_sde)")
    if attributes.get("_last_original_obs") is not None:
        raise unsupported("VecNormalize, of which the zip holds neither statistics nor settings")


def _policy_spec(attributes: dict[str, Any], is_masked: bool) -> PolicySpec:
    """Build the spec from the saved spaces.

    The zip does not tell where the environment has its mask. So the mask's source is marked as
    inferred, and is looked for anew in each environment.
    """
    observation_space = space_of(_attribute(attributes, "observation_space"))
    action_space = space_of(_attribute(attributes, "action_space"))
    if is_integer_box(action_space):
        raise unsupported("a Box of whole numbers as its action")
    if any(_is_image(leaf) for _, leaf in leaves(observation_space, "obs")):
        raise unsupported("images")

    no_mask = MaskSource("absent")
    if not is_masked:
        return PolicySpec(observation_space, action_space, no_mask)
    if isinstance(observation_space, spaces.Dict):
        for name in STANDARD_NAMES:
            if name in observation_space.spaces:
                # The network reads this key too, so it is laid out as a feature first.
                spec = PolicySpec(observation_space, action_space, no_mask, inferred=["mask"])
                return spec.with_mask_source(MaskSource("obs", (name,)))
    in_info = MaskSource("info", ("action_mask",))
    return PolicySpec(observation_space, action_space, in_info, inferred=["mask"])


def _is_image(leaf: Any) -> bool:
    """Tell whether Stable-Baselines3 would take this space for an image, and rescale it."""
    return leaf.dtype == np.uint8 and len(leaf.shape) == 3 and bool(np.all(leaf.high == 255))


def _imported_mlp(
    spec: PolicySpec, weights: CheckpointWeights, activation: Any, is_masked: bool
) -> ImportedMLP:
    shared = weights.take_layers("mlp_extractor.shared_net", activation)
    actor = shared + weights.take_layers("mlp_extractor.policy_net", activation)
    actor += weights.take_layers("action_net")
    critic = shared + weights.take_layers("mlp_extractor.value_net", activation)
    critic += weights.take_layers("value_net")
    if not is_masked and isinstance(spec.actions.space, spaces.MultiBinary):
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


def _read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > safe_pickle.MOST_BYTES:
        raise safe_pickle.too_large()
    return archive.read(name)


def _read_tensors(content: bytes) -> dict[str, np.ndarray]:
    """Read what `torch.save` wrote: a zip with a pickle that refers to a file for each storage."""
    with zipfile.ZipFile(BytesIO(content)) as archive:
        folder, _, _ = archive.namelist()[0].partition("/")
        state_dict = _read_entry(archive, f"{folder}/data.pkl")
        unpickler = safe_pickle.SafeUnpickler(state_dict, allow_any_name=True)
        unpickler.persistent_load = lambda pid: pid  # type: ignore[method-assign]
        tensors = {}
        for name, tensor in unpickler.load().items():
            if name_of(tensor) != "torch._utils._rebuild_tensor_v2":
                raise unsupported(f"{name_of(tensor)} among its weights")
            storage_id, offset, shape, strides = tensor.args[:4]
            _, storage_class, storage_key, *_ = storage_id
            if name_of(storage_class) != "torch.FloatStorage":
                raise unsupported(f"weights in a {name_of(storage_class)} ({name})")
            tensors[name] = np.ndarray(
                shape,
                dtype=_FLOAT32,
                buffer=_read_entry(archive, f"{folder}/data/{storage_key}"),
                offset=_FLOAT32.itemsize * offset,
                strides=[_FLOAT32.itemsize * stride for stride in strides],
            )
        return tensors
