"""Calls an environment's class or factory, with `env_config` in the form that it takes."""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import gymnasium as gym

from maskrl.envs.gym_compat import without_checks
from maskrl.envs.registry import Registered
from maskrl.errors import EnvError, MaskRLError

_CONFIG_WORDS = ("conf", "cfg", "context", "ctx")
"""How the last word of a parameter's name starts if it takes the whole config."""


class Shard(NamedTuple):
    """The part of a run's copies that one process builds."""

    worker: int = 0
    """The worker's number. They count from 1, as in RLlib."""
    workers: int = 0
    """How many workers the run has."""
    first_index: int = 0
    """The index of this process's first copy, among those of the whole run."""
    is_replacement: bool = False
    """Whether the worker takes the place of one that was lost."""


class EnvConfig(dict[str, Any]):
    """A single config argument, with all that environments written for RLlib's `EnvContext` use."""

    worker_index = 0
    vector_index = 0
    remote = False
    """Whether each copy is a Ray actor of its own, which it never is."""
    num_workers = 0
    recreated_worker = False

    def copy_with_overrides(
        self,
        env_config: Mapping[str, Any] | None = None,
        worker_index: int | None = None,
        vector_index: int | None = None,
        remote: bool | None = None,
        num_workers: int | None = None,
        recreated_worker: bool | None = None,
    ) -> Self:
        """Return a copy in which the arguments that are not None replace this one's."""
        overrides = {
            "worker_index": worker_index,
            "vector_index": vector_index,
            "remote": remote,
            "num_workers": num_workers,
            "recreated_worker": recreated_worker,
        }
        result = type(self)(self if env_config is None else copy.deepcopy(env_config))
        vars(result).update(vars(self))
        vars(result).update({name: x for name, x in overrides.items() if x is not None})
        return result

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Add the entries whose keys are missing."""
        for key, value in defaults.items():
            self.setdefault(key, value)


class _Call(NamedTuple):
    """The arguments for a factory."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def construct(
    factory: Callable[..., Any],
    name: str,
    config: Mapping[str, Any] | None,
    index: int,
    shard: Shard,
) -> Any:
    """Build the copy that has this index in its shard."""
    errors = []
    try:
        for call in _calls_to_try(factory, config, index, shard):
            try:
                return without_checks(factory(*call.arguments, **call.keywords))
            except MaskRLError:
                raise
            except Exception as error:
                errors.append(error)
        # An error about None only shows that the default would not do.
        raise next((x for x in errors if "NoneType" not in str(x)), errors[0])
    except Exception as error:
        if isinstance(error, MaskRLError) and not _users_traceback(error).stack:
            raise
        raise _construction_error(name, config, error) from error


def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """Return a function's parameters by name, or none if its signature cannot be read."""
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _calls_to_try(
    factory: Callable[..., Any], config: Mapping[str, Any] | None, index: int, shard: Shard
) -> list[_Call]:
    """Return the ways to call the factory, the likeliest first.

    There are two if the config is empty and its parameter has a default. Some constructors count on
    that default, and others on RLlib, which always passes a dict.
    """
    is_id = isinstance(factory, Registered)
    parameters = parameters_of(factory.creator() if isinstance(factory, Registered) else factory)
    entries = dict(config or {})
    numbered = {}
    if "index" in parameters and "index" not in entries and not is_id:
        numbered["index"] = shard.first_index + index
    as_keywords = _Call((), entries | numbered)
    parameter = _config_parameter(parameters, config)
    if parameter is None:
        return [as_keywords]

    def as_one_dict(values: Mapping[str, Any]) -> _Call:
        env_config = EnvConfig(values)
        env_config.vector_index = index
        env_config.worker_index = shard.worker
        env_config.num_workers = shard.workers
        env_config.recreated_worker = shard.is_replacement
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return _Call((env_config,), numbered)
        return _Call((), {parameter.name: env_config} | numbered)

    default = parameter.default
    if isinstance(factory, Registered):
        default = factory.keywords().get(parameter.name, default)
    if entries or default is parameter.empty:
        return [as_one_dict(entries)]
    if default is None and config is not None:
        return [as_one_dict({}), as_keywords]
    if default is None or isinstance(default, dict):
        return [as_keywords, as_one_dict(default or {})]
    return [as_keywords]


def _config_parameter(
    parameters: dict[str, inspect.Parameter], config: Mapping[str, Any] | None
) -> inspect.Parameter | None:
    """Return the parameter that takes the whole config as one dict, if there is one."""
    named = [
        p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.name != "index"
    ]
    if not named:
        return None
    first = named[0]
    if config and (first.name in config or set(config) <= set(parameters)):
        return None
    last_word = first.name.lower().rpartition("_")[2]
    if last_word.startswith(_CONFIG_WORDS) or not last_word:  # Such as `lambda _: Shop()`.
        return first
    is_sole_and_required = len(named) == 1 and first.default is first.empty
    return first if is_sole_and_required and config is not None else None


def _construction_error(name: str, config: Mapping[str, Any] | None, error: Exception) -> Exception:
    """Return the error for a failed constructor.

    The traceback is in its message, which is all that a command prints or a worker passes on.
    """
    given = "no env_config" if config is None else f"env_config={dict(config)}"
    lines = [f"Building {name} with {given} raised {type(error).__name__}: {error}"]
    trace = _users_traceback(error)
    if trace.stack:
        lines.append("".join(trace.format()).rstrip())
    if config or not trace.stack or isinstance(error, KeyError):
        lines.append("Check env_config against its constructor.")
    error_class = type(error) if isinstance(error, MaskRLError) else EnvError
    return error_class("\n".join(lines))


def _users_traceback(error: BaseException) -> traceback.TracebackException:
    """Return the traceback from the first frame that is neither ours nor `gym.make`'s."""
    callers = (Path(__file__).parent, Path(inspect.getfile(gym.make)))
    trace = traceback.TracebackException.from_exception(error)
    while trace.stack and any(map(Path(trace.stack[0].filename).is_relative_to, callers)):
        del trace.stack[0]
    if not trace.stack and isinstance(error, TypeError) and error.__context__ is not None:
        return _users_traceback(error.__context__)  # `gym.make` raises a TypeError anew.
    return trace
