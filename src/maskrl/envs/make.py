"""From what the user passes as `env` to live environments."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from maskrl.envs import importing
from maskrl.envs.gym_compat import without_checks
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter, adapter_class_for
from maskrl.envs.registry import Registered, is_registered
from maskrl.errors import EnvError, MaskRLError, SettingsError
from maskrl.spec.spaces import describe

_CONFIG_WORDS = ("conf", "cfg", "context", "ctx")
_AGENTS_AT_ONCE = 64


@dataclass(frozen=True)
class EnvSet:
    envs: list[Any]
    """Single environments, or one vector environment."""
    name: str
    """What a run records. It is reopened from this only if it is a registered id."""
    borrowed: bool
    """The user holds the instance, so may touch it between calls, and closes it."""
    adapter_class: type[MultiAgentAdapter] | None = None
    """The interface, if there are several agents."""
    first_index: int = 0
    """What a factory got as `index` for the first copy."""

    @property
    def is_vector(self) -> bool:
        return isinstance(self.envs[0], VectorEnv)

    @property
    def size(self) -> int:
        return int(self.envs[0].num_envs) if self.is_vector else len(self.envs)

    def adapters(self) -> list[MultiAgentAdapter]:
        assert self.adapter_class is not None
        return [self.adapter_class(env) for env in self.envs]

    def shares_with(self, other: "EnvSet") -> bool:
        return any(core(mine) is core(theirs) for mine in self.envs for theirs in other.envs)

    def close(self) -> None:
        with ExitStack() as closing:  # One that fails to close does not keep the others open.
            for env in [] if self.borrowed else self.envs:
                if hasattr(env, "close"):
                    closing.callback(env.close)


class EnvConfig(dict[str, Any]):
    """A single config argument, with the attributes that environments written for RLlib read."""

    worker_index = num_workers = vector_index = 0


class Shard(NamedTuple):
    """Which of a run's copies a process builds. Workers count from 1, as in RLlib."""

    worker: int = 0
    workers: int = 0
    first: int = 0


def make_envs(
    env: Any,
    config: Mapping[str, Any] | None,
    count: int | None,
    default_count: int = 1,
    share: Shard = Shard(),  # noqa: B008
) -> EnvSet:
    """`count` copies, or if it is None `default_count`, or as many as an instance holds.

    Agents that act at once share the default: it is lowered to give about `_AGENTS_AT_ONCE`.
    """
    if config is not None and not isinstance(config, Mapping):
        raise SettingsError(f"env_config is {describe(config)}. Give a dict.")
    name, source = name_of(env), resolve(env)
    if not callable(source) or is_instance(source):
        if config:
            raise SettingsError(
                "env_config cannot reach an environment that is already built. "
                "Pass its class, id or factory in place of the instance."
            )
        return _counted(EnvSet([without_checks(source)], name, True, _kind_of(source, name)), count)

    env_set = EnvSet([], name, borrowed=False)
    try:
        while (index := len(env_set.envs)) < (count or default_count):
            made = _construct(source, name, config or {}, index, share)
            if not index:
                env_set = EnvSet([], name, False, _kind_of(made, name))
                default_count = default_copies(replace(env_set, envs=[made]), default_count)
            if index and core(made) is core(env_set.envs[0]):
                env_set = EnvSet(env_set.envs[:1], name, True, env_set.adapter_class)
                break
            if not index and any(core(held) is core(made) for held in _held_by(source)):
                env_set = EnvSet([made], name, True, env_set.adapter_class)
                break
            env_set.envs.append(made)
            if env_set.is_vector:
                break
        return _counted(replace(env_set, first_index=share.first), count)
    except BaseException:
        env_set.close()
        raise


