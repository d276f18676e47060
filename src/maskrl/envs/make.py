"""Turns what the user passes as `env` into live environments, and looks through their wrappers."""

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
"""How the last word of a parameter's name starts if it takes the whole config."""
_AGENTS_AT_ONCE = 64
"""About how many agents act at once, over all copies, when the number of copies is the default."""


@dataclass(frozen=True)
class EnvSet:
    """The live copies of one environment."""

    envs: list[Any]
    """Single environments, or one vector environment."""
    name: str
    """The name that a run records. It is reopened from this only if it is a registered id."""
    borrowed: bool
    """Whether the user holds the instance, so may touch it between calls, and closes it."""
    adapter_class: type[MultiAgentAdapter] | None = None
    """The adapter for its multi-agent interface, or None if it has one agent."""
    first_index: int = 0
    """What a factory got as `index` for the first copy."""

    @property
    def is_vector(self) -> bool:
        return isinstance(self.envs[0], VectorEnv)

    @property
    def size(self) -> int:
        """The number of copies, including those inside a vector environment."""
        return int(self.envs[0].num_envs) if self.is_vector else len(self.envs)

    def adapters(self) -> list[MultiAgentAdapter]:
        """Return a new adapter for each copy of a multi-agent environment."""
        assert self.adapter_class is not None
        return [self.adapter_class(env) for env in self.envs]

    def shares_with(self, other: "EnvSet") -> bool:
        """Whether some environment is in both sets, under whatever wrappers."""
        return any(_is_same(env, other_env) for env in self.envs for other_env in other.envs)

    def close(self) -> None:
        """Close the environments, unless they are borrowed."""
        if self.borrowed:
            return
        with ExitStack() as closing:  # One that fails to close does not keep the others open.
            for env in self.envs:
                if hasattr(env, "close"):
                    closing.callback(env.close)


class EnvConfig(dict[str, Any]):
    """A single config argument, with the attributes that environments written for RLlib read."""

    worker_index = 0
    num_workers = 0
    vector_index = 0


class Shard(NamedTuple):
    """The part of a run's copies that one process builds."""

    worker: int = 0
    """The worker's number. They count from 1, as in RLlib."""
    workers: int = 0
    """How many workers the run has."""
    first_index: int = 0
    """The index of this process's first copy, among those of the whole run."""


def make_envs(
    env: Any,
    config: Mapping[str, Any] | None,
    count: int | None,
    default_count: int = 1,
    shard: Shard = Shard(),  # noqa: B008
) -> EnvSet:
    """Build `count` copies of `env`, or borrow it if it is an instance.

    If `count` is None there are as many as an instance or a vector environment holds, or else
    `default_count`, as lowered by `default_copies`.
    """
    if config is not None and not isinstance(config, Mapping):
        raise SettingsError(f"env_config is {describe(config)}. Give a dict.")
    name = name_of(env)
    source = resolve(env)
    if callable(source) and not is_instance(source):
        return _build_copies(source, name, config or {}, count, default_count, shard)
    if config:
        raise SettingsError(
            "env_config cannot reach an environment that is already built. "
            "Pass its class, id or factory in place of the instance."
        )
    env_set = EnvSet(
        [without_checks(source)], name, borrowed=True, adapter_class=_check_interface(source, name)
    )
    _check_count(env_set, count)
    return env_set


