"""Settings in TOML, YAML or JSON."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from maskrl.errors import SettingsError


class _Loader(yaml.SafeLoader):
    """Reads 3e-4 as a number, which YAML 1.1 does not, and refuses a key given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    "-+.0123456789",
)


def read_config(path: Path) -> dict[str, Any]:
    """A TOML, YAML or JSON file of settings. Keys may be spelt with dashes, as flags are."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml", ".json"):
        raise SettingsError(f"{path} is not named .toml, .yaml or .json. Rename it to its format.")
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # PowerShell writes UTF-16.
        if suffix == ".toml":
            values = tomllib.loads(text)
        elif suffix == ".json":
            values = json.loads(text, object_pairs_hook=_unique)
        else:
            values = yaml.load(text, _Loader)
        if not isinstance(values, dict):
            raise ValueError("it holds no table of names and values")
        return _unique([(str(key).replace("-", "_"), value) for key, value in values.items()])
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read the settings in {path}: {error}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values
