import sys

import numpy as np
import pytest

from tests.cli.commands import SMALL, result_of, run
from tests.toys import trainer


def test_a_game_trains_resumes_and_is_scored_by_seat(tmp_path):
    flags = ["--self-play", "--eval-episodes", 4, *SMALL]
    trained = result_of("train", "classic/tictactoe-v3", "--steps", 100, "--out", tmp_path, *flags)
    assert result_of("train", "--resume", tmp_path, "--steps", 1)["steps"] == trained["steps"] + 64
    result = result_of("eval", tmp_path, "--episodes", 10)
    assert result["wins"] + result["draws"] + result["losses"] == 10
    assert [seat["episodes"] for seat in result["by_seat"].values()] == [5, 5]
    text = run("eval", tmp_path, "--opponent", tmp_path / "best", "--seat", "player_2").stdout
    assert "as player_2" in text and "as player_1" not in text
    flags = ["--opponent", tmp_path, "--random-opening", 1, "--episodes", 30]
    result = result_of("eval", tmp_path, *flags)
    assert result["wins"] == result["losses"] and result["replays"] >= 30 - 2 * 9
    assert "--random-opening" in result["notes"][0]


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_eval_films_the_first_episode(name, tmp_path, monkeypatch):
    imageio = pytest.importorskip("imageio.v3")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    trainer("CartPole-v1", out=tmp_path).learn(1)
    video = tmp_path / name
    result = result_of("eval", tmp_path, "--episodes", 2, "--video", video, "--baseline", "random")
    if video.suffix == ".gif":  # It merges equal frames, so their number tells nothing.
        frames = imageio.imread(video, index=...)
    else:
        frames = np.array(list(imageio.imiter(video)))
        assert len(frames) == result["returns"][0] + 1
    assert frames.shape[1:3] == (400, 600) and len(frames) > 5
    difference = result["mean_return"] - result["baseline"]["mean_return"]
    assert result["difference"]["mean_return"] == difference


def test_a_video_without_pygame_says_what_to_install(tmp_path, monkeypatch):
    pytest.importorskip("imageio")
    monkeypatch.setitem(sys.modules, "pygame", None)
    trainer("CartPole-v1", out=tmp_path).learn(1)
    result = run("eval", tmp_path, "--episodes", 1, "--video", tmp_path / "film.gif")
    assert result.exit_code == 1
    assert "EnvError: A video needs" in result.stderr and "pip install" in result.stderr
