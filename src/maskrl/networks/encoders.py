"""What comes before the hidden layers: the built-in image encoder, or the user's own."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.networks.anchoring import Anchor, copy_module
from maskrl.spec.features import FeatureLeaf, FeatureSpec, image_axis
from maskrl.spec.spaces import describe, label
from maskrl.validation import accepts

EncoderArgument = nn.Module | Callable[..., nn.Module] | None
"""What `encoder=` takes: a module, or a factory of one."""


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


class UserEncoder(nn.Module):
    """A copy of the user's module, fed with tensors shaped like the observation less its mask."""

    _anchor = Anchor(())
    """Empty until the trial batches have given lazy layers their weights."""

    def __init__(self, encoder: EncoderArgument, features: FeatureSpec) -> None:
        super().__init__()
        self.module = _build_module(encoder, features).eval()
        self._features = features
        self._takes_bare_tensor = False
        self._output_width: int | None = None
        if not features.leaves:
            raise SettingsError("encoder= has nothing to read: the observation is only a mask.")
        if any(x.requires_grad and x.dtype != torch.float32 for x in self.module.parameters()):
            raise SettingsError("The encoder's weights must be float32. Call .float() on it.")
        try:
            self._run_trial_batches()
        except SettingsError:
            # {"observations": x, "action_mask": m} is so common that a module may take x alone.
            has_one_nested_leaf = len(features.leaves) == 1 and features.leaves[0].keys
            if not (has_one_nested_leaf and self._switch_to_bare_tensor()):
                raise
        self._anchor = Anchor(self.module.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, features) to the module's output, (rows, d)."""
        tensors = {}
        for leaf in self._features.leaves:
            value = inputs[:, leaf.columns].reshape(inputs.shape[0], *leaf.shape)
            if leaf.kind == "category":
                start = torch.from_numpy(self._features.least[leaf.columns]).to(inputs.device)
                value = (value + start.reshape(leaf.shape)).long()
            # A copy, so that a module which works in place cannot spoil the stored rollout.
            tensors[leaf.keys] = value.clone(memory_format=torch.contiguous_format)
        if self._takes_bare_tensor:
            (obs,) = tensors.values()
        else:
            obs = self._features.tree(tensors)
        with self._anchor:
            output = self.module(obs)

        # The kernels trust this shape, so it is checked on every call.
        if not isinstance(output, Tensor):
            raise _bad_output(describe(output), len(inputs))
        if output.ndim == 2 and self._output_width is None:
            self._output_width = output.shape[1]
        if output.shape != (inputs.shape[0], self._output_width) or output.dtype != torch.float32:
            raise _bad_output(f"{output.dtype} of shape {tuple(output.shape)}", len(inputs))
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        other = memo[id(self)] = object.__new__(type(self))
        copy_module(self.module, memo)  # The next line finds this copy in the memo.
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_anchor"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._anchor = Anchor(self.module.parameters())

    def _switch_to_bare_tensor(self) -> bool:
        """Pass the only leaf without its container from here on, and return whether that works."""
        self._takes_bare_tensor = True
        try:
            self._run_trial_batches()
        except SettingsError:
            return False
        return True

    def _run_trial_batches(self) -> None:
        """Raise if the module cannot read the observation. This also sizes its lazy layers."""
        try:
            with torch.no_grad():
                for rows in (3, 1):
                    self(torch.zeros(rows, self._features.width))
        except SettingsError:
            raise
        except Exception as error:
            batch = ", ".join(_describe_leaf(leaf, rows=3) for leaf in self._features.leaves)
            raise SettingsError(
                f"The encoder failed on a trial batch of 3, or then of 1 ({batch}): "
                f"{type(error).__name__}: {error}\nMake its forward take that."
            ) from error


def _describe_leaf(leaf: FeatureLeaf, rows: int) -> str:
    dtype = "int64" if leaf.kind == "category" else "float32"
    return f"{label('obs', leaf.keys)} as {dtype} of shape {(rows, *leaf.shape)}"


def _bad_output(description: str, rows: int) -> SettingsError:
    return SettingsError(
        f"The encoder returned {description} for a batch of {rows}. Return one float32 "
        "tensor of shape (batch, d), with the same d for every batch."
    )


def _build_module(encoder: EncoderArgument, features: FeatureSpec) -> nn.Module:
    """Return a copy, on the CPU, of the user's module or of the one that their factory makes."""
    module: Any = encoder
    if callable(encoder) and not isinstance(encoder, nn.Module):
        module = _call_factory(encoder, features)
    if not isinstance(module, nn.Module):
        raise SettingsError(
            f"encoder= gave {describe(module)}. Give a torch.nn.Module or a factory of one."
        )
    # Also a factory's result is copied, since it may return the same module each time.
    return copy_module(module).to("cpu")


def _call_factory(factory: Callable[..., Any], features: FeatureSpec) -> Any:
    """Call the factory with nothing if it allows that, and else with the observation space."""
    signature = inspect.signature(factory)
    needs_space = not accepts(factory, 0)
    if needs_space and not accepts(factory, 1):
        raise SettingsError(
            f"The encoder factory takes {signature}. Give one that takes nothing, or only "
            "the observation space without its mask: lambda space: MyEncoder(...)."
        )
    try:
        return factory(features.space) if needs_space else factory()
    except Exception as error:
        argument = f"the space {features.space}" if needs_space else "nothing"
        raise SettingsError(
            f"The encoder factory raised {type(error).__name__}: {error}\n"
            f"It was called with {argument}."
        ) from error
