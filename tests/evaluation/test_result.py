import numpy as np
import pytest
from scipy import stats

import maskrl


@pytest.mark.parametrize("count", [2, 3, 10, 100, 5000])
def test_the_interval_is_students(count):
    returns = np.random.default_rng(0).normal(size=count).tolist()
    expected = stats.t.interval(0.95, count - 1, np.mean(returns), stats.sem(returns))
    assert maskrl.Evaluation(returns, [], [], {}).interval == pytest.approx(expected, abs=1e-4)
