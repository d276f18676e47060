"""Detects which tool wrote the checkpoint at a path, without loading it or PyTorch."""

import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

_RLLIB_FILES = ("rllib_checkpoint.json", "class_and_ctor_args.pkl", "policy_state.pkl")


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
    if file.is_file() and (file.suffix == ".zip" or _holds_sb3_weights(file)):
        return DetectedFormat("Stable-Baselines3", file)
    return DetectedFormat(None, path)


def checkpoint_inside(folder: Path) -> Path | None:
    """Return the last checkpoint by name directly inside `folder`, as a hint for a wrong path."""
    checkpoints = [child for child in folder.glob("*") if detect_format(child).tool]
    return max(checkpoints, default=None)


def _holds_sb3_weights(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return "policy.pth" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False
