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
from maskrl.diagnostics.monitor import BoundsCheck, StopCheck
from maskrl.envs import failure_trace
from maskrl.envs.env_record import EnvConfigArgument, reopen
from maskrl.envs.events import EpisodeEnd
from maskrl.envs.make import Shard, make_envs
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.envs.registry import is_registered
from maskrl.errors import CheckpointError
from maskrl.evaluation.config import EvalConfig, EvalPlayer
from maskrl.evaluation.evaluate import play
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.masks.source import MaskArgument, MaskSource
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import Keys, assemble, pick
from maskrl.spec.spec import ActionStructure, PolicySpec

NAME = "failure.json"


def save_failure(
    error: Exception, env: Mapping[str, Any], specs: Sequence[PolicySpec], folder: Path | None
) -> None:
    """In the run's folder, or without one in the temporary folder."""
    if not (trace := getattr(error, failure_trace.ATTRIBUTE, None)):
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


def reproduce_failure(
    path: Path, env: Any, config: EnvConfigArgument, mask: MaskArgument, rule: RuleArgument
) -> str:
    """Raises the error again. If it does not come, returns what it was."""
    path = path / NAME if path.is_dir() else path
    try:
        saved = json.loads(path.read_bytes())
        record, action_history, spec = saved["env"], saved["actions"], saved["spec"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is not the {NAME} of a run ({error!r}). Give the path that the error named."
        ) from None
    env, config = reopen(record, env, config, "--env")
    player = _Again(action_history)
    eval_config = EvalConfig(
        1, 0, Callbacks(player.check_end), reset_seed=saved["seed"], mask=mask, on_decisions=player
    )
    if spec is not None:
        source = spec["mask"]
        if mask is None and source["place"] not in ("absent", "function"):
            mask = MaskSource.from_json(source).argument
        structure = replace(ActionStructure.from_json(spec["structure"], rule), candidates=None)
        own = {name: spec[name] for name in ("binary_mask", "on_empty_mask")}
        eval_config = replace(eval_config, mask=mask, structure=structure, **own)
    with (
        closing(make_envs(env, config, None, share=Shard(first=saved["index"]))) as env_set,
        suppress(StopCheck),
    ):
        play("random", env_set, eval_config)
    return str(saved["error"])


class _Again:
    """Puts the recorded actions in place of random ones, once the guards have seen a decision."""

    def __init__(self, action_history: list[Any]) -> None:
        self._trail = action_history
        self._last: tuple[BoundsCheck, Any] | None = None

    def __call__(
        self, eval_player: EvalPlayer, slots: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        for row, position in enumerate(due.slots):
            slot, space = slots.slots[position], slots.spec.actions.space
            self._last = BoundsCheck(slots.spec), slot
            self._check(due.features[row])
            if (step := getattr(slot, "env_slot", slot).length) >= len(self._trail):
                raise StopCheck
            action = (
                self._trail[step] if slot.agent is None else self._trail[step].get(str(slot.agent))
            )
            if action is None:
                raise StopCheck
            actions[row] = assemble(space, partial(_typed, action, space))

    def check_end(self, episode: EpisodeEnd) -> None:
        if self._last is not None and not (episode.terminated or episode.returns):
            row = np.zeros(self._last[0].spec.width, np.float32)
            self._last[0].spec.features.write(episode.observation, row)
            self._check(row)

    def _check(self, row: np.ndarray) -> None:
        """Only for what training stops for."""
        assert self._last is not None
        values, slot = self._last
        if (fault := values.spec.features.unusable(row)) is not None:
            raise fault._at(slot.place)


def _typed(action: Any, space: Space, keys: Keys) -> Any:
    value, leaf = pick(action, keys, "action"), pick(space, keys, "action")
    return value if isinstance(leaf, spaces.Discrete) else np.array(value, leaf.dtype)
