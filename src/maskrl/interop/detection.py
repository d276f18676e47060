"""Detects which tool wrote the checkpoint at a path, without loading it or PyTorch."""

import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

_RLLIB_FILES = (
    "rllib_checkpoint.json",
    "class_and_ctor_args.pkl",
    "policy_state.pkl",
    "algorithm_state.pkl",
)
_SINGLE_FILE = re.compile(r"checkpoint-\d+(\.tune_metadata)?")
"""The files of an RLlib checkpoint from before Ray 2.1."""


class DetectedFormat(NamedTuple):
    """The tool that wrote a checkpoint, and where the checkpoint is."""

    tool: Literal["maskrl", "RLlib", "Stable-Baselines3"] | None
    """None if there is no checkpoint."""
    path: Path


def detect_format(path: Path) -> DetectedFormat:
    """Tell which tool wrote `path`.

    Stable-Baselines3 adds ".zip" to the name that it is given, so that is tried too.
    """
    if (path / "policy.json").is_file():
        return DetectedFormat("maskrl", path)
    if any((path / name).is_file() for name in _RLLIB_FILES):
        return DetectedFormat("RLlib", path)
    file = path if path.exists() else Path(f"{path}.zip")
    names = _entries_of(file)
    if "policy.pth" in names or {"data", "parameter_list"} <= set(names):  # Versions 3 and 2.
        return DetectedFormat("Stable-Baselines3", file)
    if rllib_folders_in(names) or is_single_file_checkpoint(file):
        return DetectedFormat("RLlib", file)
    # A zip of anything else may hold logs. The reader says what is wrong with a damaged one.
    # One that is cut short may show the entries of a PyTorch file within it.
    is_damaged = not names or any(x == "data" or x.endswith("/data.pkl") for x in names)
    if file.is_file() and file.suffix == ".zip" and is_damaged:
        return DetectedFormat("Stable-Baselines3", file)
    return DetectedFormat(None, path)


def rllib_folders_in(names: list[str]) -> list[str]:
    """Return the outermost folders with an RLlib checkpoint among a zip's entries, as prefixes."""
    files = [PurePosixPath(name) for name in names]
    folders = {file.parent for file in files if file.name in _RLLIB_FILES}
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    return sorted(f"{folder}/" if folder.name else "" for folder in outermost)


def is_single_file_checkpoint(path: Path) -> bool:
    """Tell whether this is a checkpoint of Ray 2.0 or earlier: its file, its folder or a zip."""
    if path.is_dir():
        names = [child.name for child in path.glob("checkpoint-*") if child.is_file()]
    else:
        names = [path.name, *_entries_of(path)] if path.is_file() else []
    return any(_SINGLE_FILE.fullmatch(PurePosixPath(name).name) for name in names)


def checkpoint_inside(folder: Path) -> Path | None:
    """Return the last checkpoint by name directly inside `folder`, as a hint for a wrong path."""
    checkpoints = [child for child in folder.glob("*") if detect_format(child).tool]
    return max(checkpoints, default=None)


def _entries_of(file: Path) -> list[str]:
    """Return the names in a zip, or none for anything else."""
    if not file.is_file():
        return []
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return []
