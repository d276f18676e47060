"""What a release wrote opens in every later one. Never regenerate a folder under `stored/`.

The `expected.json` files hold the outputs of the release that wrote the folder.
"""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

import maskrl
from tests.envs.test_step_values import log_window
from tests.set_toys import Follow, Nearest
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, learner_state, observations, trainer
from tests.training.test_limits import Offers

STORED = Path(__file__).with_name("stored")


def in_each_format_of(sample):
    """A format's folder has samples only of what that format changed."""
    folders = sorted(path.parent for path in STORED.glob(f"*/{sample}"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda path: path.name)


def encoder():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh())


@pytest.mark.parametrize("name", ["policy", "encoder", "structured", "run", "run/best"])
@in_each_format_of("policy")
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


@in_each_format_of("run")
def test_a_stored_run_resumes(release, tmp_path):
    folder = shutil.copytree(release / "run", tmp_path / "run")
    ppo = maskrl.PPO.resume(folder, Pick, eval_env=Pick, progress=False)
    assert ppo.steps == 1024 and ppo.best_policy is not None
    assert learner_state(ppo)["learner.adam.steps"] == 128
    metrics = ppo.learn(1).metrics
    assert metrics["lr"] == pytest.approx(0.0055) and metrics["length"] == 4
    assert maskrl.evaluate(ppo.policy, Pick, episodes=20).mean_return == 5
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 5


@in_each_format_of("team")
def test_a_stored_team_acts_as_it_did_and_resumes(release, tmp_path):
    folder = shutil.copytree(release / "team", tmp_path / "team")
    assert maskrl.evaluate(maskrl.load(folder), Picks((3, 5)), episodes=20).mean_return == 10
    ppo = maskrl.PPO.resume(folder, lambda: Picks((3, 5)), progress=False)
    assert {"init_kl", "central/value_loss"} <= ppo.learn(1).metrics.keys()


@in_each_format_of("recording")
def test_a_stored_recording_reads_whole(release):
    data = maskrl.read_dataset(release / "recording")
    assert list(data.by_policy) == ["agent_0", "agent_1"] and data.returns.tolist() == [5] * 4
    for episode in data:
        assert (episode.actions == episode.observations["x"].argmax(1)).all() and episode.terminated
        assert episode.masks[range(5), episode.actions].all()
        assert episode.final_observation["x"].sum() == 1


@in_each_format_of("clone")
def test_a_stored_clone_acts_as_it_did_and_resumes(release, tmp_path):
    expected = json.loads((release / "clone-expected.json").read_text())
    states, masks = np.eye(3), [[1, 1, 1, 0]] * 3
    best = np.arange(120) % 3
    actions = np.where(np.arange(120) % 5 == 0, (best + 1) % 3, best)
    log = {"obs": states[best], "action": actions, "reward": 1.0 * (actions == best)}
    log |= {"done": np.ones(120), "action_mask": np.tile(masks[0], (120, 1))}

    folder = shutil.copytree(release / "clone", tmp_path / "clone")
    with warnings.catch_warnings(action="error"):  # The log is known as the same one.
        warnings.filterwarnings("ignore", "The log's second half")
        marwil = maskrl.MARWIL.resume(folder, log, progress=False)
    assert marwil.steps == expected["steps"]
    for policy in (maskrl.load(folder), marwil.policy):
        np.testing.assert_allclose(policy.probs(states, mask=masks), expected["probs"], atol=1e-5)
        np.testing.assert_allclose(policy.value(states), expected["values"], atol=1e-4)

    metrics = marwil.learn(2).metrics
    assert metrics["epochs"] == 5 and metrics["lr"] == 0.01
    assert marwil.policy.probs(states, mask=masks).diagonal().min() > 0.7
    optimizer_steps = {"format-1": 2 * 7, "format-2": 5 * 7}  # Format 1 holds no optimiser.
    assert learner_state(marwil)["learner.adam.steps"] == optimizer_steps[release.name]
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 5


JOBS_INFO = {"action_mask": [1] * 5}


def four_jobs():
    return Fixed(box(4, 2), spaces.Discrete(5), JOBS_INFO)


def format_of(path):
    return json.loads(path.read_text())["format"]


@in_each_format_of("candidates")
def test_a_stored_policy_keeps_its_greedy_choice_among_candidates(release, tmp_path):
    expected = json.loads((release / "candidates-expected.json").read_text())
    obs, masks = np.array(expected["obs"]), expected["masks"]
    policy = maskrl.load(release / "candidates")
    np.testing.assert_allclose(policy.probs(obs, mask=masks), expected["probs"], atol=1e-5)
    # Waiting has 37%, and four jobs share the rest.
    assert (expected["actions"][0] == 4) == (release.name == "format-1")

    policy.save(tmp_path / "again")
    assert format_of(tmp_path / "again/policy.json") == format_of(
        release / "candidates/policy.json"
    )
    policies = [policy, maskrl.load(tmp_path / "again"), pickle.loads(pickle.dumps(policy))]
    if (release / "candidates/run.json").exists():
        run = shutil.copytree(release / "candidates", tmp_path / "run")
        policies += [maskrl.PPO.resume(run, four_jobs, progress=False).learn(1).policy]
        policies += [maskrl.load(run)]
        assert format_of(run / "run.json") == format_of(release / "candidates/run.json")
    for policy in policies:
        assert policy.act_batch(obs, mask=masks).tolist() == expected["actions"]


