"""Imports the object that "module:Name" or "file.py:Name" names."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from maskrl.errors import SettingsError


def module_of(reference: str) -> tuple[ModuleType, str]:
    """Import the module before the colon. Returns it, and the name after the colon."""
    location, _, name = reference.rpartition(":")  # From the right: "C:\\envs\\shop.py:Shop".
    if not location or not name:
        raise SettingsError(
            f'{reference!r} names no object. Write "module:Name" or "file.py:Name".'
        )
    if location.endswith(".py"):
        return _import_file(Path(location).expanduser().resolve()), name
    try:
        return importlib.import_module(location), name
    except (ModuleNotFoundError, TypeError) as error:
        is_missing = f"{location}.".startswith(f"{getattr(error, 'name', None)}.")
        if not (is_missing or location.startswith(".")):
            raise  # The module is there, and its own code has failed.
        raise SettingsError(
            f"Cannot import {location!r} for {reference!r}: {error}. "
            'Install it, or write "file.py:Name".'
        ) from error


def import_object(reference: str) -> Any:
    """Return the object that "module:Name" or "file.py:Name" names."""
    module, name = module_of(reference)
    if not hasattr(module, name):
        raise SettingsError(missing_name_message(module, name))
    return getattr(module, name)


def missing_name_message(module: ModuleType, name: str) -> str:
    return f"{module.__name__} has no {name!r}. It defines: {defined_in(module)}."


def defined_in(module: ModuleType) -> str:
    """List, for a message, the classes and functions that a module defines itself."""
    names = [
        name
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", "") == module.__name__
    ]
    return ", ".join(names) or "nothing callable"


def _import_file(path: Path) -> ModuleType:
    """Import a file once, under its stem, with underscores appended while that name is taken."""
    if not path.is_file():
        raise SettingsError(f"{path} does not exist. Give a path from the current folder.")
    name = path.stem
    while name in sys.modules or _shadows_another(name, path):
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours.
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    vars(module)["__maskrl_renamed__"] = name != path.stem
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _shadows_another(name: str, path: Path) -> bool:
    """Whether `import name` would find another module than this file."""
    other = importlib.util.find_spec(name) if name.isidentifier() else None
    return other is not None and other.origin != str(path)
