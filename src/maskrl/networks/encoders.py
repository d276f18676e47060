"""What comes before the hidden layers: the built-in image encoder, or the user's own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.networks.user_module import UserModule, describe_output
from maskrl.spec.features import FeatureLeaf, image_axis


class _ConvLayer(NamedTuple):
    """The sizes of one convolution."""

    channels: int
    kernel: int
    stride: int
    padding: int


_LARGE_IMAGE_LAYERS = (
    _ConvLayer(channels=32, kernel=8, stride=4, padding=0),
    _ConvLayer(channels=64, kernel=4, stride=2, padding=0),
    _ConvLayer(channels=64, kernel=3, stride=1, padding=0),
)
"""The convolutions of Mnih et al. (2015)."""
_LARGE_IMAGE_SIDE = 36
"""The fewest pixels a side that those can read."""
_SMALL_IMAGE_LAYERS = (
    _ConvLayer(channels=16, kernel=3, stride=2, padding=1),
    _ConvLayer(channels=32, kernel=3, stride=2, padding=1),
)
"""The convolutions for any smaller image."""


class ImageEncoder(nn.Module):
    """A convolutional stack for each image of the observation, with their outputs side by side."""

    def __init__(self, images: list[FeatureLeaf]) -> None:
        super().__init__()
        self._images = images
        self._height_axes = [image_axis(leaf.shape) for leaf in images]
        self.stacks = nn.ModuleList()
        for leaf, axis in zip(images, self._height_axes, strict=True):
            height, width = leaf.shape[axis : axis + 2]
            channels = (leaf.columns.stop - leaf.columns.start) // (height * width)
            self.stacks.append(_conv_stack(channels, height, width))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, features) to (rows, the stacks' outputs)."""
        outputs = []
        for leaf, axis, stack in zip(self._images, self._height_axes, self.stacks, strict=True):
            image = inputs[:, leaf.columns].reshape(inputs.shape[0], *leaf.shape)
            # To (rows, channels, height, width). All other axes, if any, merge into the channels.
            image = image.movedim((axis + 1, axis + 2), (-2, -1))
            image = image[:, None].flatten(1, -3)
            outputs.append(stack(image).flatten(1))
        return torch.cat(outputs, 1)


def _conv_stack(channels: int, height: int, width: int) -> nn.Sequential:
    is_large = min(height, width) >= _LARGE_IMAGE_SIDE
    layers = _LARGE_IMAGE_LAYERS if is_large else _SMALL_IMAGE_LAYERS
    stack = nn.Sequential()
    for layer in layers:
        stack.append(nn.Conv2d(channels, layer.channels, layer.kernel, layer.stride, layer.padding))
        stack.append(nn.ReLU())
        channels = layer.channels
    return stack


class UserEncoder(UserModule):
    """The user's encoder, which gives a vector for each observation."""

    argument = "encoder"

    _output_width: int | None = None

    def _as_rows(self, output: Any, rows: int) -> Tensor:
        # The kernels trust this shape, so it is checked on every call.
        if isinstance(output, Tensor):
            if output.ndim == 2 and self._output_width is None:
                self._output_width = output.shape[1]
            if output.shape == (rows, self._output_width) and output.dtype == torch.float32:
                return output
        raise SettingsError(
            f"The encoder returned {describe_output(output)} for a batch of {rows}. Return one "
            "float32 tensor of shape (batch, d), with the same d for every batch. A module that "
            "gives logits is a network=."
        )
