from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import maskrl
from examples.recall import Recall
from maskrl.buffers.minibatches import MinibatchSampler
from tests.envs.test_vector import every_mode, rollout_of
from tests.toys import Pick, observations, roughened, trainer


def test_a_cue_is_recalled_after_loading(tmp_path):
    maskrl.PPO(Recall, memory="lstm", seed=0, lr=2e-3, out=tmp_path, progress=False).learn(40_000)
    policy, env = maskrl.load(tmp_path), Recall()
    assert maskrl.evaluate(policy, Recall).mean_return > 0.95
    total = 0
    for seed in range(20):
        episode, (obs, info), over = policy.episode(), env.reset(seed=seed), False
        while not over:
            obs, reward, over, _, info = env.step(episode.act(obs, info))
        total += reward
    assert total >= 18


def test_a_lone_act_is_refused_and_episodes_do_not_share_memory():
    policy = roughened(trainer(Pick, memory="lstm").policy)
    (first, second), _ = observations(Pick(), 2)
    second["action_mask"][:] = 1
    with pytest.raises(maskrl.SettingsError, match=r"policy\.episode\(\)"):
        policy.act(first)
    used, fresh = policy.episode(), policy.episode()
    used.act(first)
    assert used.log_prob(second, 0) == used.log_prob(second, 0) != fresh.log_prob(second, 0)
    assert fresh.log_prob(second, 0) == policy.log_prob(second, 0)


@pytest.mark.parametrize("share", [False, True])
def test_padding_changes_neither_scores_nor_gradients(share):
    ppo = trainer(
        lambda index: Pick(length=(2, 7)[index]), num_envs=2, memory="lstm", share_encoder=share
    )
    model = roughened(ppo.policy)._model
    rollout = rollout_of(ppo, 14)
    batches = MinibatchSampler(rollout, model.normalizer.apply(rollout.features), 100, 32)
    short, long = np.array([0, 2]), np.arange(1, 14, 2)

    def scored(*groups):
        model.network.gradients.zero_()
        scores = []
        for runs in groups:
            batch = batches.take(np.concatenate(runs), np.array([len(run) for run in runs]))
            scores.append(torch.stack(model.engine.evaluate_actions(batch)))
            scores[-1].sum().backward()
        return torch.cat(scores, 1).detach(), model.network.gradients.clone()

    together, apart = scored([short, long]), scored([short], [long])
    torch.testing.assert_close(together, apart, atol=1e-5, rtol=1e-4)
    np.testing.assert_allclose(together[0][0], rollout.log_probs[[*short, *long]], atol=1e-5)


@every_mode
def test_memory_is_carried_across_rollouts_and_cleared_between_episodes(mode):
    env = SyncVectorEnv([partial(Pick, length=n, truncate=True) for n in (3, 50)], **mode)
    ppo = trainer(env, memory="lstm", memory_steps=4, lr=0.01, epochs=1, minibatch_size=99)
    assert max(ppo.learn(1).metrics["kl"] for _ in range(3)) < 1e-6
    first, second = rollout_of(ppo, 20), rollout_of(ppo, 20)
    rows = np.flatnonzero(first.slots == 0)
    assert (~first.rnn_states[rows[1:]].any(1)).tolist() == first.dones[rows[:-1]].tolist()
    last = np.flatnonzero(first.slots == 1)[-1]
    carried = first.bootstrap_rnn_states[first.bootstrap_rows.tolist().index(last)]
    np.testing.assert_array_equal(second.rnn_states[second.slots == 1][0], carried)
