"""Reads names, fields and spaces from other tools' pickles, and reports what cannot be read.

The pickles are never run: what is read here are the stand-ins that `SafeUnpickler` leaves.
"""

import itertools
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, MaskRLError
from maskrl.interop.archives import AnyPath
from maskrl.safe_pickle import SafeUnpickler, StandIn, dtype_of, plain_value

_SIGNS_OF_DAMAGE = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OSError,
    EOFError,
    RecursionError,
    OverflowError,
    MemoryError,  # An array's header claims a size that no machine has.
    AssertionError,  # Gymnasium's answer to a malformed space.
    zipfile.BadZipFile,
    zlib.error,
)
"""What is raised when a file is absent, or does not hold what its tool writes."""
_MOST_SUBSPACES = 2**14
"""How many spaces one may hold. A pickle can repeat a part at no cost, so each use counts."""


class UnsupportedCheckpoint(CheckpointError):
    """An error about a valid checkpoint that holds something which is not reproduced here."""


class DamagedCheckpoint(CheckpointError):
    """An error about a file or folder of a checkpoint that is missing or malformed."""

    _path: Path
    """The file or folder, with which the message begins."""


def unsupported(feature: str) -> UnsupportedCheckpoint:
    """Return the error for a checkpoint that uses `feature`."""
    return UnsupportedCheckpoint(
        f"it uses {feature}, which cannot be reproduced from the checkpoint. Record the policy "
        "with maskrl.record(controller, ...) where its own library runs, and learn from that with "
        "BC."
    )


def other_algorithm(name: str) -> UnsupportedCheckpoint:
    """Return the error for a checkpoint of an algorithm whose policy is no actor-critic of ours."""
    return UnsupportedCheckpoint(
        f"it is a checkpoint of {name}, and only those of PPO, its relatives, BC and MARWIL are "
        "read. Record the policy with maskrl.record(controller, ...) where its own library runs, "
        "and learn from that with BC."
    )


@contextmanager
def as_checkpoint_errors(place: AnyPath, expected: str) -> Iterator[None]:
    """Turn whatever goes wrong while `place` is read into a `CheckpointError` that names it.

    These blocks nest. An error that already names something within `place` is left as it is.
    """
    path = Path(str(place))
    try:
        yield
    except CheckpointError as error:
        if _is_placed_within(error, path):
            raise
        raise error._at(str(path)) from None
    except MaskRLError as error:
        raise CheckpointError(str(error))._at(str(path)) from None
    except _SIGNS_OF_DAMAGE as error:
        damaged = DamagedCheckpoint(
            f"{path} is missing, cut short or not {expected} ({type(error).__name__}: {error}). "
            "Copy the whole checkpoint again."
        )
        damaged._path = path
        raise damaged from error


def _is_placed_within(error: CheckpointError, path: Path) -> bool:
    if error._places:
        return Path(error._places[0]).is_relative_to(path)
    return isinstance(error, DamagedCheckpoint) and error._path.is_relative_to(path)


def load_with_stand_ins(content: bytes) -> Any:
    """Unpickle `content`, with a `StandIn` for every class, function and object that it names."""
    try:
        return SafeUnpickler(content, allow_any_name=True).load()
    except Exception as error:
        raise ValueError(f"its pickle ends early or is malformed: {error!r}") from None


def name_of(value: Any) -> str:
    """Return the name of a pickled class or function, or of an object's class; else `str(value)`.

    A class that cloudpickle has stored by value has no module in its name.
    """
    if isinstance(value, StandIn) and value.name.endswith("_make_skeleton_class"):
        return str(value.args[1])
    if isinstance(value, StandIn) and "cloudpickle" in value.name:
        return "a function"
    if isinstance(value, type | StandIn):
        return value.name  # type: ignore[union-attr]
    if isinstance(value, list | tuple | dict | set | frozenset):  # Its text may have no end.
        return f"a {type(value).__name__}"
    return str(value)


def fields_of(value: Any) -> dict[str, Any]:
    """Return a pickled object's attributes, or a copy of a dict. None has no fields."""
    fields = value.state if isinstance(value, StandIn) else value
    return dict(fields or {})


def space_of(pickled: Any) -> Space:
    """Rebuild a pickled space of Gymnasium's or Gym's."""
    return _space_of(pickled, itertools.count())


def _space_of(pickled: Any, counter: Iterator[int]) -> Space:
    if next(counter) > _MOST_SUBSPACES:
        raise ValueError(f"a space has over {_MOST_SUBSPACES:,} parts")
    package, _, _ = name_of(pickled).partition(".")
    _, _, class_name = name_of(pickled).rpartition(".")
    state = plain_value(fields_of(pickled))
    if package in ("gymnasium", "gym"):
        match class_name:
            case "Box":
                return spaces.Box(state["low"], state["high"], dtype=dtype_of(state["dtype"]).type)
            case "Discrete":
                return spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
            case "MultiBinary":
                return spaces.MultiBinary(state["n"])
            case "Dict":
                pairs = state["spaces"].items()
                return spaces.Dict([(key, _space_of(x, counter)) for key, x in pairs])
            case "Tuple":
                return spaces.Tuple([_space_of(x, counter) for x in state["spaces"]])
    raise unsupported(f"the space {name_of(pickled)}")
