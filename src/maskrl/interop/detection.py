"""Which tool wrote what is at a path."""

import zipfile
from pathlib import Path
from typing import Literal

Kind = Literal["maskrl", "RLlib", "Stable-Baselines3"]
_RLLIB_FILES = ("rllib_checkpoint.json", "class_and_ctor_args.pkl", "policy_state.pkl")


def detect_format(path: Path) -> tuple[Kind | None, Path]:
    """Stable-Baselines3 adds ".zip" to the name that it is given, so that is tried too."""
    if (path / "policy.json").is_file():
        return "maskrl", path
    if any((path / name).is_file() for name in _RLLIB_FILES):
        return "RLlib", path
    file = path if path.exists() else Path(f"{path}.zip")
    if file.is_file() and (file.suffix == ".zip" or _holds_policy(file)):
        return "Stable-Baselines3", file
    return None, path


def _holds_policy(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return "policy.pth" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False
