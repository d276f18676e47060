"""Reads settings from a TOML, YAML or JSON file."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from maskrl.data.formats.text import open_text
from maskrl.errors import SettingsError

MOST_DEPTH = 64
"""How deep a config's lists and tables may nest."""
MOST_REPEATED = 10**6
"""How many values a config may gain by referring to the same list or table again."""
_TOO_DEEP = f"it is nested over {MOST_DEPTH} deep. Flatten it."


def read_config(path: Path) -> dict[str, Any]:
    """Read a TOML, YAML or JSON file of settings. Keys may be spelt with dashes, as flags are."""
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".yaml", ".yml", ".json"):
        raise SettingsError(f"{path} is not named .toml, .yaml or .json. Rename it to its format.")
    try:
        with open_text(path) as file:
            text = file.read()
        if suffix == ".toml":
            # A dotted key takes time and memory in the square of its length.
            if any(piece.count(".") > MOST_DEPTH**2 // 4 for piece in re.split("[=,\n]", text)):
                raise ValueError(_TOO_DEEP)
            values = tomllib.loads(text)
        elif suffix == ".json":
            values = json.loads(text, object_pairs_hook=_dict_without_repeats)
        else:
            values = yaml.load(text, _YamlLoader)
        if not isinstance(values, dict):
            raise ValueError("it holds no table of names and values")
        check_extent(values)
        pairs = [(str(key).replace("-", "_"), value) for key, value in values.items()]
        return _dict_without_repeats(pairs)
    except RecursionError:
        raise SettingsError(f"Cannot read the settings in {path}: {_TOO_DEEP}") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read the settings in {path}: {error}") from error


def check_extent(config: Any) -> None:
    """Raise a `ValueError` if a config, or its YAML nodes, nest too deep or repeat too much."""
    sizes: dict[int, int] = {}
    repeated = 0

    def size_of(value: Any, depth: int) -> int:
        nonlocal repeated
        if isinstance(value, yaml.Node):
            value = value.value
        if isinstance(value, str) and len(value) > 100:  # A long text counts as many values.
            children: Any = ()
        elif isinstance(value, Mapping):
            children = value.values()
        elif isinstance(value, list | tuple):
            children = value
        else:
            return 1
        if id(value) in sizes:
            repeated += sizes[id(value)]
            if repeated > MOST_REPEATED:
                raise ValueError(f"its aliases repeat over {MOST_REPEATED:,} values. Use fewer.")
            return sizes[id(value)]
        if depth > MOST_DEPTH:
            raise ValueError(_TOO_DEEP)
        sizes[id(value)] = 1 + len(value) + sum(size_of(child, depth + 1) - 1 for child in children)
        return sizes[id(value)]

    size_of(config, 0)


class _YamlLoader(yaml.SafeLoader):
    """A safe YAML loader that refuses a repeated key, and unlike YAML 1.1 reads 3e-4 as a float."""

    def construct_document(self, node: yaml.Node) -> Any:
        check_extent(node)  # Merge keys copy what they refer to while the values are built.
        return super().construct_document(node)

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
