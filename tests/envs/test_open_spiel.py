"""OpenSpiel's games, each replayed in OpenSpiel itself."""

import numpy as np
import pyspiel
import pytest

import maskrl
from tests.toys import trainer

GAMES = [
    *("tic_tac_toe", "connect_four", "dots_and_boxes"),  # In the last, one may move twice.
    *("pig(winscore=10)", "backgammon"),  # Chance.
    *("kuhn_poker(players=3)", "leduc_poker", "liars_dice", "tiny_hanabi", "phantom_ttt"),
    *("matrix_rps", "goofspiel(num_cards=4)", "oshi_zumo(coins=6)", "laser_tag(horizon=20)"),
    *("catch", "blackjack", "cliff_walking"),  # One player.
]


class Replays(maskrl.Callback):
    """Holds each episode's returns to those of its history, played on a game of its own."""

    def __init__(self, name):
        self.game = pyspiel.load_game(name)
        self.episodes = 0

    def on_episode_end(self, episode):
        state = self.game.new_initial_state()
        history = episode.env.game_state.history()
        while history:
            count = self.game.num_players() if state.is_simultaneous_node() else 1
            state.apply_actions(history[:count]) if count > 1 else state.apply_action(history[0])
            history = history[count:]
        returns = list((episode.returns or {0: episode.total_reward}).items())
        assert state.is_terminal()
        assert [value for _, value in sorted(returns)] == pytest.approx(state.returns())
        self.episodes += 1


@pytest.mark.parametrize("name", GAMES)
def test_payoffs_observations_and_masks_are_the_games_own(name):
    game = pyspiel.load_game(name)
    is_hidden = game.get_type().information.name == "IMPERFECT_INFORMATION"
    remembers = is_hidden and game.get_type().provides_information_state_tensor
    rng = np.random.default_rng(0)

    def play(obs, env, agent):
        state, player = env.game_state, int((agent or "player_0")[-1])
        tensor = (state.information_state_tensor if remembers else state.observation_tensor)(player)
        assert obs["observation"].ravel().tolist() == pytest.approx(tensor)
        assert np.flatnonzero(obs["action_mask"]).tolist() == sorted(state.legal_actions(player))
        return int(rng.choice(state.legal_actions(player)))

    replays = Replays(name)
    maskrl.evaluate(play, f"open_spiel/{name}", episodes=3, callbacks=replays)
    assert replays.episodes == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["goofspiel(num_cards=3)", "catch", "kuhn_poker"])
def test_a_game_object_trains_and_its_run_reopens_it(name, tmp_path):
    first = trainer(pyspiel.load_game(name), out=tmp_path, eval_episodes=2).learn(1)
    assert maskrl.PPO.resume(tmp_path, progress=False).learn(1).steps > first.steps
    assert not maskrl.check_env(f"open_spiel/{name}").problems


def test_chance_follows_the_games_own_odds():
    def first_card(episode):
        return {"card": episode.env.game_state.history()[0]}

    result = maskrl.evaluate("random", "open_spiel/kuhn_poker", episodes=900, callbacks=first_card)
    cards = [metrics["card"] for metrics in result.episode_metrics]
    assert np.bincount(np.int64(cards)) / 900 == pytest.approx([1 / 3] * 3, abs=0.05)


def test_parameters_come_from_the_name_and_from_env_config():
    team = trainer("open_spiel/connect_four(rows=5)", env_config={"columns": 4}).policy
    assert team["shared"].observation_space["observation"].shape == (3, 5, 4)


@pytest.mark.parametrize(
    ("name", "reason"), [("conect_four", "Did you mean 'connect_four'"), ("tarok", "no tensor")]
)
def test_a_game_that_cannot_be_played_is_named(name, reason):
    with pytest.raises(maskrl.EnvError, match=reason):
        trainer(f"open_spiel/{name}")
