"""Parses the text of flags into the values that the library takes."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from maskrl.errors import SettingsError


def parse_value(text: str) -> Any:
    """Parse a flag's text as a JSON or Python literal. Other text is returned as it is."""
    for parse in (json.loads, ast.literal_eval):
        try:
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(text)
        except (RecursionError, MemoryError):  # Python's parser has a stack of its own.
            raise SettingsError(f"{text[:20]}... is nested too deep. Flatten it.") from None
    return None if text == "none" else text


def parse_sizes(text: str) -> Any:
    """Parse "128,128" or "[128, 128]" as a list, and "none" as None."""
    if text.lower() == "none":
        return None
    return [parse_value(size) for size in re.findall(r"[^\s,()\[\]]+", text)]


def parse_pairs(flag: str, texts: tuple[str, ...]) -> dict[str, Any]:
    """Merge the texts of a repeated flag, each KEY=VALUE or a JSON object, into one dict."""
    merged: dict[str, Any] = {}
    for text in texts:
        pairs = _parse_pairs(text)
        if not isinstance(pairs, dict):
            raise SettingsError(f"{flag} is {text!r}. Write KEY=VALUE, or a JSON object.")
        merged |= pairs
    return merged


def env_config_of(texts: tuple[str, ...]) -> dict[str, Any] | None:
    """Parse --env-config. Without it the result is None, so that a run's own config applies."""
    return parse_pairs("--env-config", texts) if texts else None


def _parse_pairs(text: str) -> Any:
    """Parse KEY=VALUE or a JSON object. Only malformed text gives anything but a dict."""
    if text.lstrip().startswith("{"):
        return parse_value(text)
    key, equals, value = text.partition("=")
    return {key: parse_value(value)} if equals else None
