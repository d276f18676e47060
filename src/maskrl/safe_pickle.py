"""Reads pickles without running them.

No class or function that a pickle names is imported or called, not even NumPy's, whose
constructors trust their arguments. Stand-ins note what was asked for, and arrays are then built
from the checked bytes.
"""

import io
import math
import pickle
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from maskrl.errors import DataError

MOST_BYTES = 2**30
"""Of one value once unpacked, counting a shared part each time that it is referred to."""
MOST_NESTING = 32

_SCALARS = {int, float, bool, str, bytes, type(None)}
_NUMPY = {
    f"numpy.{core}.{name}": name.rpartition(".")[2]
    for core in ("core", "_core")
    for name in ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
} | {"numpy.dtype": "dtype", "numpy.ndarray": "ndarray", "_codecs.encode": "encode"}


class Call:
    """What a pickle asked to have made. It is given any arguments, state and items."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def __call__(self, *args: Any) -> "Call":
        return Call(self, *args)

    def append(self, value: Any) -> None:
        self[len(vars(self).get("items", ()))] = value


class Unpickler(pickle._Unpickler):
    """Python's own, since the C one allocates whatever size a pickle claims."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, content: bytes, any_name: bool = False) -> None:
        """With `any_name`, other names than NumPy's become a `Call` in place of an error."""
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._any_name = any_name

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full == "collections.OrderedDict":
            return _new_dict
        if full not in _NUMPY and not self._any_name:
            raise DataError(
                f"its pickle names {full}, and only arrays and plain values are read, since "
                "anything else could run code. Log arrays, numbers, lists and dicts."
            )
        return type("Call", (Call,), {"name": full})

    def _load_bytearray(self) -> None:
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(min(size, MOST_BYTES)))

    def _load_build(self) -> None:
        state = self.stack.pop()
        if isinstance(self.stack[-1], Call):
            self.stack[-1].state = state

    def _load_newobj(self) -> None:
        """A class that was pickled by value is itself a `Call`."""
        arguments = self.stack.pop()
        self.stack[-1] = self.stack[-1](*arguments)

    def _load_newobj_ex(self) -> None:
        self.stack.pop()
        self._load_newobj()

    def _refuse_extension(self) -> None:
        raise ValueError("it uses the extension registry")

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.NEWOBJ[0]] = _load_newobj
    dispatch[pickle.NEWOBJ_EX[0]] = _load_newobj_ex
    dispatch.update(dict.fromkeys(pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse_extension))


class _Dict(dict[Any, Any]):
    """An `OrderedDict`."""


def _new_dict(pairs: Any = ()) -> _Dict:
    if pairs:
        raise ValueError("it builds a dict from pairs")
    return _Dict()


def _with_flat_keys(opcode: bytes, keys: slice) -> None:
    """Hashing a deeply nested tuple overflows the C stack, so such keys are refused first."""
    load = Unpickler.dispatch[opcode[0]]

    def checked(unpickler: Any) -> None:
        for key in unpickler.stack[keys]:
            if type(key) is tuple and any(type(part) is tuple for part in key):
                raise ValueError("a key is a nested tuple")
        load(unpickler)

    Unpickler.dispatch[opcode[0]] = checked


_with_flat_keys(pickle.SETITEM, slice(-2, -1))
_with_flat_keys(pickle.SETITEMS, slice(None, None, 2))
_with_flat_keys(pickle.DICT, slice(None, None, 2))
_with_flat_keys(pickle.ADDITEMS, slice(None))
_with_flat_keys(pickle.FROZENSET, slice(None))


def unpickle(content: bytes) -> Any:
    """Arrays and plain values. An array of objects becomes a list."""
    try:
        return plain_value(Unpickler(content).load())
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"its pickle is damaged ({error!r}). Log it again.") from None


def plain_value(value: Any) -> Any:
    """What an `Unpickler` loaded, with its arrays built. Other `Call`s stay as they are."""
    return _Builder().build(value, 0)[0]


class _Builder:
    def __init__(self) -> None:
        self._built: dict[int, tuple[Any, int, Any]] = {}

    def build(self, value: Any, depth: int) -> tuple[Any, int]:
        """(the value, its size in bytes)."""
        if type(value) in _SCALARS:
            return value, len(value) if isinstance(value, str | bytes) else 8
        if depth > MOST_NESTING:
            raise DataError(f"it is nested over {MOST_NESTING} deep. Log a flatter value.")
        if id(value) not in self._built:
            built, size = self._build(value, depth + 1)
            if size > MOST_BYTES:
                raise too_large()
            self._built[id(value)] = built, size, value  # The last keeps its id from being reused.
        return self._built[id(value)][:2]

    def _build(self, value: Any, depth: int) -> tuple[Any, int]:
        if isinstance(value, list | tuple | set | frozenset):
            kind = tuple if isinstance(value, tuple) else list
            if set(map(type, value)) <= {int, float, bool}:
                return kind(value), 8 * len(value) + 8
            pairs = [self.build(child, depth) for child in value]
            return kind(child for child, _ in pairs), sum(size for _, size in pairs)
        if isinstance(value, dict):
            keys, _ = self._build(list(value), depth)
            children, size = self._build(list(value.values()), depth)
            return dict(zip(keys, children, strict=True)), size
        if not isinstance(value, Call) or (maker := _NUMPY.get(value.name)) in (None, "dtype"):
            return value, 8
        if maker == "encode":
            return value.args[0].encode("latin1"), len(value.args[0])
        if maker == "scalar":
            (dtype, content), shape, order = value.args, (), "C"
        elif maker == "_frombuffer":
            content, dtype, shape, order = value.args[:4]
        else:
            shape, dtype, is_fortran, content = value.state[-4:]
            order = "F" if is_fortran else "C"
        content, size = self.build(content, depth)
        if isinstance(content, list):
            return _nested(content, tuple(shape)), size
        content = content.encode("latin1") if isinstance(content, str) else content
        array = np.frombuffer(content, dtype_of(dtype))
        if maker == "_frombuffer" and len(value.args) > 4 and value.args[4] is not None:
            return array.reshape(shape).transpose(value.args[4]), size
        array = array.reshape(shape, order="F" if order == "F" else "C")
        return (array[()] if maker == "scalar" else array), size


def dtype_of(call: Call) -> np.dtype:
    dtype = np.dtype(str(call.args[0]))
    if dtype.kind not in "biufUS":
        raise DataError(f"it holds an array of {dtype}. Log numbers.")
    return dtype.newbyteorder(">") if call.state and call.state[1] == ">" else dtype


def too_large() -> DataError:
    return DataError(f"it unpacks to over {MOST_BYTES >> 20:,} MB. Log it in smaller batches.")


def _nested(items: list[Any], shape: tuple[int, ...]) -> Any:
    if math.prod(shape) != len(items):
        raise ValueError("an array's shape does not fit its items")
    for size in reversed(shape[1:]) if items else ():
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items if shape else items[0]
