"""`record`: play episodes and keep them as a dataset."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maskrl.data.writing import Trajectory, Writer, is_recording
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import EnvSet, make_envs
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.errors import DataError, SpaceError
from maskrl.evaluation.config import EvalConfig, EvalPlayer, split_evenly
from maskrl.evaluation.evaluate import make_eval_config, play
from maskrl.evaluation.result import Evaluation
from maskrl.interop.load import load_player
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.team import Team
from maskrl.rollout.callbacks import Callback, CallbacksArgument
from maskrl.rollout.players import mapping_by_spaces

_STEM = "episodes"
_OURS = re.compile(rf"{_STEM}(-\d+-\w*)?\.parquet")


def record(
    policy: Any,
    env: Any,
    path: str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    env_config: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    callbacks: CallbacksArgument = None,
    **keywords: Any,
) -> Evaluation:
    """Play as `evaluate` does, and write the episodes as Parquet, with their masks and spaces.

    Args:
        path: A file whose name ends in `.parquet`, or a folder, which gets a file for each policy.
            Nothing appears there until all episodes have been played.
        overwrite: Replace a recording that is there.
        **keywords: `deterministic`, `mask`, `rule` and others as for `evaluate`. No opponent.
    """
    policy = load_player(policy)
    eval_config = make_eval_config(policy, episodes, seed, callbacks, **keywords)
    with closing(make_envs(env, env_config, None)) as env_set:
        return play_recorded(policy, env_set, eval_config, Path(path), overwrite)


def play_recorded(
    who: Any, env_set: EnvSet, eval_config: EvalConfig, path: Path, overwrite: bool
) -> Evaluation:
    path = path.expanduser().absolute()
    is_file = path.suffix == ".parquet" and not path.is_dir()
    folder = path.parent if is_file else path
    old = (
        [path] * path.exists()
        if is_file
        else sorted(x for x in path.glob("*") if _OURS.fullmatch(x.name))
    )
    for file in old if not is_file else ():
        if not is_recording(file):
            raise DataError(f"{file} was not recorded by maskrl. Record to another folder.")
    if old and not overwrite:
        raise DataError(
            f"{old[0]} exists. Record to another path, or pass overwrite=True (--overwrite)."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".recording-", dir=folder)
    except OSError as error:
        raise DataError(f"Cannot write to {path}: {error}. Choose another folder.") from error
    with scratch:
        with ExitStack() as stack:
            recorder = _Recorder(
                who, env_set, eval_config.episodes, Path(scratch.name), is_file, stack
            )
            eval_config.callbacks.add(recorder)
            result = play(who, env_set, replace(eval_config, on_decisions=recorder.decided))
            for writer in recorder.writers.values():
                writer.flush()
        written = {path if is_file else folder / x.name: x for x in Path(scratch.name).iterdir()}
        for target, file in written.items():
            file.replace(target)
        for file in set(old) - written.keys():
            file.unlink()
    return result


class _Recorder(Callback):
    """A reward goes to its agent's latest decision, or to its first if it has yet to make one."""

    def __init__(
        self,
        who: Any,
        env_set: EnvSet,
        episodes: int,
        folder: Path,
        is_file: bool,
        stack: ExitStack,
    ) -> None:
        self._folder, self._is_file, self._stack = folder, is_file, stack
        self._has_agents, self._count = env_set.adapter_class is not None, 0
        self._mapping: PolicyMapping | None = who._mapping if isinstance(who, Team) else None
        self._owed = split_evenly(episodes, env_set.size)
        self.writers: dict[str | None, Writer] = {}
        # By copy of the environment, for its running episode.
        self._all: dict[int, list[tuple[Any, Writer, Trajectory]]] = defaultdict(list)
        self._latest: dict[int, dict[Any, tuple[Any, Writer, Trajectory]]] = defaultdict(dict)
        self._early: dict[int, dict[Any, float]] = defaultdict(dict)

    def decided(
        self, eval_player: EvalPlayer, slots: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        flat_mask = due.flat_mask.copy()
        for row in slots.spec.mask_validator.invalid_rows(flat_mask):
            slots.spec.repair_mask(flat_mask[row])
        for position, legal, action in zip(
            due.slots, flat_mask.astype(np.int8), actions, strict=True
        ):
            slot = slots.slots[position]
            latest = self._latest[slot.index]
            if slot.agent not in latest or latest[slot.agent][0] is not slot:
                writer = self._writer_for(slot, eval_player, slots)
                latest[slot.agent] = slot, writer, Trajectory(str(slot.agent))
                self._all[slot.index].append(latest[slot.agent])
            _, writer, trajectory = latest[slot.agent]
            trajectory.observations.append(writer.observations.copy(slot.obs))
            trajectory.actions.append(writer.actions.copy(action))
            trajectory.flat_mask.append(legal)
            trajectory.rewards.append(self._early[slot.index].pop(slot.agent, 0.0))
            trajectory.final = None

    def on_step(self, step: Step) -> None:
        latest, early = self._latest[step.index], self._early[step.index]
        for agent, reward in step.rewards.items() if self._has_agents else [(None, step.reward)]:
            if agent in latest:
                latest[agent][2].rewards[-1] += reward
            else:
                early[agent] = early.get(agent, 0.0) + reward
        for agent in step.observation.keys() & latest.keys() if self._has_agents else ():
            if not latest[agent][0].has_left:
                _keep_final(*latest[agent][1:], step.observation[agent])

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        index = episode.index
        played, _, _ = (x.pop(index, []) for x in (self._all, self._latest, self._early))
        if not self._owed[index]:
            return
        for slot, writer, trajectory in played:
            if not self._has_agents:
                _keep_final(writer, trajectory, episode.observation)
            trajectory.terminated = (
                not slot.is_truncated if self._has_agents else episode.terminated
            )
            trajectory.episode, trajectory.seed = self._count, episode.seed
            writer.add(trajectory)
        self._owed[index] -= 1
        self._count += 1

    def _writer_for(self, slot: Any, eval_player: EvalPlayer, slots: ObsReader) -> Writer:
        name = None
        if self._has_agents:
            self._mapping = self._mapping or mapping_by_spaces(slot.env_slot.adapter)
            name = self._mapping.name_of(slot.agent)
        if name not in self.writers:
            if self._is_file and self.writers:
                raise DataError("Each policy of a team gets its own file. Give a folder as path.")
            own = (
                ""
                if name is None
                else f"-{len(self.writers)}-{re.sub(r'[^A-Za-z0-9_]', '_', name)[:40]}"
            )
            spaces = eval_player.first_reset.observation_space, eval_player.first_reset.action_space
            writer = Writer(self._folder / f"{_STEM}{own}.parquet", name, slots.spec, *spaces)
            self.writers[name] = self._stack.enter_context(closing(writer))
        return self.writers[name]


def _keep_final(writer: Writer, trajectory: Trajectory, obs: Any) -> None:
    with suppress(SpaceError), np.errstate(all="ignore"):  # After termination it may be anything.
        trajectory.final = writer.observations.copy(obs)
