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
"""The largest size of one unpacked value. A shared part counts each time that it is referred to."""
MOST_NESTING = 32
"""The greatest depth of containers within one value."""

_SCALAR_TYPES = {int, float, bool, str, bytes, type(None)}
_ARRAY_MAKERS = {
    "numpy.core.multiarray._reconstruct": "_reconstruct",
    "numpy._core.multiarray._reconstruct": "_reconstruct",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.core.numeric._frombuffer": "_frombuffer",
    "numpy._core.numeric._frombuffer": "_frombuffer",
    "numpy.dtype": "dtype",
    "numpy.ndarray": "ndarray",
    "_codecs.encode": "encode",
}
"""The short name of everything that a pickled array refers to, in NumPy 1 and NumPy 2."""


def unpickle(content: bytes) -> Any:
    """Read a pickle of arrays and plain values. An array of objects becomes a list."""
    try:
        return plain_value(SafeUnpickler(content).load())
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"its pickle is damaged ({error!r}). Log it again.") from None


def plain_value(value: Any) -> Any:
    """Build the arrays in what a `SafeUnpickler` loaded. Other stand-ins stay as they are."""
    built, _ = _ValueBuilder().build(value, depth=0)
    return built


def too_large() -> DataError:
    """Return the error for a value beyond `MOST_BYTES`."""
    return DataError(f"it unpacks to over {MOST_BYTES >> 20:,} MB. Log it in smaller batches.")


class StandIn:
    """An inert record of an object that a pickle asked to have made.

    Each class or function that the pickle names becomes a subclass, and each call of it an
    instance, which accepts any arguments, state and items.
    """

    name = ""
    """The full name of the class or function."""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any, **keywords: Any) -> "StandIn":
        stand_in = super().__new__(cls)
        stand_in.args = args
        return stand_in

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def __call__(self, *args: Any) -> "StandIn":
        return StandIn(self, *args)

    def append(self, value: Any) -> None:
        index = len(vars(self).get("items", ()))
        self[index] = value


class SafeUnpickler(pickle._Unpickler):
    """An unpickler that makes a `StandIn` wherever a pickle would run code.

    It extends the pure Python unpickler, since the C one allocates whatever size a pickle claims.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]

    def __init__(self, content: bytes, allow_any_name: bool = False) -> None:
        """Without `allow_any_name`, a name that arrays do not need raises a `DataError`."""
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._allow_any_name = allow_any_name

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name == "collections.OrderedDict":
            return _new_ordered_dict
        if full_name not in _ARRAY_MAKERS and not self._allow_any_name:
            raise DataError(
                f"its pickle names {full_name}, and only arrays and plain values are read, since "
                "anything else could run code. Log arrays, numbers, lists and dicts."
            )
        return type("StandIn", (StandIn,), {"name": full_name})

    def _load_bytearray(self) -> None:
        """Read the bytes that are there, without first allocating the size that is claimed."""
        (size,) = struct.unpack("<Q", self.read(8))
        self.stack.append(self.read(min(size, MOST_BYTES)))

    def _load_build(self) -> None:
        """Give state to stand-ins only, so that a pickle sets no attribute on anything else."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], StandIn):
            self.stack[-1].state = state

    def _load_newobj(self) -> None:
        """Call the class, which has no `__new__` of its own if it was pickled by value."""
        arguments = self.stack.pop()
        self.stack[-1] = self.stack[-1](*arguments)

    def _load_newobj_ex(self) -> None:
        self.stack.pop()  # The keyword arguments.
        self._load_newobj()

    def _refuse_extension(self) -> None:
        raise ValueError("it uses the extension registry")

    dispatch[pickle.BYTEARRAY8[0]] = _load_bytearray
    dispatch[pickle.BUILD[0]] = _load_build
    dispatch[pickle.NEWOBJ[0]] = _load_newobj
    dispatch[pickle.NEWOBJ_EX[0]] = _load_newobj_ex
    dispatch[pickle.EXT1[0]] = _refuse_extension
    dispatch[pickle.EXT2[0]] = _refuse_extension
    dispatch[pickle.EXT4[0]] = _refuse_extension


class _OrderedDict(dict[Any, Any]):
    """The dict that takes the place of a pickled `collections.OrderedDict`."""


def _new_ordered_dict(pairs: Any = ()) -> _OrderedDict:
    if pairs:
        raise ValueError("it builds a dict from pairs")
    return _OrderedDict()


