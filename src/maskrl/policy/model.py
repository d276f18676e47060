"""A policy's working parts, from rows of features and flags to actions."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from maskrl.engine.fused_actor import FusedActor
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.normalizer import CandidateNormalizer, Normalizer
from maskrl.engine.numba_engine import NumbaEngine
from maskrl.engine.numba_trunk import runs_by_hand
from maskrl.engine.torch_engine import Engine, RNNStates, TorchEngine
from maskrl.errors import CheckpointError, NonFiniteNetworkError, SettingsError, nowhere
from maskrl.kernels.jit import IS_COMPILING
from maskrl.networks.actor_critic import ActorCritic, Architecture
from maskrl.networks.encoders import EncoderArgument, UserEncoder
from maskrl.networks.heads import AutoregressiveHead
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import PolicySpec

Arrays = dict[str, np.ndarray]
Snapshot = tuple[np.ndarray, Arrays]


class Model:
    """What `Policy`, collectors and learners share. Users see only `Policy`."""

    def __init__(
        self,
        spec: PolicySpec,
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
        self.fast = fast and IS_COMPILING and self.device.type == "cpu"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            self.network = ActorCritic(spec, architecture, encoder)
            if seed is not None:
                self.network.initialise(log_std)
        self.network.to(self.device)
        # A custom encoder may use whole numbers as indices, so they reach it unchanged.
        kinds = ("real", "count") if encoder is None else ("real",)
        tracked = kinds if architecture.normalize_obs else ()
        self.normalizer = Normalizer(spec.features, tracked)
        if spec.candidates is not None:
            self.normalizer = CandidateNormalizer(spec.features, tracked, spec.candidates.features)
        self.value_scale = 1.0
        """The critic's outputs times this are in the environment's units of reward."""
        self._connect()

    def walks(self, spec: PolicySpec) -> bool:
        """Whether parts have to be picked one at a time."""
        return self._has_decoder or bool(spec.constraints)

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """What sampling consumes. Every engine turns the same noise into the same actions."""
        actions = self.spec.actions
        uniforms = rng.random((rows, actions.discrete_count), np.float32)
        if not actions.continuous_count:
            return uniforms
        return np.hstack(
            [uniforms, rng.standard_normal((rows, actions.continuous_count), np.float32)]
        )

    def values(self, inputs: np.ndarray, rnn_states: RNNStates) -> np.ndarray:
        """The critic's outputs, a few rows at a time so that memory does not grow with them."""
        values = np.empty(len(inputs), np.float32)
        for rows in (slice(start, start + 512) for start in range(0, len(inputs), 512)):
            values[rows] = self.engine.values(
                inputs[rows], None if rnn_states is None else rnn_states[rows]
            )
        return values

    def snapshot(self) -> Snapshot:
        """All that learning changes about acting."""
        return self.network.weights.cpu().numpy().copy(), self.normalizer.state()

    def restore(self, snapshot: Snapshot) -> None:
        self.network.weights.copy_(torch.from_numpy(snapshot[0]))
        self.normalizer.load(snapshot[1])

    def on(self, device: str | torch.device, fast: bool) -> "Model":
        """A copy."""
        other = copy.deepcopy(self)
        other.device = _usable(device)
        other.fast = fast and IS_COMPILING and other.device.type == "cpu"
        other.network.to(other.device)
        other._connect()
        return other

    def warm_up(self) -> None:
        """Compile or load the kernels that acting needs."""
        features, flat_mask = self.spec.allocate(1)
        features[:] = 0
        features[:, : self.spec.features.width] = self.spec.features.least.clip(
            0, self.spec.features.most
        )
        inputs, legal = self.normalizer.apply(features), LegalSets(self.spec.actions, 1)
        if self.one_step is not None:
            self.one_step.choose(features, flat_mask, LegalSets(self.spec.actions, 1), None)
        legal.admit(flat_mask, lambda row: None, nowhere)
        if isinstance(self.engine, NumbaEngine):
            with suppress(NonFiniteNetworkError):  # An encoder need not make sense of zeros.
                self.engine.choose(inputs, legal, self.noise(np.random.default_rng(0), 1))

    def describe(self) -> dict[str, Any]:
        """With `arrays`, all that is needed to build this model again, except its encoder."""
        encoder = self.network.actor.encoder
        name = type(encoder.module).__name__ if isinstance(encoder, UserEncoder) else None
        return {
            "spec": self.spec.to_json(),
            "network": asdict(self.architecture),
            "encoder": name,
            **_meaning(self.spec),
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
        rule: RuleArgument = None,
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
        architecture = Architecture.from_json(description["network"])
        spec = PolicySpec.from_json(description["spec"], rule)
        for name, meaning in _meaning(spec).items():
            if description[name] != meaning and (name != "order" or architecture.autoregressive):
                raise CheckpointError(
                    f"This policy was trained with the {name} {description[name]}, but its rules "
                    f"now give {meaning}. Pass only rules that it was trained with or that narrow."
                )
        model = cls(spec, architecture, encoder, device=device, fast=fast)
        model.load(arrays)
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Views do not survive copying or pickling, so the engine is made anew."""
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("engine", "reference", "one_step")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect()

    def _connect(self) -> None:
        self.network.flatten()
        network = self.network
        self._has_decoder = isinstance(network.head, AutoregressiveHead)
        self.reference = TorchEngine(network)
        self.engine: Engine = self.reference
        self.one_step: FusedActor | None = None
        has_kernels = not (
            self._has_decoder
            or network.rnn_state_size
            or network.spread
            or self.spec.structure.rules
        )
        self.is_plain = has_kernels and runs_by_hand(network.actor)
        """Small tanh or relu layers under independent parts, on whichever engine."""
        if self.fast and has_kernels:
            self.engine = NumbaEngine(network, self.spec.actions)
            if self.is_plain:
                self.one_step = FusedActor(network, self.normalizer, self.spec.actions)


def _meaning(spec: PolicySpec) -> dict[str, Any]:
    """What the weights were trained to mean, beyond their shapes."""
    continuous = ["squashed" if x else "gaussian" for x in spec.actions.squashed]
    return {"numbers": continuous, "order": spec.order}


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
