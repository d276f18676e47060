"""A checkpoint: a JSON document and a safetensors file, replaced together or not at all.

The arrays go into a file named after their digest, and then the document that names that file
takes the place of the old one in one rename. Whenever the writer dies, the document on disk names
a whole file. Writers take turns, since each removes all other arrays.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from maskrl._version import __version__
from maskrl.errors import CheckpointError
from maskrl.files import ATTEMPTS, describe_path, one_writer, replace_file, with_retries, writing
from maskrl.policy.size_limits import check_document, member_descriptions
from maskrl.spec.spaces import has_labels
from maskrl.spec.structure import FORMAT_3_FIELDS

NEWEST_FORMATS = {"policy": 4, "run": 6}
"""The kinds of checkpoint, each with the newest format that this release reads.

Each is written in the oldest format that holds it, so that earlier releases read all they can.
"""

FORMAT_4_SETTINGS = {
    *("entities", "extra_actions", "coordinates", "ignore", "attention_size", "attention_layers"),
    *("duration", "limits", "decay_steps"),
}
"""The settings that earlier formats of runs lack."""

_SIGNS_OF_DAMAGE = (
    KeyError,
    ValueError,
    TypeError,
    OSError,
    AssertionError,  # Gymnasium 1.0 checks a space's arguments so.
    OverflowError,
    RecursionError,
    safetensors.SafetensorError,
)

StateDict = dict[str, np.ndarray]
"""Arrays by dotted names. The names are stored, so they must not change."""


def add_prefix(prefix: str, state: Mapping[str, np.ndarray]) -> StateDict:
    """Rename each array from NAME to "prefix.NAME"."""
    return {f"{prefix}.{name}": array for name, array in state.items()}


def strip_prefix(prefix: str, state: Mapping[str, np.ndarray]) -> StateDict:
    """Pick the arrays that are named "prefix.NAME", by NAME."""
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in state.items() if name.startswith(start)}


def policy_format(description: Mapping[str, Any]) -> int:
    """Return the oldest format that holds the policy or team with this description."""
    members = member_descriptions(description)
    if any({"board_blocks", "is_sampled"} & set(member.get("network", ())) for member in members):
        return 4
    if any(map(_needs_format_3, members)):
        return 3
    return 2 if any(map(_needs_format_2, members)) else 1


def _needs_format_3(member: Mapping[str, Any]) -> bool:
    spec = member["spec"]
    return "sets" in spec or not spec["structure"].keys().isdisjoint(FORMAT_3_FIELDS)


def _needs_format_2(member: Mapping[str, Any]) -> bool:
    """Return whether a policy has an entry that format 1 lacks. A script has only a "spec"."""
    spec = member["spec"]
    if any(has_labels(spec[x]) for x in ("observation_space", "action_space")):
        return True
    added_fields = {
        "pools_candidates",
        "unseen_extras",
        "fixed_obs_filter",
        "has_user_network",
        "weight_noise",
    }
    return not added_fields.isdisjoint(member.get("network", ()))


def run_format(
    description: Mapping[str, Any], of_algorithm: int, settings: Mapping[str, Any]
) -> int:
    """Return the format of a run with this policy and these settings: the oldest that holds it."""
    by_policy = settings.get("per_policy") or {}
    if policy_format(description) == 4:
        return 6
    if any(FORMAT_4_SETTINGS.intersection(names) for names in (settings, *by_policy.values())):
        return max(4, of_algorithm)
    return max({1: 1, 2: 3, 3: 4}[policy_format(description)], of_algorithm)


def write_policy(folder: Path, description: Mapping[str, Any], arrays: StateDict) -> None:
    """Write a policy or a team into `folder`."""
    write(folder, "policy", description, arrays, policy_format(description))


def write(
    folder: Path,
    kind: str,
    document: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    format_number: int = 1,
) -> None:
    """Write `KIND.json` and its arrays into `folder`, replacing those there. Touches no other."""
    check_replaceable(folder, kind)
    content = safetensors.numpy.save(dict(arrays))
    digest = hashlib.sha256(content).hexdigest()
    header = {
        "kind": f"maskrl.{kind}",
        "format": format_number,
        "written_by": __version__,
        "sha256": digest,
    }
    text = json.dumps({**header, **document}, indent=1, allow_nan=False) + "\n"
    array_file = _array_file(folder, kind, digest)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with one_writer(folder):
            replace_file(array_file, content)
            replace_file(folder / f"{kind}.json", text.encode())
            _remove_arrays(folder, kind, keep=array_file)


def read(folder: Path, kind: str) -> tuple[dict[str, Any], StateDict]:
    """Read the document and arrays that `write` left. Runs nothing that they name."""
    for _ in range(ATTEMPTS):
        document = read_document(folder, kind)
        with reporting_damage(folder, kind):
            array_file = _array_file(folder, kind, document["sha256"])
            try:
                content = with_retries(array_file.read_bytes)
            except FileNotFoundError:  # A writer may have just replaced both.
                continue
            if hashlib.sha256(content).hexdigest() != document["sha256"]:
                raise CheckpointError(
                    f"{array_file.name} is cut short or changed: its checksum differs from that "
                    f"in {kind}.json. Copy the folder again."
                )
            return document, safetensors.numpy.load(content)
    raise CheckpointError(f"{array_file} is missing. Copy the whole folder, not only {kind}.json.")


def read_document(folder: Path, kind: str) -> dict[str, Any]:
    """Read `KIND.json` alone."""
    path = folder / f"{kind}.json"
    if not path.is_file() and (folder / "failure.json").is_file():
        raise CheckpointError(f"The run in {folder} failed before it was saved. Start it anew.")
    if not path.is_file():
        passed_as = "out= or to save()" if kind == "policy" else "out="
        raise CheckpointError(
            f"Expected a folder with {path.name}, but {folder} {describe_path(folder)}. Give the "
            f"folder that was passed as {passed_as}."
        )
    with reporting_damage(folder, kind):
        document = json.loads(with_retries(path.read_bytes).decode("utf-8-sig"))
        if document["kind"] != f"maskrl.{kind}":
            raise ValueError(f"its kind is {document['kind']!r}")
        if document["format"] > NEWEST_FORMATS[kind]:
            raise CheckpointError(
                f"{path.name} has format {document['format']}, and maskrl {__version__} reads up "
                f"to format {NEWEST_FORMATS[kind]}. Upgrade maskrl."
            )
        try:
            check_document(document, _stored_numbers(folder))
        except (AttributeError, IndexError) as error:
            raise ValueError(f"an entry has the wrong form: {error}") from error
    return document


def remove(folder: Path, kind: str) -> None:
    with_retries(lambda: (folder / f"{kind}.json").unlink(missing_ok=True))
    _remove_arrays(folder, kind, keep=None)


def check_replaceable(folder: Path, kind: str) -> None:
    """Refuse to write over a `KIND.json` that some other program made."""
    path = folder / f"{kind}.json"
    with writing(folder):
        content = with_retries(path.read_bytes) if path.is_file() else b""
        if content and b'"maskrl.' not in content:
            raise CheckpointError(f"{path} was not written by maskrl. Save to another folder.")


@contextmanager
def reporting_damage(folder: Path, kind: str) -> Iterator[None]:
    """Report whatever goes wrong while making sense of a document as damage to it."""
    try:
        yield
    except CheckpointError as error:
        raise error._at(str(folder)) from None
    except PermissionError as error:
        raise CheckpointError(
            f"Cannot read {folder}: {error}. Close any program that holds the file open, or "
            "check its permissions."
        ) from error
    except _SIGNS_OF_DAMAGE as error:
        raise CheckpointError(
            f"{folder / f'{kind}.json'} is damaged or is not a maskrl {kind} "
            f"({type(error).__name__}: {error}). Use a sound copy of the folder."
        ) from error


def _array_file(folder: Path, kind: str, digest: str) -> Path:
    return folder / f"{kind}-{int(digest[:12], 16):012x}.safetensors"


def _stored_numbers(folder: Path) -> int:
    """Return how many float32 the folder's array files have room for, without reading them."""
    size = 0
    for path in folder.glob("*.safetensors"):
        with suppress(FileNotFoundError):  # A writer has just replaced it.
            size += path.stat().st_size
    return size // 4


def _remove_arrays(folder: Path, kind: str, keep: Path | None) -> None:
    """Remove earlier arrays, and the temporary files of writers that were killed."""
    arrays = f"{kind}-{'[0-9a-f]' * 12}.safetensors"
    for pattern in (arrays, f".{arrays}.*.tmp", f".{kind}.json.*.tmp"):
        for path in set(folder.glob(pattern)) - {keep}:
            with suppress(OSError):  # A reader holds it open on Windows; the next save gets it.
                path.unlink()
