"""`check_env`: play legal actions for a few seconds, and say what is wrong."""

import re
import traceback
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from maskrl.diagnostics.findings import EnvCheck, Problem, problem_from
from maskrl.diagnostics.monitor import EnvMonitor, Sighting, StopCheck
from maskrl.diagnostics.watchdog import EnvTimeout, watchdog
from maskrl.envs.gym_compat import takes_seed
from maskrl.envs.make import EnvSet, layers, make_envs
from maskrl.errors import EnvError, MaskRLError, SettingsError, episode_place_of
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import make_eval_config, play
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.actions import ActionSpec
from maskrl.spec.spaces import label, leaves
from maskrl.spec.spec import PolicySpec
from maskrl.validation import is_number, whole_number

_UNLIMITED = 10**9
"""A number of episodes or steps that no check reaches, so that the monitor alone ends the play."""
_OVERTIME = 4
"""The factor by which `steps` and `seconds` are exceeded while no episode has ended."""
_STALL_SECONDS = 30.0
"""The least time that an environment may stand still before it is taken to be stuck."""
_MAX_PLAYS = 20
"""How often play begins, as each error ends it."""
_ENDLESS_STEPS = 10_000
"""The steps, over all copies, from which an episode that has not ended may be endless."""
_ENDLESS_RATIO = 50
"""How many times as long as any finished episode an endless one must also be."""
_COMPARED_STEPS = 300
"""The steps in which two plays with the same seed must agree."""
_MAX_OPTIONS_SHOWN = 8
_DOUBTS_AS_PROBLEMS = ("changed action", "hidden mask", "action space")
_DOUBTS_AS_NOTES = ("padded rows", "overlooked mask", "inner tail", "duration")
"""The monitor has its own account of the other kinds, which covers more steps."""

_IGNORES_SEED = (
    "the same seed and actions gave another episode, so reset ignores its seed. Call "
    "super().reset(seed=seed), draw only from self.np_random, and reset all state."
)
_CONSTRUCTIONS_DIFFER = (
    "two constructions differ under the same seed, so every copy and every evaluation is another "
    "problem. Draw in reset, or use a factory that fixes what the constructor draws."
)


def check_env(
    env: Any,
    *,
    env_config: Mapping[str, Any] | None = None,
    seed: int = 0,
    steps: int = 20_000,
    seconds: float = 3.0,
    **keywords: Any,
) -> EnvCheck:
    """Look for faults in an environment, by playing random legal actions in it.

    It checks the masks, observations and rewards, and that a seed repeats its episode. Play stops
    at `steps` or `seconds`, whichever comes first. While no episode has ended, both are four times
    as high.

    Args:
        env: The environment, in any form that `PPO` takes.
        env_config: The arguments for its constructor.
        seed: The seed that the episodes' seeds and the random actions are derived from.
        steps: The most steps to take.
        seconds: The longest time to play for.
        **keywords: `mask`, `rule`, `on_empty_mask`, `binary_mask`, `order`, `joint_mask`,
            `duration`, `ignore` and what declares sets, as they will be given to `PPO`.

    Returns:
        The problems that were found, which print as a report.
    """
    if not (is_number(seconds) and seconds > 0):
        raise SettingsError(f"seconds is {seconds!r}. Give a number above 0.")
    eval_config = make_eval_config("random", _UNLIMITED, seed, None, **keywords)
    monitor = EnvMonitor(whole_number("steps", steps, 1), seconds, _OVERTIME)
    baseline: list[Sighting] = []
    divergence = None
    with closing(make_envs(env, env_config, None)) as env_set:
        if not env_set.is_vector:  # An endless episode is judged here, not by the evaluation.
            eval_config = replace(eval_config, max_steps=eval_config.max_steps or _UNLIMITED)
        prober = _EnvProber(eval_config, seconds_per_repeat=seconds / 6)
        prober.explore(env_set, monitor)
        for watch in monitor.watches.values():
            watch.judge()
        endless = _endless_episode(monitor, env_set)
        notes = _notes(monitor, env_set, is_endless=endless is not None)
        if monitor.counts.steps and not prober.is_stuck:
            baseline = prober.repeat(env_set, global_seed=1)
        if baseline:
            same_copy = prober.repeat(env_set, global_seed=2)
            divergence = _divergence(baseline, same_copy, _IGNORES_SEED)
    if env_set.borrowed:
        notes.append(
            "This is one instance. Pass its class or factory to compare two constructions."
        )
    elif baseline and divergence is None:
        try:
            with closing(make_envs(env, env_config, None)) as second_set:
                other_copy = prober.repeat(second_set, global_seed=3)
                divergence = _divergence(baseline, other_copy, _CONSTRUCTIONS_DIFFER)
        except EnvError as error:
            notes.append(f"A second copy could not be built, so train with num_envs=1. {error}")
    errors = [*prober.errors.values(), *monitor.faults.values()]
    problems = [problem_from(error) for error in errors]
    problems += [
        Problem(doubt.cause, doubt.remedy)
        for doubt in monitor.doubts.values()
        if doubt.kind in _DOUBTS_AS_PROBLEMS
    ]
    problems += [problem for problem in (endless, divergence) if problem is not None]
    return EnvCheck(problems, notes, _summary(monitor))


