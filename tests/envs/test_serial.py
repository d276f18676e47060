import pytest

import maskrl
from tests.toys import Pick, trainer


def test_a_step_or_reset_of_no_known_form_is_explained():
    class NoInfo(Pick):
        def step(self, action):
            return super().step(action)[:4]

    class ThreeValues(Pick):
        def reset(self, *, seed=None, options=None):
            return *super().reset(seed=seed), 0

    for env, words in [(NoInfo, "terminated, truncated"), (ThreeValues, r"\(observation, info\)")]:
        with pytest.raises(maskrl.EnvError, match=words):
            trainer(env).learn(1)
