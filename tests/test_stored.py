"""What a release wrote opens in every later one. Never regenerate a folder under `stored/`.

`expected.json` holds inputs, and the outputs of the release that wrote the folder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import maskrl
from tests.team_toys import Picks
from tests.toys import Pick

STORED = Path(__file__).with_name("stored")


def encoder():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh())


@pytest.mark.parametrize("name", ["policy", "encoder", "structured", "run", "run/best"])
@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_policy_acts_as_it_did(release, name):
    policy = maskrl.load(release / name, encoder=encoder if name == "encoder" else None)
    for case in json.loads((release / "expected.json").read_text())[name]:
        obs, info, action = (
            case["obs"],
            case["info"],
            policy.episode().act(case["obs"], case["info"]),
        )
        if case["probs"] is not None:
            np.testing.assert_allclose(policy.probs([obs], [info])[0], case["probs"], atol=1e-5)
        assert policy.value([obs], [info])[0] == pytest.approx(case["value"], abs=1e-4)
        assert policy.log_prob(obs, case["action"], info) == pytest.approx(
            case["log_prob"], abs=1e-4
        )
        assert policy.log_prob(obs, action, info) == pytest.approx(case["log_prob"], abs=1e-4)


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_run_resumes(release, tmp_path):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    ppo = maskrl.PPO.resume(folder, Pick, eval_env=Pick, progress=False)
    assert ppo.steps == 1024 and ppo.best_policy is not None
    assert ppo._run.trainee.learner.arrays()["adam.steps"] == 128
    metrics = ppo.learn(1).metrics
    assert metrics["lr"] == pytest.approx(0.0055) and metrics["length"] == 4
    assert maskrl.evaluate(ppo.policy, Pick, episodes=20).mean_return == 5
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 5


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_team_acts_as_it_did_and_resumes(release, tmp_path):
    folder = shutil.copytree(release / "team", tmp_path / "team")
    assert maskrl.evaluate(maskrl.load(folder), Picks((3, 5)), episodes=20).mean_return == 10
    ppo = maskrl.PPO.resume(folder, lambda: Picks((3, 5)), progress=False)
    assert {"init_kl", "central/value_loss"} <= ppo.learn(1).metrics.keys()


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_recording_reads_whole(release):
    data = maskrl.read_dataset(release / "recording")
    assert list(data.by_policy) == ["agent_0", "agent_1"] and data.returns.tolist() == [5] * 4
    for episode in data:
        assert (episode.actions == episode.observations["x"].argmax(1)).all() and episode.terminated
        assert episode.masks[range(5), episode.actions].all()
        assert episode.final_observation["x"].sum() == 1
