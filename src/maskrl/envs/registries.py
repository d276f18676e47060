"""Ids in Gymnasium's and PettingZoo's registries."""

import importlib.util
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from maskrl.errors import EnvError


@dataclass(frozen=True)
class Registered:
    id: str
    spec: Any = None
    """Gymnasium's entry, for a process in which the id has not been registered."""

    def with_spec(self) -> "Registered":
        versions = [x for x in gym.registry.values() if self.id in (x.id, x.id.rpartition("-v")[0])]
        if not versions:
            return self
        spec = max(versions, key=lambda x: x.version or 0)
        return Registered(spec.id, replace(spec, entry_point=Registered(spec.id).creator()))

    def __call__(self, **keywords: Any) -> Any:
        if self.spec is not None:
            gym.registry[self.id] = self.spec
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
        spec = self.spec or gym.registry.get(self.id)
        entry = None if spec is None else spec.entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry


def registrations() -> dict[str, bytes]:
    """What the script and its imports have registered, for a factory that calls `gym.make`."""
    found = {}
    for name, spec in list(gym.registry.items()):
        if not str(spec.entry_point).startswith("gymnasium."):
            with suppress(Exception):  # Most are not the one in use.
                if str(spec.entry_point).startswith("__main__:"):
                    spec = replace(spec, entry_point=Registered(name).creator())
                found[name] = cloudpickle.dumps(spec)
    return found


def register(entries: dict[str, bytes]) -> None:
    for name in entries.keys() - gym.registry.keys():
        with suppress(Exception):
            gym.registry.setdefault(name, pickle.loads(entries[name]))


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
