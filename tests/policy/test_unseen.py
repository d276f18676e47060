"""An option that a log never allowed is a clone's last resort, and open again in fine-tuning."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Fixed, box

HEADS = {"plain": {}, "decoder": {"autoregressive": True}, "pointer": {"candidates": "obs"}}


@pytest.mark.parametrize("head", HEADS)
def test_an_option_that_was_never_legal(head, tmp_path):
    obs = np.random.default_rng(0).random((200, 3, 1))
    log = {"obs": obs, "action": obs.argmin(1)[:, 0], "done": np.ones(200)}
    log["action_mask"] = np.tile([1, 1, 1, 0], (200, 1))
    with pytest.warns(UserWarning, match="never allow action = 3. The clone"):
        maskrl.BC(log, out=tmp_path, progress=False, decoder_size=8, **HEADS[head]).learn(1)
    policy = maskrl.load(tmp_path)
    assert policy.probs(obs, mask=[[1, 0, 0, 1]] * 200)[:, 3].max() == 0
    assert policy.act(obs[0], mask=[0, 0, 0, 1]) == 3

    env = Fixed(box(3, 1), spaces.Discrete(4), {"action_mask": [1] * 4})
    maskrl.evaluate(policy, env, episodes=5, deterministic=False)
    assert 3 not in env.actions
    start = maskrl.PPO(env, init=policy, progress=False).policy
    assert start.probs(obs, mask=[[1] * 4] * 200)[:, 3].mean() > 1e-3