def _refuse_nested_keys(opcode: bytes, keys: slice) -> None:
    """Make an opcode check the keys that it is about to hash, which are this slice of the stack.

    Hashing a deeply nested tuple overflows the C stack.
    """
    load = SafeUnpickler.dispatch[opcode[0]]

    def checked_load(unpickler: Any) -> None:
        for key in unpickler.stack[keys]:
            if type(key) is tuple and any(type(part) is tuple for part in key):
                raise ValueError("a key is a nested tuple")
        load(unpickler)

    SafeUnpickler.dispatch[opcode[0]] = checked_load


_refuse_nested_keys(pickle.SETITEM, slice(-2, -1))
_refuse_nested_keys(pickle.SETITEMS, slice(None, None, 2))
_refuse_nested_keys(pickle.DICT, slice(None, None, 2))
_refuse_nested_keys(pickle.ADDITEMS, slice(None))
_refuse_nested_keys(pickle.FROZENSET, slice(None))


class _ValueBuilder:
    """One pass over an unpickled value that builds its arrays, and limits its depth and size.

    Its methods return the built value and its size in bytes.
    """

    def __init__(self) -> None:
        self._built_by_id: dict[int, tuple[Any, int]] = {}
        self._originals: list[Any] = []
        """The values that were built, kept so that their ids are not reused."""

    def build(self, value: Any, depth: int) -> tuple[Any, int]:
        if type(value) in _SCALAR_TYPES:
            size = len(value) if isinstance(value, str | bytes) else 8
            return value, size
        if depth > MOST_NESTING:
            raise DataError(f"it is nested over {MOST_NESTING} deep. Log a flatter value.")
        if id(value) not in self._built_by_id:
            built, size = self._build_compound(value, depth + 1)
            if size > MOST_BYTES:
                raise too_large()
            self._built_by_id[id(value)] = built, size
            self._originals.append(value)
        return self._built_by_id[id(value)]

    def _build_compound(self, value: Any, depth: int) -> tuple[Any, int]:
        if isinstance(value, list | tuple | set | frozenset):
            container = tuple if isinstance(value, tuple) else list
            if set(map(type, value)) <= {int, float, bool}:
                return container(value), 8 * len(value) + 8
            children = [self.build(child, depth) for child in value]
            return container(child for child, _ in children), sum(size for _, size in children)
        if isinstance(value, dict):
            keys, _ = self._build_compound(list(value), depth)
            values, size = self._build_compound(list(value.values()), depth)
            return dict(zip(keys, values, strict=True)), size
        maker = _ARRAY_MAKERS.get(value.name) if isinstance(value, StandIn) else None
        if maker is None or maker == "dtype":
            return value, 8
        if maker == "encode":  # Protocol 2 writes bytes as text to be encoded.
            text = value.args[0]
            return text.encode("latin1"), len(text)
        return self._build_array(value, maker, depth)

    def _build_array(self, call: StandIn, maker: str, depth: int) -> tuple[Any, int]:
        axes = None
        if maker == "scalar":
            dtype, content = call.args
            shape = ()
            order = "C"
        elif maker == "_frombuffer":
            content, dtype, shape, order = call.args[:4]
            if len(call.args) > 4:
                axes = call.args[4]
        else:
            shape, dtype, is_fortran, content = call.state[-4:]
            order = "F" if is_fortran else "C"

        content, size = self.build(content, depth)
        if isinstance(content, list):  # An array of objects.
            return _as_nested_lists(content, tuple(shape)), size
        if isinstance(content, str):
            content = content.encode("latin1")
        array = np.frombuffer(content, dtype_of(dtype))
        if axes is not None:
            return array.reshape(shape).transpose(axes), size
        array = array.reshape(shape, order="F" if order == "F" else "C")
        if maker == "scalar":
            return array[()], size
        return array, size


def dtype_of(call: StandIn) -> np.dtype:
    """Return the dtype that a stand-in describes. Only numbers and strings are allowed."""
    dtype = np.dtype(str(call.args[0]))
    if dtype.kind not in "biufUS":
        raise DataError(f"it holds an array of {dtype}. Log numbers.")
    is_big_endian = call.state and call.state[1] == ">"
    return dtype.newbyteorder(">") if is_big_endian else dtype


def _as_nested_lists(items: list[Any], shape: tuple[int, ...]) -> Any:
    if math.prod(shape) != len(items):
        raise ValueError("an array's shape does not fit its items")
    if not shape:
        return items[0]
    if not items:
        return items
    for size in reversed(shape[1:]):
        items = [items[start : start + size] for start in range(0, len(items), size)]
    return items
