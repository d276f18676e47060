"""`check_env`: play legal actions for a few seconds, and say what is wrong."""

import re
import traceback
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from maskrl.diagnostics.findings import EnvCheck, Problem
from maskrl.diagnostics.monitor import EnvMonitor, StopCheck, Trail, unbounded
from maskrl.diagnostics.watchdog import EnvTimeout, watchdog
from maskrl.envs.gym_compat import takes_seed
from maskrl.envs.make import EnvSet, layers, make_envs
from maskrl.errors import EnvError, MaskRLError, SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import make_eval_config, play
from maskrl.rollout.callbacks import Callbacks
from maskrl.validation import is_number, whole_number

_ENDLESS, _OVERTIME, _PATIENCE = 10_000, 4, 30.0
_RESTARTS, _COMPARED = 20, 300
"""How often play begins anew after an error, and the steps in which two plays must agree."""
_IGNORES_SEED = (
    "the same seed and actions gave another episode, so reset ignores its seed. Call "
    "super().reset(seed=seed), draw only from self.np_random, and reset all state."
)
_DIFFERS = (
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
    """Play random legal actions, until `steps` or `seconds` have passed.

    Args:
        env: As for `PPO`.
        **keywords: `mask`, `rule`, `on_empty_mask`, `binary_mask`, `order` and `joint_mask`, as
            they will be given to `PPO`.
    """
    if not (is_number(seconds) and seconds > 0):
        raise SettingsError(f"seconds is {seconds!r}. Give a number above 0.")
    eval_config = make_eval_config("random", 10**9, seed, None, **keywords)
    watch = EnvMonitor(whole_number("steps", steps, 1), seconds, _OVERTIME)
    with closing(make_envs(env, env_config, None)) as env_set:
        if not env_set.is_vector:  # An endless episode is judged here, not by the contest.
            eval_config = replace(eval_config, max_steps=eval_config.max_steps or 10**9)
        errors = _explore(env_set, eval_config, watch)
        notes = _notes(watch, env_set)
        problems = [*map(Problem._of, watch.faults.values()), *_endless(watch, env_set, notes)]
        is_stuck = any(isinstance(x, EnvTimeout) for x in errors.values())
        trail = partial(_trail, eval_config=eval_config, seconds=seconds / 6, errors=errors)
        first = trail(env_set, 1) if watch.counts["steps"] and not is_stuck else []
        parted = _parting(first, trail(env_set, 2), _IGNORES_SEED) if first else []
    if env_set.borrowed:
        notes.append(
            "This is one instance. Pass its class or factory to compare two constructions."
        )
    elif first and not parted:
        try:
            with closing(make_envs(env, env_config, None)) as again:
                parted = _parting(first, trail(again, 3), _DIFFERS)
        except EnvError as error:
            notes.append(f"A second copy could not be built, so train with num_envs=1. {error}")
    return EnvCheck([*map(Problem._of, errors.values()), *problems, *parted], notes, _found(watch))


def _watched(env_set: EnvSet, eval_config: EvalConfig, watch: EnvMonitor) -> None:
    try:
        with suppress(StopCheck), watchdog(max(_PATIENCE, watch.seconds)) as moved:

            def decided(*decision: Any) -> None:
                moved()
                watch.decided(*decision)

            hooks: dict[str, Any] = {"callbacks": Callbacks(watch), "on_decisions": decided}
            play("random", env_set, replace(eval_config, **hooks))
    except EnvTimeout as error:
        raise error._at(watch.place) from None


def _explore(
    env_set: EnvSet, eval_config: EvalConfig, watch: EnvMonitor
) -> dict[object, Exception]:
    """The earliest error of each kind."""
    errors: dict[object, Exception] = {}
    for attempt in range(_RESTARTS):
        try:
            _watched(env_set, replace(eval_config, seed=eval_config.seed + attempt), watch)
        except SettingsError:
            raise
        except Exception as error:
            kind = _kind(error)
            errors[kind] = min(
                errors.get(kind, error), error, key=lambda x: Problem._of(x).step or 0
            )
            if isinstance(error, EnvTimeout):
                break
        if watch.is_over:
            break
    return errors


def _kind(error: Exception) -> object:
    if isinstance(error, MaskRLError):
        cause = re.sub(r"\(.*\)", "", Problem._of(error).cause)
        return re.sub(r"[\W\d]+|'.*?'", "", cause)[:40]
    last = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), last.filename, last.lineno


