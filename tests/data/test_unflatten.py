"""Flat observations, split by a declared space."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Pick

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_an_environment_unflattens_observations():
    env = Pick(n=3)
    seen = [env.reset(seed=seed)[0] for seed in range(8)]
    table = {
        "obs": np.array([spaces.flatten(env.observation_space, obs) for obs in seen]),
        "actions": np.array([obs["x"].argmax() for obs in seen]),
        "dones": np.ones(8, bool),
    }
    with pytest.warns(UserWarning, match="mask may be among"):
        assert maskrl.read_dataset(table).inferred
    data = maskrl.read_dataset(table, env=env)
    assert not data.inferred and data.observation_space == env.observation_space
    assert [x.masks[0].tolist() for x in data] == [obs["action_mask"].tolist() for obs in seen]
