"""What comes before the hidden layers: the built-in image encoder, or the user's own."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.spec.features import FeatureLeaf, FeatureSpec, image_axis
from maskrl.spec.spaces import describe, label
from maskrl.validation import accepts

EncoderArgument = nn.Module | Callable[..., nn.Module] | None

# (channels, kernel, stride, padding). The first stack is that of Mnih et al. (2015), which needs
# at least 36 pixels a side.
_LARGE_IMAGE = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
_SMALL_IMAGE = [(16, 3, 2, 1), (32, 3, 2, 1)]


class ImageEncoder(nn.Module):
    """A convolutional stack for each image of the observation, with their outputs side by side."""

    def __init__(self, images: list[FeatureLeaf]) -> None:
        super().__init__()
        self._images = [(leaf.columns, leaf.shape, image_axis(leaf.shape)) for leaf in images]
        self.stacks = nn.ModuleList()
        for columns, shape, axis in self._images:
            height, width = shape[axis : axis + 2]
            channels = (columns.stop - columns.start) // (height * width)
            stack = nn.Sequential()
            for out, *geometry in _LARGE_IMAGE if min(height, width) >= 36 else _SMALL_IMAGE:
                size, stride, padding = geometry
                stack.extend([nn.Conv2d(channels, out, size, stride, padding), nn.ReLU()])
                channels = out
            self.stacks.append(stack)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = []
        for (columns, shape, axis), stack in zip(self._images, self.stacks, strict=True):
            image = (
                inputs[:, columns]
                .reshape(inputs.shape[0], *shape)
                .movedim((axis + 1, axis + 2), (-2, -1))
            )
            outputs.append(stack(image[:, None].flatten(1, -3)).flatten(1))
        return torch.cat(outputs, 1)


class UserEncoder(nn.Module):
    """Hands the user's module tensors shaped like the observation without its mask."""

    def __init__(self, encoder: EncoderArgument, features: FeatureSpec) -> None:
        super().__init__()
        self.module = _build(encoder, features).eval()
        self._features = features
        self._bare = False
        self._width: int | None = None
        if not features.leaves:
            raise SettingsError("encoder= has nothing to read: the observation is only a mask.")
        try:
            self._try()
        except SettingsError:
            # {"observations": x, "action_mask": m} is so common that a module may take x alone.
            if len(features.leaves) > 1 or not features.leaves[0].keys or not self._works_bare():
                raise

    def forward(self, inputs: Tensor) -> Tensor:
        tensors = {}
        for leaf in self._features.leaves:
            value = inputs[:, leaf.columns].reshape(inputs.shape[0], *leaf.shape)
            if leaf.kind == "category":
                start = torch.from_numpy(self._features.least[leaf.columns]).to(inputs.device)
                value = (value + start.reshape(leaf.shape)).long()
            # A copy, so that a module which works in place cannot spoil the stored rollout.
            tensors[leaf.keys] = value.clone(memory_format=torch.contiguous_format)
        output = self.module(*tensors.values() if self._bare else [self._features.tree(tensors)])
        # The kernels trust this shape, so it is checked on every call.
        is_tensor = isinstance(output, Tensor)
        if is_tensor and output.ndim == 2 and self._width is None:
            self._width = output.shape[1]
        if (
            not is_tensor
            or output.shape != (inputs.shape[0], self._width)
            or output.dtype != torch.float32
        ):
            got = (
                f"{output.dtype} of shape {tuple(output.shape)}" if is_tensor else describe(output)
            )
            raise SettingsError(
                f"The encoder returned {got} for a batch of {len(inputs)}. Return one float32 "
                "tensor of shape (batch, d), with the same d for every batch."
            )
        return output

    def _works_bare(self) -> bool:
        self._bare = True
        try:
            self._try()
        except SettingsError:
            return False
        return True

    def _try(self) -> None:
        """Check shapes once, here. This also gives lazy layers their sizes."""
        given = ", ".join(
            f"{label('obs', leaf.keys)} as {'int64' if leaf.kind == 'category' else 'float32'} "
            f"of shape {(3, *leaf.shape)}"
            for leaf in self._features.leaves
        )
        try:
            with torch.no_grad():
                for rows in (3, 1):
                    self(torch.zeros(rows, self._features.width))
        except SettingsError:
            raise
        except Exception as error:
            raise SettingsError(
                f"The encoder failed on a trial batch of 3, or then of 1 ({given}): "
                f"{type(error).__name__}: {error}\nMake its forward take that."
            ) from error


def _build(encoder: EncoderArgument, features: FeatureSpec) -> nn.Module:
    module: Any = encoder
    if callable(encoder) and not isinstance(encoder, nn.Module):
        signature = inspect.signature(encoder)
        fitting = [args for args in [(), (features.space,)] if accepts(encoder, len(args))]
        if not fitting:
            raise SettingsError(
                f"The encoder factory takes {signature}. Give one that takes nothing, or only "
                "the observation space without its mask: lambda space: MyEncoder(...)."
            )
        try:
            module = encoder(*fitting[0])
        except Exception as error:
            raise SettingsError(
                f"The encoder factory raised {type(error).__name__}: {error}\n"
                f"It was called with {f'the space {features.space}' if fitting[0] else 'nothing'}."
            ) from error
    if not isinstance(module, nn.Module):
        raise SettingsError(
            f"encoder= gave {describe(module)}. Give a torch.nn.Module or a factory of one."
        )
    # Also a factory's result is copied, since it may return the same module each time.
    return copy.deepcopy(module).to("cpu")
