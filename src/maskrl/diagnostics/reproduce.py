"""Saves the episode in which training failed, and plays it again in this process."""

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
from maskrl.diagnostics.monitor import (
    StopCheck,
    bootstraps_from_observation,
    final_row,
)
from maskrl.envs import failure_trace
from maskrl.envs.construction import Shard
from maskrl.envs.env_record import EnvConfigArgument, reopen
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import make_envs
from maskrl.envs.reader import DecisionBatch, ObsReader, Slot
from maskrl.envs.registry import is_registered
from maskrl.envs.step_values import Costs, Duration
from maskrl.errors import CheckpointError, MaskRLError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import play
from maskrl.evaluation.player import EvalPlayer
from maskrl.rollout.callbacks import Callback, Callbacks
from maskrl.spec.masks.source import MaskArgument, MaskSource
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spaces import Keys, assemble, pick
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure

FILE_NAME = "failure.json"


def save_failure(
    error: Exception,
    env: Mapping[str, Any],
    specs: Sequence[PolicySpec],
    folder: Path | None,
    limited: Sequence[str] = (),
) -> None:
    """Write the error's trace to a file, if it has one, and note on the error how to replay it.

    `env` is the run's record of its environment. The file goes in the run's folder, or without
    one in the temporary folder. `limited` has the places that `limits=` bounds.
    """
    trace = getattr(error, failure_trace.ATTRIBUTE, None)
    if not trace:
        return
    document = {
        "kind": "maskrl.failure",
        "format": 1,
        "error": f"{type(error).__name__}: {error}",
        "env": env,
        **trace,
        "spec": specs[0].to_json() if len(specs) == 1 else None,
        "duration": next(filter(None, (spec.structure.duration for spec in specs)), None),
        "limited": list(limited),
    }
    if folder is None:
        path = Path(tempfile.gettempdir(), f"maskrl-{os.getpid()}-{FILE_NAME}")
    else:
        path = folder / FILE_NAME
    with suppress(OSError, TypeError, ValueError):  # The error itself matters more.
        files.replace_file(path, json.dumps(document).encode())
        command = _replay_command(path, env["name"])
        error.add_note(f"maskrl: to see it again under a debugger: {command}")


def _replay_command(path: Path, env_name: str) -> str:
    if is_registered(env_name):
        return f"maskrl replay {path}"
    # A lambda, a local class, an instance or a class of the script has no name to import.
    has_no_import_path = any(mark in env_name for mark in ("<", " ", "__main__"))
    return f"maskrl replay {path} --env {'FILE.py:NAME' if has_no_import_path else env_name}"


def reproduce_failure(
    path: Path, env: Any, config: EnvConfigArgument, mask: MaskArgument, rule: RuleArgument
) -> str:
    """Play a saved failure again, so that its error is raised again.

    If the error does not come, returns the text that it had.
    """
    if path.is_dir():
        path = path / FILE_NAME
    try:
        saved = json.loads(path.read_bytes())
        env_record = saved["env"]
        action_history = saved["actions"]
        saved_spec = saved["spec"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is not the {FILE_NAME} of a run ({error!r}). Give the path that the error "
            "named."
        ) from None
    env, config = reopen(env_record, env, config, "--env")
    replayer = _ActionReplayer(action_history, saved.get("duration"), saved.get("limited", ()))
    eval_config = EvalConfig(
        episodes=1,
        seed=0,
        callbacks=Callbacks(replayer),
        mask=mask,
        on_decisions=replayer,
        reset_seed=saved["seed"],
    )
    if saved_spec is not None:
        eval_config = _as_in_training(eval_config, saved_spec, rule)
    shard = Shard(first_index=saved["index"])
    with closing(make_envs(env, config, None, shard=shard)) as env_set, suppress(StopCheck):
        play("random", env_set, eval_config)
    return str(saved["error"])


def _as_in_training(
    eval_config: EvalConfig, saved_spec: Mapping[str, Any], rule: RuleArgument
) -> EvalConfig:
    """Return the config with the rules of the saved spec, and its mask unless one is given."""
    mask = eval_config.mask
    if mask is None and saved_spec["mask"]["place"] not in ("absent", "function"):
        mask = MaskSource.from_json(saved_spec["mask"]).argument
    structure = Structure.from_json(saved_spec["structure"], rule)
    return replace(
        eval_config,
        mask=mask,
        structure=structure,
        binary_mask=saved_spec["binary_mask"],
        on_empty_mask=saved_spec["on_empty_mask"],
    )


class _ActionReplayer(Callback):
    """An `EvalConfig.on_decisions` that puts the recorded actions in place of the random ones.

    The random player has checked each decision's mask by then, as training did. Its observation
    is checked here, and so are each step's duration and costs.
    """

    def __init__(
        self, action_history: list[Any], duration: str | None, limited: Sequence[str]
    ) -> None:
        self._action_history = action_history
        self._duration = None if duration is None else Duration(duration)
        self._costs = Costs(limited)
        self._latest: tuple[PolicySpec, Slot] | None = None
        """The spec and the slot of the latest decision."""

    def __call__(
        self, player: EvalPlayer, reader: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        space = reader.spec.actions.space
        for row, position in enumerate(due.slots):
            slot = reader.slots[position]
            self._latest = reader.spec, slot
            _refuse_unusable(reader.spec, slot, due.features[row])
            action = self._recorded_action(slot)
            if action is None:
                raise StopCheck
            actions[row] = assemble(space, partial(_typed_leaf, action, space))

    def on_step(self, step: Step) -> None:
        if self._latest is None:
            return
        _, slot = self._latest
        has_agents = slot.whole is not slot
        try:
            if self._duration is not None:
                self._duration.of_step(step, has_agents)
            if has_agents:
                agents = {*step.observation, *step.info}
                self._costs.read_by_agent(agents, step.observation, step.info)
            else:
                self._costs.read(step.observation, step.info)
        except MaskRLError as error:
            raise error._at(slot.whole.place) from None

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        """Check the observation that training bootstrapped from, if there is one."""
        if self._latest is not None and bootstraps_from_observation(episode):
            spec, slot = self._latest
            _refuse_unusable(spec, slot, final_row(spec, episode))

    def _recorded_action(self, slot: Slot) -> Any:
        """Return the slot's action at this step as JSON gave it, or None if there is none."""
        step = slot.whole.length
        if step >= len(self._action_history):
            return None
        recorded = self._action_history[step]
        return recorded if slot.agent is None else recorded.get(str(slot.agent))


def _refuse_unusable(spec: PolicySpec, slot: Slot, row: np.ndarray) -> None:
    """Raise for a row of features that training stops for."""
    fault = spec.error_if_invalid(row)
    if fault is not None:
        raise fault._at(slot.place)


def _typed_leaf(action: Any, space: Space, keys: Keys) -> Any:
    """Return one leaf of an action that was read from JSON, in its space's type."""
    value = pick(action, keys, "action")
    leaf = pick(space, keys, "action")
    return value if isinstance(leaf, spaces.Discrete) else np.array(value, leaf.dtype)
