"""Checkpoints that the real tools wrote, against the probabilities that those gave."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import maskrl

FIXTURES = Path(__file__).parents[3] / "shared" / "fixtures"
TRUTHS = sorted(FIXTURES.glob("*/truth.npz"))


@pytest.mark.parametrize("path", TRUTHS, ids=lambda x: x.parent.name)
def test_a_real_checkpoint_gives_its_tools_probabilities(path):
    truth = json.loads(path.with_suffix(".json").read_text())
    arrays = np.load(path)
    checkpoint = path.parent / truth["path"]
    loaded = maskrl.load(checkpoint)
    for name, about in truth["policies"].items():
        policy = loaded if name == "default_policy" else loaded[name]
        obs, masks, probs, greedy = (
            arrays[about["npz_prefix"] + key]
            for key in ("observations", "action_mask", "probs", "greedy")
        )
        assert str(policy.observation_space) == about["observation_space"]
        if "Dict" in about["observation_space"]:
            obs = {"observations": obs, "action_mask": masks}
        np.testing.assert_allclose(policy.probs(obs, mask=masks), probs, atol=1e-5)
        assert policy.act_batch(obs, mask=masks).tolist() == greedy.tolist()


@pytest.mark.skipif(not TRUTHS, reason="needs the real checkpoints")
def test_real_checkpoints_load_without_their_tools():
    checkpoints = [
        x.parent / json.loads(x.with_suffix(".json").read_text())["path"] for x in TRUTHS
    ]
    code = "import sys, maskrl; list(map(maskrl.load, sys.argv[1:])); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, *checkpoints], text=True).split()
    assert not {"ray", "stable_baselines3"} & set(modules)
