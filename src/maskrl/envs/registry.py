"""Opens ids of Gymnasium, PettingZoo and OpenSpiel, and carries registrations to workers."""

import importlib.util
import pickle
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from maskrl.envs import open_spiel
from maskrl.errors import EnvError, SettingsError

_PETTINGZOO_FAMILIES = ("classic", "atari", "butterfly", "sisl")


@dataclass(frozen=True)
class Registered:
    """A factory for the environment with this id, in any registry."""

    id: str

    def __call__(self, **keywords: Any) -> Any:
        if self.id.startswith(open_spiel.PREFIX):
            return open_spiel.GameFactory(open_spiel.load_game(self.id, keywords))()
        interface = _pettingzoo_interface(self.id)
        if interface is not None:
            import pettingzoo

            return pettingzoo.make(interface, self.id, **keywords)
        try:
            # Gymnasium's checker would repeat, as warnings, what is checked here on every step.
            return gym.make(self.id, **{"disable_env_checker": True, **keywords})
        except gym.error.Error as error:
            if self._spec() is not None:  # The id is known, so its constructor has raised.
                raise
            raise self._cannot_open(error) from error

    def creator(self) -> Any:
        """Return the class or function that Gymnasium has under this id, or None."""
        spec = self._spec()
        if spec is None:
            return None
        entry_point = spec.entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point

    def keywords(self) -> dict[str, Any]:
        """Return what Gymnasium's registration passes to that class or function."""
        spec = self._spec()
        return {} if spec is None else spec.kwargs

    def _spec(self) -> EnvSpec | None:
        return gym.registry.get(_versioned_id(self, gym.registry) or self.id)

    def _cannot_open(self, error: Exception) -> EnvError:
        full_id = _with_family(self.id)
        if full_id is not None:
            return EnvError(f"Cannot open {self.id!r}. Did you mean {full_id!r}?")
        message = (
            f"Cannot open {self.id!r}: {error}\nGive a registered Gymnasium or PettingZoo id, "
            '"module:Name" or "file.py:Name".'
        )
        if "/" in self.id and not importlib.util.find_spec("pettingzoo"):
            message += ' For PettingZoo: pip install "maskrl[pettingzoo]".'
        return EnvError(message)


def registrations(env: Any) -> dict[str, bytes]:
    """Pickle Gymnasium's registry, for a process that has not run the user's script.

    All of it is taken, since a factory may use any id. Only the entry for `env` must pickle.
    """
    entries = {}
    in_use = _versioned_id(env, gym.registry)
    for name, spec in list(gym.registry.items()):
        try:
            if name == in_use or str(spec.entry_point).startswith("__main__:"):
                spec = replace(spec, entry_point=Registered(name).creator())
            entries[name] = cloudpickle.dumps(spec)
        except Exception as error:
            if name == in_use:
                raise unsendable_error("env", error) from error
    return entries


def register(entries: dict[str, bytes], env: Any) -> None:
    """Add the result of `registrations` to this process's registry."""
    in_use = _versioned_id(env, entries)
    for name, entry in entries.items():
        try:
            gym.registry[name] = pickle.loads(entry)
        except Exception:
            if name == in_use:  # Any other may need a package that is not here.
                raise


def _versioned_id(env: Any, ids: Iterable[str]) -> str | None:
    """Return the id that `env` stands for: the newest version, if it names none."""
    if not isinstance(env, Registered):
        return None
    versions = [x for x in ids if env.id in (x, _without_version(x))]
    return max(versions, key=lambda version: (len(version), version), default=None)


def _without_version(env_id: str) -> str:
    return env_id.rpartition("-v")[0]


def unsendable_error(what: str, error: Exception) -> SettingsError:
    """Return the error for an argument that cannot be pickled for a worker."""
    return SettingsError(
        f"{what} cannot be sent to a worker: {error}. Create locks, files and connections "
        "inside the environment's constructor or the hook, not in what refers to them."
    )


def is_registered(name: str) -> bool:
    """Whether this is an id of Gymnasium, PettingZoo or OpenSpiel."""
    is_game = name.startswith(open_spiel.PREFIX)
    return is_game or name in gym.registry or _pettingzoo_interface(name) is not None


def _with_family(name: str) -> str | None:
    """Return the PettingZoo id that is this name with its family in front, if there is one."""
    for family in _PETTINGZOO_FAMILIES:
        full_id = f"{family}/{name}"
        if _pettingzoo_interface(full_id) is not None:
            return full_id
    return None


def _pettingzoo_interface(name: str) -> Any:
    """Return the interface that PettingZoo has this id under, or None. Parallel is the faster."""
    if name in gym.registry or not importlib.util.find_spec("pettingzoo"):
        return None
    import pettingzoo

    for interface in ("parallel", "aec"):
        specs = getattr(pettingzoo, f"{interface}_registry", {})
        if any(name in (x, x.replace("-v", "_v"), _without_version(x)) for x in specs):
            return interface
    return None
