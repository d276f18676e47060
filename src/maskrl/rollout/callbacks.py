"""`Callback`: hooks into training and evaluation, and custom per-episode metrics."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe, numeric
from maskrl.validation import accepts

CustomMetrics = Mapping[str, Any]
"""An episode's metrics by name, each one number or None."""


class Callback:
    """The base class for hooks into training and evaluation.

    Override any of the methods, and pass an instance in `callbacks=`. A plain function there stands
    for `on_episode_end`.
    """

    def on_step(self, step: Step) -> None:
        """Called after each step of each environment, also in evaluation."""

    def on_episode_end(self, episode: EpisodeEnd) -> CustomMetrics | None:
        """Called when an episode ends, before the environment resets, also in evaluation.

        Return custom metrics to log, such as `{"late_jobs": 3}`, or None.
        """
        return None

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> bool | None:
        """Called after each update, with the metrics just logged. Return True to stop training."""
        return None

    def on_run_start(self, trainer: Any) -> None:
        """Called at the start of each call of `learn`."""

    def on_run_end(self, trainer: Any, error: BaseException | None) -> None:
        """Called when `learn` ends, after the last checkpoint, with its error or None."""


CallbackLike = Callback | Callable[[EpisodeEnd], CustomMetrics | None]
CallbacksArgument = CallbackLike | Iterable[CallbackLike] | None
"""What `callbacks=` takes."""

_HOOK_PARAMETERS = {
    "on_step": ["step"],
    "on_episode_end": ["episode"],
    "on_update": ["trainer", "metrics"],
    "on_run_start": ["trainer"],
    "on_run_end": ["trainer", "error"],
}
"""The parameters of each of `Callback`'s hooks."""


class Callbacks:
    """The user's callbacks as one, with their results checked."""

    def __init__(self, callbacks: CallbacksArgument) -> None:
        self._hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in _HOOK_PARAMETERS}
        self._warned_metrics: set[str] = set()
        self.first_index = 0
        """In a worker, the index of its first copy of the environment among all workers' copies."""
        if callbacks is None:
            return
        if not isinstance(callbacks, Iterable):
            callbacks = [callbacks]
        for callback in callbacks:
            self.add(callback() if isinstance(callback, type) else callback)

    def add(self, callback: Any) -> None:
        """Add the hooks that a `Callback` overrides, or a plain function as `on_episode_end`."""
        if isinstance(callback, Callback):
            _check_hook_names(callback)
            for name in _HOOK_PARAMETERS:
                hook = getattr(callback, name)
                is_overridden = getattr(hook, "__func__", None) is not getattr(Callback, name)
                if is_overridden:
                    self._add_hook(name, hook)
        elif callable(callback):
            self._add_hook("on_episode_end", callback)
        else:
            raise SettingsError(
                f"callbacks holds {describe(callback)}. Give instances of maskrl.Callback, "
                "or functions that take an episode's end and return metrics."
            )

    @property
    def wants_steps(self) -> bool:
        return bool(self._hooks["on_step"])

    @property
    def wants_episode_ends(self) -> bool:
        return bool(self._hooks["on_episode_end"])

    @property
    def wants_updates(self) -> bool:
        return bool(self._hooks["on_update"])

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks.values())

    def for_workers(self) -> "Callbacks":
        """Return these callbacks without the trainer's hooks, whose owner need not be picklable."""
        worker_callbacks = Callbacks(None)
        worker_callbacks._hooks = self._hooks | {
            "on_update": [],
            "on_run_start": [],
            "on_run_end": [],
        }
        return worker_callbacks

    def step(self, step: Step) -> None:
        """Call every `on_step`."""
        if self.first_index:
            step = replace(step, index=step.index + self.first_index)
        for hook in self._hooks["on_step"]:
            hook(step)

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        """Call every `on_episode_end`, and return their metrics that have a finite value."""
        if self.first_index:
            episode = replace(episode, index=episode.index + self.first_index)
        metrics = {}
        for hook in self._hooks["on_episode_end"]:
            result = hook(episode)
            if not isinstance(result, Mapping | None):
                raise SettingsError(
                    f"on_episode_end returned {describe(result)}. Return numbers by name, such as "
                    '{"late_jobs": 3}, or None.'
                )
            for name, value in (result or {}).items():
                number = self._metric_value(str(name), value)
                if number is not None:
                    metrics[str(name)] = number
        return metrics

    def update(self, trainer: Any, metrics: Mapping[str, float]) -> bool:
        """Call every `on_update`, and return whether any of them asks to stop."""
        # A list, so that one which asks to stop does not keep the others from being called.
        asks_to_stop = [hook(trainer, dict(metrics)) for hook in self._hooks["on_update"]]
        return any(asks_to_stop)

    @contextmanager
    def announcing_run(self, trainer: Any) -> Iterator[None]:
        """Call every `on_run_start`, and however the block ends, every `on_run_end`."""
        for hook in self._hooks["on_run_start"]:
            hook(trainer)
        ending: BaseException | None = None
        try:
            yield
        except BaseException as error:
            ending = error
            raise
        finally:
            with ExitStack() as calls:  # One that raises does not keep the others from running.
                for hook in reversed(self._hooks["on_run_end"]):
                    calls.callback(hook, trainer, ending)

    def _add_hook(self, name: str, hook: Callable[..., Any]) -> None:
        parameters = _HOOK_PARAMETERS[name]
        if not accepts(hook, len(parameters)):
            raise SettingsError(
                f"A callback's {name} must take ({', '.join(parameters)}), by position."
            )
        self._hooks[name].append(hook)

    def _metric_value(self, name: str, value: Any) -> float | None:
        """Return the value as a float, or None if it is to be left out."""
        if value is None:
            return None
        array = numeric(value)
        if array is None or array.size != 1:
            raise SettingsError(
                f"The metric {name!r} is {describe(value)}. Give one number, or None."
            )
        number = float(array.item())
        if math.isfinite(number):
            return number
        if name not in self._warned_metrics:
            self._warned_metrics.add(name)
            warnings.warn(
                f"The metric {name!r} was {number} for an episode; such episodes are left out of "
                "it. Return None where there is no value.",
                stacklevel=1,
            )
        return None


def _check_hook_names(callback: Callback) -> None:
    """Raise if the callback has a method that is named like a hook but is none."""
    for name in dir(callback):
        is_unknown = name.startswith("on_") and name not in _HOOK_PARAMETERS
        if is_unknown and callable(getattr(callback, name)):
            raise SettingsError(
                f"{type(callback).__name__}.{name} would never be called. "
                f"The hooks are {', '.join(_HOOK_PARAMETERS)}."
            )
