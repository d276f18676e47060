"""Fills the user's module with another tool's parameters, which are matched by name."""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate, product

import numpy as np
import torch
from torch import Tensor, nn

from maskrl.errors import CheckpointError
from maskrl.policy.checkpoint import StateDict

_MOST_LISTED = 40
"""How many parameters an error lists for each kind of mismatch."""
_DEEPEST_PREFIX = 8
"""How many levels of a name may be a wrapper's."""
_RLLIB_CONSTANT = "log_std_clip_param_const"
"""A setting that some versions of RLlib's heads save among their weights."""
_CRITIC_NAME = re.compile(r"(^|[._])(value|vf|critic)([._\d]|$)")
"""What the names of a critic's parameters hold, in both tools and in most users' models."""


class ParameterMatch:
    """The pairing of a module's parameters and buffers with a checkpoint's arrays.

    Either side's names may all begin with a prefix that the other lacks, as a wrapper adds one.

    Attributes:
        unused: The checkpoint's arrays that have no place in the module. Copies of arrays that
            have one are left out, since a layer that is shared is saved under each of its names.
    """

    def __init__(self, module: nn.Module, saved: StateDict) -> None:
        self._module = module
        self._saved = {
            name: np.asarray(x) for name, x in saved.items() if not name.endswith(_RLLIB_CONSTANT)
        }
        self._tensors: dict[str, Tensor] = module.state_dict(keep_vars=True)
        self._prefix, saved_prefix = _best_prefixes(self._tensors, self._saved)
        renamed = {self._prefix + name.removeprefix(saved_prefix): name for name in self._saved}
        self._sources = {name: renamed[name] for name in self._tensors if name in renamed}
        """For each of the module's names that has one, the checkpoint's."""

        used = set(self._sources.values())
        self.unused = {
            name: array
            for name, array in self._saved.items()
            if name not in used and not any(self._is_copy(name, other) for other in used)
        }

    def fill(self, also_used: Collection[str] = ()) -> None:
        """Copy the arrays into the module, or raise an error that names all that do not fit.

        A critic's arrays may be left over here. `check_all_used` refuses those too.
        """
        extra = [name for name in self.unused if name not in also_used]
        misfits = self._missing() + self._misshapen() + self._untied()
        if misfits or not all(map(_CRITIC_NAME.search, extra)):
            raise _mismatch(misfits + self._extra(extra))

        arrays = {name: self._saved[source] for name, source in self._sources.items()}
        for name, array in arrays.items():
            # A buffer may well hold -inf, as the mask of an attention layer does.
            if isinstance(self._tensors[name], nn.Parameter) and not np.isfinite(array).all():
                raise CheckpointError(
                    f"its weights hold NaN or Inf ({self._sources[name]}). Use an earlier "
                    "checkpoint."
                )
        tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        self._module.load_state_dict(tensors, strict=False)

    def check_all_used(self, also_used: Collection[str] = ()) -> None:
        extra = [name for name in self.unused if name not in also_used]
        if extra:
            raise _mismatch(self._extra(extra))

    def _is_copy(self, name: str, other: str) -> bool:
        """Return whether two arrays are equal, and have names that end alike."""
        has_same_ending = name.rpartition(".")[2] == other.rpartition(".")[2]
        return has_same_ending and np.array_equal(self._saved[name], self._saved[other])

    def _extra(self, names: Iterable[str]) -> list[str]:
        lines = [f"{name}: {self._saved[name].shape}" for name in names]
        return _section("In the checkpoint, and not in the network:", lines)

    def _missing(self) -> list[str]:
        filled = {id(self._tensors[name]) for name in self._sources}
        lines = []
        for name, tensor in self._tensors.items():
            is_wrappers = not (isinstance(tensor, nn.Parameter) or name.startswith(self._prefix))
            if not (id(tensor) in filled or is_wrappers or name.endswith(_RLLIB_CONSTANT)):
                lines.append(f"{name}: {_shape_of(tensor)}")
        return _section("In the network, and not in the checkpoint:", lines)

    def _misshapen(self) -> list[str]:
        lines = []
        for name, source in self._sources.items():
            shape = _shape_of(self._tensors[name])
            saved_shape = self._saved[source].shape
            if shape not in (None, saved_shape):
                lines.append(f"{source}: {saved_shape} in the checkpoint, {shape} in the network")
        return _section("Of another shape:", lines)

    def _untied(self) -> list[str]:
        first_sources: dict[int, str] = {}
        lines = []
        for name, source in self._sources.items():
            first = first_sources.setdefault(id(self._tensors[name]), source)
            if first != source and not np.array_equal(self._saved[first], self._saved[source]):
                lines.append(f"{first} and {source}")
        return _section("One parameter in the network, and two in the checkpoint:", lines)


def _best_prefixes(names: Collection[str], saved_names: Collection[str]) -> tuple[str, str]:
    """Return the module's prefix and the checkpoint's, without which the most names are equal."""
    prefixes = sorted({"", *(prefix for name in names for prefix in _prefixes_of(name))}, key=len)
    saved_prefixes = [
        prefix
        for prefix in _prefixes_of(next(iter(saved_names), ""))
        if all(name.startswith(prefix) for name in saved_names)
    ]

    def count_matches(pair: tuple[str, str]) -> int:
        prefix, saved_prefix = pair
        return sum(prefix + name.removeprefix(saved_prefix) in names for name in saved_names)

    return max(product(prefixes, saved_prefixes), key=count_matches)


def _prefixes_of(name: str) -> list[str]:
    """Return "", "a." and "a.b." for "a.b.c"."""
    levels = name.split(".")[:-1][:_DEEPEST_PREFIX]
    return list(accumulate((f"{level}." for level in levels), initial=""))


def _shape_of(tensor: Tensor) -> tuple[int, ...] | None:
    """Return the shape, or None for a lazy layer's weight, which takes any."""
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _section(title: str, lines: list[str]) -> list[str]:
    if len(lines) > _MOST_LISTED:
        lines = [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more"]
    return [title, *(f"  {line}" for line in lines)] if lines else []


def _mismatch(lines: list[str]) -> CheckpointError:
    advice = (
        "its parameters do not fit network=. Build the module with the sizes and the attribute "
        "names that it was trained with."
    )
    return CheckpointError("\n".join([advice, *lines]))
