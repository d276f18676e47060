"""The user's own PyTorch module: building it, trying it out, and feeding it observations."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch
from gymnasium import Space
from torch import Tensor, nn

from maskrl.errors import SettingsError
from maskrl.networks.anchoring import Anchor, copy_module
from maskrl.spec.features import FeatureLeaf, FeatureSpec
from maskrl.spec.spaces import Keys, describe, label
from maskrl.validation import accepts

ModuleArgument = nn.Module | Callable[..., nn.Module] | None
"""What `encoder=` and `network=` take: a module, or a factory of one."""

_FOREIGN_MODELS = {
    ("ray", "ModelV2"): (
        "an RLlib ModelV2",
        'self.model({"obs": obs})[0], self.model.value_function()',
    ),
    ("ray", "RLModule"): (
        "an RLlib RLModule",
        'self.model.forward_inference({"obs": obs})["action_dist_inputs"], '
        'self.model.compute_values({"obs": obs})',
    ),
    ("stable_baselines3", "BasePolicy"): (
        "a Stable-Baselines3 policy",
        "the outputs of its action_net and value_net",
    ),
}
"""Other tools' base classes by package and name: what each is, and how to get its outputs."""

IS_BUILDING = ContextVar("is_building", default=False)
"""Whether the user's module is being built or tried out, so that it is their code that runs."""


class TrialError(SettingsError):
    """The user's module raised when it was given an observation."""


class UserModule(nn.Module):
    """A copy of the user's module, fed with tensors shaped like the observation less its mask.

    A subclass says what the module must return.
    """

    argument: ClassVar[str]
    """The name of the argument that the module was passed as."""

    _anchor = Anchor(())
    """Empty until the trial batches have given lazy layers their weights."""

    def __init__(
        self,
        given: ModuleArgument,
        features: FeatureSpec,
        action_space: Space,
        raw_pixels: bool = False,
        observation_space: Space | None = None,
    ) -> None:
        """`observation_space` is what the module reads, if that is more than the features."""
        super().__init__()
        name = self.argument
        with _building():
            module = build_module(name, given, features, action_space, observation_space)
        self.module = module.eval()
        self._features = features
        self._raw_pixels = raw_pixels
        self._takes_bare_tensor = False
        if any(x.requires_grad and x.dtype != torch.float32 for x in self.module.parameters()):
            raise SettingsError(f"The {name}'s weights must be float32. Call .float() on it.")
        with _building(), _explaining_foreign_model(name, type(self.module)):
            self._find_form_of_input()
        self._anchor = Anchor(self.module.parameters())

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (rows, features) to the module's output, (rows, d)."""
        return self._as_rows(self._call(inputs), inputs.shape[0])

    def _as_rows(self, output: Any, rows: int) -> Tensor:
        """Return what the module has returned as one (rows, d) tensor, or raise."""
        raise NotImplementedError

    def _call(self, inputs: Tensor) -> Any:
        tensors = self._leaf_tensors(inputs)
        if self._takes_bare_tensor:
            (obs,) = tensors.values()
        else:
            obs = self._features.tree(tensors)
        with self._anchor:
            return self._call_module(obs, inputs)

    def _leaf_tensors(self, inputs: Tensor) -> dict[Keys, Any]:
        tensors = {}
        for leaf in self._features.leaves:
            value = inputs[:, leaf.columns].reshape(inputs.shape[0], *leaf.shape)
            if leaf.kind == "category":
                start = torch.from_numpy(self._features.least[leaf.columns]).to(inputs.device)
                value = (value + start.reshape(leaf.shape)).long()
            elif leaf.kind == "image" and self._raw_pixels:
                value = (value * 255).round()
            # A copy, so that a module which works in place cannot spoil the stored rollout.
            tensors[leaf.keys] = value.clone(memory_format=torch.contiguous_format)
        return tensors

    def _call_module(self, obs: Any, inputs: Tensor) -> Any:
        """Call the module on `obs`, which was made from `inputs`."""
        return self.module(obs)

    def trial_inputs(self, rows: int) -> Tensor:
        """Return rows of zeros on the CPU, in which any copy of the mask allows everything."""
        inputs = torch.zeros(rows, self._features.width)
        inputs[:, self._features.mask_columns] = 1
        return inputs

    def _trial_advice(self) -> str:
        return "Make its forward take that. It gets no mask, since maskrl does the masking."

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

    def _find_form_of_input(self) -> None:
        try:
            self._run_trial_batches()
        except SettingsError as error:
            # {"observations": x, "action_mask": m} is so common that a module may take x alone.
            leaves = self._features.leaves
            if not (len(leaves) == 1 and leaves[0].keys):
                raise
            self._switch_to_bare_tensor(error)

    def _switch_to_bare_tensor(self, with_container: SettingsError) -> None:
        """Pass the only leaf without its container from here on, or raise if that fails too."""
        self._takes_bare_tensor = True
        try:
            self._run_trial_batches()
        except TrialError as error:
            if not isinstance(with_container, TrialError):
                raise with_container from None
            alone = f"{type(error.__cause__).__name__}: {error.__cause__}"
            raise TrialError(f"{with_container}\nGiven that tensor alone, it raised {alone}") from (
                with_container.__cause__
            )

    def _run_trial_batches(self) -> None:
        """Raise if the module cannot read the observation. This also sizes its lazy layers."""
        try:
            with torch.no_grad():
                for rows in (3, 1):
                    self(self.trial_inputs(rows))
        except SettingsError:
            raise
        except Exception as error:
            batch = ", ".join(_describe_leaf(leaf, rows=3) for leaf in self._features.leaves)
            raise TrialError(
                f"The {self.argument} failed on a trial batch of 3, or then of 1 ({batch}): "
                f"{type(error).__name__}: {error}\n{self._trial_advice()}"
            ) from error


