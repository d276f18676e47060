"""`equilibrium=True` on games whose equilibrium is known."""

import numpy as np
import pyspiel
import pytest
from open_spiel.python import policy as open_spiel_policy
from open_spiel.python.algorithms import exploitability

import maskrl
from maskrl.envs.open_spiel import GameFactory, Observer
from maskrl.evaluation.exploitability import GameTree
from tests.toys import learner_state, roughened, same_weights, trainer

KUHN = "open_spiel/kuhn_poker"


def test_kuhn_poker_comes_near_equilibrium_and_is_sampled_by_default(tmp_path):
    run = maskrl.PPO(KUHN, equilibrium=True, hidden=(32, 32), seed=0, out=tmp_path, progress=False)
    assert run.learn(100_000).metrics["eval/exploitability"] < 0.2  # Uniform play has 0.458.

    obs = GameFactory(pyspiel.load_game("kuhn_poker"))().reset(seed=0)[0]["player_0"]
    policy = maskrl.load(tmp_path)["shared"]
    assert set(policy.act_batch([obs] * 3000)) == {0, 1}
    assert len(set(policy.act_batch([obs] * 3000, deterministic=True))) == 1
    sampled, by_default = (
        maskrl.evaluate(policy, KUHN, opponent="random", deterministic=x) for x in (False, None)
    )
    assert sampled.returns == by_default.returns

    resumed = maskrl.PPO.resume(tmp_path, progress=False)
    assert same_weights(learner_state(run), learner_state(resumed))


@pytest.mark.parametrize("name", ["kuhn_poker", "kuhn_poker(players=3)"])
def test_exploitability_equals_that_of_open_spiels_python_code(name):
    game = pyspiel.load_game(name)
    team = trainer(game).policy
    policy = roughened(team["shared"])
    table = open_spiel_policy.TabularPolicy(game)
    observations = [Observer(game).observe(x, x.current_player()) for x in table.states]
    table.action_probability_array[:] = policy.probs(observations)
    expected = exploitability.nash_conv(game, table) / game.num_players()
    assert GameTree.if_small(GameFactory(game)()).exploitability(team) == pytest.approx(
        expected, 1e-4
    )


def test_exploitability_with_simultaneous_moves_by_hand():
    team = trainer("open_spiel/matrix_rps").policy
    env = GameFactory(pyspiel.load_game("matrix_rps"))()
    probs = roughened(team["shared"]).probs(list(env.reset(seed=0)[0].values()))
    gains = [(np.roll(x, 1) - np.roll(x, -1)).max() for x in probs]
    assert GameTree.if_small(env).exploitability(team) == pytest.approx(np.mean(gains), abs=1e-6)


def test_a_large_game_has_none():
    assert GameTree.if_small(GameFactory(pyspiel.load_game("connect_four"))()) is None


def test_it_does_not_go_with_a_pool():
    with pytest.raises(maskrl.SettingsError, match="Leave self_play out"):
        trainer(KUHN, equilibrium=True, self_play=True)
