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
from maskrl.interop.rllib.checkpoint import read_rllib
from tests.interop.rllib.rllib_cases import CASES, CUSTOM, RANGE, REFUSED, RandomEnv, write_all
from tests.interop.rllib.wrapped_models import Wrapper, network_for

pytestmark = pytest.mark.xdist_group("rllib")
MODULES = Path("learner_group", "learner", "rl_module")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if "MASKRL_RLLIB_CASES" in os.environ:
        return Path(os.environ["MASKRL_RLLIB_CASES"])
    folder = tmp_path_factory.mktemp("rllib")
    write_all(folder)
    return folder


def truth_of(path):
    return pickle.loads(path.with_suffix(".truth").read_bytes())


def check(policy, truth, is_rescaled=True):
    """Assert that a policy computes what RLlib did.

    RLlib scores a rescaled Box between -1 and 1, and we in its own units.
    """
    scale = (RANGE.high - RANGE.low) / 2 if is_rescaled else 1
    centre = (RANGE.high + RANGE.low) / 2 if is_rescaled else 0
    for obs, drawn, log_prob, greedy, value in truth:
        if isinstance(drawn, dict):
            drawn = drawn | {"thrust": centre + scale * drawn["thrust"]}
        elif policy.action_space == RANGE:
            drawn = centre + scale * drawn
        tolerance = 1e-5
        if isinstance(drawn, dict) or policy.action_space == RANGE:
            log_prob -= np.log(scale).sum()
            tolerance = 1e-4
        assert policy.log_prob(obs, drawn) == pytest.approx(log_prob, abs=tolerance)

        action = policy.act(obs)
        if isinstance(greedy, dict):
            for key in greedy:
                np.testing.assert_allclose(action[key], greedy[key], atol=1e-5)
        else:
            np.testing.assert_allclose(action, greedy, atol=1e-5)
        assert policy.value([obs])[0] == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_computes_what_rllib_does_also_once_saved_and_can_be_trained(
    name, root, tmp_path
):
    truth = truth_of(root / name)
    is_rescaled = name != "box-free"
    policy = maskrl.load(root / name)
    check(policy, truth, is_rescaled)
    inner = Path("policies") if name.startswith("old") else MODULES
    check(maskrl.load(root / name / inner / "default_policy"), truth, is_rescaled)
    policy.save(tmp_path)
    check(maskrl.load(tmp_path), truth, is_rescaled)
    case = CASES[name]
    assert policy.observation_space == case.observation_space
    env = RandomEnv({"spaces": (case.observation_space, case.action_space)})
    ppo = maskrl.PPO(env, init=root / name, rollout_steps=32, warmup_steps=0, progress=False)
    check(ppo.policy, truth, is_rescaled)
    assert ppo.learn(1).metrics["kl"] < 0.1


@pytest.mark.parametrize(
    "name",
    ["masked", "flattened", "filter", "box-free", "old-masked", "old-box", "old-128", *CUSTOM],
)
def test_a_model_that_is_passed_as_network_computes_what_rllib_does(name, root, tmp_path):
    case = (CASES | CUSTOM)[name]
    network = network_for(name, case)
    truth = truth_of(root / name)
    is_rescaled = name != "box-free"
    maskrl.load(root / name, network=network).save(tmp_path)
    check(maskrl.load(tmp_path, network=network), truth, is_rescaled)

    env = RandomEnv({"spaces": (case.observation_space, case.action_space)})
    settings = {"rollout_steps": 16, "warmup_steps": 0, "progress": False}
    ppo = maskrl.PPO(env, init=root / name, network=network, **settings)
    check(ppo.policy, truth, is_rescaled)
    assert ppo.learn(1).metrics["kl"] < 0.1


def test_a_network_fills_one_policy_of_a_team_and_needs_no_prefix(root):
    masking_model = network_for("old-masked", CASES["old-masked"]).model
    inner = Wrapper(masking_model.internal_model)
    check(maskrl.load(root / "old-masked", network=inner), truth_of(root / "old-masked"))

    network = network_for("team", CASES["masked"]._replace(model_config={}))
    team = maskrl.load(root / "two", network={"left": network})
    for name, truth in truth_of(root / "two").items():
        check(team[name], truth)
    assert [team[name]._model.module_argument for name in team] == ["network", None]


def test_a_filter_of_one_hot_codes_cannot_reach_a_network(root):
    with pytest.raises(maskrl.CheckpointError, match=r'one-hot code of obs\["z"\]'):
        maskrl.load(root / "old-filter", network=network_for("old-filter", CASES["old-filter"]))


def test_one_policy_needs_no_mapping_and_several_do(root):
    (rows,) = truth_of(root / "one").values()
    truth = truth_of(root / "two")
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


def test_the_refusal_of_a_custom_module_lists_its_parameters(root):
    with pytest.raises(maskrl.CheckpointError, match=r"pi.net.mlp.0.weight: \(5, 8\)"):
        maskrl.load(root / "OwnModule")
    saved = read_rllib(root / "OwnModule").policies
    assert saved.parameters["pi.net.mlp.0.bias"].shape == (5,) and saved.action_space.n == 5


@pytest.mark.parametrize(("name", "is_nested"), [("filter", True), ("old-filter", False)])
def test_a_zipped_folder_opens(name, is_nested, root, tmp_path):
    where = (root, name) if is_nested else (root / name,)
    check(maskrl.load(shutil.make_archive(tmp_path / "a", "zip", *where)), truth_of(root / name))


def test_the_connectors_folder_points_to_the_root(root):
    connectors = root / "filter" / "env_runner" / "env_to_module_connector"
    for folder in (connectors, connectors.parent, connectors / "MeanStdFilter"):
        with pytest.raises(maskrl.CheckpointError, match=r"connectors .* root, .*filter\.$"):
            maskrl.load(folder)


def test_a_partial_file_a_newer_format_and_a_wrong_folder_are_named(root, tmp_path):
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
