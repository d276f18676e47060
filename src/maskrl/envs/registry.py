"""Ids in Gymnasium's and PettingZoo's registries."""

import importlib.util
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from maskrl.errors import EnvError, SettingsError


@dataclass(frozen=True)
class Registered:
    id: str

    def __call__(self, **keywords: Any) -> Any:
        if (interface := _in_pettingzoo(self.id)) is not None:
            import pettingzoo

            return pettingzoo.make(interface, self.id, **keywords)
        try:
            # Gymnasium's checker would repeat, as warnings, what is checked here on every step.
            return gym.make(self.id, **{"disable_env_checker": True, **keywords})
        except gym.error.Error as error:
            if (full := _with_namespace(self.id)) is not None:
                raise EnvError(f"Cannot open {self.id!r}. Did you mean {full!r}?") from error
            extra = "/" in self.id and not importlib.util.find_spec("pettingzoo")
            raise EnvError(
                f"Cannot open {self.id!r}: {error}\nGive a registered Gymnasium or PettingZoo id, "
                '"module:Name" or "file.py:Name".'
                + ' For PettingZoo: pip install "maskrl[pettingzoo]".'
                * extra
            ) from error

    def creator(self) -> Any:
        spec = gym.registry.get(self.id)
        entry = None if spec is None else spec.entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry


def registrations(env: Any) -> dict[str, bytes]:
    """Gymnasium's registry, for a process that has not run the script. Factories use any id."""
    found, in_use = {}, _newest(env, gym.registry)
    for name, spec in list(gym.registry.items()):
        try:
            if name == in_use or str(spec.entry_point).startswith("__main__:"):
                spec = replace(spec, entry_point=Registered(name).creator())
            found[name] = cloudpickle.dumps(spec)
        except Exception as error:
            if name == in_use:
                raise unsendable("env", error) from error
    return found


def register(entries: dict[str, bytes], env: Any) -> None:
    in_use = _newest(env, entries)
    for name, entry in entries.items():
        try:
            gym.registry[name] = pickle.loads(entry)
        except Exception:
            if name == in_use:  # Any other may need a package that is not here.
                raise


def _newest(env: Any, ids: Iterable[str]) -> str | None:
    """The id that `env` stands for, which may lack its version."""
    wanted = env.id if isinstance(env, Registered) else None
    versions = [x for x in ids if wanted in (x, x.rpartition("-v")[0])]
    return max(versions, key=lambda x: (len(x), x), default=None)


def unsendable(what: str, error: Exception) -> SettingsError:
    return SettingsError(
        f"{what} cannot be sent to a worker: {error}. Create locks, files and connections "
        "inside the environment's constructor or the hook, not in what refers to them."
    )


def is_registered(name: str) -> bool:
    return name in gym.registry or _in_pettingzoo(name) is not None


def _with_namespace(name: str) -> str | None:
    families = ("classic", "atari", "butterfly", "sisl")
    return next((full for x in families if _in_pettingzoo(full := f"{x}/{name}")), None)


def _in_pettingzoo(name: str) -> Any:
    """The interface that PettingZoo has this id under, or None. Parallel is the faster."""
    if name in gym.registry or not importlib.util.find_spec("pettingzoo"):
        return None
    import pettingzoo

    for interface in ("parallel", "aec"):
        specs = getattr(pettingzoo, f"{interface}_registry", {})
        if any(name in (x, x.replace("-v", "_v"), x.rpartition("-v")[0]) for x in specs):
            return interface
    return None