def test_an_earlier_policy_keeps_waiting_when_evaluated_or_frozen_but_not_as_init(tmp_path):
    old = maskrl.load(STORED / "format-1/candidates")
    env = four_jobs()
    maskrl.evaluate(old, env, episodes=2)
    assert set(env.actions) == {4}

    class Two:
        possible_agents = ("a", "b")
        observation_space, action_space = env.observation_space, env.action_space

        def reset(self, *, seed=None, options=None):
            agents = self.possible_agents
            return dict.fromkeys(agents, np.zeros((4, 2))), dict.fromkeys(agents, JOBS_INFO)

        def step(self, actions):
            raise AssertionError("nothing is played")

    settings = {"hidden": None, "policies": "{agent}", "rule": lambda obs, chosen: np.ones(5)}
    team = trainer(Two, init={"a": old}, frozen={"b": old}, **settings).policy
    team.save(tmp_path)
    for player in (team, maskrl.load(tmp_path, rule=settings["rule"])):
        actions = player.act(*Two().reset())
        assert actions["a"] < 4 and actions["b"] == 4
    assert format_of(tmp_path / "policy.json") == 2


@pytest.mark.parametrize("settings", [{}, {"candidates": "obs"}])
def test_what_needs_no_later_format_is_written_in_the_first(settings, tmp_path):
    trainer(Fixed(box(5, 2), spaces.Discrete(5)), out=tmp_path, **settings).learn(1)
    assert format_of(tmp_path / "policy.json") == format_of(tmp_path / "run.json") == 1
    written, first = (
        json.loads((x / "policy.json").read_text())
        for x in (tmp_path, STORED / "format-1/candidates")
    )
    assert written["network"].keys() == first["network"].keys()


@pytest.mark.parametrize("name", ["labels", "unseen"])
def test_a_stored_clone_keeps_its_labels_and_last_resorts(name):
    expected = json.loads((STORED / f"format-2/{name}-expected.json").read_text())
    policy = maskrl.load(STORED / "format-2" / name)
    obs, masks = expected["obs"], expected["masks"]
    np.testing.assert_allclose(policy.probs(obs, mask=masks), expected["probs"], atol=1e-5)
    assert list(policy.act_batch(obs, mask=masks)) == expected["actions"]


@pytest.mark.parametrize(("name", "env"), [("sets", Nearest("dicts")), ("graph", Follow())])
def test_a_stored_policy_reads_sets_as_it_did(name, env):
    expected = json.loads((STORED / "format-3/sets-expected.json").read_text())[name]
    policy = maskrl.load(STORED / "format-3" / name)
    obs = [env.reset(seed=seed)[0] for seed in range(4)]
    np.testing.assert_allclose(policy.probs(obs), expected["probs"], atol=1e-5)
    np.testing.assert_allclose(policy.value(obs), expected["values"], atol=1e-4)
    assert policy.act_batch(obs).tolist() == expected["actions"]


@pytest.mark.filterwarnings("ignore:The limit of 3")
def test_a_stored_run_resumes_with_its_limits_multiplier(tmp_path):
    folder = shutil.copytree(STORED / "format-4/limits", tmp_path / "run")
    ppo = maskrl.PPO.resume(folder, Offers, progress=False)
    assert ppo.steps == 3072
    # It was stored at 0.8635, with the cost still over the limit. A new one starts from 0.
    assert 0.8 < ppo.learn(1).metrics["limit/info.taken/multiplier"] < 1.2


def test_stored_recordings_keep_their_graphs_and_durations():
    for episode in maskrl.read_dataset(STORED / "format-2/graphs"):
        nodes, kinds, links = episode.observations[0]
        assert nodes.sum() == 1 and kinds.tolist() == [1, 0, 1]
        assert links[0].tolist() == [nodes.argmax(), episode.actions[0]]
    assert log_window(STORED / "format-2/timed").durations[:3].tolist() == [3, 3, 4]


def test_stored_runs_of_q_learning_act_as_they_did_and_resume(tmp_path):
    release = shutil.copytree(STORED / "format-5", tmp_path / "stored")
    expected = json.loads((release / "expected.json").read_text())
    dqn = maskrl.DQN.resume(release / "dqn", Pick, progress=False)
    obs, _ = observations(Pick(), 4)
    np.testing.assert_allclose(dqn.policy.probs(obs), expected["dqn"], atol=1e-5)
    assert dqn.learn(1).metrics["buffer"] > expected["buffer"] + 100

    cql = maskrl.CQL.resume(release / "cql", release / "ladder", progress=False)
    probs = cql.policy.probs([0, 1, 2], mask=np.ones((3, 3)))
    np.testing.assert_allclose(probs, expected["cql"], atol=1e-5)
    assert cql.learn(1).metrics["epochs"] == 4


@pytest.mark.parametrize(
    ("name", "algorithm", "game"),
    [("alphazero", maskrl.AlphaZero, "tic_tac_toe"), ("equilibrium", maskrl.PPO, "kuhn_poker")],
)
def test_stored_game_players_act_as_they_did_and_resume(name, algorithm, game, tmp_path):
    expected = json.loads((STORED / "format-6/expected.json").read_text())[name]
    folder = shutil.copytree(STORED / "format-6" / name, tmp_path / "run")
    assert (format_of(folder / "policy.json"), format_of(folder / "run.json")) == (4, 6)
    policy = maskrl.load(folder).policy_of("player_0")
    obs = {key: np.array(value) for key, value in expected["obs"].items()}
    np.testing.assert_allclose(policy.probs([obs])[0], expected["probs"], atol=1e-5)
    draws_actions = len({policy.act(obs) for _ in range(100)}) > 1
    assert draws_actions == (name == "equilibrium")

    run = algorithm.resume(folder, f"open_spiel/{game}", progress=False)
    assert run.steps == expected["steps"]
    assert run.learn(1).steps > expected["steps"]
