"""`record`: play episodes and keep them as a dataset."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskrl.data.staging import StagingFolder
from maskrl.data.writing import Trajectory, Writer, is_recording
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import EnvSet, split_evenly, time_limit_of
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.envs.step_values import Duration, is_in_step
from maskrl.errors import DataError, MaskRLError, SpaceError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import make_eval_config, opening_envs, play
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.result import Evaluation
from maskrl.interop.load import load_player
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.rollout.callbacks import Callback, CallbacksArgument
from maskrl.rollout.players import mapping_by_spaces
from maskrl.spec.masks.lists import as_flat

_FILE_STEM = "episodes"
_FILE_NAME = re.compile(rf"{_FILE_STEM}(-\d+-\w*)?\.parquet")
"""The names that `_file_name` gives, by which an earlier recording is found in a folder."""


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
    num_envs: int | None = None,
    duration: str | None = None,
    **keywords: Any,
) -> Evaluation:
    """Play as `evaluate` does, and write the episodes as Parquet, with their masks and spaces.

    Args:
        policy: Any kind of player, as for `evaluate`.
        env: The environment, in any form that `PPO` takes.
        path: A file whose name ends in `.parquet`, or a folder, which gets a file for each policy.
            Nothing appears there until all episodes have been played.
        episodes: How many to play.
        seed: The episodes' seeds and the player's draws are derived from it.
        env_config: The arguments for the environment's constructor.
        overwrite: Replace a recording that is there.
        callbacks: As for `PPO`.
        num_envs: How many episodes to play at once, as for `evaluate`.
        duration: As for `PPO`, to keep the time that each step took. A policy brings its own.
        **keywords: `deterministic`, `mask`, `rule` and others as for `evaluate`. No opponent.

    Returns:
        The results of the recorded episodes. `read_dataset(path)` reads the episodes themselves.
    """
    policy = load_player(policy)
    eval_config = make_eval_config(
        policy, episodes, seed, callbacks, duration=duration or _duration_of(policy), **keywords
    )
    with opening_envs(env, env_config, num_envs, eval_config) as (env_set, eval_config):
        return _play_and_write(policy, env_set, eval_config, Path(path), overwrite)


def _duration_of(player: Any) -> str | None:
    """Return where in the environment a policy or a team has read the time of a step."""
    policies = player._group.policies().values() if isinstance(player, Team) else [player]
    places = [x._model.spec.structure.duration for x in policies if isinstance(x, Policy)]
    return next((place for place in places if place is not None and is_in_step(place)), None)


def _play_and_write(
    player: Any, env_set: EnvSet, eval_config: EvalConfig, path: Path, overwrite: bool
) -> Evaluation:
    """Record into a hidden folder, and move the files to `path` once they are complete."""
    path = path.expanduser().absolute()
    is_file = path.suffix == ".parquet" and not path.is_dir()
    folder = path.parent if is_file else path
    old_files = _files_to_replace(path, is_file)
    if old_files and not overwrite:
        raise DataError(
            f"{old_files[0]} exists. Record to another path, or pass overwrite=True (--overwrite)."
        )
    with StagingFolder(folder) as staging:
        with ExitStack() as open_writers:
            recorder = _Recorder(
                player=player,
                env_set=env_set,
                episodes=eval_config.episodes,
                duration=eval_config.structure.duration,
                max_steps=time_limit_of(env_set, eval_config.max_steps),
                folder=staging.path,
                single_file=is_file,
                open_writers=open_writers,
            )
            eval_config.callbacks.add(recorder)
            eval_config = replace(eval_config, on_decisions=recorder.add_decisions)
            result = play(player, env_set, eval_config)
            recorder.flush()
        targets = {file: path if is_file else folder / file.name for file in staging.files()}
        staging.publish(targets, replaced=old_files)
    return result


def _files_to_replace(path: Path, is_file: bool) -> list[Path]:
    """Return the files that a recording to `path` would replace. In a folder they must be ours."""
    if is_file:
        return [path] if path.exists() else []
    files = sorted(file for file in path.glob("*") if _FILE_NAME.fullmatch(file.name))
    for file in files:
        if not is_recording(file):
            raise DataError(f"{file} was not recorded by maskrl. Record to another folder.")
    return files


def _file_name(policy_name: str | None, number: int) -> str:
    """Return the name of a policy's file. `number` keeps apart names that are cleaned alike."""
    if policy_name is None:
        return f"{_FILE_STEM}.parquet"
    safe_name = re.sub(r"[^A-Za-z0-9_]", "_", policy_name)[:40]
    return f"{_FILE_STEM}-{number}-{safe_name}.parquet"


