"""Keeping a replica's model equal to the trainer's, in all that a broadcast of weights leaves out.

That is the architecture, frozen parameters and buffers, and the user's own code with its state.
"""

import hashlib
from collections.abc import Iterator
from io import BytesIO
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskrl.errors import SettingsError
from maskrl.policy.model import Model
from maskrl.policy.pickling import pack_model, unpack_model
from maskrl.workers.sending import CodePickler, send_renamed_modules_by_value

_MOST_HASHED = 2**16
"""A larger tensor of the user's is known to have changed only by PyTorch's count of its writes."""


class ModelChanges(NamedTuple):
    """What a replica lacks of one of the trainer's models, apart from the trainable weights."""

    number: int
    """Which model it is. A run may have several: one for each policy, critic or Q-network."""
    packed: dict[str, Any] | None
    """The whole model, if it is new or the user's module has changed."""
    fixed_tensors: dict[str, Tensor]
    """Those that have been written to."""
    weight_count: int

    def apply(self, models: dict[int, Model], device: torch.device) -> Model:
        """Bring a replica's copy of the model up to date, and return it."""
        if self.packed is not None:
            models[self.number] = unpack_model(self.packed | {"device": str(device)})
        model = models[self.number]
        if len(model.network.weights) != self.weight_count:
            raise SettingsError(
                "A layer was frozen or unfrozen during the run, which the other learners cannot "
                "follow. Set requires_grad before the module is passed to the trainer."
            )
        if self.fixed_tensors:
            own = dict(_fixed_tensors(model))
            for name, tensor in self.fixed_tensors.items():
                own[name].copy_(tensor)
        return model


class ModelSync:
    """The trainer's record of what the replicas have of one model."""

    def __init__(self, number: int, model: Model) -> None:
        self._number = number
        self._model = model
        self._fingerprint: bytes | None = None
        self._is_checked = False
        self._versions: dict[str, tuple[int, int]] = {}
        """The address and the count of writes of each fixed tensor."""

    def begin_update(self) -> None:
        """The user's code runs between two updates, and may change their module."""
        self._is_checked = False

    def changes(self) -> ModelChanges:
        """Return what the replicas lack, and count it as sent."""
        model = self._model
        packed = None
        if not self._is_checked:
            self._is_checked = True
            send_renamed_modules_by_value()
            fingerprint = _fingerprint(model)
            if fingerprint != self._fingerprint:
                self._fingerprint = fingerprint
                self._versions = {}
                packed = _pack_for_learner(model)

        written = {}
        for name, tensor in _fixed_tensors(model):
            version = tensor.data_ptr(), tensor._version
            if self._versions.get(name, version) != version:
                written[name] = tensor.detach().cpu()
            self._versions[name] = version
        return ModelChanges(self._number, packed, written, len(model.network.weights))


def dumps_for_learner(value: Any, pickler_class: Any = CodePickler) -> bytes:
    """Pickle what may hold the user's code, with a clear error if that fails."""
    file = BytesIO()
    try:
        pickler_class(file).dump(value)
    except Exception as error:
        raise SettingsError(
            f"The encoder, network or rule cannot be sent to the other learners: {error}. Keep "
            "locks, files and connections out of them."
        ) from error
    return file.getvalue()


def check_can_be_sent(model: Model) -> None:
    """Refuse a model whose encoder, network or rule cannot be pickled."""
    send_renamed_modules_by_value()
    dumps_for_learner(_pack_for_learner(model))


def _pack_for_learner(model: Model) -> dict[str, Any]:
    return pack_model(model) | {"mask_function": None}  # Masks come with the rows.


def _fixed_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers that are not among the network's flat `weights`."""
    network = model.network
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        if not tensor.requires_grad:
            yield name, tensor


def _fingerprint(model: Model) -> bytes:
    """Hash the user's modules, with their attributes and any globals that would go with them."""
    modules = model.network.user_modules()
    return hashlib.sha256(dumps_for_learner(modules, _PicklerWithoutWeights)).digest()


class _PicklerWithoutWeights(CodePickler):
    """A pickler for hashing, which leaves out the values of trainable and of large tensors."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return super().reducer_override(value)
        is_hashed = not value.requires_grad and value.numel() <= _MOST_HASHED
        return list, ([value.requires_grad, value.tolist() if is_hashed else None],)
