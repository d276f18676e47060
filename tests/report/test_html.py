import json
import math
import re
import shutil
import subprocess
from html import escape

import imageio.v3 as imageio
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maskrl
from maskrl.cli.main import main
from maskrl.report.runs import read_runs
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, trainer

NAME = "<img src=x onerror=document.title='ran'> $a_$ 費用"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    trainer(Pick, out=root / "a & b", callbacks=lambda episode: {NAME: episode.length}).learn(1000)
    trainer(lambda: Picks((3, 5)), out=root / "team", lr=0.01).learn(1000)
    maskrl.record("random", Pick, root / "log")
    maskrl.MARWIL(root / "log", out=root / "clone", progress=False).learn(2)
    with (root / "team" / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 9')  # As while it is being written.
    result = CliRunner().invoke(
        main, ["report", *(str(root / x) for x in ("a & b", "team", "clone"))]
    )
    assert result.exit_code == 0, result.output
    return root / "a & b" / "report.html"


def test_the_page_holds_everything_and_loads_nothing(page):
    text = page.read_text(encoding="utf-8")
    for wanted in (
        "Entropy",
        "forced moves",
        "KL",
        "agent_1: action",
        "held-out",
        escape(NAME),
        "<td>0.01</td>",
    ):
        assert wanted in text
    assert "<script" not in text and "<img" not in text
    assert all(x.startswith("#") for x in re.findall(r'(?:href|src)="([^"]*)"', text))


def test_chromium_draws_it_and_names_stay_text(page, tmp_path):
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs Chromium")
    command = [chromium, "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}",
        "--window-size=1300,2000",
    ]
    command += [f"--screenshot={tmp_path / 'page.png'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert (
        "<title>maskrl: a &amp; b</title>" in dom and "&lt;img src=x" in dom and "<img" not in dom
    )
    pixels = imageio.imread(tmp_path / "page.png")[..., :3].astype(int)
    for colour in ([0x00, 0x72, 0xB2], [0xD5, 0x5E, 0x00]):
        assert (np.abs(pixels - colour).sum(2) < 30).sum() > 2000


def test_usage_and_the_most_entropy_follow_the_mask_also_across_a_resume(tmp_path):
    env = Fixed(box(1), spaces.MultiDiscrete([3, 2]), {"action_mask": [1, 1, 0, 0, 1]})
    assert trainer(env, out=tmp_path).learn(64).metrics["max_entropy"] == pytest.approx(math.log(2))
    maskrl.PPO.resume(tmp_path, env, progress=False).learn(64)
    first, second = read_runs([tmp_path])[0].usage
    assert (first.legal.tolist(), second.legal.tolist(), second.chosen.tolist()) == (
        [1, 1, 0],
        [0, 1],
        [0, 1],
    )
    assert first.chosen[1] == np.mean([action[0] for action in env.actions])


def test_tensorboard_gets_the_same_rows(tmp_path):
    trainer(Pick, out=tmp_path, tensorboard=True).learn(256).learn(256)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("return")
    assert [(x.step, x.value) for x in events] == [
        (x["steps"], pytest.approx(x["return"])) for x in rows
    ]


@pytest.mark.parametrize("name", ["film.gif", "film.mp4"])
def test_eval_films_the_first_episode(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    trainer("CartPole-v1", out=tmp_path).learn(1)
    arguments = [
        "eval",
        str(tmp_path),
        "--episodes",
        "2",
        "--json",
        "--video",
        str(tmp_path / name),
    ]
    result = json.loads(CliRunner().invoke(main, [*arguments, "--baseline", "random"]).stdout)
    frames = (
        imageio.imread(tmp_path / name, index=...)
        if name.endswith("gif")
        else np.array(list(imageio.imiter(tmp_path / name)))
    )
    assert frames.shape[1:3] == (400, 600) and len(frames) > 5
    assert len(frames) == result["returns"][0] + 1 or name.endswith(
        "gif"
    )  # That merges equal ones.
    assert (
        result["difference"]["mean_return"]
        == result["mean_return"] - result["baseline"]["mean_return"]
    )
