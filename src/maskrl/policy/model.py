"""`Model`: a policy's working parts, from rows of features and masks to actions."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from maskrl.engine.base import Engine
from maskrl.engine.fixed_normalizer import FixedNormalizer
from maskrl.engine.normalizer import CandidateNormalizer, Normalizer
from maskrl.engine.obs_batch import ObsBatch
from maskrl.engine.select import select_engine
from maskrl.engine.set_normalizer import SetNormalizer
from maskrl.errors import CheckpointError, SettingsError, nowhere
from maskrl.kernels.jit import IS_COMPILING
from maskrl.networks.actor_critic import ActorCritic
from maskrl.networks.architecture import Architecture
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.user_module import ModuleArgument
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import PolicySpec

MODULE_KEYS = {"encoder": "encoder", "network": "user_network"}
"""The arguments that take a module, and where a description has the name of its class."""


class Weights(NamedTuple):
    """All that learning changes about acting, in the form that is cheapest to send to a worker."""

    flat: np.ndarray
    normalizer: StateDict
    epsilon: float = 0.0


class Model:
    """A policy's spec, network, observation statistics and engine.

    Collectors and learners work with this. Users see only the `Policy` around it.
    """

    engine: Engine
    epsilon = 0.0
    """How often it acts at random while it collects for Q-learning. It is not saved."""
    gamma: float | None = None
    """The discount that it was last trained with, where that is known. Only a search reads it."""

    @with_torch_defaults
    def __init__(
        self,
        spec: PolicySpec,
        architecture: Architecture,
        module: ModuleArgument = None,
        *,
        device: str | torch.device = "cpu",
        fast: bool = True,
        seed: int | None = None,
        log_std: float = 0.0,
    ) -> None:
        """`module` is the user's encoder or network. Without a seed, the weights are left blank."""
        self.spec = spec
        """How the policy reads a decision. Only `set_spec` changes it."""
        self.architecture = architecture
        self.device = usable_device(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            self.network = ActorCritic(spec, architecture, module)
            if seed is not None:
                self.network.initialise(log_std)
        self.normalizer = _new_normalizer(spec, architecture, has_module=module is not None)
        self.value_scale = 1.0
        """The critic's outputs times this are in the environment's units of reward."""
        self._place(self.device, fast)

    @classmethod
    def from_checkpoint(
        cls,
        description: Mapping[str, Any],
        state: Mapping[str, np.ndarray],
        encoder: ModuleArgument,
        rule: RuleArgument = None,
        *,
        network: ModuleArgument = None,
        device: str | torch.device = "cpu",
        fast: bool = True,
    ) -> "Model":
        """Build a model again from its `describe` and `state_dict`, and the user's code."""
        _check_modules_given(description, encoder, network)
        architecture = Architecture.from_json(description["network"])
        spec = PolicySpec.from_json(description["spec"], rule)
        for name, meaning in _output_meanings(spec).items():
            matters = name != "order" or architecture.autoregressive
            if description[name] != meaning and matters:
                raise CheckpointError(
                    f"This policy was trained with the {name} {description[name]}, but its rules "
                    f"now give {meaning}. Pass only rules that it was trained with or that narrow."
                )
        model = cls(
            spec, architecture, network if encoder is None else encoder, device=device, fast=fast
        )
        model.load_state_dict(state)
        model.gamma = float(description["gamma"]) if "gamma" in description else None
        return model

    @property
    def module_argument(self) -> str | None:
        """What the user's module was passed as: "encoder" or "network". None without one."""
        user_module = self.network.user_module
        return None if user_module is None else user_module.argument

    def set_spec(self, spec: PolicySpec) -> None:
        """Read decisions by another spec from now on. It has to be one that these weights serve."""
        self.spec = spec

    def stop_pooling_candidates(self) -> None:
        """Let the greedy choice be the likeliest single option from now on."""
        self.architecture = replace(self.architecture, pools_candidates=False)
        self.network.extras = [0] * len(self.network.extras)
        self._place(self.device, self.fast)

    def with_spec(self, spec: PolicySpec) -> "Model":
        """Make a model that shares these weights and statistics, and reads by another spec."""
        other = object.__new__(Model)  # A copy would move the weights into new buffers.
        vars(other).update(vars(self), spec=spec)
        return other

    def copy_to(self, device: str | torch.device, fast: bool) -> "Model":
        """Make a copy on this device."""
        other = copy.deepcopy(self)
        other._place(usable_device(device), fast)
        return other

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """Draw a uniform for each discrete part, then a normal for each continuous one."""
        actions = self.spec.actions
        uniforms = rng.random((rows, actions.discrete_count), np.float32)
        if not actions.continuous_count:
            return uniforms
        normals = rng.standard_normal((rows, actions.continuous_count), np.float32)
        return np.hstack([uniforms, normals])

    def is_greedy(self, deterministic: bool | None) -> bool:
        """Return what the user has said, or else the policy's own way of acting."""
        return not self.architecture.is_sampled if deterministic is None else bool(deterministic)

    def warm_up(self) -> None:
        """Compile or load the kernels that acting needs."""
        layout = self.spec.features
        features, flat_mask = self.spec.allocate(1)
        features[:] = 0
        features[:, : layout.width] = layout.least.clip(0, layout.most)
        if self.spec.sets is not None:
            self.spec.sets.write_empty(features[0])
        obs = ObsBatch(self.spec, features, flat_mask, (), self.spec.repair_mask, nowhere)
        self.engine.warm_up(obs, self.noise(np.random.default_rng(0), 1))

    def get_weights(self) -> Weights:
        flat = self.network.weights.cpu().numpy().copy()
        return Weights(flat, self.normalizer.state_dict(), self.epsilon)

    def set_weights(self, weights: Weights) -> None:
        self.network.weights.copy_(torch.from_numpy(weights.flat))
        self.normalizer.load_state_dict(weights.normalizer)
        self.epsilon = weights.epsilon

    def get_parameters(self) -> StateDict:
        """Copy the trainable parameters by name, which unlike `Weights` may be stored."""
        views = self.network.by_name(self.network.weights)
        return {name: view.cpu().numpy().copy() for name, view in views.items()}

    @with_torch_defaults
    def set_parameters(self, parameters: Mapping[str, np.ndarray]) -> None:
        for name, view in self.network.by_name(self.network.weights).items():
            view.copy_(torch.tensor(parameters[name]))

    def get_statistics(self) -> StateDict:
        """Copy what the weights mean nothing without: the scales of observations and values."""
        statistics = add_prefix("normalizer", self.normalizer.state_dict())
        return statistics | {"value_scale": np.array(self.value_scale)}

    def set_statistics(self, statistics: Mapping[str, np.ndarray]) -> None:
        self.normalizer.load_state_dict(strip_prefix("normalizer", statistics))
        self.value_scale = statistics["value_scale"].item()

    def describe(self) -> dict[str, Any]:
        """Describe the model as JSON. With `state_dict`, only the user's code is then missing."""
        description: dict[str, Any] = {
            "spec": self.spec.to_json(),
            "network": self.architecture.to_json(self.spec),
            "encoder": None,
            **_output_meanings(self.spec),
        }
        if self.gamma is not None:
            description["gamma"] = self.gamma
        if (user_module := self.network.user_module) is not None:
            description[MODULE_KEYS[user_module.argument]] = type(user_module.module).__name__
        return description

    def state_dict(self) -> StateDict:
        """Copy the weights and statistics."""
        tensors = self.network.state_dict()
        weights = {name: tensor.cpu().numpy().copy() for name, tensor in tensors.items()}
        return self.get_statistics() | add_prefix("network", weights)

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Load all of `state`, or if it does not fit, nothing."""
        self._check_shapes(state)
        weights = strip_prefix("network", state)
        tensors = {name: torch.from_numpy(array.copy()) for name, array in weights.items()}
        self.network.load_state_dict(tensors)
        self.set_statistics(state)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the engine out, since its views of the weights do not survive copying."""
        return {name: value for name, value in vars(self).items() if name != "engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._place(self.device, self.fast)

    @with_torch_defaults
    def _place(self, device: torch.device, fast: bool) -> None:
        """Move the network to a device, and build its engine there."""
        self.device = device
        self.fast: bool = fast and IS_COMPILING and device.type == "cpu"
        """Whether kernels are used where there are any."""
        if self.network.log_std.is_inference():  # A copy made in that mode could never change.
            self.network = copy.deepcopy(self.network)
        self.network.to(device)
        self.network.flatten()
        self.engine = select_engine(
            self.network, self.normalizer, self.spec, self.architecture.decoder_size, self.fast
        )

    def _check_shapes(self, state: Mapping[str, np.ndarray]) -> None:
        current = self.state_dict()
        for name in sorted(current.keys() | state.keys()):
            saved = state[name].shape if name in state else "absent"
            wanted = current[name].shape if name in current else "absent"
            if saved == wanted:
                continue
            if self.module_argument:
                remedy = f"Pass the {self.module_argument} that the policy was trained with."
            else:
                remedy = "The checkpoint was edited or damaged; use a sound copy."
            raise CheckpointError(
                f"{name} is {saved} in the checkpoint and {wanted} in the network. {remedy}"
            )


def _check_modules_given(
    description: Mapping[str, Any], encoder: ModuleArgument, network: ModuleArgument
) -> None:
    """Refuse to rebuild a policy without the module that it had, or with one that it had not."""
    given = {"encoder": encoder, "network": network}
    for name, key in MODULE_KEYS.items():
        if description.get(key) is not None and given[name] is None:
            raise CheckpointError(
                f"This policy was trained with a custom {name} ({description[key]}), and a "
                f"checkpoint holds no code. Pass it as {name}=, or --{name} on the command line."
            )
    for name, key in MODULE_KEYS.items():
        if description.get(key) is None and given[name] is not None:
            raise CheckpointError(f"This policy has no custom {name}. Leave {name}= out.")


def _new_normalizer(spec: PolicySpec, architecture: Architecture, has_module: bool) -> Normalizer:
    if architecture.fixed_obs_filter:
        return FixedNormalizer(spec.features)
    kinds: tuple[str, ...] = ()
    if architecture.normalize_obs:
        # The user's module may use whole numbers as indices, so they reach it unchanged.
        kinds = ("real",) if has_module else ("real", "count")
    if spec.sets is not None:
        return SetNormalizer(spec.features, kinds, spec.sets)
    if spec.candidates is None:
        return Normalizer(spec.features, kinds)
    return CandidateNormalizer(spec.features, kinds, spec.candidates.features)


def _output_meanings(spec: PolicySpec) -> dict[str, Any]:
    """Say what the head's outputs were trained to mean, which their shapes do not tell."""
    kinds = ["squashed" if is_squashed else "gaussian" for is_squashed in spec.actions.squashed]
    return {"numbers": kinds, "order": spec.order}


def usable_device(device: str | torch.device) -> torch.device:
    """Return the device with its index, or raise if this PyTorch cannot use it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise SettingsError(
            f"device={device!r} cannot be used here: {str(error).splitlines()[0]}\n"
            'Use device="cpu", or install a PyTorch built for that device.'
        ) from None
