"""Reads settings from a TOML, YAML or JSON file."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from maskrl.errors import SettingsError


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML, YAML or JSON file of settings. Keys may be spelt with dashes, as flags are."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml", ".json"):
        raise SettingsError(f"{path} is not named .toml, .yaml or .json. Rename it to its format.")
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # PowerShell writes UTF-16.
        if suffix == ".toml":
            values = tomllib.loads(text)
        elif suffix == ".json":
            values = json.loads(text, object_pairs_hook=_dict_without_repeats)
        else:
            values = yaml.load(text, _YamlLoader)
        if not isinstance(values, dict):
            raise ValueError("it holds no table of names and values")
        pairs = [(str(key).replace("-", "_"), value) for key, value in values.items()]
        return _dict_without_repeats(pairs)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read the settings in {path}: {error}") from error


class _YamlLoader(yaml.SafeLoader):
    """A safe YAML loader that refuses a repeated key, and unlike YAML 1.1 reads 3e-4 as a float."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _check_no_repeats([key.value for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    "-+.0123456789",
)


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _check_no_repeats([key for key, _ in pairs])
    return dict(pairs)


def _check_no_repeats(keys: list[str]) -> None:
    seen = set()
    for key in keys:
        if key in seen:
            raise ValueError(f"{key!r} is given twice")
        seen.add(key)
