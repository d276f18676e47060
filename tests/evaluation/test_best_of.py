import numpy as np
import pytest

import maskrl
from tests.toys import Pick, trainer


@pytest.mark.parametrize("mode", ["max", "min"])
def test_best_of_returns_actions_that_earn_its_score_again(mode):
    policy = trainer(Pick).policy
    env = Pick()
    best = maskrl.best_of(policy, Pick, 40, seed=7, mode=mode)
    assert len(best.scores) == 40
    assert best.total_reward == {"max": max, "min": min}[mode](best.scores)
    assert min(best.scores) < max(best.scores)
    obs, _ = env.reset(seed=7)
    assert maskrl.best_of(policy, Pick, 1, seed=7).actions[0] == policy.act(obs)
    assert sum(env.step(action)[1] for action in best.actions) == best.total_reward


def test_deterministic_decides_the_first_attempt():
    policy = trainer(Pick).policy

    def first_attempts(**keywords):
        return [maskrl.best_of(policy, Pick, 1, seed=x, **keywords).actions for x in range(3)]

    assert first_attempts() == first_attempts(deterministic=True)
    assert first_attempts() != first_attempts(deterministic=False)
    with pytest.warns(UserWarning, match="first attempt only"):
        maskrl.best_of(policy, Pick, 2, deterministic=True)


@pytest.mark.parametrize("seed", [np.int64(7), 7.0])
def test_the_seed_may_be_any_whole_number(seed):
    best = maskrl.best_of("random", Pick, 3, seed=seed)
    assert best == maskrl.best_of("random", Pick, 3, seed=7)
    assert type(best.seed) is int
