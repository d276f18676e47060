"""Brings an RLlib config of any form to one flat dict of what its user has set."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from maskrl.errors import SettingsError
from maskrl.validation import is_number

_SECTIONS = {
    "_model_config",
    "_model_config_dict",
    "config",
    "debugging",
    "env_runners",
    "environment",
    "evaluation",
    "learners",
    "model",
    "model_config",
    "model_config_dict",
    "multi_agent",
    "multiagent",
    "offline_data",
    "resources",
    "rl_module",
    "rollouts",
    "training",
}
"""The keys of a config that hold further keys."""


def set_by_user(config: Any) -> dict[str, Any]:
    """Return the entries of an `AlgorithmConfig` that differ from those of a new one.

    It keeps no record of what was set, so a key that was set to its default is not among them.
    """
    defaults = rllib_class_of(config)().to_dict()
    changes = _changes(config.to_dict(), defaults)
    # RLlib fills these in from other keys.
    for derived in ("_is_frozen", "_is_atari", "simple_optimizer"):
        changes.pop(derived, None)
    return changes


def rllib_class_of(config: Any) -> type:
    """Return RLlib's own class of a config, since what a user's subclass sets is the user's."""
    classes = type(config).__mro__
    return next((x for x in classes if x.__module__.startswith("ray.rllib.")), type(config))


def is_search_space(value: Any) -> bool:
    """Tell whether this is, or holds, a range of values for Tune to try."""
    if isinstance(value, Mapping):
        return _is_search_dict(value) or any(map(is_search_space, value.values()))
    if isinstance(value, list | tuple):
        return any(map(is_search_space, value))
    return type(value).__module__.startswith(("ray.tune.", "hyperopt.", "optuna."))


def _is_search_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or len(value) != 1:
        return False
    return "grid_search" in value or isinstance(value.get("eval"), str)


def _has_keys(section: Any) -> bool:
    """Tell whether a section can be read: it is no search space, nor an object written as text."""
    if isinstance(section, Mapping):
        return not _is_search_dict(section)
    return not (isinstance(section, str) or is_search_space(section))


def _changes(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    changes = {}
    for key, value in values.items():
        default = defaults.get(key)
        if key in _SECTIONS and isinstance(value, Mapping) and isinstance(default, Mapping):
            changes[key] = _changes(value, default)
        elif repr(value) != repr(default):  # Arrays and RLlib's specs have no usable ==.
            changes[key] = value
    return changes


def _changed_fields(section: Any) -> dict[str, Any]:
    """Return what was set in a section that is an object, such as a `DefaultModelConfig`."""
    fields = getattr(section, "__dict__", {})
    section_class = type(section)
    return _changes(fields, vars(section_class())) if is_dataclass(section_class) else fields


def only_experiment(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the experiment in a Tune file, or else the config itself."""
    experiments = [
        value
        for value in config.values()
        if isinstance(value, Mapping) and {"run", "config"} <= value.keys()
    ]
    if len(experiments) > 1:
        raise SettingsError(f"The config has the experiments {list(config)}. Give one of them.")
    return experiments[0] if experiments else config


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a config's sections into one dict.

    Sections win over the top level, `model_config` over other sections, and a module's own
    `model_config` over all.
    """
    values = {}
    sections = {name for name in config.keys() & _SECTIONS if _has_keys(config[name])}
    if config.get("enable_rl_module_and_learner") is True:
        sections.discard("model")  # The new stack ignores it, and params.json still has it.
    for key, value in config.items():
        is_unused = is_number(value) and value == -1  # RLlib's mark for a key that is not in use.
        if key not in sections and not is_unused:
            values[key] = value
    for name in sorted(sections, key=lambda name: ("model_config" in name, name)):
        section = config[name]
        if not isinstance(section, Mapping):
            section = _changed_fields(section)
        values |= flatten(section)
    module_spec = values.get("_rl_module_spec", values.get("rl_module_spec"))
    model_config = getattr(module_spec, "model_config", None)
    if model_config is not None:
        values |= flatten({"model_config": model_config})
    return values
