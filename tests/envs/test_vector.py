"""Every autoreset mode must yield the trajectories that plain copies do."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import maskrl
from tests.toys import Counter, Pick, collect, trainer

# Gymnasium 1.0 has only next-step autoreset, and no argument for it.
MODES = [{"autoreset_mode": mode} for mode in getattr(gym.vector, "AutoresetMode", [])] or [{}]
every_mode = pytest.mark.parametrize("mode", MODES, ids=lambda x: str(*x.values()))


def rollout_of(ppo, size):
    ppo._collector.step_multiple = size
    (rollout,) = collect(ppo).rollouts.values()
    return rollout


def check_trajectories(rollout, lengths, truncate):
    bootstraps = dict(
        zip(rollout.bootstrap_rows.tolist(), rollout.bootstrap_features.tolist(), strict=True)
    )
    for slot, length in enumerate(lengths):
        rows = np.flatnonzero(rollout.slots == slot).tolist()
        for position, row in enumerate(rows):
            episode, t = divmod(position, length)
            assert rollout.features[row].tolist() == [episode, t]
            assert rollout.legal.dense(np.array([row]))[0].tolist() == [
                x == (episode + t) % 5 for x in range(5)
            ]
            assert rollout.rewards[row] == 1
            assert rollout.dones[row] == (t + 1 == length)
            is_bootstrapped = truncate if t + 1 == length else row == rows[-1]
            assert bootstraps.get(row) == ([episode, t + 1] if is_bootstrapped else None)


@pytest.mark.parametrize("truncate", [True, False])
def test_plain_copies(truncate):
    ppo = trainer(lambda index: Counter(index + 1, truncate), num_envs=3)
    check_trajectories(rollout_of(ppo, 60), (1, 2, 3), truncate)


@every_mode
@pytest.mark.parametrize("truncate", [True, False])
@pytest.mark.parametrize("lengths", [(1, 3, 4), (2, 2), (3,)])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, gym.vector.VectorWrapper], ids=["bare", "wrapped"]
)
def test_no_step_spans_two_episodes(mode, truncate, lengths, wrap):
    env = SyncVectorEnv([partial(Counter, length, truncate) for length in lengths], **mode)
    check_trajectories(rollout_of(trainer(wrap(env)), 61), lengths, truncate)
    assert all(type(copy) is Counter for copy in env.envs)


@every_mode
@pytest.mark.parametrize("where", ["obs", "info", "method"])
def test_each_mask_source_learns(mode, where):
    def make():
        return SyncVectorEnv(
            [partial(Pick, where, length=n, truncate=True) for n in (4, 6)], **mode
        )

    policy = trainer(make, lr=0.01, rollout_steps=64, mask_as_input=True).learn(3000).policy
    result = maskrl.evaluate(policy, make, episodes=10)
    assert sorted(result.lengths) == [4] * 5 + [6] * 5 and result.mean_return > 4.7


@every_mode
def test_callbacks_see_each_copy_before_it_resets(mode):
    class Watch(maskrl.Callback):
        def on_step(self, step):
            step.notes["steps"] = step.notes.get("steps", 0) + 1

        def on_episode_end(self, episode):
            seen.append(
                (episode.env.t, episode.length, episode.total_reward, episode.notes["steps"])
            )
            return {"t": episode.env.t}

    seen = []
    ppo = trainer(SyncVectorEnv([partial(Counter, 3)] * 2, **mode), callbacks=Watch()).learn(1)
    assert seen == [(3, 3, 3, 3)] * 10 and ppo.metrics["custom/t"] == 3


@every_mode
def test_copies_in_other_processes(mode):
    makers = [partial(Pick, "method", length=n, truncate=True) for n in (2, 3)]
    with closing(AsyncVectorEnv(makers, context="spawn", **mode)) as env:
        metrics = trainer(env).learn(200).metrics
    assert 2 < metrics["length"] < 3 and metrics["legal_share"] < 0.8


def test_a_natively_vectorised_environment():
    env = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
    metrics = trainer(env, rollout_steps=64).learn(1).metrics
    assert metrics["return"] == metrics["length"] > 8


def test_num_envs_must_match():
    with pytest.raises(maskrl.SettingsError, match="vector environment of 2"):
        trainer(SyncVectorEnv([Pick] * 2), num_envs=3)


@every_mode
def test_a_mask_method_is_not_read_once_the_episode_is_over(mode):
    class Over(Pick):
        def action_masks(self):
            return None if self.t == self.length else self.mask

    assert (
        trainer(SyncVectorEnv([partial(Over, "hidden")] * 2, **mode)).learn(1).metrics["length"]
        == 5
    )


def test_a_vector_wrapper_may_return_a_tuple_of_masks():
    class Masks(gym.vector.VectorWrapper):
        def action_masks(self):
            return self.unwrapped.get_attr("mask")

    assert trainer(Masks(SyncVectorEnv([partial(Pick, "hidden")] * 6))).learn(1).steps >= 96


def test_a_look_alike_in_another_process_is_noticed():
    env = AsyncVectorEnv([lambda: gym.wrappers.FlattenObservation(Pick())], context="spawn")
    with closing(env), pytest.raises(maskrl.MaskError, match="flattens"):
        trainer(env)
