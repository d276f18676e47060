"""What a cell of text spells: a number, a flag, a date, or a list or dict as a tool prints it."""

import ast
import json
import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

_FLAGS = dict.fromkeys(["true", "t", "yes", "y"], True) | dict.fromkeys(
    ["false", "f", "no", "n"], False
)
_NAMED_VALUES = {
    **_FLAGS,
    "true_": True,
    "false_": False,
    "null": None,
    "nan": math.nan,
    "inf": math.inf,
    "infinity": math.inf,
}
"""What a bare name means inside a list or dict, in any case."""

_ARRAY_TYPES = r"(?:array|tensor|Array|OrderedDict|(?:np|numpy)\.\w+)"
_STRUCTURE = re.compile(rf"[\[{{]|\(.*,|{_ARRAY_TYPES}\(|np\.(True|False)_", re.S)
"""The beginning of a list, a dict, a tuple or an array. An accountant's (2.5) is none of these."""
_SPACE_BETWEEN_ITEMS = re.compile(r"(?<=[\w.\]])\s+(?=[\w.\[]|-\S)")
_OBJECT = re.compile(r"<[\w.]+([ :][^<>]*)?>")
"""An object as Python prints it, such as <Job object at 0x7f>."""
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})/(?P<month>\d\d?)/(?P<day>\d\d?)\b")
_DAY_FIRST = re.compile(r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})\b")


def parse_cell(value: Any) -> Any:
    """Return the number, flag, list or dict that a cell of text spells, or None if it is blank.

    Anything else comes back as it is.
    """
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if not isinstance(value, str):
        return value
    text = value.strip()
    if not text:
        return None
    if text.lower() in _FLAGS:
        return _FLAGS[text.lower()]
    if _STRUCTURE.match(text):
        return _parse_structure(text, default=value)
    if "_" not in text:  # Python would read 1_2 as 12.
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(text)
    return value


def seconds_of(cell: Any) -> float:
    """Return a date, a time of day or a duration in seconds, or NaN if the cell is none of these.

    Text has the year first or is like 31.01.2024, since 01/02 does not tell which is the month.
    """
    if isinstance(cell, str):
        text = cell.strip().removesuffix(" UTC")
        if day := _YEAR_FIRST.match(text) or _DAY_FIRST.match(text):
            text = f"{day['year']}-{day['month']:0>2}-{day['day']:0>2}{text[day.end() :]}"
        with suppress(ValueError):
            if text[4:5] == "-":
                cell = datetime.fromisoformat(text)
            elif text[2:3] == ":":
                cell = time.fromisoformat(text)
    if isinstance(cell, np.datetime64 | np.timedelta64):
        since = cell - np.datetime64(0, "s") if isinstance(cell, np.datetime64) else cell
        return float(since / np.timedelta64(1, "s"))
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if isinstance(cell, time):
        cell = datetime.combine(date(1970, 1, 1), cell)
    if isinstance(cell, date) and not isinstance(cell, datetime):
        cell = datetime.combine(cell, time())
    if isinstance(cell, datetime) and cell == cell:  # Unlike pandas' NaT.
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    return math.nan


def _parse_structure(text: str, default: Any) -> Any:
    """Read JSON, or what Python, NumPy, PyTorch or PostgreSQL prints. Nothing is evaluated."""
    if "," not in text and ":" not in text:
        text = _SPACE_BETWEEN_ITEMS.sub(",", text)  # As in NumPy's [1. 2.].
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        source = _OBJECT.sub("...", text)
        return _value_of(ast.parse(source, mode="eval").body)
    return default


def _value_of(node: ast.expr) -> Any:
    """Return a literal's value. What is no literal becomes its text, which is no number."""
    match node:
        case ast.Constant(value=value) if value is not Ellipsis:
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value_of(operand)
        case ast.List(elts=items) | ast.Set(elts=items):
            return [_value_of(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value_of(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {key and _value_of(key): _value_of(value) for key, value in pairs}
        case ast.Call(func=function, args=[first]):
            name = ast.unparse(function)
            if re.fullmatch(_ARRAY_TYPES, name):
                return dict(_value_of(first)) if name == "OrderedDict" else _value_of(first)
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np"), attr=name):
            return _NAMED_VALUES.get(name.lower(), name)
    return ast.unparse(node)