class _ErrorKind(NamedTuple):
    """What the errors that are reported as one problem have in common."""

    error_class: type[Exception]
    filename: str
    line: int | None
    role: str
    """For our own errors, the agent's id without its digits: numbered agents count as one."""


class _EnvProber:
    """The random player of a check, which keeps one error of each kind that its plays meet."""

    def __init__(self, eval_config: EvalConfig, seconds_per_repeat: float) -> None:
        self.errors: dict[_ErrorKind, Exception] = {}
        self._eval_config = eval_config
        self._seconds_per_repeat = seconds_per_repeat

    @property
    def is_stuck(self) -> bool:
        return any(isinstance(error, EnvTimeout) for error in self.errors.values())

    def explore(self, env_set: EnvSet, monitor: EnvMonitor) -> None:
        """Play until the monitor has had enough, beginning with a new seed after each error.

        Of each kind, the error that comes earliest in its episode is kept.
        """
        for attempt in range(_MAX_PLAYS):
            eval_config = replace(self._eval_config, seed=self._eval_config.seed + attempt)
            try:
                _play_monitored(env_set, eval_config, monitor)
            except SettingsError:
                raise
            except Exception as error:
                kind = _kind_of(error)
                if kind not in self.errors or _step_of(error) < _step_of(self.errors[kind]):
                    self.errors[kind] = error
            if self.is_stuck or monitor.is_over:
                break

    def repeat(self, env_set: EnvSet, global_seed: int) -> list[Sighting]:
        """Play the first steps again, with the same seeds and draws, and return what was seen.

        Give each play its own `global_seed`, so that only `reset`'s seed can make them agree.
        """
        monitor = EnvMonitor(_COMPARED_STEPS, self._seconds_per_repeat, record=True)
        try:
            _play_monitored(env_set, replace(self._eval_config, global_seed=global_seed), monitor)
        except Exception as error:
            self.errors.setdefault(_kind_of(error), error)
        return monitor.sightings


def _play_monitored(env_set: EnvSet, eval_config: EvalConfig, monitor: EnvMonitor) -> None:
    """Play at random until the monitor stops it, or the environment raises or stands still."""
    try:
        with suppress(StopCheck), watchdog(max(_STALL_SECONDS, monitor.seconds)) as rearm:

            def on_decisions(*arguments: Any) -> None:
                rearm()
                monitor.check_decisions(*arguments)

            hooked = replace(eval_config, callbacks=Callbacks(monitor), on_decisions=on_decisions)
            play("random", env_set, hooked)
    except EnvTimeout as error:
        raise error._at(monitor.place) from None


def _kind_of(error: Exception) -> _ErrorKind:
    """Tell errors apart by their class and the line that raised them."""
    site = traceback.extract_tb(error.__traceback__)[-1]
    place = episode_place_of(error)
    role = ""
    if isinstance(error, MaskRLError) and place is not None and place.agent is not None:
        role = re.sub(r"\d+", "", place.agent)
    return _ErrorKind(type(error), site.filename, site.lineno, role)


def _step_of(error: Exception) -> int:
    place = episode_place_of(error)
    return 0 if place is None else place.step


def _divergence(first: list[Sighting], second: list[Sighting], message: str) -> Problem | None:
    """Return a problem with this message at the first place where two plays differ, if they do."""
    for expected, seen in zip(first, second, strict=False):
        if expected.content != seen.content:
            return problem_from(EnvError(message)._at(expected.place))
    return None


def _endless_episode(monitor: EnvMonitor, env_set: EnvSet) -> Problem | None:
    """Return a problem if an episode without a time limit has run on far beyond all others."""
    length, seed = monitor.longest
    has_time_limit = any(hasattr(x, "_max_episode_steps") for x in layers(env_set.envs[0]))
    is_long = length >= _ENDLESS_STEPS / env_set.size
    is_outlier = length > _ENDLESS_RATIO * max(monitor.lengths, default=0)
    if has_time_limit or not (is_long and is_outlier):
        return None
    return Problem(
        cause=f"an episode has not ended after {length:,} steps.",
        remedy="End it, or wrap the environment in gymnasium.wrappers.TimeLimit. If it is meant "
        "to be longer, raise steps and seconds.",
        seed=seed,
        step=length,
    )


