import re
import shutil
import subprocess
from html import escape

import imageio.v3 as imageio
import numpy as np
import pytest
from click.testing import CliRunner

import maskrl
from maskrl.cli.main import main
from tests.team_toys import Picks
from tests.toys import Pick, trainer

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
