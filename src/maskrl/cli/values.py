"""From the text of flags and config files to the values that the library takes."""

import ast
import json
import re
import tomllib
from contextlib import suppress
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


def value_of(text: str) -> Any:
    """A flag's text as the JSON or Python literal that it spells, or else as it is."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return None if text == "none" else text


def sizes_of(text: str) -> Any:
    """ "128,128" or "[128, 128]" as a list."""
    return (
        None
        if text.lower() == "none"
        else [value_of(x) for x in re.findall(r"[^\s,()\[\]]+", text)]
    )


def pairs_of(flag: str, texts: tuple[str, ...]) -> dict[str, Any]:
    """Each text is KEY=VALUE or a JSON object."""
    config: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if text.lstrip().startswith("{") and isinstance(parsed := value_of(text), dict):
            config |= parsed
        elif equals and not text.lstrip().startswith("{"):
            config[key] = value_of(value)
        else:
            raise SettingsError(f"{flag} is {text!r}. Write KEY=VALUE, or a JSON object.")
    return config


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
