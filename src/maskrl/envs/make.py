"""Turns what the user passes as `env` into live environments, and looks through their wrappers."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from maskrl.envs import importing
from maskrl.envs.construction import Shard, construct, parameters_of
from maskrl.envs.gym_compat import describe_old_space, without_checks
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter, adapter_class_for
from maskrl.envs.open_spiel import PREFIX, GameFactory, is_open_spiel
from maskrl.envs.registry import Registered, is_registered
from maskrl.errors import EnvError, SettingsError
from maskrl.spec.spaces import describe

DEFAULT_ENVS = 16
"""The copies that a run collects from, unless it or its algorithm says otherwise."""
DEFAULT_ROLLOUT = 2048
"""Likewise, the decisions that those copies make between two updates."""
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
    """Whether the instance is the user's, who also closes it."""
    adapter_class: type[MultiAgentAdapter] | None = None
    """The adapter for its multi-agent interface, or None if it has one agent."""
    first_index: int = 0
    """What a factory got as `index` for the first copy."""
    is_private: bool = False
    """Whether it was built from a class or an id, so that no function of the user's has kept it."""

    @property
    def is_vector(self) -> bool:
        return isinstance(self.envs[0], VectorEnv)

    @property
    def size(self) -> int:
        """The number of copies, including those inside a vector environment."""
        return int(self.envs[0].num_envs) if self.is_vector else len(self.envs)

    def reachable_copies(self) -> list[Any]:
        """Return the copies, or a vector environment itself if they are out of reach in it."""
        inner = unwrapped(self.envs[0])
        return list(inner.envs if isinstance(inner, SyncVectorEnv) else self.envs)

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
        return _build_copies(source, name, config, count, default_count, shard)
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
    if is_open_spiel(env, "Game"):
        return GameFactory(env)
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
    if isinstance(env, GameFactory):
        env = env.game
    if is_open_spiel(env, "Game"):
        return f"{PREFIX}{env}"
    if isinstance(env, partial):
        return f"a partial of {name_of(env.func)}"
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
    return not is_instance(env) and any(name != "index" for name in parameters_of(env))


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
    config: Mapping[str, Any] | None,
    count: int | None,
    default_count: int,
    shard: Shard,
) -> EnvSet:
    """Call the factory for each copy. If one fails or is refused, those built so far are closed.

    A factory that hands out an existing instance gives a borrowed set of that one.
    """
    first = construct(factory, name, config, 0, shard)
    is_held = any(_is_same(held, first) for held in _held_by(factory))
    is_private = isinstance(factory, type | Registered | GameFactory)
    env_set = EnvSet([first], name, is_held, first_index=shard.first_index, is_private=is_private)
    try:
        env_set = replace(env_set, adapter_class=_check_interface(first, name))
        default_count = default_copies(env_set, default_count)
        if not (env_set.borrowed or env_set.is_vector):
            for index in range(1, count or default_count):
                env = construct(factory, name, config, index, shard)
                if _is_same(env, first):
                    env_set = replace(env_set, envs=[first], borrowed=True)
                    break
                env_set.envs.append(env)
        _check_count(env_set, count)
    except BaseException:
        with suppress(Exception):  # The first error is the one to see.
            env_set.close()
        raise
    return env_set


def _held_by(factory: Any) -> list[Any]:
    """Return the environments that a function such as `lambda: env` refers to."""
    try:
        closure = inspect.getclosurevars(factory)
    except (TypeError, ValueError):
        return []
    held = []
    for value in [*closure.nonlocals.values(), *closure.globals.values()]:
        with suppress(Exception):  # Any object may be here, and raise anything for a name it lacks.
            if not inspect.ismodule(value) and is_instance(value):
                held.append(value)
    return held


def _check_interface(env: Any, name: str) -> type[MultiAgentAdapter] | None:
    """Refuse what is no environment. Returns the adapter class if it has several agents."""
    _refuse_foreign_vector(env, name)
    if not is_instance(env):
        raise EnvError(
            f"env gave {describe(env)}, which has no reset and step. Give a registered id, "
            '"module:Name", "file.py:Name", a class, a factory or an instance.'
        )
    if isinstance(env, VectorEnv):
        _check_spaces(env, name, ("single_observation_space", "single_action_space"))
        return None
    adapter_class = adapter_class_for(env)
    if adapter_class is None:
        _check_spaces(env, name, ("observation_space", "action_space"))
    return adapter_class


def _refuse_foreign_vector(env: Any, name: str) -> None:
    """Refuse other libraries' vector environments, which reset unlike Gymnasium's."""
    modules = {x.__module__ for x in type(env).__mro__}
    if any(x.startswith(("supersuit.vector", "supersuit.aec_vector")) for x in modules):
        raise EnvError(
            f"{name} is one of SuperSuit's vector environments, which do not follow Gymnasium's "
            "interface. Pass a factory of the environment inside it, and set num_envs. Several "
            "agents need no conversion."
        )
    if "ray.rllib.env.vector_env" in modules:
        kind = "an RLlib VectorEnv"
    elif is_instance(env) and hasattr(env, "step_wait") and not isinstance(env, VectorEnv):
        kind = "a Stable-Baselines3 VecEnv"
    else:
        return
    raise EnvError(f"{name} is {kind}. Pass the factory that it was made from, and set num_envs.")


def _check_spaces(env: Any, name: str, attributes: tuple[str, ...]) -> None:
    for attribute in attributes:
        space = getattr(env, attribute, None)
        if not isinstance(space, gym.Space):
            fault = describe_old_space(space) or f"{describe(space)}. Set it to a Gymnasium space."
            raise EnvError(f"{name}.{attribute} is {fault}")


def _check_count(env_set: EnvSet, count: int | None) -> None:
    if count not in (None, env_set.size):
        what = f"a vector environment of {env_set.size}" if env_set.is_vector else "one instance"
        raise SettingsError(
            f"num_envs={count}, but env is {what}, and copying an environment loses its state. "
            "Leave num_envs out, or pass a factory that builds a new one each time: "
            f"PPO(lambda: MyEnv(...), num_envs={count})."
        )


def time_limit_of(env_set: EnvSet, max_steps: int | None = None) -> int | None:
    """Return the length at which a single agent's episodes are truncated, if anything says so."""
    if env_set.adapter_class is not None:
        return None
    first = env_set.reachable_copies()[0]
    limits = [getattr(x, "_max_episode_steps", None) for x in layers(first)]
    return min((int(x) for x in [*limits, max_steps] if x), default=None)
