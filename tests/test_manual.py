"""The examples and the manual's code run at a small size, and the manual is complete."""

import re
import runpy
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import maskrl
from benchmarks import contestants
from benchmarks.taxi import taxi_id
from benchmarks.workloads import Workload
from maskrl.algorithms.alphazero.settings import AlphaZeroSettings
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.algorithms.ppo.settings import PPOSettings
from maskrl.algorithms.q_learning.settings import CQLSettings, DQNSettings
from tests.toys import Pick, trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(path):
    return (ROOT / path).read_text(encoding="utf-8")


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


# The tutorial's code is an example file, which test_tutorial.py runs.
PAGES_WITH_CODE = [p for p in PAGES if "```python" in text_of(p) and p.name != "tutorial.md"]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_the_code_on_a_page_runs_and_its_policy_plays(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", text_of(page), re.S))
    names = {}
    exec(re.sub(r"steps=[\d_]+", "steps=1", code).replace("Taxi-v4", taxi_id()), names)

    if "trader" in names:
        assert names["trader"].act("up", mask=["hold", "sell"]) in ("hold", "sell")
        return

    # The page's own environment if it defines one. An evaluation refuses an illegal action.
    own = (names[x] for x in ("Coins", "Podium", "Errands", "Workshop") if x in names)
    env = next(own, taxi_id())
    player = names.get("team") or names["policy"]
    if "team" in names:
        env = names.get("game", "classic/tictactoe-v3")
    player.save("saved")
    reloaded = maskrl.load("saved", network=names.get("Net"))
    first, second = (maskrl.evaluate(x, env, episodes=3) for x in (player, reloaded))
    assert list(first.returns) == list(second.returns) and min(first.lengths) > 0


@pytest.mark.parametrize(("name", "steps"), [("taxi.py", 60_000), ("nan_free_ppo.py", 30_000)])
def test_an_examples_reloaded_policy_beats_random(name, steps, tmp_path, monkeypatch, capsys):
    run_example(name, "--steps", steps, "--out", tmp_path, monkeypatch=monkeypatch)
    shown = capsys.readouterr().out
    policy, random = re.findall(r"95% interval (\S+) to ([^,]+),", shown)
    assert float(policy[0]) > float(random[1])


@pytest.mark.parametrize(
    "name", ["sentence.py", "unit_then_target.py", "knapsack.py", "reinforce.py"]
)
def test_an_example_plays_legally_between_random_and_the_optimum(name, monkeypatch, capsys):
    run_example(name, "--steps", 6000, monkeypatch=monkeypatch)
    scores = dict(re.findall(r"(\w+) +mean return (\S+)", capsys.readouterr().out))
    assert float(scores["random"]) < float(scores["policy"]) < float(scores["optimum"])


def test_the_memory_example_runs(monkeypatch, capsys):
    run_example("recall.py", "--steps", 1, monkeypatch=monkeypatch)
    assert capsys.readouterr().out.count("mean return") == 2


def scores_of(capsys):
    return {
        k: float(x) for k, x in re.findall(r"(\w+) +mean return (\S+)", capsys.readouterr().out)
    }


def test_the_dispatch_example_beats_random(tmp_path, monkeypatch, capsys):
    run_example("dispatch.py", "--steps", 20_000, "--out", tmp_path, monkeypatch=monkeypatch)
    scores = scores_of(capsys)
    assert scores["random"] < min(scores["policy"], scores["greedy"])


def test_the_connect_four_example_plays_with_and_without_search(monkeypatch, capsys):
    run_example("connect_four.py", "--steps", 1, "--games", 2, monkeypatch=monkeypatch)
    assert scores_of(capsys).keys() == {"alone", "searching"}


def test_the_history_example_does_better_than_its_log(tmp_path, monkeypatch, capsys):
    run_example("history.py", "--days", 1500, "--out", tmp_path, monkeypatch=monkeypatch)
    scores = scores_of(capsys)
    assert max(scores["BC"], scores["log"]) < scores["MARWIL"] < scores["optimum"]


def test_the_ship_example_improves_twice(tmp_path, monkeypatch, capsys):
    run_example("ship.py", "--steps", 20_000, "--out", tmp_path, monkeypatch=monkeypatch)
    scores = scores_of(capsys)
    assert scores["random"] < scores["log"] < scores["MARWIL"] < scores["PPO"]


@pytest.mark.parametrize("name", ["leduc", "othello", "chess", "knapsack", "job_shop"])
def test_the_gallery_runs(name, monkeypatch, capsys):
    run_example("gallery.py", name, "--steps", 200, monkeypatch=monkeypatch)
    shown = capsys.readouterr().out
    assert re.search(r"(wins .*|policy: \d.*|illegal move: 0.0)\n", shown)


def test_the_scheduler_example_runs(tmp_path, monkeypatch, capsys):
    small = "--episodes", 2, "--steps", 1, "--samples", 1
    run_example("scheduler.py", *small, "--out", tmp_path, monkeypatch=monkeypatch)
    assert re.search(r"rule +1\d{3}, 1\d{3}\n  policy +1\d{3}", capsys.readouterr().out)


def test_the_tour_example_beats_the_nearest_neighbour(tmp_path, monkeypatch, capsys):
    small = "--steps", 30_000, "--episodes", 50
    run_example("tour.py", *small, "--out", tmp_path, monkeypatch=monkeypatch)
    policy, rule = re.search(r"20 cities: (\S+), .* (\S+)", capsys.readouterr().out).groups()
    assert float(policy) < float(rule)
    assert (tmp_path / "tours.svg").read_text().count("<circle") == 70


def test_the_fleet_example_runs(monkeypatch, capsys):
    run_example("fleet.py", "--steps", 1, "--days", 2, "--late", 99, monkeypatch=monkeypatch)
    assert capsys.readouterr().out.count("late jobs") == 3


def test_the_nan_example_says_where(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"environment 0, step 417 .*obs\[45\] is NaN"):
        run_example("nan_free_ppo.py", "--break-it", "--out", tmp_path, monkeypatch=monkeypatch)


@pytest.mark.parametrize("library", ["maskrl", "sb3-contrib"])
def test_the_speed_benchmark_counts_whole_rollouts(library):
    with contestants.CONTESTANTS[library](Workload(4, 6, 0.5, 8, 2, 16, 8, 1)) as contestant:
        assert [contestant.iterate(), contestant.iterate()] == [32, 64]


def test_every_setting_is_in_the_manual_as_it_is_in_the_code():
    classes = PPOSettings, MARWILSettings, DQNSettings, CQLSettings, AlphaZeroSettings
    for setting in (setting for settings in classes for setting in fields(settings)):
        default = "" if setting.default is None else f"`{setting.default!r}` ".replace("'", '"')
        row = f"| `{setting.name}` | {default}| {setting.metadata['help']} |"
        assert row in text_of("docs/settings.md")


def test_every_metric_and_public_name_is_in_the_manual(tmp_path):
    # The reference lists every name by construction, so it does not count as an explanation.
    manual = "".join(text_of(page) for page in PAGES if page.name != "reference.md")
    maskrl.record("random", Pick, tmp_path)
    clone = maskrl.MARWIL(tmp_path).learn(1)
    for name in (
        clone.metrics
        | maskrl.CQL(tmp_path, validation=0.1).learn(1).metrics
        | maskrl.DQN(Pick, warmup_steps=0).learn(1).metrics
        | trainer(Pick, eval_env=Pick, init=clone.policy, hidden=None).learn(1).metrics
    ):
        assert f"`{name}`" in manual
    for module in (maskrl, maskrl.rules):
        for name in module.__all__:
            assert getattr(module, name)
            assert re.search(rf"(`|maskrl\.|rules\.){name}\b", manual), (
                f"{name} is not in the manual"
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text_of(page)):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_each_public_name_once():
    public = [f"{x.__name__}.{name}" for x in (maskrl, maskrl.rules) for name in x.__all__]
    listed = re.findall(r"^::: (\S+)", text_of("docs/reference.md"), re.M)
    assert sorted(listed) == sorted(public)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_lines_are_at_most_100_columns(page):
    cannot_wrap = re.compile(r"\|.*\||!?\[[^]]*\]\([^)]*\)[.,:]?")  # A table's row, or one link.
    too_long = [
        number
        for number, line in enumerate(text_of(page).splitlines(), 1)
        if len(line) > 100 and not cannot_wrap.fullmatch(line.strip())
    ]
    assert not too_long
