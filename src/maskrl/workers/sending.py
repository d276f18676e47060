"""Pickling a worker's first message, so that a trainer on a GPU needs none in its workers."""

import copy
import pickle
import sys
from collections.abc import Mapping
from io import BytesIO, TextIOWrapper
from typing import Any

import cloudpickle
from torch import Tensor, nn

from maskrl.policy.policy import Policy


def dumps_for_worker(message: Any, *arguments: Any) -> bytes:
    """Pickle the message with each `Policy` in it on the CPU, and likewise the user's modules.

    `arguments` are the values of `encoder=` and `network=`.
    Other tensors stay where they are, since an environment may use a GPU of its own accord.
    """
    modules: list[Any] = []
    for argument in arguments:
        modules += argument.values() if isinstance(argument, Mapping) else [argument]
    file = BytesIO()
    _MessagePickler(file, modules).dump(message)
    return file.getvalue()


def send_renamed_modules_by_value() -> None:
    """A worker cannot import a "file.py:Name" that had to be loaded under another name."""
    for name, module in list(sys.modules.items()):
        if name.endswith("_") and getattr(module, "__dict__", {}).get("__maskrl_renamed__"):
            cloudpickle.register_pickle_by_value(module)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler of the user's code, which refuses a file that is open for writing.

    cloudpickle would turn one of mode "w+" into a copy in memory, where all writes are lost.
    """

    def reducer_override(self, value: Any) -> Any:
        is_console = value is sys.stdout or value is sys.stderr
        if type(value) is TextIOWrapper and not is_console and value.writable():
            raise pickle.PicklingError(f"the file {value.name!r} is open for writing")
        return super().reducer_override(value)


class _MessagePickler(CodePickler):
    """A pickler that moves policies, and these modules or factories, to the CPU."""

    def __init__(self, file: BytesIO, modules: list[Any]) -> None:
        super().__init__(file)
        self._module_ids = set(map(id, modules))

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._module_ids:
            file = BytesIO()
            _CPUPickler(file).dump(value)
            return pickle.loads, (file.getvalue(),)
        if isinstance(value, Policy) and value._model.device.type != "cpu":
            moved = copy.copy(value)
            moved._model = value._model.copy_to("cpu", value._model.fast)
            return moved.__reduce_ex__(self.proto)
        return super().reducer_override(value)


class _CPUPickler(CodePickler):
    """A pickler that moves every tensor to the CPU, those that a factory refers to included."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu:
            return super().reducer_override(value)
        if nn.parameter.is_lazy(value):  # It has no values yet, and is rebuilt on the CPU.
            return NotImplemented
        moved = value.detach().cpu()
        if isinstance(value, nn.Parameter):
            moved = nn.Parameter(moved, value.requires_grad)
        return moved.__reduce_ex__(self.proto)
