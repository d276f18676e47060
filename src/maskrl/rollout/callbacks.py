"""`Callback`: hooks into training and evaluation, and custom per-episode metrics."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from maskrl.envs.events import EpisodeEnd, Step
from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe, numeric
from maskrl.validation import accepts

CustomMetrics = Mapping[str, Any]


class Callback:
    """Override any of the methods. A plain function can stand for `on_episode_end`."""

    def on_step(self, step: Step) -> None:
        """After each step of each environment, also in evaluation."""

    def on_episode_end(self, episode: EpisodeEnd) -> CustomMetrics | None:
        """Before the environment resets, also in evaluation. Returns numbers by name, to log."""
        return None

    def on_update(self, trainer: Any, metrics: Mapping[str, float]) -> bool | None:
        """After each update, with the row just logged. Returns True to stop training."""
        return None


CallbackLike = Callback | Callable[[EpisodeEnd], CustomMetrics | None]
CallbacksArgument = CallbackLike | Iterable[CallbackLike] | None
_HOOKS = {"on_step": ["step"], "on_episode_end": ["episode"], "on_update": ["trainer", "metrics"]}


class Callbacks:
    """The user's callbacks as one, with their results checked."""

    def __init__(self, callbacks: CallbacksArgument) -> None:
        self._hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in _HOOKS}
        self._warned: set[str] = set()
        self.first_index = 0
        """In a worker: of its first copy of the environment, among those of all workers."""
        if callbacks is not None:
            for callback in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
                self.add(callback() if isinstance(callback, type) else callback)

    @property
    def wants_steps(self) -> bool:
        return bool(self._hooks["on_step"])

    @property
    def wants_ends(self) -> bool:
        return bool(self._hooks["on_episode_end"])

    @property
    def wants_updates(self) -> bool:
        return bool(self._hooks["on_update"])

    def for_workers(self) -> "Callbacks":
        """Without `on_update`, whose owner need not be picklable."""
        other = Callbacks(None)
        other._hooks = self._hooks | {"on_update": []}
        return other

    def step(self, step: Step) -> None:
        if self.first_index:
            step = replace(step, index=step.index + self.first_index)
        for hook in self._hooks["on_step"]:
            hook(step)

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        metrics = {}
        if self.first_index:
            episode = replace(episode, index=episode.index + self.first_index)
        for hook in self._hooks["on_episode_end"]:
            result = hook(episode)
            if not isinstance(result, Mapping | None):
                raise SettingsError(
                    f"on_episode_end returned {describe(result)}. Return numbers by name, such as "
                    '{"late_jobs": 3}, or None.'
                )
            for name, value in (result or {}).items():
                if (number := self._number(str(name), value)) is not None:
                    metrics[str(name)] = number
        return metrics

    def update(self, trainer: Any, metrics: Mapping[str, float]) -> bool:
        """Whether any asks to stop. All are called."""
        answers = [hook(trainer, dict(metrics)) for hook in self._hooks["on_update"]]
        return any(answers)

    def add(self, callback: Any) -> None:
        if not isinstance(callback, Callback):
            if not callable(callback):
                raise SettingsError(
                    f"callbacks holds {describe(callback)}. Give instances of maskrl.Callback, "
                    "or functions that take an episode's end and return metrics."
                )
            self._hook("on_episode_end", callback)
            return
        others = [name for name in dir(callback) if name.startswith("on_") and name not in _HOOKS]
        if unknown := [name for name in others if callable(getattr(callback, name))]:
            raise SettingsError(
                f"{type(callback).__name__}.{unknown[0]} would never be called. "
                f"The hooks are {', '.join(_HOOKS)}."
            )
        for name in _HOOKS:
            hook = getattr(callback, name)
            if getattr(hook, "__func__", None) is not getattr(Callback, name):
                self._hook(name, hook)

    def _hook(self, name: str, hook: Callable[..., Any]) -> None:
        if not accepts(hook, len(_HOOKS[name])):
            raise SettingsError(
                f"A callback's {name} must take ({', '.join(_HOOKS[name])}), by position."
            )
        self._hooks[name].append(hook)

    def _number(self, name: str, value: Any) -> float | None:
        if value is None:
            return None
        array = numeric(value)
        if array is None or array.size != 1:
            raise SettingsError(
                f"The metric {name!r} is {describe(value)}. Give one number, or None."
            )
        if math.isfinite(number := float(array.item())):
            return number
        if name not in self._warned:
            self._warned.add(name)
            warnings.warn(
                f"The metric {name!r} was {number} for an episode; such episodes are left out of "
                "it. Return None where there is no value.",
                stacklevel=1,
            )
        return None
