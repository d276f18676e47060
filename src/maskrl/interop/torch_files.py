"""Reads the tensors in a file of `torch.save`, in either of its formats, and runs no pickle."""

import zipfile
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from maskrl.interop.archives import open_zip, read_file
from maskrl.interop.pickle_access import name_of, unsupported
from maskrl.policy.size_limits import check_size, numbers_in
from maskrl.safe_pickle import SafeUnpickler, plain_value

_STORAGE_TYPES = {
    "torch.FloatStorage": "<f4",
    "torch.DoubleStorage": "<f8",
    "torch.HalfStorage": "<f2",
    "torch.LongStorage": "<i8",
    "torch.IntStorage": "<i4",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "?",
}
_MOST_NAMES_PER_WEIGHT = 3
"""A shared extractor is saved as itself, as the actor's and as the critic's."""
_HEADER_PICKLES = 3
"""Before PyTorch 1.6 a file starts with a magic number, a version and the machine's details."""


class _TensorView(NamedTuple):
    """Where a tensor's numbers are in a storage. The offset and the strides count numbers."""

    storage: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_tensors(content: bytes) -> dict[str, np.ndarray]:
    """Return the arrays of a saved `state_dict`, by name."""
    tensors = _read_zip(content) if content.startswith(b"PK") else _read_stream(content)
    # Tensors are views, and may repeat a few stored numbers without end.
    check_size("tensors", numbers_in(tensors) // _MOST_NAMES_PER_WEIGHT, len(content) // 4)
    return tensors


def _read_zip(content: bytes) -> dict[str, np.ndarray]:
    """Read the present format: a zip with a pickle, and a file for each storage."""
    with open_zip(content) as archive:
        folder, _, _ = archive.namelist()[0].partition("/")
        read_entry = cache(lambda name: read_file(zipfile.Path(archive, f"{folder}/{name}")))
        state_dict = _next_pickle(_unpickler(read_entry("data.pkl")))
        if all(name_of(x).startswith("numpy.") for x in state_dict.values()):
            return dict(plain_value(state_dict))  # RLlib converted its tensors before saving.
        return _arrays(_views(state_dict), lambda storage: read_entry(f"data/{storage}"))


def _read_stream(content: bytes) -> dict[str, np.ndarray]:
    """Read the format before PyTorch 1.6: pickles, and then each storage after its length."""
    unpickler = _unpickler(content)
    for _ in range(_HEADER_PICKLES):
        _next_pickle(unpickler)
    views = _views(_next_pickle(unpickler))
    item_sizes = {view.storage: view.dtype.itemsize for view in views.values()}
    storages = {}
    for storage in map(name_of, _next_pickle(unpickler)):
        length = int.from_bytes(unpickler.read(8), "little")
        storages[storage] = unpickler.read(length * item_sizes[storage])
    return _arrays(views, storages.__getitem__)


def _unpickler(content: bytes) -> SafeUnpickler:
    unpickler = SafeUnpickler(content, allow_any_name=True)
    unpickler.persistent_load = lambda pid: pid  # type: ignore[method-assign]
    return unpickler


def _next_pickle(unpickler: SafeUnpickler) -> Any:
    try:
        return unpickler.load()
    except Exception as error:
        raise ValueError(f"the pickle of its weights is malformed: {error!r}") from None


def _views(state_dict: dict[str, Any]) -> dict[str, _TensorView]:
    views = {}
    for name, tensor in state_dict.items():
        if name_of(tensor) != "torch._utils._rebuild_tensor_v2":
            raise unsupported(f"{name_of(tensor)} among its weights")
        storage_id, offset, shape, strides = tensor.args[:4]
        _, storage_class, storage, *_ = storage_id
        if name_of(storage_class) not in _STORAGE_TYPES:
            raise unsupported(f"weights in a {name_of(storage_class)} ({name})")
        dtype = np.dtype(_STORAGE_TYPES[name_of(storage_class)])
        views[name] = _TensorView(name_of(storage), dtype, int(offset), shape, strides)
    return views


def _arrays(
    views: dict[str, _TensorView], read_storage: Callable[[str], bytes]
) -> dict[str, np.ndarray]:
    return {
        name: np.ndarray(
            view.shape,
            dtype=view.dtype,
            buffer=read_storage(view.storage),
            offset=view.dtype.itemsize * view.offset,
            strides=[view.dtype.itemsize * int(stride) for stride in view.strides],
        )
        for name, view in views.items()
    }