def describe_output(output: Any) -> str:
    """Describe what a module has returned, for an error."""
    if isinstance(output, Tensor):
        return f"{output.dtype} of shape {tuple(output.shape)}"
    return describe(output)


def _describe_leaf(leaf: FeatureLeaf, rows: int) -> str:
    dtype = "int64" if leaf.kind == "category" else "float32"
    return f"{label('obs', leaf.keys)} as {dtype} of shape {(rows, *leaf.shape)}"


def build_module(
    name: str,
    given: ModuleArgument,
    features: FeatureSpec,
    action_space: Space,
    observation_space: Space | None = None,
) -> nn.Module:
    """Return a copy, on the CPU, of the user's module or of the one that their factory makes."""
    if not features.leaves and observation_space is None:
        raise SettingsError(f"{name}= has nothing to read: the observation is only a mask.")
    module: Any = given
    if callable(given) and not isinstance(given, nn.Module):
        spaces = {
            "observation space without its mask": (
                features.space if observation_space is None else observation_space
            ),
            "action space": action_space,
        }
        with _explaining_foreign_model(name, given):
            module = _call_factory(name, given, spaces)
    if not isinstance(module, nn.Module):
        raise SettingsError(
            f"{name}= gave {describe(module)}. Give a torch.nn.Module or a factory of one."
        )
    # Also a factory's result is copied, since it may return the same module each time.
    return copy_module(module).to("cpu")


@contextmanager
def _building() -> Iterator[None]:
    token = IS_BUILDING.set(True)
    try:
        yield
    finally:
        IS_BUILDING.reset(token)


@contextmanager
def _explaining_foreign_model(name: str, given_class: Any) -> Iterator[None]:
    """If what fails within is another tool's model, replace the error by one with the remedy."""
    try:
        yield
    except SettingsError as error:
        for base in getattr(given_class, "__mro__", ()):
            package, _, _ = base.__module__.partition(".")
            if (package, base.__name__) in _FOREIGN_MODELS:
                kind, outputs = _FOREIGN_MODELS[package, base.__name__]
                raise SettingsError(
                    f"{name}= got {given_class.__name__}, {kind}, which does not map observations "
                    "to logits as it is. Pass network= a wrapper: a torch.nn.Module that holds it "
                    f"as self.model, and whose forward(obs) returns {outputs}. docs/networks.md "
                    "shows one."
                ) from error
        raise


def _call_factory(name: str, factory: Callable[..., Any], spaces: Mapping[str, Space]) -> Any:
    """Call the factory with as few of the spaces as it allows."""
    count = next((n for n in range(len(spaces) + 1) if accepts(factory, n)), None)
    if count is None:
        raise SettingsError(
            f"The {name} factory takes {inspect.signature(factory)}. Give one that takes nothing, "
            f"or only the {', or that and the '.join(spaces)}: lambda space: MyModule(...)."
        )
    arguments = list(spaces.values())[:count]
    try:
        return factory(*arguments)
    except Exception as error:
        passed = " and ".join(f"the space {space}" for space in arguments) or "nothing"
        raise SettingsError(
            f"The {name} factory raised {type(error).__name__}: {error}\n"
            f"It was called with {passed}."
        ) from error
