"""A second device for machines without one: PyTorch's meta device, given values.

Like a GPU, it refuses to mix with CPU tensors or to become a NumPy array, and its RNNs move their
weights in `flatten_parameters`. Another process gets no values from a pickle of its tensors.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_MAY_MIX = {aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class _Values(TorchDispatchMode):
    """Runs each operation on the CPU memory that stands behind the meta tensors."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        reads_device = any(x.is_meta for x in tensors)
        target = keywords.get("device")
        on_device = reads_device if target is None else target.type == "meta"
        changes_layout = operation.is_view or torch.Tag.inplace_view in operation.tags
        if changes_layout or not (reads_device or on_device):
            return operation(*arguments, **keywords)
        reads_cpu = any(x.is_cpu and x.ndim for x in tensors)
        if reads_device and reads_cpu and operation.overloadpacket not in _MAY_MIX:
            raise RuntimeError(f"{operation} expected all tensors to be on the same device")

        real_arguments, real_keywords = tree_map_only(Tensor, _behind, (arguments, keywords))
        if target is not None:
            real_keywords["device"] = "cpu"
        result = operation(*real_arguments, **real_keywords)
        if operation._schema.is_mutable:
            return None if result is None else keywords.get("out", arguments[0])
        return tree_map_only(Tensor, _in_front, result) if on_device else result


def _behind(tensor):
    if not tensor.is_meta:
        return tensor
    storage = tensor.untyped_storage()
    if not hasattr(storage, "values"):
        storage.values = torch.UntypedStorage(storage.nbytes())
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage.values, *layout)


def _in_front(values):
    tensor = torch.empty_like(values, device="meta")
    _behind(tensor).copy_(values)
    return tensor


class _Lists(TorchFunctionMode):
    """Takes lists and arrays by way of the CPU, since PyTorch would drop their values."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is Tensor.new_tensor:
            like, data = arguments
            return torch.tensor(data, dtype=like.dtype).to(like.device)
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            tensor, index, *value = arguments
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(x).long() if isinstance(x, list) else x for x in parts)
            arguments = tensor, index, *value
        return function(*arguments, **(keywords or {}))


def move_weights(rnn):
    """Do as `flatten_parameters` does with cuDNN: make the weights views of one new buffer."""
    weights = list(rnn.parameters())
    with torch.no_grad():
        buffer = torch.cat([weight.flatten() for weight in weights])
        for weight, block in zip(weights, buffer.split([x.numel() for x in weights]), strict=True):
            Tensor.data.__set__(weight, block.view_as(weight))


@contextmanager
def second_device(name):
    """Yield "cuda" if there is one, or "meta" while that works as a GPU does."""
    if name == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield name
        return
    with _Values(), _Lists(), mock.patch.object(nn.RNNBase, "flatten_parameters", move_weights):
        yield name
