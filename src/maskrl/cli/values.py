"""From the text of flags to the values that the library takes."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from maskrl.errors import SettingsError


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
