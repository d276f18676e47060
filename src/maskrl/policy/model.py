"""A policy's working parts, from rows of features and flags to actions."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from maskrl.errors import CheckpointError, SettingsError
from maskrl.policy.encoders import EncoderArgument, UserEncoder
from maskrl.policy.engine import Engine, ReferenceEngine
from maskrl.policy.fast_engine import FastEngine
from maskrl.policy.network import ACTIVATIONS, Architecture, Network
from maskrl.policy.normalizer import Normalizer
from maskrl.spec.spec import Spec

Arrays = dict[str, np.ndarray]


class Model:
    """What `Policy`, collectors and learners share. Users see only `Policy`."""

    def __init__(
        self,
        spec: Spec,
        architecture: Architecture,
        encoder: EncoderArgument = None,
        *,
        device: str | torch.device = "cpu",
        fast: bool = True,
        seed: int | None = None,
        log_std: float = 0.0,
    ) -> None:
        """Without a seed the weights are left blank, to be loaded."""
        self.spec, self.architecture = spec, architecture
        self.device = _usable(device)
        self._fast = fast and self.device.type == "cpu"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            self.network = Network(spec, architecture, encoder)
            if seed is not None:
                self.network.initialise(log_std)
        self.network.to(self.device)
        # A custom encoder may use whole numbers as indices, so they reach it unchanged.
        kinds = ("real", "count") if encoder is None else ("real",)
        self.normalizer = Normalizer(spec.features, kinds if architecture.normalize_obs else ())
        self.value_scale = 1.0
        """The critic's outputs times this are in the environment's units of reward."""
        self._connect()

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """What sampling consumes. Every engine turns the same noise into the same actions."""
        actions = self.spec.actions
        uniforms = rng.random((rows, actions.choice_count), np.float32)
        if not actions.number_count:
            return uniforms
        return np.hstack([uniforms, rng.standard_normal((rows, actions.number_count), np.float32)])

    def describe(self) -> dict[str, Any]:
        """With `arrays`, all that is needed to build this model again, except its encoder."""
        encoder = self.network.actor.encoder
        name = type(encoder.module).__name__ if isinstance(encoder, UserEncoder) else None
        return {
            "spec": self.spec.to_json(),
            "network": asdict(self.architecture),
            "encoder": name,
            "numbers": "gaussian",
        }

    def arrays(self) -> Arrays:
        """A copy of the weights and statistics."""
        arrays = {"value_scale": np.array(self.value_scale)}
        for name, tensor in self.network.state_dict().items():
            arrays[f"network.{name}"] = tensor.cpu().numpy().copy()
        return arrays | {f"normalizer.{k}": v.copy() for k, v in self.normalizer.state().items()}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `arrays`. Loads everything or nothing."""
        mine = self.arrays()
        for name in sorted(mine.keys() | arrays.keys()):
            saved, wanted = (x[name].shape if name in x else "absent" for x in (arrays, mine))
            if saved != wanted:
                remedy = (
                    "Pass the encoder that the policy was trained with."
                    if self.describe()["encoder"]
                    else "The checkpoint was edited or damaged; use a sound copy."
                )
                raise CheckpointError(
                    f"{name} is {saved} in the checkpoint and {wanted} in the network. {remedy}"
                )
        self.network.load_state_dict(
            {
                name: torch.from_numpy(value.copy())
                for name, value in under("network", arrays).items()
            }
        )
        self.normalizer.load(under("normalizer", arrays))
        self.value_scale = arrays["value_scale"].item()

    @classmethod
    def rebuild(
        cls,
        description: Mapping[str, Any],
        arrays: Mapping[str, np.ndarray],
        encoder: EncoderArgument,
        *,
        device: str | torch.device = "cpu",
        fast: bool = True,
    ) -> "Model":
        if description["encoder"] is not None and encoder is None:
            raise CheckpointError(
                f"This policy was trained with a custom encoder ({description['encoder']}), and a "
                "checkpoint holds no code. Pass it as encoder=, or --encoder on the command line."
            )
        if description["encoder"] is None and encoder is not None:
            raise CheckpointError("This policy has no custom encoder. Leave encoder= out.")
        network = description["network"]
        architecture = Architecture(**{**network, "hidden": tuple(network["hidden"])})
        if architecture.activation not in ACTIVATIONS or description["numbers"] != "gaussian":
            raise ValueError("it names an activation or distribution that this release lacks")
        spec = Spec.from_json(description["spec"])
        model = cls(spec, architecture, encoder, device=device, fast=fast)
        model.load(arrays)
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Views do not survive copying or pickling, so the engine is made anew."""
        return {name: value for name, value in vars(self).items() if name != "engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def _connect(self) -> None:
        self.network.flatten()
        kind = FastEngine if self._fast else ReferenceEngine
        self.engine: Engine = kind(self.network, self.spec.actions)


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """The arrays named "prefix.NAME", by NAME."""
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in arrays.items() if k.startswith(start)}


def _usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise SettingsError(
            f"device={device!r} cannot be used here: {str(error).splitlines()[0]}\n"
            'Use device="cpu", or install a PyTorch built for that device.'
        ) from None
