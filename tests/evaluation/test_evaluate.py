import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import maskrl
from tests.toys import Counter, Fixed, Pick, box, trainer


class ObjectController:
    def act(self, obs, info=None):
        return int(obs["x"].argmax())


@pytest.mark.parametrize(
    "controller",
    [
        lambda o: o["x"].argmax(),
        lambda o, i: o["x"].argmax(),
        lambda o, i, e: e.best,
        lambda env: env.best,
        lambda observation, *, mask: (observation["x"] * mask).argmax(),
        lambda **given: (given["obs"]["x"] * given["mask"]).argmax(),
        lambda *given, **others: given[0]["x"].argmax(),
        ObjectController(),
    ],
)
def test_a_controller_gets_what_it_asks_for(controller):
    result = maskrl.evaluate(controller, Pick, episodes=7, callbacks=lambda x: {"t": x.env.t})
    assert result.returns == [5] * 7 and result.lengths == [5] * 7 and result.metrics == {"t": 5}


def test_a_controllers_illegal_action_is_never_sent():
    with pytest.raises(maskrl.MaskError, match=r"environment 0, step 1 .*chose 0"):
        maskrl.evaluate(lambda obs: 0, Counter)


def test_the_random_player_is_uniform_over_what_is_legal():
    space = spaces.Tuple([spaces.Discrete(4, start=1), box(1, low=2, high=4)])
    env = Fixed(box(1), space, {"action_mask": [1, 0, 1, 1]})
    maskrl.evaluate("random", env, episodes=300)
    values, counts = np.unique([option for option, _ in env.actions], return_counts=True)
    assert values.tolist() == [1, 3, 4] and stats.chisquare(counts).pvalue > 1e-3
    assert stats.kstest([x[0] for _, x in env.actions], stats.uniform(2, 2).cdf).pvalue > 1e-3


def test_every_player_meets_the_same_episodes_and_a_seed_replays_one():
    policy = trainer(Pick).policy
    env = Pick()
    result = maskrl.evaluate(policy, Pick, episodes=10, seed=3)
    assert result.seeds == maskrl.evaluate("random", Pick, episodes=10, seed=3).seeds
    assert result == maskrl.evaluate(policy, env, episodes=10, seed=3)
    for seed, expected in zip(result.seeds, result.returns, strict=True):
        obs, _ = env.reset(seed=seed)
        total = 0
        for _ in range(5):
            obs, reward, *_ = env.step(policy.act(obs))
            total += reward
        assert total == expected


def test_an_episode_that_never_ends_does_not_hang(monkeypatch):
    monkeypatch.setattr("maskrl.evaluation.config.ENDLESS_STEPS", 50)
    with pytest.raises(maskrl.EnvError, match="max_steps"):
        maskrl.evaluate("random", Pick(length=-1))
    assert maskrl.evaluate("random", Pick(length=-1), episodes=2, max_steps=80).lengths == [80, 80]


def test_a_policy_trained_where_there_was_no_mask_obeys_one():
    policy = trainer(Fixed(box(2), spaces.Discrete(5))).policy
    assert maskrl.evaluate(policy, Counter, episodes=3).mean_return == 3


def test_the_mask_can_be_read_from_another_place():
    policy = trainer(lambda: Pick("method")).policy
    with pytest.raises(maskrl.MaskError, match="mask="):
        maskrl.evaluate(policy, Pick("info"))
    moved = maskrl.evaluate(policy, Pick("info"), mask="info.action_mask")
    assert moved == maskrl.evaluate(policy, Pick("method"))


def test_an_environment_with_other_spaces_is_refused():
    with pytest.raises(maskrl.SpaceError, match="observation space"):
        maskrl.evaluate(trainer(Pick).policy, Pick("info"))


def test_a_baseline_plays_the_same_episodes_and_the_difference_is_paired():
    def twice(episode):
        return {"twice": 2 * episode.total_reward}

    def last_legal(mask):
        return np.flatnonzero(mask)[-1]

    result = maskrl.evaluate("random", Pick, baseline=last_legal, callbacks=twice, episodes=30)
    assert result.baseline.returns == maskrl.evaluate(last_legal, Pick, episodes=30).returns
    paired = stats.ttest_rel(result.returns, result.baseline.returns).confidence_interval()
    assert result.difference.interval == pytest.approx(paired, abs=1e-3)
    assert result.difference.interval_of("twice") == pytest.approx(2 * np.array(paired), abs=2e-3)