class _OpenTrajectory(NamedTuple):
    """One slot's trajectory in a running episode, and the writer that it will go to."""

    slot: Any
    writer: Writer
    trajectory: Trajectory

    def set_final_observation(self, obs: Any) -> None:
        # After termination the observation may be anything.
        with suppress(SpaceError), np.errstate(all="ignore"):
            self.trajectory.final = self.writer.observations.copy(obs)


class _Recorder(Callback):
    """The callback that builds each slot's trajectory, and writes it when its episode ends.

    A reward goes to its agent's latest decision, or to its first if it has yet to make one. In an
    environment with one agent, that agent's id and its policy's name are None.
    """

    def __init__(
        self,
        player: Any,
        env_set: EnvSet,
        episodes: int,
        duration: str | None,
        max_steps: int | None,
        folder: Path,
        single_file: bool,
        open_writers: ExitStack,
    ) -> None:
        self._duration = None if duration is None else Duration(duration)
        self._max_steps = max_steps
        self._folder = folder
        self._single_file = single_file
        self._open_writers = open_writers
        self._writers: dict[str | None, Writer] = {}
        self._is_multi_agent = env_set.adapter_class is not None
        self._mapping: PolicyMapping | None = (
            player._group.mapping if isinstance(player, Team) else None
        )
        self._episodes = episodes
        # A vector environment's shares are those of `_play_on_vector`.
        self._shares_left = split_evenly(episodes, env_set.size) if env_set.is_vector else None
        self._episodes_written = 0
        self._ended: dict[int, list[_OpenTrajectory]] = {}
        """By their number, the episodes that wait for an earlier one to be written."""

        # These three are by copy of the environment, for its running episode. An id that leaves
        # and comes back has several trajectories.
        self._trajectories: dict[int, list[_OpenTrajectory]] = defaultdict(list)
        self._latest_by_agent: dict[int, dict[Any, _OpenTrajectory]] = defaultdict(dict)
        self._early_rewards: dict[int, dict[Any, float]] = defaultdict(dict)

    def add_decisions(
        self, eval_player: EvalPlayer, reader: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        """Append each decision to its slot's trajectory. This is a `DecisionHook`."""
        flat_masks = as_flat(due.masks, reader.spec.actions).copy()
        for row in reader.spec.mask_validator.invalid_rows(flat_masks):
            reader.spec.repair_mask(flat_masks[row])
        flat_masks = flat_masks.astype(np.int8)
        if eval_player.is_script and reader.spec.sets is not None:  # A network would have checked.
            for position, features in zip(due.slots, due.features, strict=True):
                if (error := reader.spec.sets.error_if_invalid(features)) is not None:
                    raise error._at(reader.slots[position].place)

        reader.keeps_final_masks = True
        log_probs = eval_player.log_probs_of(reader, due, actions)
        for row, (position, action) in enumerate(zip(due.slots, actions, strict=True)):
            slot = reader.slots[position]
            latest = self._latest_by_agent[slot.index]
            if slot.agent not in latest or latest[slot.agent].slot is not slot:
                writer = self._writer_for(slot, eval_player, reader)
                latest[slot.agent] = _OpenTrajectory(slot, writer, Trajectory(str(slot.agent)))
                self._trajectories[slot.index].append(latest[slot.agent])
            _, writer, trajectory = latest[slot.agent]
            trajectory.observations.append(writer.observations.copy(slot.obs))
            trajectory.actions.append(writer.actions.copy(action))
            trajectory.flat_mask.append(flat_masks[row])
            trajectory.log_probs.append(log_probs[row])
            trajectory.rewards.append(self._early_rewards[slot.index].pop(slot.agent, 0.0))
            trajectory.durations.append(0.0)
            trajectory.final = None

    def on_step(self, step: Step) -> None:
        latest = self._latest_by_agent[step.index]
        early_rewards = self._early_rewards[step.index]
        rewards = step.rewards.items() if self._is_multi_agent else [(None, step.reward)]
        for agent, reward in rewards:
            if agent in latest:
                latest[agent].trajectory.rewards[-1] += reward
            else:
                early_rewards[agent] = early_rewards.get(agent, 0.0) + reward
        if self._duration is not None and latest:
            self._add_time(step, self._duration)

        if self._is_multi_agent:
            # Any observation may turn out to be an agent's last. Its next decision clears it.
            for agent in step.observation.keys() & latest.keys():
                if not latest[agent].slot.has_left:
                    latest[agent].set_final_observation(step.observation[agent])

    def _add_time(self, step: Step, duration: Duration) -> None:
        """Add a step's time to the latest decision of each agent that was there."""
        latest = self._latest_by_agent[step.index]
        try:
            shared, by_mover = duration.of_step(step, self._is_multi_agent)
        except MaskRLError as error:
            raise error._at(next(iter(latest.values())).slot.whole.place) from None
        for agent, (slot, _, trajectory) in latest.items():
            if not (self._is_multi_agent and slot.has_left):
                trajectory.durations[-1] += by_mover.get(agent, shared)

    def on_episode_end(self, episode: EpisodeEnd) -> None:
        index = episode.index
        ended = self._trajectories.pop(index, [])
        self._latest_by_agent.pop(index, None)
        self._early_rewards.pop(index, None)
        number = episode._number
        if self._shares_left is not None:
            if not self._shares_left[index]:
                return
            self._shares_left[index] -= 1
            number = self._episodes_written

        for open_trajectory in ended:
            slot, _, trajectory = open_trajectory
            if self._is_multi_agent:
                trajectory.terminated = not slot.is_truncated
            else:
                open_trajectory.set_final_observation(episode.observation)
                trajectory.terminated = episode.terminated
            trajectory.final_mask = slot.final_mask
            trajectory.episode = number
            trajectory.seed = episode.seed
        self._ended[number] = ended
        while self._episodes_written in self._ended and self._episodes_written < self._episodes:
            for _, writer, trajectory in self._ended.pop(self._episodes_written):
                writer.add(trajectory)
            self._episodes_written += 1

    def flush(self) -> None:
        """Write out the episodes that the writers still hold."""
        for writer in self._writers.values():
            writer.flush()

    def _writer_for(self, slot: Any, eval_player: EvalPlayer, reader: ObsReader) -> Writer:
        """Return the writer of the slot's policy, which is opened when it is first needed."""
        policy_name = None
        if self._is_multi_agent:
            if self._mapping is None:
                self._mapping = mapping_by_spaces(slot.env_slot.adapter)
            policy_name = self._mapping.name_of(slot.agent)

        if policy_name not in self._writers:
            if self._single_file and self._writers:
                raise DataError("Each policy of a team gets its own file. Give a folder as path.")
            writer = Writer(
                self._folder / _file_name(policy_name, len(self._writers)),
                policy_name,
                reader.spec,
                eval_player.first_reset.observation_space,
                eval_player.first_reset.action_space,
                None if self._duration is None else self._duration.place,
                has_log_probs=eval_player.tells_log_probs,
                max_steps=self._max_steps,
            )
            self._writers[policy_name] = self._open_writers.enter_context(closing(writer))
        return self._writers[policy_name]
