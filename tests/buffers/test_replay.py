"""The replay buffer's n-step transitions against a walk through the steps, and its memory."""

from functools import partial

import numpy as np
import pytest

import maskrl
from maskrl.buffers.replay import MaskStore, ReplayBuffer
from maskrl.buffers.rollout import pack_masks
from tests.toys import Counter, collect


def filled(capacity, truncate, rollouts=4):
    """Episodes of five steps that pay 1 each, in rollouts of seven. No action is exploration."""
    settings = {"num_envs": 1, "rollout_steps": 7, "epsilon": 0, "progress": False}
    trainer = maskrl.DQN(partial(Counter, 5, truncate), **settings)
    replay = ReplayBuffer(trainer.policy._model.spec, capacity)
    for _ in range(rollouts):
        replay.drop_oldest()
        replay.add(*collect(trainer).rollouts.values())
    return replay


@pytest.mark.parametrize("capacity", [100, 9])
@pytest.mark.parametrize("truncate", [True, False])
def test_transitions_stop_at_the_end_of_an_episode_or_a_rollout(truncate, capacity):
    replay = filled(capacity, truncate)
    steps = replay.transitions(replay.sample(300, np.random.default_rng(0)), 0.5, n_step=3)
    episodes, times = steps.states.features[:, :2].T
    numbers = 5 * (episodes - episodes.max()) + 25 + times
    lengths = np.minimum(np.minimum(5 - times, 7 - numbers % 7), 3)
    goes_on = truncate | (times + lengths < 5)

    assert numbers.max() == 27 and (numbers.min() == 0) == (capacity == 100)
    assert steps.rewards == pytest.approx(2 - 2 * 0.5**lengths)
    assert steps.discounts == pytest.approx(goes_on * 0.5**lengths)
    assert (steps.next_states.features[:, 1] == times + lengths)[goes_on].all()
    is_live = times + lengths < 5
    legal = steps.next_states.flat_mask.argmax(1)
    assert (legal == (episodes + times + lengths) % 5)[is_live].all()


def test_the_memory_of_masks_follows_the_legal_actions():
    rng = np.random.default_rng(0)
    masks = np.zeros((200, 50_000), np.float32)
    masks[np.arange(1, 200)[:, None], rng.integers(50_000, size=(199, 5))] = 1
    store = MaskStore(50_000)
    store.append(pack_masks(masks))
    assert (store.take(np.arange(50)) == masks[:50]).all()
    assert store.nbytes < masks.size / 8 / 20
