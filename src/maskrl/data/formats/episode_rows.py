"""Tables with a row for each episode, as the imitation library writes them, turned into steps."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from maskrl.data.column_mapping import END_ROLES, EPISODE_STARTS, role_of
from maskrl.data.columns import as_list, length_of, take_rows
from maskrl.data.plain_arrow import is_list, plain


def steps_of_episode_rows(columns: dict[str, Any]) -> dict[str, Any]:
    """Return Arrow's columns with a row for each step, if each of their rows is an episode.

    That shows in lists of observations that are all one longer than the lists of actions and
    rewards. Other columns come back as they are.
    """
    by_role = {role_of(name): plain(column) for name, column in columns.items()}
    obs, actions, rewards = (by_role.get(role) for role in ("obs", "action", "reward"))
    has_step_lists = is_list(rewards) or (rewards is None and "acts" in columns)
    if not (is_list(obs) and is_list(actions) and has_step_lists):
        return columns
    lengths = _lengths(actions)
    is_one_longer = (_lengths(obs) == lengths + 1).all()
    if not is_one_longer or (rewards is not None and (_lengths(rewards) != lengths).any()):
        return columns

    flat = {}
    per_episode = {}
    for name, column in columns.items():
        if is_list(plain(column)):
            flat[name] = plain(column).flatten()
        else:
            per_episode[name] = column
    return _steps(flat, per_episode, lengths)


def steps_of_split_arrays(columns: dict[str, Any]) -> dict[str, Any]:
    """Return an NPZ's columns with a row for each step, if `indices` splits them into episodes."""
    by_role = {role_of(name): column for name, column in columns.items()}
    if not {"indices", "terminal"} <= columns.keys() or not {"obs", "action"} <= by_role.keys():
        return columns
    steps = length_of(by_role["action"])
    lengths = np.diff(np.ravel(columns["indices"]).astype(np.int64), prepend=0, append=steps)
    if length_of(by_role["obs"]) != steps + len(lengths) or (lengths < 0).any():
        return columns
    flat = {name: x for name, x in columns.items() if name not in ("indices", "terminal")}
    return _steps(flat, {"terminal": columns["terminal"]}, lengths)


def _steps(
    flat: dict[str, Any], per_episode: dict[str, Any], lengths: np.ndarray
) -> dict[str, Any]:
    """Return the columns with a row for each step.

    `flat` has the episodes end to end, each with a row for each step and perhaps a final one.
    """
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    without_final_rows = np.arange(len(episodes)) + episodes
    is_first = np.diff(episodes, prepend=-1) > 0
    is_last = np.roll(is_first, -1)

    steps: dict[str, Any] = {EPISODE_STARTS[0]: is_first}
    for name, column in flat.items():
        if length_of(column) != len(episodes) + len(lengths):
            steps[name] = column
            continue
        steps[name] = take_rows(column, without_final_rows)
        if role_of(name) == "obs":
            steps["next_obs"] = take_rows(column, without_final_rows + 1)
    for name, column in per_episode.items():
        steps[name] = take_rows(column, episodes)
        if role_of(name) in END_ROLES:
            cells = zip(as_list(steps[name]), is_last, strict=True)
            steps[name] = [cell if ends else False for cell, ends in cells]
    if not any(role_of(name) in ("truncated", "done") for name in steps):
        steps["done"] = is_last  # So an episode that has not terminated was truncated.
    return steps


def _lengths(column: Any) -> np.ndarray:
    return pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
