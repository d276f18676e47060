import pytest

import maskrl
from tests.toys import Pick, trainer


def test_an_instance_used_between_calls_is_reset_and_otherwise_plays_on():
    env = Pick(length=1000, n=30)
    ppo = trainer(env).learn(16).learn(16)
    assert env.t == 32
    for seed in range(20):  # A stale mask would soon make `Pick` raise.
        env.reset(seed=seed)
        ppo.learn(16)
        assert env.t == 16 and env.seeds[-1] != seed


@pytest.mark.parametrize("use", ["evaluate", "reset"])
def test_an_instance_used_by_a_callback_is_reset(use):
    env = Pick(n=30, length=1000)

    class Meddle(maskrl.Callback):
        def on_update(self, trainer, metrics):
            if use == "reset":
                env.reset()
            else:
                maskrl.evaluate(trainer.policy, lambda: env, episodes=1, max_steps=2)

    with trainer(lambda: env, num_envs=1, callbacks=Meddle()) as ppo:
        assert ppo.learn(320).steps == 320
    assert not env.closed
