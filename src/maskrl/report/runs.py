"""What a report needs from a run's folder."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskrl import files
from maskrl.errors import CheckpointError
from maskrl.policy import checkpoint
from maskrl.report.metrics import Metrics, MetricsFile
from maskrl.spec import spaces
from maskrl.spec.actions import ActionSpec


class Usage(NamedTuple):
    """Of one part of an action."""

    name: str
    values: np.ndarray
    legal: np.ndarray
    chosen: np.ndarray
    """Shares of all decisions."""


@dataclass
class Logged:
    name: str
    rows: list[Metrics]
    about: dict[str, Any]
    usage: list[Usage]

    def series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """(steps, values) of the rows that have it."""
        pairs = [(row["steps"], row[metric]) for row in self.rows if metric in row]
        steps, values = np.array(pairs, float).reshape(-1, 2).T
        return steps, values


def read_runs(folders: Sequence[Path]) -> list[Logged]:
    """Each is named by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        depth = next(i for i in count() if len({path.parts[i : i + 1] for path in paths}) > 1)
        names = ["/".join(path.parts[depth:]) or path.name for path in paths]
    return [_read(path, name) for path, name in zip(paths, names, strict=True)]


def _read(folder: Path, name: str) -> Logged:
    file = MetricsFile(folder).path
    if not file.is_file():
        raise CheckpointError(
            f"Expected a run with {file.name}, but {folder} {files.contents(folder)}. Give the "
            "folder that was passed as out=."
        )
    rows = []
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):  # The last may be cut.
        try:
            rows.append(
                {key: float(x) for key, x in json.loads(line).items()}
                | {"steps": json.loads(line)["steps"]}
            )
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointError(f"{file}, line {number} is damaged. Remove it.") from None
    if not (folder / "run.json").is_file():
        return Logged(name, rows, {}, [])
    run, arrays = checkpoint.read(folder, "run")
    with checkpoint.reporting_damage(folder, "run"):
        about = {
            "algorithm": run["algorithm"],
            "environment": (run["env"] or {}).get("name"),
            "seed": run["seed"],
        }
        members = {x["name"]: x.get("policy", {}) for x in run.get("policy", {}).get("team", ())}
        own = {f"learner.{i}.usage": (x, members[x]) for i, x in enumerate(run.get("learners", ()))}
        usage = [
            part
            for key, (policy, saved) in (
                own or {"learner.usage": ("", run.get("policy", {}))}
            ).items()
            if key in arrays
            for part in _usage(arrays[key], saved["spec"]["action_space"], policy)
        ]
        return Logged(name, rows, about | run["settings"], usage)


def _usage(counts: np.ndarray, space: Any, policy: str) -> list[Usage]:
    actions = ActionSpec(spaces.from_json(space))
    by_part = np.split(counts, actions.offsets[1:-1], 1)[: actions.discrete_count]
    return [
        Usage(
            f"{policy}: " * bool(policy) + actions.part_name(part),
            actions.starts[part] + np.arange(actions.sizes[part]),
            *(own / max(own[1].sum(), 1)),
        )
        for part, own in enumerate(by_part)
    ]
