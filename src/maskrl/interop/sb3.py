"""The zip of sb3-contrib's MaskablePPO, and of Stable-Baselines3's PPO and A2C."""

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
from maskrl.interop.mlp_import import Dense, Perceptron, Weights, is_whole_box
from maskrl.interop.pickle_access import loads, name_of, reading, space_of, unfaithful
from maskrl.policy.policy import Policy
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.spaces import leaves
from maskrl.spec.spec import PolicySpec

_MASKED = {
    f"sb3_contrib.common.maskable.policies.Maskable{x}ActorCriticPolicy" for x in ("", "MultiInput")
}
_PLAIN = {f"stable_baselines3.common.policies.{x}ActorCriticPolicy" for x in ("", "MultiInput")}
_EXTRACTORS = {
    f"stable_baselines3.common.torch_layers.{x}Extractor" for x in ("Flatten", "Combined")
}


def read_sb3(path: Path) -> tuple[Policy, dict[str, Any]]:
    """Also returns what it says about its run."""
    with reading(path, "a zip from Stable-Baselines3's save"), zipfile.ZipFile(path) as archive:
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise CheckpointError(
                f"it holds {', '.join(archive.namelist()[:8])}, where a zip from "
                "Stable-Baselines3's save has data and policy.pth. It is cut short, or another "
                "kind of zip."
            )
        data = json.loads(_member(archive, "data"))
        kind, keywords = name_of(_value(data, "policy_class")), _value(data, "policy_kwargs") or {}
        if kind not in _MASKED | _PLAIN:
            raise unfaithful(f"the policy class {kind}")
        _check_plain(data, keywords)
        spec = _spec(data, is_masked=kind in _MASKED)
        weights = Weights(_tensors(_member(archive, "policy.pth")))
        activation = keywords.get("activation_fn", "tanh")
        shared = weights.layers("mlp_extractor.shared_net", activation)
        actor, critic = (
            shared + weights.layers(f"mlp_extractor.{trunk}", activation) + weights.layers(head)
            for trunk, head in [("policy_net", "action_net"), ("value_net", "value_net")]
        )
        if kind in _PLAIN and isinstance(spec.actions.space, spaces.MultiBinary):
            actor[-1] = _as_pairs(actor[-1])
        inputs = [keys for keys, _ in leaves(spec.observation_space, "obs")]
        perceptron = Perceptron(
            spec, inputs, [()], actor, critic, weights.left.pop("log_std", None)
        )
        weights.check_all_used()
        tool = "sb3-contrib" if kind in _MASKED else "Stable-Baselines3"
        return perceptron.policy(), {"format": tool, "steps": data.get("num_timesteps")}


def _spec(data: dict[str, Any], is_masked: bool) -> PolicySpec:
    """The zip does not tell where the environment has its mask, so there it is looked for anew."""
    observations, actions = (
        space_of(_value(data, f"{x}_space")) for x in ("observation", "action")
    )
    if is_whole_box(actions):
        raise unfaithful("a Box of whole numbers as its action")
    for _, leaf in leaves(observations, "obs"):
        if leaf.dtype == np.uint8 and len(leaf.shape) == 3 and np.all(leaf.high == 255):
            raise unfaithful("images")
    if not is_masked:
        return PolicySpec(observations, actions, MaskSource("absent"))
    for name in STANDARD_NAMES if isinstance(observations, spaces.Dict) else ():
        if name in observations.spaces:  # type: ignore[attr-defined]
            spec = PolicySpec(observations, actions, MaskSource("absent"), inferred=["mask"])
            return spec.with_mask_source(MaskSource("obs", (name,)))
    return PolicySpec(
        observations, actions, MaskSource("info", ("action_mask",)), inferred=["mask"]
    )


def _as_pairs(head: Dense) -> Dense:
    """A bit's one logit becomes two: 0 for off, and itself for on."""
    weight, bias = (np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in head[:2])
    return Dense(weight, bias)


def _check_plain(data: dict[str, Any], keywords: dict[str, Any]) -> None:
    extractor = keywords.get("features_extractor_class")
    if extractor is not None and name_of(extractor) not in _EXTRACTORS:
        raise unfaithful(f"the features extractor {name_of(extractor)}")
    if data.get("use_sde"):
        raise unfaithful("state-dependent exploration (use_sde)")
    if data.get("_last_original_obs") is not None:
        raise unfaithful("VecNormalize, of which the zip holds neither statistics nor settings")


def _value(data: dict[str, Any], name: str) -> Any:
    value = data.get(name)
    if isinstance(value, dict) and ":serialized:" in value:
        return loads(base64.b64decode(value[":serialized:"]))
    return value


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if archive.getinfo(name).file_size > safe_pickle.MOST_BYTES:
        raise safe_pickle.too_large()
    return archive.read(name)


def _tensors(content: bytes) -> dict[str, np.ndarray]:
    """What `torch.save` wrote: a zip with a pickle that refers to a file for each storage."""
    with zipfile.ZipFile(BytesIO(content)) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        unpickler = safe_pickle.Unpickler(_member(archive, f"{folder}/data.pkl"), any_name=True)
        unpickler.persistent_load = lambda pid: pid  # type: ignore[method-assign]
        tensors = {}
        for name, call in unpickler.load().items():
            if name_of(call) != "torch._utils._rebuild_tensor_v2":
                raise unfaithful(f"{name_of(call)} among its weights")
            (_, kind, key, *_), offset, shape, strides = call.args[:4]
            if name_of(kind) != "torch.FloatStorage":
                raise unfaithful(f"weights in a {name_of(kind)} ({name})")
            storage = _member(archive, f"{folder}/data/{key}")
            tensors[name] = np.ndarray(shape, "<f4", storage, 4 * offset, [4 * x for x in strides])
        return tensors