def _endless(watch: EnvMonitor, env_set: EnvSet, notes: list[str]) -> list[Problem]:
    length, seed = watch.longest
    has_limit = any(hasattr(x, "_max_episode_steps") for x in layers(env_set.envs[0]))
    if (
        length >= _ENDLESS / env_set.size
        and length > 50 * max(watch.lengths, default=0)
        and not has_limit
    ):
        remedy = (
            "End it, or wrap the environment in gymnasium.wrappers.TimeLimit. If it is meant to be "
            "longer, raise steps and seconds."
        )
        return [Problem(f"an episode has not ended after {length:,} steps.", remedy, seed, length)]
    if watch.is_over and not watch.lengths:
        notes.append(f"No episode ended in {length:,} steps. Check for longer to see if one does.")
    return []


def _trail(
    env_set: EnvSet,
    global_seed: int,
    eval_config: EvalConfig,
    seconds: float,
    errors: dict[object, Exception],
) -> Trail:
    """The global generators differ between the plays, so that only the seed can make them agree.

    A new kind of error is added to `errors`.
    """
    watch = EnvMonitor(_COMPARED, seconds)
    watch.trail = []
    try:
        _watched(env_set, replace(eval_config, global_seed=global_seed), watch)
    except Exception as error:
        errors.setdefault(_kind(error), error)
    return watch.trail


def _parting(first: Trail, second: Trail, message: str) -> list[Problem]:
    place = next((x[1] for x, y in zip(first, second, strict=False) if x[0] != y[0]), None)
    return [] if place is None else [Problem._of(EnvError(message)._at(place))]


def _notes(watch: EnvMonitor, env_set: EnvSet) -> list[str]:
    notes = []
    for name, values in watch.values.items():
        spec, actions = values.spec, values.spec.actions
        if len(never := np.flatnonzero(watch.legal[name] == 0)):
            parts = np.searchsorted(actions.offsets, never[:8], "right") - 1
            shown = [
                f"{actions.part_name(p)} = {x - actions.offsets[p] + actions.starts[p]}"
                for p, x in zip(parts, never, strict=False)
            ]
            notes.append(
                "Never legal here: "
                f"{', '.join(shown)}{f', and {len(never) - 8:,} more' * (len(never) > 8)}."
            )
        if names := unbounded(spec):
            notes.append(f"Unbounded Box: {', '.join(names)}. Bounds let its values be checked.")
        if actions.width and not (spec.source.masked or spec.structure.rules):
            tail = f' The last {actions.width} values were always 0 or 1: try mask="tail".'
            notes.append(
                "No action mask was found. If there is one, name it with mask=."
                + tail * watch.binary_tail
            )
    if watch.reused:
        notes.append(
            f"Reused in place: {', '.join(sorted(watch.reused))}. maskrl copies it; other tools "
            "may not."
        )
    if watch.counts["steps"] and not watch.counts["paid"]:
        notes.append("Random play was never rewarded, so learning may have nothing to go on.")
    if not takes_seed(type(env_set.envs[0])):  # type: ignore[arg-type]
        notes.append(
            "reset takes no seed, so random, np.random and env.seed are seeded in its place. "
            "Copies share the first two, so an episode that draws from them after its reset does "
            "not replay."
        )
    if len(watch.lengths) > 4 and len(watch.beginnings) == 1:
        notes.append("Every seed gave the same first observation.")
    return list(dict.fromkeys(notes))


def _found(watch: EnvMonitor) -> dict[str, str | float]:
    specs, counts = [x.spec for x in watch.values.values()], watch.counts
    if not specs:
        return {}

    def joined(texts: Any) -> str:
        return "; ".join(dict.fromkeys(map(str, texts)))

    found: dict[str, str | float] = {
        "observation_space": joined(x.observation_space for x in specs),
        "action_space": joined(x.actions.space for x in specs),
        "mask": joined(x.source.name if x.source.masked else "none" for x in specs),
        "steps": counts["steps"],
        "episodes": len(watch.lengths),
    }
    found |= {"legal_share": counts["legal"] / counts["options"]} if counts["options"] else {}
    return found | (
        {"steps_per_second": counts["steps"] / watch.env_seconds} if watch.env_seconds else {}
    )
