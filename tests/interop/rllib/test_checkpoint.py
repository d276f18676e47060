import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import maskrl
from maskrl.cli.main import main
from tests.interop.rllib.rllib_cases import CASES, RANGE, REFUSED, Anything, write_all

pytestmark = pytest.mark.xdist_group("rllib")
MODULES = Path("learner_group", "learner", "rl_module")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if "MASKRL_RLLIB_CASES" in os.environ:
        return Path(os.environ["MASKRL_RLLIB_CASES"])
    write_all(folder := tmp_path_factory.mktemp("rllib"))
    return folder


def truth_of(path):
    return pickle.loads(path.with_suffix(".truth").read_bytes())


def check(policy, truth, is_rescaled=True):
    """RLlib scores a rescaled Box between -1 and 1, and we in its own units."""
    half, middle = (
        ((RANGE.high - RANGE.low) / 2, (RANGE.high + RANGE.low) / 2) if is_rescaled else (1, 0)
    )
    for obs, drawn, log_prob, greedy, value in truth:
        if isinstance(drawn, dict):
            drawn = drawn | {"thrust": middle + half * drawn["thrust"]}
        elif policy.action_space == RANGE:
            drawn = middle + half * drawn
        is_continuous = isinstance(drawn, dict) or policy.action_space == RANGE
        wanted = log_prob - is_continuous * np.log(half).sum()
        assert policy.log_prob(obs, drawn) == pytest.approx(
            wanted, abs=1e-4 if is_continuous else 1e-5
        )
        ours = policy.act(obs)
        for key in greedy if isinstance(greedy, dict) else [None]:
            np.testing.assert_allclose(*(x[key] if key else x for x in (ours, greedy)), atol=1e-5)
        assert policy.value([obs])[0] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_computes_what_rllib_does_also_once_saved_and_can_be_trained(
    name, root, tmp_path
):
    truth, is_rescaled = truth_of(root / name), name != "box-free"
    check(policy := maskrl.load(root / name), truth, is_rescaled)
    inner = Path("policies") if name.startswith("old") else MODULES
    check(maskrl.load(root / name / inner / "default_policy"), truth, is_rescaled)
    policy.save(tmp_path)
    check(maskrl.load(tmp_path), truth, is_rescaled)
    env = Anything({"spaces": CASES[name][1:3]})
    ppo = maskrl.PPO(env, init=root / name, rollout_steps=32, warmup_steps=0, progress=False)
    check(ppo.policy, truth, is_rescaled)
    assert ppo.learn(1).metrics["kl"] < 0.1


def test_one_policy_needs_no_mapping_and_several_do(root):
    (rows,), truth = truth_of(root / "one").values(), truth_of(root / "two")
    actions = maskrl.load(root / "one").act({"any": rows[0][0], 7: rows[1][0]})
    assert actions == {"any": rows[0][3], 7: rows[1][3]}
    team = maskrl.load(root / "two")
    for name in truth:
        check(team[name], truth[name])
    with pytest.raises(maskrl.SettingsError, match="policies="):
        team.act({0: rows[0][0]})
    mapped = maskrl.load(root / "two" / MODULES, policies={0: "right"})
    assert mapped.act({0: truth["right"][0][0]}) == {0: truth["right"][0][3]}
    summary = json.loads(CliRunner().invoke(main, ["inspect", str(root / "two"), "--json"]).stdout)
    assert summary["policies"]["left"]["hidden"] == [8, 8] and "RLlib 2." in summary["format"]


def test_a_module_that_was_copied_out_loads_by_itself(root, tmp_path, capsys):
    shutil.copytree(root / "box" / MODULES / "default_policy", tmp_path / "module")
    check(maskrl.load(tmp_path / "module"), truth_of(root / "box"))
    assert "normalize_actions" in capsys.readouterr().err


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_reproduced_is_refused_by_name(name, root):
    inner = Path("policies") if name.startswith("old") else MODULES
    for path in (root / name, root / name / inner / "default_policy"):
        with pytest.raises(
            maskrl.CheckpointError, match=f"it uses .*{name.removeprefix('old-')}, "
        ):
            maskrl.load(path)


def test_a_cut_file_a_newer_format_and_a_wrong_folder_are_named(root, tmp_path):
    folder = shutil.copytree(root / "masked", tmp_path / "checkpoint_000001")
    with pytest.raises(maskrl.CheckpointError, match=r"There is one in .*checkpoint_000001"):
        maskrl.load(tmp_path)
    (weights,) = (folder / MODULES / "default_policy").glob("module_state.*")
    weights.write_bytes(weights.read_bytes()[:500])
    with pytest.raises(maskrl.CheckpointError, match=r"module_state\.\w+ is missing, cut short"):
        maskrl.load(folder)
    (folder / "rllib_checkpoint.json").write_text('{"checkpoint_version": "3.0"}')
    with pytest.raises(maskrl.CheckpointError, match=r"checkpoint_version 3\.0.*Upgrade"):
        maskrl.load(folder)
