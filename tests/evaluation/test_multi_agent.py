"""Contests are fair: both sides choose in the same way, from the same seats and openings."""

import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import box, trainer

TIC_TAC_TOE = "classic/tictactoe-v3"


class Bids:
    """Each agent names 0, 1 or 2 in every round, and is paid that."""

    observation_space, action_space = box(1, high=9), spaces.Discrete(3)

    def __init__(self, agents="ab", rounds=1):
        self.possible_agents, self.rounds = list(agents), rounds

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return dict.fromkeys(self.possible_agents, np.zeros(1)), {}

    def step(self, actions):
        self.t += 1
        obs = dict.fromkeys(self.possible_agents, np.float32([self.t]))
        return obs, dict(actions), {"__all__": self.t == self.rounds}, {"__all__": False}, {}


class Moves(maskrl.Callback):
    """Keeps each game's actions."""

    def __init__(self):
        self.games = []

    def on_step(self, step):
        step.notes.setdefault("moves", []).append(step.action)

    def on_episode_end(self, episode):
        self.games.append(episode.notes["moves"])


def bidder(env=Bids, **settings):
    """A team that bids 0, 1 and 2 with 30%, 30% and 40%."""
    team = trainer(env, **settings).policy
    for name in team:
        head = team[name].module().network.head
        head.weight.data.zero_()
        head.bias.data = head.bias.new_tensor([0.3, 0.3, 0.4]).log()
    return team


def bids_of_a_and_b(player, opponent, env=Bids, **arguments):
    """The bids in the last round of the evaluated player, who is a, and of the opponent."""
    moves = Moves()
    maskrl.evaluate(
        player, env, opponent=opponent, seats=["a"], episodes=40, callbacks=moves, **arguments
    )
    return [{game[-1][agent] for game in moves.games} for agent in "ab"]


GREEDY, SAMPLED = {2}, {0, 1, 2}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, [SAMPLED, SAMPLED]),
        ({"deterministic": False}, [SAMPLED, SAMPLED]),
        ({"deterministic": True}, [GREEDY, SAMPLED]),
        ({"random_opening": 1}, [GREEDY, GREEDY]),
        ({"random_opening": 1, "deterministic": True}, [GREEDY, GREEDY]),
        ({"random_opening": 1, "deterministic": False}, [SAMPLED, SAMPLED]),
    ],
)
def test_who_samples_when_two_policies_meet(arguments, expected):
    team = bidder()
    for opponent in (team, team["shared"]):
        assert bids_of_a_and_b(team, opponent, lambda: Bids(rounds=2), **arguments) == expected


def test_a_policy_stays_greedy_against_what_is_no_policy():
    with_script = bidder(policies="{agent}", frozen={"b": "random"})
    for opponent in ("random", lambda obs: 1, with_script):
        assert bids_of_a_and_b(bidder(), opponent)[0] == GREEDY


def test_a_policy_is_as_good_as_itself_and_a_lopsided_result_says_so():
    team = bidder()
    fair = maskrl.evaluate(team, Bids, opponent=team, episodes=400)
    for name in ("wins", "losses"):  # Half of 1 - (0.09 + 0.09 + 0.16).
        assert fair.rates[name] == pytest.approx(0.33, abs=0.07)
    lopsided = maskrl.evaluate(team, Bids, opponent=team, episodes=20, deterministic=True)
    assert lopsided.losses == 0
    assert "as equals" in repr(lopsided) and "as equals" not in repr(fair)


def test_training_meets_an_opposing_policy_as_an_equal():
    team = bidder()
    metrics = trainer(Bids, init=team, hidden=None, lr=1e-9, eval_opponent=team).learn(1).metrics
    assert metrics["eval/losses"] == pytest.approx(0.33, abs=0.15)


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_each_opening_is_played_from_both_seats(memory):
    team, moves = trainer(TIC_TAC_TOE, memory=memory, num_envs=1).policy, Moves()
    result = maskrl.evaluate(
        team, TIC_TAC_TOE, opponent=team, random_opening=3, episodes=12, callbacks=moves
    )
    assert moves.games[::2] == moves.games[1::2]
    assert len({str(game[:3]) for game in moves.games}) == 6
    assert result.wins == result.losses and result.mean_return == 0


def test_a_controller_is_not_asked_in_the_opening_which_both_players_share():
    asked, moves = [], Moves()

    def controller(obs):
        asked.append(obs[0])
        return 0

    env = Bids(rounds=3)
    arguments = {"opponent": controller, "random_opening": 2, "episodes": 8, "callbacks": moves}
    result = maskrl.evaluate(bidder(), env, baseline=controller, **arguments)
    assert set(asked) == {2} and result.difference.returns == [2] * 8
    openings = [game[:2] for game in moves.games]
    assert openings[:8] == openings[8:] and openings[::2] == openings[1::2]


def test_an_opening_that_cannot_work_is_named():
    with pytest.warns(UserWarning, match="4 of 4 games were over within their random opening"):
        maskrl.evaluate("random", Bids, opponent="random", random_opening=1, episodes=4)
    with pytest.raises(maskrl.SettingsError, match="against an opponent"):
        maskrl.evaluate("random", Bids, random_opening=1)
    with pytest.raises(maskrl.SettingsError, match="random_opening"):
        maskrl.evaluate("random", Bids, opponent="random", random_opening=-1)


def test_a_baseline_takes_the_seats_of_the_team_that_it_is_compared_with():
    team = bidder(policies="{agent}", frozen={"a": "random"})
    result = maskrl.evaluate(team, Bids, opponent="random", baseline="random", episodes=4)
    assert list(result.by_seat) == list(result.baseline.by_seat) == ["b"]


@pytest.mark.parametrize("seats", [[["a", "b"]], [["a", "b"], ["c", "d"]]])
def test_a_side_is_held_against_the_other_sides_mean_and_not_its_best(seats):
    def player(agent):
        return {"a": 0, "b": 2, "c": 2, "d": 0}[agent]

    result = maskrl.evaluate(player, Bids("abcd"), opponent=player, seats=seats, episodes=2)
    assert result.draws == 2


@pytest.mark.filterwarnings("error::UserWarning:maskrl")
def test_draws_in_a_game_that_always_ends_by_truncation_get_no_warning():
    game = pettingzoo.make("aec", "classic/rps-v2", max_cycles=1)
    result = maskrl.evaluate("random", game, opponent="random", episodes=30)
    assert result.draws and result.wins