def _notes(monitor: EnvMonitor, env_set: EnvSet, is_endless: bool) -> list[str]:
    """Return what is worth knowing about the environment, but no fault."""
    notes = []
    for name, bounds_check in monitor.bounds_checks.items():
        has_binary_tail = monitor.watches[name].tail.could_be_mask()
        notes += _spec_notes(bounds_check.spec, monitor.legal_counts[name], has_binary_tail)
    notes += [str(x) for x in monitor.doubts.values() if x.kind in _DOUBTS_AS_NOTES]
    if monitor.reused_arrays:
        notes.append(
            f"Reused in place: {', '.join(sorted(monitor.reused_arrays))}. maskrl copies it; other "
            "tools may not."
        )
    if monitor.counts.steps and not monitor.counts.rewarded_steps:
        notes.append("Random play was never rewarded, so learning may have nothing to go on.")
    if not takes_seed(env_set.envs[0]):
        notes.append(
            "reset takes no seed, so random, np.random and env.seed are seeded in its place. "
            "Copies share the first two, so an episode that draws from them after its reset does "
            "not replay."
        )
    if len(monitor.lengths) > 4 and len(monitor.first_observations) == 1:
        notes.append("Every seed gave the same first observation.")
    if not is_endless and monitor.is_over and not monitor.lengths:
        notes.append(
            f"No episode ended in {monitor.longest.length:,} steps. Check for longer to see if "
            "one does."
        )
    return list(dict.fromkeys(notes))


def _spec_notes(spec: PolicySpec, legal_counts: np.ndarray, has_binary_tail: bool) -> list[str]:
    """Return the notes on one player's spaces and mask."""
    notes = []
    never_legal = np.flatnonzero(legal_counts == 0)
    if len(never_legal):
        notes.append(f"Never legal here: {_name_options(spec.actions, never_legal)}.")
    unbounded = _unbounded_boxes(spec)
    if unbounded:
        notes.append(f"Unbounded Box: {', '.join(unbounded)}. Bounds let its values be checked.")
    if spec.actions.width and not (spec.source.masked or spec.structure.rules):
        note = "No action mask was found. If there is one, name it with mask=."
        if has_binary_tail:
            note += f' The last {spec.actions.width} values were always 0 or 1: try mask="tail".'
        notes.append(note)
    return notes


def _name_options(actions: ActionSpec, columns: np.ndarray) -> str:
    """Name the first few of these columns of a flat mask, each as "part = value"."""
    names = []
    for column in columns[:_MAX_OPTIONS_SHOWN]:
        part = int(np.searchsorted(actions.offsets, column, "right")) - 1
        value = column - actions.offsets[part] + actions.starts[part]
        names.append(f"{actions.part_name(part)} = {value}")
    if len(columns) > _MAX_OPTIONS_SHOWN:
        names.append(f"and {len(columns) - _MAX_OPTIONS_SHOWN:,} more")
    return ", ".join(names)


def _unbounded_boxes(spec: PolicySpec) -> list[str]:
    """Return the names of the observation's and the action's Box spaces that lack a bound."""
    named = [(label("obs", leaf.keys), leaf.space) for leaf in spec.features.leaves]
    for keys, space in leaves(spec.actions.space, "action"):
        named.append((label("action", keys), space))
    return [name for name, x in named if isinstance(x, spaces.Box) and not x.is_bounded()]


def _summary(monitor: EnvMonitor) -> dict[str, str | float]:
    """Return `EnvCheck.found`, which is empty if no decision was reached."""
    specs = [bounds_check.spec for bounds_check in monitor.bounds_checks.values()]
    if not specs:
        return {}
    counts = monitor.counts
    summary: dict[str, str | float] = {
        "observation_space": _join_distinct(spec.observation_space for spec in specs),
        "action_space": _join_distinct(spec.actions.space for spec in specs),
        "mask": _join_distinct(x.source.name if x.source.masked else "none" for x in specs),
        "steps": counts.steps,
        "episodes": len(monitor.lengths),
    }
    if counts.options:
        summary["legal_share"] = counts.legal_options / counts.options
    if monitor.env_seconds:
        summary["steps_per_second"] = counts.steps / monitor.env_seconds
    return summary


def _join_distinct(values: Iterable[object]) -> str:
    return "; ".join(dict.fromkeys(map(str, values)))