def default_copies(env_set: EnvSet, most: int) -> int:
    if env_set.adapter_class is None or env_set.adapter_class.takes_turns:
        return most
    agents = len(env_set.adapter_class(env_set.envs[0]).possible_agents()) or 1
    return min(most, max(_AGENTS_AT_ONCE // agents, 1))


def takes_config(env: Any) -> bool:
    """False for an instance, and for a factory that has no parameter but `index`."""
    return isinstance(env, str | Registered) or (
        not is_instance(env) and bool(_parameters(env).keys() - {"index"})
    )


def core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def layers(env: Any) -> list[Any]:
    """The environment's wrappers from the outside in, then the environment itself."""
    found = [env]
    while hasattr(inner := getattr(found[-1], "__dict__", {}).get("env"), "step"):
        if any(inner is layer for layer in found) or core(found[-1]) is found[-1]:
            break
        found.append(inner)
    return found


def name_of(env: Any) -> str:
    if isinstance(env, str | Registered):
        return env if isinstance(env, str) else env.id
    kind = env if hasattr(env, "__qualname__") else type(core(env))
    name = f"{kind.__module__}:{kind.__qualname__}"
    if is_instance(env):
        # It may carry wrappers and arguments that its id would not bring back.
        return f"an instance of {getattr(getattr(env, 'spec', None), 'id', name)}"
    return name


def is_instance(env: Any) -> bool:
    return not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset")


def holder_of(env: Any, name: str) -> Any:
    """The outermost layer with this attribute, as a wrapper may narrow the mask; else None."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def resolve(env: Any) -> Any:
    """An instance, or something to call for one."""
    if not isinstance(env, str):
        return getattr(env, "env", env) if inspect.ismodule(env) else env  # As PettingZoo's are.
    env_id = env
    if env.endswith(".py"):
        own = importing.defined_in(importing.module_of(f"{env}:Name")[0])
        raise EnvError(f'Name an environment in the file, as "{env}:Name". It defines: {own}.')
    if ":" in env and not is_registered(env):
        module, env_id = importing.module_of(env)
        if hasattr(module, env_id):
            return getattr(module, env_id)
        if not any(env_id in (spec.id, spec.name) for spec in gym.registry.values()):
            raise EnvError(f"{importing.missing(module, env_id)} Nor does it register that id.")
    return Registered(env_id)


def _construct(
    source: Callable[..., Any], name: str, config: Mapping[str, Any], index: int, share: Shard
) -> Any:
    try:
        registered = isinstance(source, Registered)
        parameters = _parameters(source.creator() if isinstance(source, Registered) else source)
        keywords = dict(config)
        single = _config_parameter(parameters, config)
        if single is not None and (
            config or not (registered or single.default is not single.empty)
        ):
            packed = EnvConfig(config)
            packed.vector_index = index
            packed.worker_index, packed.num_workers = share.worker, share.workers
            keywords = {single.name: packed}
        if "index" in parameters and "index" not in config and not registered:
            keywords["index"] = share.first + index
        return without_checks(source(**keywords))
    except MaskRLError:
        raise
    except Exception as error:
        raise EnvError(
            f"Building {name} with env_config={dict(config)} raised {type(error).__name__}: "
            f"{error}\nCheck env_config against its constructor."
        ) from error


def _held_by(factory: Any) -> list[Any]:
    """The environments that a function such as `lambda: env` refers to."""
    try:
        names = inspect.getclosurevars(factory)
    except (TypeError, ValueError):
        return []
    return [x for x in [*names.nonlocals.values(), *names.globals.values()] if is_instance(x)]


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _config_parameter(
    parameters: dict[str, inspect.Parameter], config: Mapping[str, Any]
) -> inspect.Parameter | None:
    """The parameter that takes the whole config as one dict, if the constructor has one."""
    named = [p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = [p for p in named if p.name != "index"]
    if not named or named[0].name in config or (config and set(config) <= set(parameters)):
        return None
    first = named[0]
    last_word = first.name.lower().rpartition("_")[2]
    is_only_need = len(named) == 1 and first.default is first.empty and bool(config)
    return first if last_word.startswith(_CONFIG_WORDS) or not last_word or is_only_need else None


def _kind_of(env: Any, name: str) -> type[MultiAgentAdapter] | None:
    """Refuses what is no environment."""
    if not is_instance(env):
        raise EnvError(
            f"env gave {describe(env)}, which has no reset and step. Give a registered id, "
            '"module:Name", "file.py:Name", a class, a factory or an instance.'
        )
    if hasattr(env, "step_wait") and not isinstance(env, VectorEnv):
        raise EnvError(
            f"{name} is a Stable-Baselines3 VecEnv. Pass the factory that it was made from, and "
            "set num_envs."
        )
    if not isinstance(env, VectorEnv) and (kind := adapter_class_for(env)):
        return kind
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    for attribute in (f"{prefix}observation_space", f"{prefix}action_space"):
        if not isinstance(space := getattr(env, attribute, None), gym.Space):
            raise EnvError(f"{name}.{attribute} is {describe(space)}. Set it to a Gymnasium space.")
    return None


def _counted(env_set: EnvSet, count: int | None) -> EnvSet:
    if count not in (None, env_set.size):
        what = f"a vector environment of {env_set.size}" if env_set.is_vector else "one instance"
        raise SettingsError(
            f"num_envs={count}, but env is {what}, and copying an environment loses its state. "
            "Leave num_envs out, or pass a factory that builds a new one each time: "
            f"PPO(lambda: MyEnv(...), num_envs={count})."
        )
    return env_set