def split_evenly(total: int, count: int) -> list[int]:
    """Split `total` into `count` shares that differ by at most 1, the larger ones first."""
    return [(total + count - 1 - index) // count for index in range(count)]


def default_copies(env_set: EnvSet, most: int) -> int:
    """Return how many copies to run by default: `most`, or fewer if many agents act at once."""
    if env_set.adapter_class is None or env_set.adapter_class.takes_turns:
        return most
    agent_count = len(env_set.adapter_class(env_set.envs[0]).possible_agents()) or 1
    return min(most, max(_AGENTS_AT_ONCE // agent_count, 1))


def resolve(env: Any) -> Any:
    """Return the instance that `env` stands for, or something to call for one."""
    if inspect.ismodule(env):  # PettingZoo's environments are modules with a factory, `env`.
        return getattr(env, "env", env)
    if not isinstance(env, str):
        return env
    if env.endswith(".py"):
        module, _ = importing.module_of(f"{env}:Name")
        raise EnvError(
            f'Name an environment in the file, as "{env}:Name". It defines: '
            f"{importing.defined_in(module)}."
        )
    if ":" not in env or is_registered(env):
        return Registered(env)
    module, name = importing.module_of(env)
    if hasattr(module, name):
        return getattr(module, name)
    if any(name in (spec.id, spec.name) for spec in gym.registry.values()):
        return Registered(name)
    raise EnvError(f"{importing.missing_name_message(module, name)} Nor does it register that id.")


def name_of(env: Any) -> str:
    """Return what messages and a run's record call this environment."""
    if isinstance(env, str):
        return env
    if isinstance(env, Registered):
        return env.id
    definition = env if hasattr(env, "__qualname__") else type(unwrapped(env))
    name = f"{definition.__module__}:{definition.__qualname__}"
    if is_instance(env):
        # It may carry wrappers and arguments that its id would not bring back.
        spec = getattr(env, "spec", None)
        return f"an instance of {getattr(spec, 'id', name)}"
    return name


def is_instance(env: Any) -> bool:
    """Whether this is a built environment, and not a class, a factory or a name."""
    return not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset")


def takes_config(env: Any) -> bool:
    """Whether an `env_config` can reach it: not an instance, nor a factory of `index` alone."""
    if isinstance(env, str | Registered):
        return True
    return not is_instance(env) and any(name != "index" for name in _parameters(env))


def unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def layers(env: Any) -> list[Any]:
    """Return the environment's wrappers from the outside in, then the environment itself."""
    chain = [env]
    while True:
        outer = chain[-1]
        inner = getattr(outer, "__dict__", {}).get("env")
        if not hasattr(inner, "step"):
            return chain
        if any(inner is layer for layer in chain) or unwrapped(outer) is outer:
            return chain
        chain.append(inner)


def holder_of(env: Any, name: str) -> Any:
    """Return the outermost layer with this attribute, as a wrapper may narrow the mask, or None."""
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def _is_same(env: Any, other: Any) -> bool:
    return unwrapped(env) is unwrapped(other)


def _build_copies(
    factory: Callable[..., Any],
    name: str,
    config: Mapping[str, Any],
    count: int | None,
    default_count: int,
    shard: Shard,
) -> EnvSet:
    """Call the factory for each copy. If a later one fails, those built so far are closed.

    A factory that hands out an existing instance gives a borrowed set of that one.
    """
    first = _construct(factory, name, config, 0, shard)
    adapter_class = _check_interface(first, name)
    env_set = EnvSet(
        [first], name, borrowed=False, adapter_class=adapter_class, first_index=shard.first_index
    )
    default_count = default_copies(env_set, default_count)
    if any(_is_same(held, first) for held in _held_by(factory)):
        env_set = replace(env_set, borrowed=True)
    try:
        if not (env_set.borrowed or env_set.is_vector):
            for index in range(1, count or default_count):
                env = _construct(factory, name, config, index, shard)
                if _is_same(env, first):
                    env_set = replace(env_set, envs=[first], borrowed=True)
                    break
                env_set.envs.append(env)
        _check_count(env_set, count)
    except BaseException:
        env_set.close()
        raise
    return env_set


def _construct(
    factory: Callable[..., Any], name: str, config: Mapping[str, Any], index: int, shard: Shard
) -> Any:
    """Build the copy that has this index in its shard."""
    try:
        return without_checks(factory(**_keywords_for(factory, config, index, shard)))
    except MaskRLError:
        raise
    except Exception as error:
        raise EnvError(
            f"Building {name} with env_config={dict(config)} raised {type(error).__name__}: "
            f"{error}\nCheck env_config against its constructor."
        ) from error


def _keywords_for(
    factory: Callable[..., Any], config: Mapping[str, Any], index: int, shard: Shard
) -> dict[str, Any]:
    """Return the factory's arguments: the config as keywords or as one dict, and maybe `index`."""
    is_id = isinstance(factory, Registered)
    parameters = _parameters(factory.creator() if isinstance(factory, Registered) else factory)
    keywords = dict(config)
    config_parameter = _config_parameter(parameters, config)
    if config_parameter is not None:
        # An empty config must not replace a default, nor what a registration passes.
        has_default = is_id or config_parameter.default is not config_parameter.empty
        if config or not has_default:
            env_config = EnvConfig(config)
            env_config.vector_index = index
            env_config.worker_index = shard.worker
            env_config.num_workers = shard.workers
            keywords = {config_parameter.name: env_config}
    if "index" in parameters and "index" not in config and not is_id:
        keywords["index"] = shard.first_index + index
    return keywords


def _config_parameter(
    parameters: dict[str, inspect.Parameter], config: Mapping[str, Any]
) -> inspect.Parameter | None:
    """Return the parameter that takes the whole config as one dict, if there is one."""
    named = [
        p for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "index"
    ]
    if not named:
        return None
    first = named[0]
    config_names_parameters = bool(config) and set(config) <= set(parameters)
    if first.name in config or config_names_parameters:
        return None
    last_word = first.name.lower().rpartition("_")[2]
    if last_word.startswith(_CONFIG_WORDS) or not last_word:  # Such as `lambda _: Shop()`.
        return first
    is_sole_and_required = len(named) == 1 and first.default is first.empty
    return first if is_sole_and_required and config else None


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _held_by(factory: Any) -> list[Any]:
    """Return the environments that a function such as `lambda: env` refers to."""
    try:
        closure = inspect.getclosurevars(factory)
    except (TypeError, ValueError):
        return []
    values = [*closure.nonlocals.values(), *closure.globals.values()]
    return [value for value in values if is_instance(value)]


def _check_interface(env: Any, name: str) -> type[MultiAgentAdapter] | None:
    """Refuse what is no environment. Returns the adapter class if it has several agents."""
    if not is_instance(env):
        raise EnvError(
            f"env gave {describe(env)}, which has no reset and step. Give a registered id, "
            '"module:Name", "file.py:Name", a class, a factory or an instance.'
        )
    if isinstance(env, VectorEnv):
        _check_spaces(env, name, ("single_observation_space", "single_action_space"))
        return None
    if hasattr(env, "step_wait"):
        raise EnvError(
            f"{name} is a Stable-Baselines3 VecEnv. Pass the factory that it was made from, and "
            "set num_envs."
        )
    adapter_class = adapter_class_for(env)
    if adapter_class is None:
        _check_spaces(env, name, ("observation_space", "action_space"))
    return adapter_class


def _check_spaces(env: Any, name: str, attributes: tuple[str, ...]) -> None:
    for attribute in attributes:
        space = getattr(env, attribute, None)
        if not isinstance(space, gym.Space):
            raise EnvError(f"{name}.{attribute} is {describe(space)}. Set it to a Gymnasium space.")


def _check_count(env_set: EnvSet, count: int | None) -> None:
    if count not in (None, env_set.size):
        what = f"a vector environment of {env_set.size}" if env_set.is_vector else "one instance"
        raise SettingsError(
            f"num_envs={count}, but env is {what}, and copying an environment loses its state. "
            "Leave num_envs out, or pass a factory that builds a new one each time: "
            f"PPO(lambda: MyEnv(...), num_envs={count})."
        )
