"""Finds and reads the statistics that Stable-Baselines3's VecNormalize saves apart from the zip."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl.errors import CheckpointError, say
from maskrl.interop.obs_filter import ObsFilter, leaf_filter
from maskrl.interop.pickle_access import (
    UnsupportedCheckpoint,
    as_checkpoint_errors,
    fields_of,
    load_with_stand_ins,
    name_of,
    unsupported,
)
from maskrl.safe_pickle import plain_value
from maskrl.spec.spaces import Keys, label, leaves

_NAME = re.compile(r"vec[_-]?normalize", re.IGNORECASE)
_EMPTY_WORDS = {"model", "stats", "env"}
"""The words of a file's name that do not tell which save it is from."""
_HOW_TO_NAME = "with load(path, vec_normalize=FILE) or --vec-normalize FILE"


def pickles_beside(zip_path: Path) -> list[Path]:
    """Return the pickles that are named for VecNormalize, beside a zip or as RL Zoo puts them."""
    for folder in (zip_path.with_suffix(""), zip_path.parent):
        files = [file for file in sorted(folder.glob("*")) if _is_statistics(file)]
        if files:
            return files
    # RL Zoo keeps one pickle for all of a run's zips, in a folder with the run's arguments.
    in_folders = sorted(zip_path.parent.glob("*/vecnormalize.pkl"))
    return [file for file in in_folders if file.with_name("args.yml").is_file()]


def find_statistics(zip_path: Path) -> Path:
    """Return the only pickle beside a zip, or else the one that is named like it."""
    candidates = pickles_beside(zip_path)
    if not candidates:
        raise UnsupportedCheckpoint(
            "it uses VecNormalize, whose statistics are not in the zip, and no pickle beside it "
            f"has vecnormalize in its name. Name the file that env.save wrote {_HOW_TO_NAME}. If "
            'only rewards were normalised, give "none".'
        )
    words = _words(zip_path)
    alike = [file for file in candidates if _words(file) == words]
    alike = alike or [file for file in candidates if set() < _words(file) < words]
    if len(alike or candidates) > 1:
        names = ", ".join(file.name for file in (alike or candidates)[:8])
        raise UnsupportedCheckpoint(
            f"it uses VecNormalize, and several pickles may hold its statistics ({names}). "
            f"Name the one that was saved with it {_HOW_TO_NAME}."
        )
    (file,) = alike or candidates
    if not alike and _words(file) in map(_words, zip_path.parent.glob("*.zip")) and _words(file):
        warnings.warn(
            f"{file.name} is named like another zip than {zip_path.name}, so its statistics may be "
            f"from another time or run. Name the right file {_HOW_TO_NAME}.",
            stacklevel=2,
        )
    say(f"observations are standardised by the statistics in {file}.")
    return file


def read_statistics(file: Path, observation_space: Space) -> ObsFilter:
    """Return the filter that a pickled VecNormalize applies to observations of this space."""
    with as_checkpoint_errors(file, "a pickle from VecNormalize's save"):
        wrapper = load_with_stand_ins(file.read_bytes())
        if not name_of(wrapper).startswith("stable_baselines3."):
            if "obs_rms" in fields_of(wrapper) and not isinstance(wrapper, dict):
                raise unsupported(f"the wrapper {name_of(wrapper)}")
            raise ValueError("it holds something else")
        settings = fields_of(wrapper)
        if not settings["norm_obs"]:
            return {}

        subspaces = dict(leaves(observation_space, "obs"))
        obs_filter = {}
        for keys, running in _running_statistics(settings).items():
            statistics = plain_value(fields_of(running))
            leaf = subspaces.get(keys)
            shape = np.shape(statistics["mean"])
            if not isinstance(leaf, spaces.Box | spaces.MultiBinary) or leaf.shape != shape:
                raise CheckpointError(
                    f"it has statistics of shape {shape} for {label('obs', keys)}, but the policy "
                    f"reads {observation_space}. Name this policy's own file {_HOW_TO_NAME}. "
                    "A wrapper around VecNormalize, such as VecFrameStack, is not reproduced."
                )
            std = np.sqrt(statistics["var"] + plain_value(settings["epsilon"]))
            clip = plain_value(settings["clip_obs"])
            obs_filter[keys] = leaf_filter(statistics["mean"], std, clip)
        return obs_filter


def _running_statistics(settings: dict[str, Any]) -> dict[Keys, Any]:
    """Return the pickled RunningMeanStd of each leaf that is normalised."""
    running = settings["obs_rms"]
    if not isinstance(running, dict):
        return {(): running}
    keys = settings.get("norm_obs_keys")  # Early versions normalise every key.
    return {(key,): running[key] for key in (running if keys is None else keys)}


def _is_statistics(file: Path) -> bool:
    is_pickle = file.suffix.lower() in (".pkl", ".pickle", ".pck", ".p", "")
    is_hidden = file.name.startswith(".")
    return bool(_NAME.search(file.name)) and is_pickle and not is_hidden and file.is_file()


def _words(file: Path) -> set[str]:
    """Return the words and numbers in a file's name that tell which save it is from."""
    return set(re.findall(r"\d+|[^\W\d_]+", _NAME.sub(" ", file.stem).lower())) - _EMPTY_WORDS
