import copy
import json

import pytest

import maskrl
from tests.team_toys import Duel
from tests.toys import learner_state, same_weights, trainer, weights


def test_self_play_meets_earlier_policies_and_learns_only_from_its_own_moves():
    ppo = trainer(
        Duel, self_play=True, pool_every=256, pool_size=3, pool_share=1.0, eval_episodes=8
    )
    first = weights(ppo.policy["shared"])
    pool = ppo.learn(256 * 9)._opponents
    assert pool.added_at[0] == 0 and pool.added_at[-1] == 256 * 8
    assert len(pool.opponents) == 3
    assert same_weights(pool.opponents[0].policies["shared"], first)
    batch = ppo._collect()
    assert 0.35 < len(batch.data["shared"]) / batch.counts["steps"] < 0.65


def test_the_progress_of_a_zero_sum_game_shows_wins(capsys):
    ppo = trainer(Duel, progress=True, lr=0.01).learn(4000)
    assert ppo.metrics["eval/seat/B/wins"] == 1
    assert all("wins" in line for line in capsys.readouterr().out.splitlines())


def test_a_run_resumes_with_its_learners_critics_and_pool(tmp_path):
    settings = {"policies": lambda agent: agent.lower(), "critic": "joined", "self_play": True}
    ppo = trainer(Duel, out=tmp_path, pool_every=200, eval_episodes=4, **settings).learn(1000)
    resumed = maskrl.PPO.resume(tmp_path, Duel, progress=False)
    assert same_weights(learner_state(resumed), learner_state(ppo))
    (document, arrays), (again, same) = (x._extra_checkpoint() for x in (ppo, resumed))
    assert document == again and same_weights(arrays, same)
    assert same_weights(resumed.policy["b"], ppo.policy["b"])
    resumed.learn(1)
    rows = [json.loads(x) for x in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["updates"] for row in rows] == [1, 2, 3, 4, 5]


def test_the_same_seed_gives_the_same_team():
    one, other = (trainer(Duel, self_play=True, pool_every=200).learn(900).policy for _ in "12")
    assert same_weights(one["shared"], other["shared"])


def first_free(obs):
    return int(obs["action_mask"].argmax())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_scripted_player_joins_the_pool(workers, tmp_path):
    def marking(obs):
        (tmp_path / "met").touch()
        return first_free(obs)

    settings = {"self_play": True, "pool_players": [marking], "eval_episodes": 2, "num_envs": 2}
    with trainer(
        "open_spiel/tic_tac_toe", workers=workers, out=tmp_path / "run", **settings
    ) as ppo:
        ppo.learn(300)
    assert (tmp_path / "met").exists()
    with pytest.raises(maskrl.SettingsError, match="Pass pool_players= again"):
        maskrl.PPO.resume(tmp_path / "run")


def test_the_best_is_chosen_by_play_against_earlier_policies_unless_an_opponent_is_named():
    game = "open_spiel/tic_tac_toe"
    ppo = maskrl.PPO(game, self_play=True, seed=0, progress=False).learn(20_000)
    strong = copy.deepcopy(ppo.best_policy)
    assert ppo.metrics["eval/lead"] > 0

    ppo.policy["shared"]._model.network.weights.mul_(0.01)
    assert ppo.learn(1).metrics["eval/lead"] < 0
    assert same_weights(ppo.best_policy["shared"], strong["shared"])
    assert "eval/lead" not in trainer(game, eval_opponent="random").learn(600).metrics
