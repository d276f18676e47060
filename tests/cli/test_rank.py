"""`maskrl rank`, `eval --search`, and the ratings by hand."""

import math

import numpy as np
import pytest

from examples.opponents import AlphaBeta
from maskrl.evaluation.ranking import rate
from maskrl.evaluation.result import Evaluation
from tests.cli.commands import SMALL, result_of, run

GAME = "open_spiel/tic_tac_toe"
DEEP = "examples.opponents:AlphaBeta"


def test_two_players_differ_by_the_log_odds():
    def match(outcomes):
        return Evaluation(outcomes, [1] * len(outcomes), [0] * len(outcomes), {}, outcomes)

    # With the draw that is added, the first has 75 of 100 points.
    first, second = rate({(0, 1): match([1] * 50 + [0]), (1, 0): match([1, -1] * 24)}, 2)
    assert first.elo == pytest.approx(-second.elo) == pytest.approx(200 * math.log10(3))
    error = 400 / math.log(10) / math.sqrt(100 * 0.75 * 0.25) / 2
    assert first.interval[1] - first.elo == pytest.approx(1.96 * error, rel=1e-3)


def test_a_round_robin_and_a_search_on_the_command_line(tmp_path):
    small = *SMALL, "--steps", 1, "--eval-episodes", 2
    result_of("train", GAME, "--algorithm", "alphazero", *small, "--out", tmp_path)
    assert result_of("eval", tmp_path, "--search", 100, "--episodes", 20)["wins"] > 15

    players = "random", DEEP, tmp_path
    best, *others = result_of("rank", *players, "--games", 40, "--random-opening", 1)["ratings"]
    assert best["player"] == DEEP and AlphaBeta().depth == 4
    assert all(best["interval"][0] > other["interval"][1] for other in others)
    assert "two or more players" in run("rank", "random", "--env", GAME).stderr


def test_equal_players_rate_alike_where_one_seat_meets_two():
    players = "random", "tests.cli.test_rank:at_random"
    game = "open_spiel/kuhn_poker(players=3)"
    for rating in result_of("rank", *players, "--env", game, "--games", 600)["ratings"]:
        assert rating["interval"][0] < 0 < rating["interval"][1]


def at_random(mask):
    return int(np.random.choice(np.flatnonzero(mask)))
