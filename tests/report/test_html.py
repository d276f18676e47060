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
from maskrl.report.html import render_report
from maskrl.report.runs import RunLog
from maskrl.report.seeds import group_seeds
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


def figures_of(text):
    """The SVG of each chart on a page, by its section and title."""
    return {
        (section.partition("</h2>")[0], title): svg
        for section in text.split("<h2>")[1:]
        for title, svg in re.findall(r"<b>(.*?)</b>.*?(<svg.*?</svg>)", section, re.DOTALL)
    }


def run_with(metrics, **settings):
    return RunLog("run", [{"steps": 10} | metrics], settings, [])


def test_a_run_from_logs_goes_by_epochs_and_each_algorithm_has_its_own_losses(page):
    figures = figures_of(page.read_text(encoding="utf-8"))
    assert ">steps<" in figures["Masks", "Entropy"]
    assert ">epochs<" in figures["Masks", "Entropy, for runs from logs"]
    assert ">epochs<" in figures["The update of MARWIL", "Log-likelihood"]
    colour_of_clone = "#009e73"
    assert colour_of_clone in figures["The update of MARWIL", "Policy loss"]
    assert colour_of_clone not in figures["The update of PPO", "Policy loss"]
    assert ("By policy", "agent_1: entropy") in figures


def test_returns_that_cancel_in_a_game_are_left_out_and_other_zeros_are_not():
    zeros = {"return": 0, "policy/shared/return": 0}
    game = render_report([run_with(zeros | {"eval/wins": 0.5})])
    assert list(figures_of(game)) == [("Returns", "Share of games won")]
    assert "last return" not in game
    assert ("Returns", "Return in training") in figures_of(render_report([run_with(zeros)]))


def test_a_setting_that_differs_shows_although_another_algorithm_lacks_it():
    runs = [run_with({}, algorithm="PPO", clip=clip, gae_lambda=1) for clip in (0.1, 0.2)]
    text = render_report([*runs, run_with({}, algorithm="DQN")])
    assert "<th>clip</th><td>0.1</td><td>0.2</td><td></td>" in text
    assert "gae_lambda" not in text


def test_more_runs_than_colours_still_have_lines_of_their_own():
    text = render_report([run_with({})] * 21)
    assert len(set(re.findall(r"<path[^>]*>", text))) == 21


def test_an_interval_over_seeds_is_written_out_and_takes_no_share_below_zero():
    runs = [run_with({"return": 100 * x, "forced_share": x / 10}, seed=x) for x in (0, 1, 2)]
    text = render_report(group_seeds(runs))
    assert "100 ± 248" in text
    assert "\N{MINUS SIGN}" in figures_of(text)["Returns", "Return in training"]
    assert "\N{MINUS SIGN}" not in figures_of(text)["Masks", "Share of forced moves"]
