"""Sets with all else: logs, fine-tuning, teams, memory, vector environments and workers."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium import spaces

import maskrl
from maskrl.cli.main import main
from tests.envs.test_step_values import Relay, log_window
from tests.set_toys import Crews, Follow, Nearest, Queue, pick_best
from tests.toys import Fixed, box, collect, trainer

QUIET = {"progress": False, "seed": 0}


def finite_nearest(form, slots=6):
    """A log refuses NaN, also in padding, unless `record` knows that it is padding."""

    def zeroed(env, obs):
        return obs | {"rows": np.nan_to_num(obs["rows"])} if form == "padded" else obs

    return partial(Nearest, form, slots, spoil=zeroed)


def test_declared_padding_is_recorded_as_zeros(tmp_path):
    maskrl.record("random", Nearest, tmp_path, episodes=5, **Nearest.settings())
    obs = maskrl.read_dataset(tmp_path)[0].observations
    assert not obs["rows"][obs["present"] == 0].any() and obs["rows"].any()


def test_a_random_player_takes_declarations_and_a_policy_has_its_own():
    assert len(maskrl.evaluate("random", Follow, candidates="obs", episodes=50).returns) == 50
    with pytest.raises(maskrl.SettingsError, match="Leave candidates out"):
        maskrl.evaluate(trainer(Queue, ignore="obs.note").policy, Queue, candidates="obs.queue")


@pytest.mark.parametrize("form", ["padded", "sequence", "dicts"])
def test_a_recording_is_cloned_and_fine_tuned_on_more_rows(form, tmp_path):
    env = finite_nearest(form)
    maskrl.record(pick_best, env, tmp_path, episodes=300)
    clone = maskrl.BC(tmp_path, **Nearest.settings(form), **QUIET).learn(12).policy
    assert maskrl.evaluate(clone, env, seed=1).mean_return > 3.3
    ppo = trainer(finite_nearest(form, 9), init=clone, hidden=None, warmup_steps=256).learn(512)
    assert ppo.policy.action_space.n == 10 and ppo.metrics["return"] > 2


def test_a_recording_has_each_graph_as_it_was(tmp_path):
    result = maskrl.record(pick_best, Follow, tmp_path, episodes=200)
    data = maskrl.read_dataset(tmp_path)
    for episode, seed in zip(data[:5], result.seeds, strict=False):
        for got, wanted in zip(episode.observations[0], Follow().reset(seed=seed)[0], strict=True):
            np.testing.assert_array_equal(got, wanted)
    clone = maskrl.MARWIL(data, candidates="obs", **QUIET).learn(15).policy
    assert maskrl.evaluate(clone, Follow, seed=1).mean_return > 0.9


def test_a_policys_recording_brings_its_declarations(tmp_path):
    policy = trainer(Queue, ignore="obs.note").policy
    maskrl.record(policy, Queue, tmp_path, episodes=4)
    assert [len(x) for x in maskrl.read_dataset(tmp_path)[0].observations["queue"]][:3] == [
        0,
        7,
        14,
    ]
    assert maskrl.BC(tmp_path, **QUIET).learn(1).policy._model.spec.structure.ignore == ["obs.note"]


def test_a_log_written_by_hand_needs_the_space_and_names_a_bad_row(tmp_path):
    path = tmp_path / "log.jsonl"

    def write(third):
        steps = [[[0, 1, 0]] * 2, [[1, 1, 1]] * 2, third, [], [[0, 0, 0]] * 2]
        lines = [{"obs": {"rows": x}, "action": 6, "reward": 1, "done": True} for x in steps]
        path.write_text("\n".join(map(json.dumps, lines)))

    space = gym.spaces.Dict(rows=Nearest("sequence").observation_space["rows"])
    spaces = {"observation_space": space, "action_space": gym.spaces.Discrete(7)}
    write([[1, 0, 0]])
    with pytest.raises(maskrl.DataError, match="For a Sequence of rows, pass env="):
        maskrl.read_dataset(path)
    data = maskrl.read_dataset(path, **spaces)
    assert [len(x.observations["rows"][0]) for x in data] == [2, 2, 1, 0, 2]
    maskrl.BC(data, **Nearest.settings("sequence"), **QUIET).learn(1)
    write([[1, 0]])
    with pytest.raises(maskrl.DataError, match=r"line 3.*obs\.rows.*shape \(2,\)"):
        maskrl.read_dataset(path, **spaces)


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_rows_that_outgrow_their_room_are_stored_whole(mode):
    env = Queue if mode is None else gym.vector.SyncVectorEnv([Queue] * 3, autoreset_mode=mode)
    ppo = trainer(env, ignore=["obs.note"], memory="lstm", memory_size=8)
    rollout = collect(ppo).rollouts[""]
    normalizer = ppo.policy._model.normalizer
    counts = normalizer.count_rows(rollout.features)[rollout.slots == 1, 0]
    assert counts[:8].tolist() == [0, 7, 14, 21, 28, 35, 0, 7]
    assert normalizer.count_rows(rollout.bootstrap_features).max() == 42
    assert ppo.learn(1).metrics["kl"] < 0.1


def test_a_team_with_a_central_critic_in_a_worker(tmp_path):
    settings = Nearest.settings("dicts") | {"critic": "joined", "out": tmp_path}
    with trainer(Crews, workers=2, num_envs=2, **settings) as ppo:
        assert "central/value_loss" in ppo.learn(200).metrics
    team = maskrl.PPO.resume(tmp_path, Crews, progress=False).learn(1).policy
    observations, _ = Crews().reset(seed=0)
    assert all(observations[k]["action_mask"][x] for k, x in team.act(observations).items())


def test_the_module_and_explain_agree_with_the_policy():
    policy = trainer(partial(Nearest, "dicts"), **Nearest.settings("dicts")).learn(1).policy
    batch = [Nearest("dicts").reset(seed=seed)[0] for seed in range(9)]
    distribution = policy.module()(batch)
    actions = distribution.sample()
    wanted = [policy.log_prob(*pair) for pair in zip(batch, actions, strict=True)]
    np.testing.assert_allclose(distribution.log_prob(actions).detach(), wanted, atol=1e-5)
    assert f"{batch[0]['action_mask'].sum()} of 7 allowed" in policy.explain(batch[0])


def test_the_declarations_are_flags(tmp_path):
    flags = [f"--{name}={json.dumps(x)}" for name, x in Nearest.settings().items()]
    env = "tests.set_toys:Nearest"
    for command in (
        ["train", env, "--steps", "1", "--out", tmp_path],
        ["check", env, "--steps=99"],
    ):
        result = CliRunner().invoke(main, [*map(str, command), *flags])
        assert result.exit_code == 0, result.output
    assert maskrl.load(tmp_path)._model.spec.sets.members[0].place == (0, 1)


def test_a_log_may_have_more_context_than_the_policy_in_init(tmp_path):
    class Context(Queue):
        def __init__(self, slots):
            present = gym.spaces.MultiBinary(slots)
            self.observation_space = gym.spaces.Dict(rows=box(slots, 2), present=present)
            self.observation_space.seed(0)
            self.best = 0

        def draw(self):
            return self.observation_space.sample()

    policy = trainer(partial(Context, 3), entities={"obs.rows": "obs.present"}).policy
    maskrl.record(policy, partial(Context, 30), tmp_path, episodes=3)
    window = log_window(tmp_path, init=policy)
    wanted = [x.observations["present"].sum(1) for x in maskrl.read_dataset(tmp_path)]
    counts = policy._model.normalizer.count_rows(policy._model.normalizer.apply(window.features))
    assert counts[:, 0].tolist() == np.concatenate(wanted).tolist()


def test_a_logs_ignored_sequence_takes_no_room(tmp_path):
    maskrl.record(pick_best, finite_nearest("sequence"), tmp_path, episodes=3)
    assert log_window(tmp_path, ignore="obs.rows").features.shape[1] == 7


@pytest.mark.parametrize("form", ["padded", "sequence"])
def test_init_takes_a_log_with_more_slots(form, tmp_path):
    policy = trainer(partial(Nearest, form), **Nearest.settings(form)).policy
    maskrl.record(pick_best, finite_nearest(form, 9), tmp_path, episodes=3)
    assert maskrl.BC(tmp_path, init=policy, **QUIET).learn(1).policy.action_space.n == 10


class Noted(Queue):
    observation_space = gym.spaces.Dict(sign=gym.spaces.Discrete(2), note=gym.spaces.Text(5))

    def draw(self):
        return {"note": super().draw()["note"], "sign": self.best}


@pytest.mark.parametrize("settings", [{}, {"env": Noted}])
def test_a_recording_without_sets_brings_what_was_ignored(settings, tmp_path):
    maskrl.record("random", Noted, tmp_path, episodes=3, ignore="obs.note")
    clone = maskrl.BC(tmp_path, **settings, **QUIET).policy
    assert maskrl.evaluate(clone, Noted, episodes=2).lengths[0] == 6


def test_a_joined_critic_leaves_out_padding_also_after_init_and_resume(tmp_path):
    env = partial(Crews, "padded")
    settings = {"critic": "joined", "num_envs": 1}
    team = trainer(env, out=tmp_path, **Nearest.settings(), **settings).learn(1).policy
    trainer(env, init=team, **settings).learn(1)
    maskrl.PPO.resume(tmp_path, env, progress=False).learn(1)


def test_a_joined_critic_of_agents_that_see_only_a_graph():
    def crews():
        env = Crews()
        env.envs = {agent: Follow() for agent in env.envs}
        env.observation_space, env.action_space = Follow().observation_space, Follow().action_space
        return env

    ppo = trainer(crews, candidates="obs", critic="joined", num_envs=1)
    assert "central/value_loss" in ppo.learn(1).metrics


def test_a_new_setting_of_one_policy_needs_the_new_format(tmp_path):
    trainer(Relay, per_policy={"shared": {"decay_steps": 9}}, out=tmp_path).learn(1)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 4


class Pairs(gym.Env):
    """One pair of rows is legal. The table has "v" first, unlike the action's space."""

    observation_space = gym.spaces.Dict({key: gym.spaces.Sequence(box(1)) for key in "uv"})

    def __init__(self, u=3, v=4):
        self.action_space = gym.spaces.Dict(u=gym.spaces.Discrete(u), v=gym.spaces.Discrete(v))
        self.obs = {"u": tuple(np.zeros((u, 1))), "v": tuple(np.zeros((v, 1)))}
        self.info = {"action_mask": np.arange(u * v).reshape(v, u) == 1}

    def reset(self, *, seed=None, options=None):
        return self.obs, self.info

    def step(self, action):
        assert action == {"u": 1, "v": 0}
        return self.obs, 1.0, True, False, self.info


def test_a_clone_knows_the_axes_of_a_recorded_table_when_it_turns_square(tmp_path):
    maskrl.record("random", Pairs, tmp_path, episodes=2)
    clone = maskrl.BC(tmp_path, candidates={"u": "obs.u", "v": "obs.v"}, **QUIET).policy
    assert clone.act(*Pairs(5, 5).reset()) == {"u": 1, "v": 0}


def test_a_key_inside_an_ignored_one_is_refused_before_training():
    space = spaces.Dict(x=box(1), t=spaces.Dict(a=spaces.Text(3)))
    with pytest.raises(maskrl.SettingsError, match=r"'obs\.t\.a', which is in 'obs\.t'"):
        trainer(Fixed(space, spaces.Discrete(2)), ignore=["obs.t", "obs.t.a"])
