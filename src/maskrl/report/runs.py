"""Reads what a report needs from a run's folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskrl import files
from maskrl.errors import CheckpointError
from maskrl.policy import checkpoint
from maskrl.report.metrics import Metrics, MetricsFile
from maskrl.spec import spaces
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.source import MaskSource


class OptionUsage(NamedTuple):
    """How often each option of one discrete action part was legal, and chosen, over a run."""

    name: str
    """The part's name, after its policy's in a team."""
    options: np.ndarray
    """The options' values, as the environment takes them."""
    legal: np.ndarray
    """The share of all decisions in which each option was legal."""
    chosen: np.ndarray
    """The share of all decisions in which each option was chosen."""


@dataclass
class RunLog:
    """What one training run has logged and saved about itself."""

    name: str
    rows: list[Metrics]
    settings: dict[str, Any]
    """Its algorithm, environment, seed and settings; empty until the run is first saved."""
    usage: list[OptionUsage]
    policy_description: str = ""
    """The spaces, mask, rules, networks and team, which the settings leave out."""

    @property
    def axis(self) -> str:
        """The metric that measures progress. A run from logs takes no steps in an environment."""
        return "epochs" if self.rows and "epochs" in self.rows[0] else "steps"

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions on the `axis` and the values of the rows that have this metric."""
        axis = self.axis
        pairs = [(row[axis], row[metric]) for row in self.rows if metric in row and axis in row]
        positions, values = np.array(pairs, float).reshape(-1, 2).T
        return positions, values


def read_runs(folders: Sequence[Path]) -> list[RunLog]:
    """Read each distinct folder as a run."""
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    names = _distinct_names(paths)
    return [_read_run(path, name) for path, name in zip(paths, names, strict=True)]


def _distinct_names(paths: list[Path]) -> list[str]:
    """Name runs by their folders, or if those names repeat, by where their paths differ."""
    names = [path.name for path in paths]
    if len(set(names)) == len(names):
        return names
    common_depth = 0
    while len({path.parts[: common_depth + 1] for path in paths}) == 1:
        common_depth += 1
    return ["/".join(path.parts[common_depth:]) or path.name for path in paths]


def _read_run(folder: Path, name: str) -> RunLog:
    rows = _read_metrics(folder)
    if not (folder / "run.json").is_file():
        return RunLog(name=name, rows=rows, settings={}, usage=[])
    run, arrays = checkpoint.read(folder, "run")
    with checkpoint.reporting_damage(folder, "run"):
        env_record = run["env"] or {}  # A run that learns from logs may have none.
        eval_record = run.get("eval_env") or {}
        settings = {
            "algorithm": run["algorithm"],
            "environment": env_record.get("name"),
            "env_config": env_record.get("config") or None,
            "eval_env": eval_record.get("name"),
            "eval_env config": eval_record.get("config") or None,
            "mask": _mask_of(run.get("policy", {})),
            "log": run.get("log_checksums"),
            "seed": run["seed"],
        }
        usage = _read_usage(run, arrays)
        return RunLog(name, rows, settings | run["settings"], usage, repr(run.get("policy")))


def _mask_of(policy_description: dict[str, Any]) -> str | None:
    """Return the `mask=` of a single policy, so that a comparison with none shows it."""
    if "spec" not in policy_description:
        return None
    source = MaskSource.from_json(policy_description["spec"]["mask"])
    return source.argument if source.masked else "none"


def _read_metrics(folder: Path) -> list[Metrics]:
    file = MetricsFile(folder).path
    if not file.is_file():
        raise CheckpointError(
            f"Expected a run with {file.name}, but {folder} {files.describe_path(folder)}. Give "
            "the folder that was passed as out=."
        )
    # What follows the last newline may still be being written.
    *lines, _ = file.read_bytes().split(b"\n")
    rows = []
    for line_number, line in enumerate(lines, start=1):
        try:
            logged = json.loads(line)
            row = {name: float(value) for name, value in logged.items()}
            row["steps"] = logged["steps"]  # Every row must have it.
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointError(f"{file}, line {line_number} is damaged. Remove it.") from None
        rows.append(row)
    return rows


def _read_usage(run: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[OptionUsage]:
    """Return the usage of every discrete part of every learner that counted it, as PPO's do."""
    if "learner.usage" in arrays:
        return _usage_by_part(arrays["learner.usage"], run["policy"], name_prefix="")
    usage = []
    for index, policy_name in enumerate(run.get("learners", ())):
        counts = arrays.get(f"learner.{index}.usage")
        if counts is not None:
            team = {entry["name"]: entry for entry in run["policy"]["team"]}
            usage += _usage_by_part(counts, team[policy_name]["policy"], f"{policy_name}: ")
    return usage


def _usage_by_part(
    counts: np.ndarray, policy_description: dict[str, Any], name_prefix: str
) -> list[OptionUsage]:
    """Split a learner's counts, a row for legal and a row for chosen, by action part."""
    actions = ActionSpec(spaces.from_json(policy_description["spec"]["action_space"]))
    usage = []
    for part in range(actions.discrete_count):
        legal, chosen = counts[:, actions.offsets[part] : actions.offsets[part + 1]]
        decision_count = max(chosen.sum(), 1)
        usage.append(
            OptionUsage(
                name=name_prefix + actions.part_name(part),
                options=actions.starts[part] + np.arange(actions.sizes[part]),
                legal=legal / decision_count,
                chosen=chosen / decision_count,
            )
        )
    return usage
