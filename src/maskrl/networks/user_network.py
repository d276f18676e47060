"""`network=`: a module of the user's that gives the logits, and perhaps the value."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.networks.user_module import ModuleArgument, UserModule, describe_output
from maskrl.spec.actions import ActionLeaf, ActionSpec
from maskrl.spec.spec import PolicySpec

_LOWEST_LOGIT = -1e9
"""What stands in for the -inf of a module that masks by itself. Its probability is exactly 0."""


class ParameterUse(NamedTuple):
    """The names of the trainable parameters that each of a module's outputs depends on."""

    logits: set[str]
    value: set[str]


class UserNetwork(UserModule):
    """The user's network. Each row of its output is the module's logits, and then any value.

    Attributes:
        logit_count: How many numbers the module gives for the action.
        gives_value: Whether it gives a value too.
    """

    argument = "network"

    logit_count = 0
    gives_value = False

    def __init__(self, network: ModuleArgument, spec: PolicySpec, raw_pixels: bool) -> None:
        self._actions = spec.actions
        self._is_action_inferred = "action" in spec.inferred
        self._reads_mask = spec.mask_as_input
        super().__init__(network, spec.features, spec.actions.space, raw_pixels)

    @property
    def gives_log_stds(self) -> bool:
        return self.logit_count > self._actions.width + self._actions.continuous_count

    @with_torch_defaults
    @torch.enable_grad()
    def parameter_use(self) -> ParameterUse:
        """Find out by autograd which parameters serve the logits, and which the value."""
        trainable = {name: x for name, x in self.named_parameters() if x.requires_grad}

        def used_by(output: Tensor | None) -> set[str]:
            if output is None or not output.requires_grad:
                return set()
            gradients = torch.autograd.grad(
                output.sum(), list(trainable.values()), retain_graph=True, allow_unused=True
            )
            return {name for name, x in zip(trainable, gradients, strict=True) if x is not None}

        if not trainable:
            return ParameterUse(set(), set())
        inputs = self.trial_inputs(3).to(next(iter(trainable.values())).device)
        logits, value = _split(self._call(inputs))
        return ParameterUse(used_by(logits), used_by(value))

    def _call_module(self, obs: Any, inputs: Tensor) -> Any:
        if self._reads_mask:
            return self.module(obs, inputs[:, self._features.mask_columns].clone())
        return self.module(obs)

    def _trial_advice(self) -> str:
        if self._reads_mask:
            return "Make its forward(obs, mask) take that, and the mask as flat float32."
        return (
            f"{super()._trial_advice()} If it reads the mask as a feature, write "
            "forward(obs, mask), and give a trainer mask_as_input=True."
        )

    def _as_rows(self, output: Any, rows: int) -> Tensor:
        logits, value = _split(output)
        self._check_logits(logits, rows)
        logits = logits.flatten(1)
        if not self.logit_count:
            self.logit_count = logits.shape[1]
            self.gives_value = value is not None
        if (logits.shape[1], value is not None) != (self.logit_count, self.gives_value):
            raise SettingsError("The network's outputs changed their form. Keep to one.")
        if value is None:
            return logits

        if not (_is_float32(value) and _has_one_for_each(value, rows)):
            raise SettingsError(
                f"The network returned the value {describe_output(value)} for a batch of {rows}. "
                "Return float32 of shape (batch,) or (batch, 1), or the logits alone."
            )
        return torch.cat([logits, value.reshape(rows, 1)], 1)

    def _check_logits(self, logits: Any, rows: int) -> None:
        shapes = _logit_shapes(self._actions)
        if _is_float32(logits) and logits.shape[1:] in shapes and logits.shape[0] == rows:
            return
        wanted = " or ".join(
            f"(batch, {', '.join(map(str, shape))}), with {meaning}"
            for shape, meaning in shapes.items()
        )
        doubt = " That space was inferred from the log: pass env= if it is wrong."
        raise SettingsError(
            f"The network returned {describe_output(logits)} for a batch of {rows}. Return logits "
            f"or (logits, value). For {self._actions.space}, logits are float32 of shape {wanted}."
            f"{doubt if self._is_action_inferred else ''} A module that gives features is an "
            "encoder=."
        )


