"""Files that the real tools wrote, against the totals of the environments that they ran in."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.data.trees import arrays_of, take

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
TRUTHS = [x for x in sorted(FIXTURES.rglob("truth.json")) if not x.with_suffix(".npz").exists()]

pytestmark = [
    # One log has two rows, in which some actions are never legal.
    pytest.mark.filterwarnings("error::UserWarning", "ignore:the episodes .* never allow"),
    pytest.mark.parametrize("path", TRUTHS, ids=lambda path: path.parent.name),
]


def read_fixture(path):
    truth = json.loads(path.read_text(encoding="utf-8"))
    return maskrl.read_dataset(path.parent / truth["path"]), truth


def total(trees):
    return sum(array.sum(dtype=float) for tree in trees for _, array in arrays_of(tree))


def log_likelihood(trained, data):
    """Sum the log-probabilities of the logged actions, asked step by step as a user would."""
    result = 0.0
    for episode in data:
        policy = trained if episode.policy is None else trained[episode.policy]
        for t in range(len(episode)):
            obs = take(episode.observations, t)
            action = take(episode.actions, t)
            result += policy.log_prob(obs, action, mask=take(episode.masks, t))
    return result


def uniform_log_likelihood(data):
    """Work out the same sum for a policy that picks evenly among a Discrete's legal actions."""
    if data[0].masks is None:
        return -data.steps * np.log(data.action_space.n)
    return -sum(np.log(episode.masks.sum(1, float)).sum() for episode in data)


def test_a_real_file_reads_with_no_argument(path):
    data, truth = read_fixture(path)
    totals = {
        "episodes": len(data),
        "steps": data.steps,
        "return_sum": data.returns.sum(),
        "terminated": sum(x.terminated for x in data),
        "truncated": sum(x.truncated for x in data),
        "obs_sum": total(x.observations for x in data),
        "action_sum": total(x.actions for x in data),
        "legal_sum": None if data[0].masks is None else total(x.masks for x in data),
    }
    assert totals == pytest.approx({name: truth[name] for name in totals}, abs=1e-3)
    assert sorted(map(len, data)) == truth["episode_lengths_sorted"]


def test_cloning_a_real_file_makes_its_actions_likelier(path):
    """With nothing held out and no smoothing, cloning climbs this very likelihood.

    So it rises whoever wrote the log, even a random player. A new policy is all but uniform over
    the legal actions, so it also ends above that.
    """
    data, _ = read_fixture(path)
    trainer = maskrl.BC(data, validation=0, label_smoothing=0, seed=0, progress=False)
    before = log_likelihood(trainer.policy, data)
    after = log_likelihood(trainer.learn(epochs=20).policy, data)
    assert -np.inf < before < after
    if isinstance(data.action_space, spaces.Discrete):
        assert after > uniform_log_likelihood(data)


def test_a_real_files_rewards_give_marwil_a_finite_loss(path):
    data, _ = read_fixture(path)
    assert np.isfinite(maskrl.MARWIL(data, progress=False).learn(epochs=1).metrics["policy_loss"])
