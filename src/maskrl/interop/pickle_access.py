"""What other tools' pickles say, read from the stand-ins that `Unpickler` leaves."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, MaskRLError
from maskrl.safe_pickle import Call, Unpickler, dtype_of, plain_value

_DAMAGE = (LookupError, ValueError, TypeError, AttributeError, OSError, EOFError, RecursionError)


class UnsupportedCheckpoint(CheckpointError):
    """The checkpoint is sound, but holds something that is not reproduced here."""


def loads(content: bytes) -> Any:
    try:
        return Unpickler(content, any_name=True).load()
    except Exception as error:
        raise ValueError(f"its pickle ends early or is malformed: {error!r}") from None


def name_of(value: Any) -> str:
    """Of a class or function, also one that cloudpickle has stored by value."""
    if isinstance(value, Call) and value.name.endswith("_make_skeleton_class"):
        return str(value.args[1])
    if isinstance(value, Call) and "cloudpickle" in value.name:
        return "a function"
    return value.name if isinstance(value, type | Call) else str(value)  # type: ignore[union-attr]


def fields_of(value: Any) -> dict[str, Any]:
    """A dict, or an object's attributes."""
    return dict((value.state if isinstance(value, Call) else value) or {})


def space_of(call: Any) -> Space:
    package, *_, kind = name_of(call).split(".")
    if package not in ("gymnasium", "gym"):
        kind = ""
    state = plain_value(fields_of(call))
    match kind:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=dtype_of(state["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(int(state["n"]), start=int(state.get("start", 0)))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            return spaces.Dict([(key, space_of(x)) for key, x in state["spaces"].items()])
        case "Tuple":
            return spaces.Tuple(map(space_of, state["spaces"]))
    raise unfaithful(f"the space {name_of(call)}")


def unfaithful(what: str) -> CheckpointError:
    return UnsupportedCheckpoint(
        f"it uses {what}, which cannot be reproduced from the checkpoint. Record the policy with "
        "maskrl.record(controller, ...) where its own library runs, and learn from that with BC."
    )


@contextmanager
def reading(path: Path, expected: str) -> Iterator[None]:
    """Report whatever goes wrong with this file as damage to it."""
    try:
        yield
    except MaskRLError as error:
        placed = str(error) if str(error).startswith(str(path)) else f"{path}: {error}"
        raise (type(error) if isinstance(error, CheckpointError) else CheckpointError)(
            placed
        ) from None
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise CheckpointError(
            f"{path} is missing, cut short or not {expected} ({type(error).__name__}: {error}). "
            "Copy the whole checkpoint again."
        ) from error