class OutputColumns(nn.Module):
    """A last layer that learns nothing: some columns of a `UserNetwork`, scaled and shifted.

    The scale is 1 and the shift 0, but for another tool's units, a change in the unit of values,
    and options that a clone's log never allowed.
    """

    columns: Tensor
    _floor: Tensor

    def __init__(self, columns: Sequence[int], logit_count: int = 0) -> None:
        """The first `logit_count` outputs are logits, which may be -inf."""
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64))
        self.weight = nn.Parameter(torch.ones(len(columns)), requires_grad=False)
        self.bias = nn.Parameter(torch.zeros(len(columns)), requires_grad=False)
        floor = torch.full((len(columns),), -math.inf)
        floor[:logit_count] = _LOWEST_LOGIT
        self.register_buffer("_floor", floor, persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        picked = outputs.index_select(1, self.columns)
        return picked.clamp(min=self._floor) * self.weight + self.bias


def asks_for_mask(module: nn.Module) -> bool:
    """Return whether the module's forward has a parameter `mask` with no default."""
    if isinstance(module, torch.jit.ScriptModule):  # Its forward has no Python signature.
        arguments = module.forward.schema.arguments  # type: ignore[attr-defined]
        return any(x.name == "mask" and not x.has_default_value() for x in arguments)
    mask = inspect.signature(module.forward).parameters.get("mask")
    return mask is not None and mask.default is inspect.Parameter.empty


def output_layers(
    network: UserNetwork, actions: ActionSpec, leaves: Sequence[ActionLeaf]
) -> tuple[OutputColumns, OutputColumns | None]:
    """Return the layer that gives logits and then means, and the one for any log stds.

    `leaves` are the action's, in the order in which the module lays them out.
    """
    if network.logit_count < actions.width:  # One logit for each bit: that of 1, against 0 for 0.
        head = OutputColumns(np.arange(network.logit_count).repeat(2).tolist(), actions.width)
        head.weight[::2] = 0
        return head, None

    logits = np.zeros(actions.width, int)
    means = np.zeros(actions.continuous_count, int)
    log_stds = np.zeros(actions.continuous_count, int)
    blocks = []
    for leaf in leaves:
        if leaf.is_discrete:
            start, stop = actions.offsets[[leaf.parts.start, leaf.parts.stop]]
            blocks.append(logits[start:stop])
        else:
            blocks.append(means[leaf.parts])
            if network.gives_log_stds:
                blocks.append(log_stds[leaf.parts])
    first = 0
    for block in blocks:
        block[:] = np.arange(first, first + len(block))
        first += len(block)
    head = OutputColumns([*logits.tolist(), *means.tolist()], actions.width)
    return head, OutputColumns(log_stds.tolist()) if network.gives_log_stds else None


def _logit_shapes(actions: ActionSpec) -> dict[tuple[int, ...], str]:
    """Return each shape that one row's logits may have, with what it then holds."""
    width = actions.width
    numbers = actions.continuous_count
    if numbers:
        options = "a logit for each option and " if width else ""
        return {
            (width + numbers,): f"{options}a mean for each number",
            (width + 2 * numbers,): "log standard deviations after each Box's means",
        }
    shapes: dict[tuple[int, ...], str] = {(width,): "a logit for each option"}
    if actions.discrete_count > 1 and len(set(actions.sizes.tolist())) == 1:
        shapes[actions.discrete_count, int(actions.sizes[0])] = "a row for each part"
    if isinstance(actions.space, spaces.MultiBinary):
        shapes[(actions.discrete_count,)] = "a logit for each bit"
    return shapes


def _split(output: Any) -> tuple[Any, Any]:
    """Return a module's logits, and its value or None."""
    if isinstance(output, tuple | list) and len(output) == 2:
        return output[0], output[1]
    return output, None


def _has_one_for_each(value: Tensor, rows: int) -> bool:
    if not value.ndim:  # A bare squeeze() leaves a batch of one without any axis.
        return rows == 1
    return value.shape[:1] == (rows,) and value.shape[1:] in [(), (1,)]


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32
