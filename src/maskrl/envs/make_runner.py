"""Chooses the runner for a set of single-agent environments."""

from collections.abc import Iterator

from maskrl.envs.make import EnvSet
from maskrl.envs.runner import EnvHooks, EnvRunner
from maskrl.envs.serial import SerialEnvRunner
from maskrl.envs.vector import VectorEnvRunner
from maskrl.errors import SettingsError


def make_runner(
    env_set: EnvSet, seeds: Iterator[int], hooks: EnvHooks, max_steps: int | None = None
) -> EnvRunner:
    """Return a serial or a vector runner, whichever these environments need."""
    if not env_set.is_vector:
        return SerialEnvRunner(env_set.envs, seeds, hooks, max_steps)
    if max_steps is not None:
        raise SettingsError(
            "A step limit cannot cut one copy of a vector environment. Wrap the copies in "
            "gymnasium.wrappers.TimeLimit."
        )
    return VectorEnvRunner(env_set.envs[0], seeds, hooks)
