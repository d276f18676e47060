"""One episode as a video."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from maskrl import files
from maskrl.envs.events import Step
from maskrl.envs.make import EnvSet, make_envs
from maskrl.errors import EnvError, SettingsError, say
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.evaluate import play
from maskrl.rollout.callbacks import Callback, Callbacks
from maskrl.spec.spaces import describe

_LONGEST = 2000
"""Steps, unless the contest has its own limit."""


def record_video(
    who: Any,
    env: Any,
    config: Mapping[str, Any] | None,
    eval_config: EvalConfig,
    path: Path,
    *against: Any,
) -> None:
    if path.suffix not in (".mp4", ".gif"):
        raise SettingsError(f"The video is to be {path}. Name an .mp4 or a .gif file.")
    if find_spec("imageio") is None or (
        path.suffix == ".mp4" and find_spec("imageio_ffmpeg") is None
    ):
        raise SettingsError('A video needs imageio: pip install "maskrl[video]"')
    with ExitStack() as stack:
        env_set = stack.enter_context(closing(_rendering(env, config)))
        camera = _Camera(env_set.envs[0], path, stack)
        own: dict[str, Any] = {
            "callbacks": Callbacks(camera),
            "max_steps": eval_config.max_steps or _LONGEST,
        }
        play(
            who,
            env_set,
            replace(eval_config, episodes=1, on_decisions=camera.begin, **own),
            *against,
        )
    say(f"filmed {camera.frames} frames in {path}.")


def _rendering(env: Any, config: Mapping[str, Any] | None) -> EnvSet:
    try:
        return make_envs(env, {"render_mode": "rgb_array", **(config or {})}, None)
    except (EnvError, SettingsError):  # It may render without being told to.
        return make_envs(env, config, None)


class _Camera(Callback):
    def __init__(self, env: Any, path: Path, stack: ExitStack) -> None:
        self._env, self._path, self._stack = env, path, stack
        self._writer: Any = None
        self.frames = 0

    def begin(self, *decisions: Any) -> None:
        if not self.frames:
            self._shoot()

    def on_step(self, step: Step) -> None:
        self._shoot()

    def _shoot(self) -> None:
        import imageio.v2 as imageio

        try:
            frame = self._env.render()
        except (NotImplementedError, AttributeError):
            frame = None
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3):
            raise EnvError(
                f'render() gave {describe(frame)}. A video needs render_mode="rgb_array" to give '
                "an image of shape (height, width, 3)."
            )
        if self._writer is None:
            rate = getattr(self._env, "metadata", {}).get("render_fps") or 10
            options = (
                {"fps": rate, "macro_block_size": 2}
                if self._path.suffix == ".mp4"
                else {"duration": 1000 / rate, "loop": 0}
            )
            with files.writing(self._path.parent):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._writer = self._stack.enter_context(imageio.get_writer(self._path, **options))
        if self._path.suffix == ".mp4":  # Its codec needs even sides.
            frame = np.pad(
                frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge"
            )
        self._writer.append_data(frame.astype(np.uint8))
        self.frames += 1
