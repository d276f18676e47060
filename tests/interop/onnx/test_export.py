"""Exports against `Policy.act` on real episodes. `export_onnx` makes its own check besides."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces
from torch import nn

import maskrl
from examples.knapsack import Knapsack
from maskrl import rules
from maskrl.cli.main import main
from maskrl.interop.onnx.export import _paths_for
from maskrl.interop.onnx.graph import Graph
from maskrl.spec.constraints.decoding import Constraint
from tests.networks.test_user_network import MasksItself
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, observations, roughened, trainer


def exported(policy, folder):
    (path,) = maskrl.export_onnx(policy, folder / "policy.onnx")
    session = onnxruntime.InferenceSession(path)
    kinds = {x.name: np.int64 if "int64" in x.type else np.float32 for x in session.get_inputs()}

    def run(**feed):
        assert feed.keys() == kinds.keys()
        results = session.run(None, {name: np.array(x, kinds[name]) for name, x in feed.items()})
        return dict(zip((x.name for x in session.get_outputs()), results, strict=True))

    return run


def rough(env, **settings):
    return roughened(trainer(env, **settings).learn(1).policy)


def test_any_batch_size_with_fresh_masks_and_an_empty_one_is_flagged(tmp_path):
    policy = rough(lambda: Pick(offset=1000))
    run = exported(policy, tmp_path)
    for size in (1, 7, 33):
        batch = observations(Pick(offset=1000), size, seed=size)[0]
        feed = {key: np.array([obs[key] for obs in batch]) for key in batch[0]}
        assert run(**feed)["action"].tolist() == policy.act_batch(batch).tolist()
    feed["action_mask"][0], feed["x"][1, 0], feed["action_mask"][2, 0] = 0, np.nan, 2
    result = run(**feed)
    assert result["empty_mask"].tolist() == [True] * 3 + [False] * 30
    assert result["action"][:3].tolist() == [-1] * 3
    assert b"site-packages" not in (tmp_path / "policy.onnx").read_bytes()


@pytest.mark.parametrize("autoregressive", [False, True])
def test_nested_observations_and_a_hybrid_action(autoregressive, tmp_path):
    seen = spaces.Dict(
        kind=spaces.Discrete(3, start=1),
        deep=spaces.Tuple([box(2, 2), spaces.Box(0, 255, (8, 8, 3), np.uint8)]),
    )
    action = spaces.Dict(
        kind=spaces.Discrete(3, start=-1), bits=spaces.MultiBinary(2), size=box(2, low=0, high=9)
    )
    mask = np.int8([0, 1, 1, 1, 0, 1, 1])
    env = Fixed(seen, action, {"action_mask": mask})
    policy = rough(env, autoregressive=autoregressive)
    run = exported(policy, tmp_path)
    for obs in observations(env, 4)[0]:
        feed = {"kind": [obs["kind"]], "deep.0": [obs["deep"][0]], "deep.1": [obs["deep"][1]]}
        result = run(**feed, action_mask=[mask])
        wanted = policy.act(obs, mask=mask)
        for name, key in [("action.kind", "kind"), ("bits", "bits"), ("size", "size")]:
            np.testing.assert_allclose(result[name][0], wanted[key], atol=1e-4)


def test_a_network_that_masks_by_itself(tmp_path):
    policy = trainer(Pick, network=MasksItself(-np.inf), mask_as_input=True).learn(1).policy
    batch = observations(Pick(), 20)[0]
    feed = {key: np.array([obs[key] for obs in batch]) for key in batch[0]}
    assert exported(policy, tmp_path)(**feed)["action"].tolist() == policy.act_batch(batch).tolist()


def test_memory_goes_in_and_out_with_a_custom_encoder_and_a_tail_mask(tmp_path):
    def encoder():
        return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8))

    env = Pick("tail")
    policy = rough(env, mask="tail", memory="lstm", memory_size=4, encoder=encoder)
    run = exported(policy, tmp_path)
    episode = policy.episode()
    state = np.zeros((1, 16))
    obs, _ = env.reset(seed=0)
    for _ in range(5):
        result = run(obs=[obs], action_mask=[obs[-6:]], state_in=state)
        assert result["action"][0] == episode.act(obs)
        state = result["state_out"]
        obs = env.step(result["action"][0])[0]
    np.testing.assert_allclose(state, episode._rnn_states, atol=1e-5)
    assert (run(obs=[obs], action_mask=[np.zeros(6)], state_in=state)["state_out"] == state).all()


def test_a_joint_mask_is_an_input_with_an_axis_for_each_part(tmp_path):
    rng = np.random.default_rng(0)
    policy = rough(Fixed(box(2), spaces.MultiDiscrete([3, 4]), {"action_mask": np.ones((3, 4))}))
    batch = rng.normal(size=(30, 2))
    masks = rng.random((30, 3, 4)) < 0.3
    masks[:, 1, 2] = True
    result = exported(policy, tmp_path)(obs=batch, action_mask=masks)
    assert result["action"].tolist() == policy.act_batch(batch, mask=list(masks)).tolist()


PARTS = spaces.Dict(kind=spaces.Discrete(3), tool=spaces.Discrete(4), spend=box(2, low=0, high=5))
RULED = {
    "grammar": (
        spaces.MultiDiscrete([4] * 4),
        [
            rules.Automaton([[1, 1, -1, -1], [0, 0, 0, -1]], [0, 1]),
            rules.EndToken(3),
            rules.NoRepeat(),
        ],
    ),
    "parameters": (
        PARTS,
        [
            rules.OnlyIf("tool", "kind", 1),
            rules.OnlyIf("spend", "kind", [1, 2]),
            rules.Bounds("spend", high="obs.0", total=True),
        ],
    ),
}


@pytest.mark.parametrize("name", RULED)
def test_ready_rules_are_in_the_graph(name, tmp_path):
    action_space, rule = RULED[name]
    width = {"grammar": 16, "parameters": 7}[name]
    env = Fixed(box(2, low=0, high=4), action_space, {"action_mask": np.ones(width)})
    policy = rough(env, rule=rule)
    batch = observations(env, 30)[0]
    result = exported(policy, tmp_path)(obs=batch, action_mask=np.ones((30, width)))
    for row, wanted in enumerate(policy.act_batch(batch, mask=np.ones((30, width)))):
        for key, value in wanted.items() if isinstance(wanted, dict) else [("action", wanted)]:
            np.testing.assert_allclose(result[key][row], value, atol=1e-4)


def test_candidates(tmp_path):
    policy = rough(Knapsack, candidates="obs.items")
    batch = observations(Knapsack(), 20)[0]
    result = exported(policy, tmp_path)(**{key: [obs[key] for obs in batch] for key in batch[0]})
    assert result["action"].tolist() == policy.act_batch(batch).tolist()


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_a_graph_cannot_hold_is_refused_and_nothing_is_written(tmp_path):
    def never_first(obs, chosen):
        return np.arange(6) > 0

    env = Fixed(box(6), spaces.Discrete(6))
    with pytest.raises(maskrl.RuleError, match="never_first is Python code"):
        maskrl.export_onnx(trainer(env, rule=never_first).policy, tmp_path / "a.onnx")
    with pytest.raises(maskrl.CheckpointError, match="branches on its input"):
        maskrl.export_onnx(rough(env, encoder=Branching(6, 4)), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


class NumPyOnly(Constraint):
    """A kind of constraint for which nobody has written a tensor form."""

    def start(self, decoding):
        return lambda part: None


def test_a_constraint_without_a_tensor_form_is_refused_before_any_tracing(tmp_path, monkeypatch):
    team = trainer(lambda: Picks((3, 5))).learn(1).policy
    last = team["agent_1"]
    last._model.spec.constraints.append(NumPyOnly())
    traced = []
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **keywords: traced.append(args))
    with pytest.raises(maskrl.RuleError, match=r"^The constraint NumPyOnly has no form"):
        maskrl.export_onnx(last, tmp_path / "a.onnx")
    with pytest.raises(maskrl.RuleError, match=r"^policy 'agent_1': The constraint NumPyOnly"):
        maskrl.export_onnx(team, tmp_path / "a.onnx")
    assert not traced
    assert not list(tmp_path.iterdir())


def test_a_team_from_the_command_line_runs_without_maskrl_or_pytorch(tmp_path):
    trainer(lambda: Picks((3, 5)), out=tmp_path / "run").learn(1)
    result = CliRunner().invoke(
        main, ["export", str(tmp_path / "run"), str(tmp_path / "team.onnx")]
    )
    assert result.exit_code == 0, result.output
    assert sorted(x.name for x in tmp_path.glob("*.onnx")) == [
        "team.agent_0.onnx",
        "team.agent_1.onnx",
    ]
    example = Path(__file__).parents[3] / "examples" / "serve_onnx.py"
    code = (
        "import runpy, sys; sys.modules.update(maskrl=None, torch=None, gymnasium=None, onnx=None);"
        "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    shown = subprocess.check_output(
        [sys.executable, "-c", code, example, tmp_path / "team.agent_1.onnx"], text=True
    )
    assert "action: [ 4  4 -1]" in shown and "empty_mask: [False False  True]" in shown


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_the_graph_chooses_among_candidates_as_its_policy_does(release):
    stored = Path(__file__).parents[2] / "stored" / release
    expected = json.loads((stored / "candidates-expected.json").read_text())
    graph = Graph(maskrl.load(stored / "candidates"))
    actions, _ = graph(torch.tensor(expected["obs"]), torch.tensor(expected["masks"]).float())
    assert actions.tolist() == expected["actions"]


def test_policies_whose_names_differ_get_different_files_on_any_disk():
    kept = {"red": "p.red.onnx", "blue team": "p.blue_team.onnx", "é": "p._.onnx"}
    spelt = {"玩家一": "p.玩家一.onnx", "玩家二": "p.玩家二.onnx"}
    alike = ["Bot", "bot", "a/b", "a:b", "a_b", "ÄÖ", "äö", "名" * 99 + "一", "名" * 99 + "二"]
    names = [*kept, *spelt, *alike]
    files = {name: x.name for name, x in _paths_for(names, Path("p.onnx")).items()}
    assert files.items() >= (kept | spelt).items()
    assert len({file.casefold() for file in files.values()}) == len(names)
    assert all(len(x.encode()) < 200 and not set(x) & set("/:") for x in files.values())
    assert _paths_for(names[::-1], Path("p.onnx")) == _paths_for(names, Path("p.onnx"))
