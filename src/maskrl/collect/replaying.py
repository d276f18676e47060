"""The file that an error in training leaves, and playing it again in this process."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maskrl import files
from maskrl.collect.callbacks import Callbacks
from maskrl.collect.contest import Contest, Entrant
from maskrl.collect.evaluation import play
from maskrl.collect.watch import Enough, Values
from maskrl.envs import traces
from maskrl.envs.events import EpisodeEnd
from maskrl.envs.opening import Share, open_envs
from maskrl.envs.reader import Decisions, Reader
from maskrl.envs.record import Config, reopen
from maskrl.envs.registries import is_registered
from maskrl.errors import CheckpointError
from maskrl.spec.mask_source import MaskArgument, MaskSource
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import Keys, assemble, pick
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure

NAME = "failure.json"


def leave_failure(
    error: Exception, env: Mapping[str, Any], specs: Sequence[Spec], folder: Path | None
) -> None:
    """In the run's folder, or without one in the temporary folder."""
    if not (trace := getattr(error, traces.ATTRIBUTE, None)):
        return
    document = {
        "kind": "maskrl.failure",
        "format": 1,
        "error": f"{type(error).__name__}: {error}",
        "env": env,
    }
    document |= trace | {"spec": specs[0].to_json() if len(specs) == 1 else None}
    path = folder / NAME if folder else Path(tempfile.gettempdir(), f"maskrl-{os.getpid()}-{NAME}")
    with suppress(OSError, TypeError, ValueError):  # The error itself matters more.
        files.replace_file(path, json.dumps(document).encode())
        name = (
            "FILE.py:NAME"
            if "<" in env["name"] or " " in env["name"] or "__main__" in env["name"]
            else env["name"]
        )
        flag = "" if is_registered(env["name"]) else f" --env {name}"
        error.add_note(f"maskrl: to see it again under a debugger: maskrl replay {path}{flag}")


def replay(path: Path, env: Any, config: Config, mask: MaskArgument, rule: RuleArgument) -> str:
    """Raises the error again. If it does not come, returns what it was."""
    path = path / NAME if path.is_dir() else path
    try:
        saved = json.loads(path.read_bytes())
        record, trail, spec = saved["env"], saved["actions"], saved["spec"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is not the {NAME} of a run ({error!r}). Give the path that the error named."
        ) from None
    env, config = reopen(record, env, config, "--env")
    player = _Again(trail)
    contest = Contest(
        1, 0, Callbacks(player.check_end), reset_seed=saved["seed"], mask=mask, on_decisions=player
    )
    if spec is not None:
        source = spec["mask"]
        if mask is None and source["place"] not in ("absent", "function"):
            mask = MaskSource.from_json(source).argument
        structure = replace(Structure.from_json(spec["structure"], rule), candidates=None)
        own = {name: spec[name] for name in ("binary_mask", "on_empty_mask")}
        contest = replace(contest, mask=mask, structure=structure, **own)
    with (
        closing(open_envs(env, config, None, share=Share(first=saved["index"]))) as opened,
        suppress(Enough),
    ):
        play("random", opened, contest)
    return str(saved["error"])


class _Again:
    """Puts the recorded actions in place of random ones, once the guards have seen a decision."""

    def __init__(self, trail: list[Any]) -> None:
        self._trail = trail
        self._last: tuple[Values, Any] | None = None

    def __call__(self, entrant: Entrant, seats: Reader, due: Decisions, actions: list[Any]) -> None:
        for row, position in enumerate(due.seats):
            seat, space = seats.seats[position], seats.spec.actions.space
            self._last = Values(seats.spec), seat
            self._check(due.features[row])
            if (step := getattr(seat, "table", seat).length) >= len(self._trail):
                raise Enough
            action = (
                self._trail[step] if seat.agent is None else self._trail[step].get(str(seat.agent))
            )
            if action is None:
                raise Enough
            actions[row] = assemble(space, partial(_typed, action, space))

    def check_end(self, episode: EpisodeEnd) -> None:
        if self._last is not None and not (episode.terminated or episode.returns):
            row = np.zeros(self._last[0].spec.width, np.float32)
            self._last[0].spec.features.write(episode.observation, row)
            self._check(row)

    def _check(self, row: np.ndarray) -> None:
        """Only for what training stops for."""
        assert self._last is not None
        values, seat = self._last
        if (fault := values.spec.features.unusable(row)) is not None:
            raise fault._at(seat.place)


def _typed(action: Any, space: Space, keys: Keys) -> Any:
    value, leaf = pick(action, keys, "action"), pick(space, keys, "action")
    return value if isinstance(leaf, spaces.Discrete) else np.array(value, leaf.dtype)
