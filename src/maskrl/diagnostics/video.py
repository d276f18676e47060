"""Records one episode as a video."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.error import DependencyNotInstalled

from maskrl import files
from maskrl.envs.events import Step
from maskrl.envs.make import EnvSet, make_envs
from maskrl.errors import EnvError, SettingsError, say
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import play
from maskrl.rollout.callbacks import Callback, Callbacks
from maskrl.spec.spaces import describe

_MAX_STEPS = 2000
"""The length at which the episode is truncated, unless the eval config has its own limit."""
_DEFAULT_FPS = 10


def record_video(
    player: Any,
    env: Any,
    config: Mapping[str, Any] | None,
    eval_config: EvalConfig,
    path: Path,
    opponent: Any = None,
    seats: Sequence[Any] | None = None,
) -> None:
    """Play one episode, and write its frames to an .mp4 or a .gif file."""
    if path.suffix not in (".mp4", ".gif"):
        raise SettingsError(f"The video is to be {path}. Name an .mp4 or a .gif file.")
    packages = ["imageio", "imageio_ffmpeg"] if path.suffix == ".mp4" else ["imageio"]
    if any(find_spec(package) is None for package in packages):
        raise SettingsError('A video needs imageio: pip install "maskrl[video]"')
    with ExitStack() as stack:
        env_set = stack.enter_context(closing(_make_rendering_env(env, config)))
        recorder = _FrameRecorder(env_set.envs[0], path, stack)
        eval_config = replace(
            eval_config,
            episodes=1,
            callbacks=Callbacks(recorder),
            max_steps=eval_config.max_steps or _MAX_STEPS,
            on_decisions=recorder.write_first_frame,
        )
        play(player, env_set, eval_config, opponent, seats)
    say(f"filmed {recorder.frame_count} frames in {path}.")


def _make_rendering_env(env: Any, config: Mapping[str, Any] | None) -> EnvSet:
    try:
        return make_envs(env, {"render_mode": "rgb_array", **(config or {})}, None)
    except (EnvError, SettingsError):  # It may render without being told to.
        return make_envs(env, config, None)


class _FrameRecorder(Callback):
    """A callback that writes a frame before the first decision and after every step.

    The file is opened with the first frame, and `stack` closes it.
    """

    def __init__(self, env: Any, path: Path, stack: ExitStack) -> None:
        self.frame_count = 0
        self._env = env
        self._path = path
        self._is_mp4 = path.suffix == ".mp4"
        self._stack = stack
        self._writer: Any = None

    def write_first_frame(self, *arguments: Any) -> None:
        """Write the frame of the reset, once. This is an `EvalConfig.on_decisions`."""
        if self.frame_count == 0:
            self._write_frame()

    def on_step(self, step: Step) -> None:
        self._write_frame()

    def _write_frame(self) -> None:
        frame = self._render()
        if self._writer is None:
            self._writer = self._open_writer()
        if self._is_mp4:  # Its codec needs even sides.
            height, width, _ = frame.shape
            frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        self._writer.append_data(frame.astype(np.uint8))
        self.frame_count += 1

    def _render(self) -> np.ndarray:
        try:
            frame = self._env.render()
        except (NotImplementedError, AttributeError):
            frame = None
        except (DependencyNotInstalled, ModuleNotFoundError) as error:
            raise EnvError(f"A video needs a package that render() lacks: {error}") from error
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise EnvError(
                f'render() gave {describe(frame)}. A video needs render_mode="rgb_array" to give '
                "an image of shape (height, width, 3)."
            )
        return frame

    def _open_writer(self) -> Any:
        import imageio.v2 as imageio

        fps = getattr(self._env, "metadata", {}).get("render_fps") or _DEFAULT_FPS
        options: dict[str, Any]
        if self._is_mp4:
            options = {"fps": fps, "macro_block_size": 2}
        else:
            options = {"duration": 1000 / fps, "loop": 0}
        with files.writing(self._path.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            return self._stack.enter_context(imageio.get_writer(self._path, **options))
