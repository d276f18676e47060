import json

import gymnasium as gym
import numpy as np
import pyarrow.parquet
import pytest
from gymnasium import spaces

import maskrl
from maskrl.data import trees, writing
from tests.random_spaces import action_leaf, nest, observation_leaf, random_mask
from tests.team_toys import Duel, Picks, Play
from tests.toys import Counter, Fixed, Pick, trainer

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:Every row has one", "ignore:the episodes .* never allow"
)


class Watched(Fixed):
    """An environment that keeps every observation that it has shown."""

    def reset(self, **keywords):
        obs, info = super().reset(**keywords)
        self.shown = [*getattr(self, "shown", []), obs]
        return obs, info

    def step(self, action):
        result = super().step(action)
        self.shown.append(result[0])
        return result


def same(left_tree, right_tree):
    left = dict(trees.arrays_of(left_tree))
    right = dict(trees.arrays_of(right_tree))
    return left.keys() == right.keys() and all(np.array_equal(left[k], right[k]) for k in left)


@pytest.mark.parametrize("seed", range(25))
def test_any_spaces_read_back_exactly_and_can_be_cloned(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_GROUP_BYTES", 2000)
    rng = np.random.default_rng(seed)
    observation_space, action_space = nest(rng, observation_leaf), nest(rng, action_leaf)
    mask = random_mask(rng, action_space, 0.5)
    info = {"action_mask": mask} if list(trees.arrays_of(mask)) else {}
    env = Watched(observation_space, action_space, info)
    result = maskrl.record("random", env, tmp_path, episodes=3, seed=seed)
    data = maskrl.read_dataset(tmp_path)
    assert (data.observation_space, data.action_space) == (observation_space, action_space)
    assert data.returns.tolist() == pytest.approx(result.returns) and not data.inferred
    for index, episode in enumerate(data):
        for t in range(4):
            assert same(trees.take(episode.observations, t), env.shown[5 * index + t])
            assert same(trees.take(episode.actions, t), env.actions[4 * index + t])
        assert same(episode.final_observation, env.shown[5 * index + 4]) and episode.terminated
    clone = maskrl.MARWIL(data, env=env, eval_episodes=1, progress=False).learn(1).policy
    assert action_space.contains(clone.act(env.shown[0], info))


@pytest.mark.parametrize(
    ("where", "mask"),
    [
        ("obs", None),
        ("info", None),
        ("method", None),
        ("tail", "tail"),
        ("list", "list:info.moves"),
    ],
)
def test_a_clone_of_a_controller_reads_the_mask_where_it_was(where, mask, tmp_path):
    path = tmp_path / "log.parquet"
    maskrl.record(lambda env: env.best, Pick(where), path, episodes=60, mask=mask)
    episode = maskrl.read_dataset(path)[0]
    assert episode.masks.shape == (5, 6) and not episode.masks.all()
    clone = maskrl.BC(path, seed=0, progress=False).learn(5).policy
    assert maskrl.evaluate(clone, Pick(where), episodes=20).mean_return == 5


def test_a_recordings_mask_key_cannot_become_a_feature(tmp_path):
    maskrl.record("random", Pick("obs"), tmp_path, episodes=2)
    with pytest.raises(maskrl.MaskError, match=r"has its masks from obs\.action_mask"):
        maskrl.BC(tmp_path, mask=lambda obs, info: obs["action_mask"])


def test_an_empty_dict_among_the_observations_reads_back(tmp_path):
    space = spaces.Dict(x=spaces.Discrete(3), extra=spaces.Dict())
    maskrl.record("random", Fixed(space, spaces.Discrete(2)), tmp_path, episodes=5)
    data = maskrl.read_dataset(tmp_path)
    assert data.observation_space == space and data[0].observations["extra"] == {}


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_arrays_reused_in_place_are_copied(mode, tmp_path):
    env = gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode) if mode else Counter()
    maskrl.record("random", env, tmp_path, episodes=5)
    data = maskrl.read_dataset(tmp_path)
    assert len(data) == 5
    for episode in data:
        assert episode.observations[:, 1].tolist() == [0, 1, 2] and episode.truncated
        assert episode.final_observation.tolist() == [episode.observations[0, 0], 3]
        assert episode.masks.argmax(1).tolist() == (episode.observations.sum(1) % 5).tolist()


def test_each_agents_reward_reaches_its_last_decision(tmp_path):
    script = [
        {"due": "ab"},
        {"due": "a", "waiting": "b", "pay": {"a": 1, "b": 2}},
        {"due": "c", "pay": {"b": 4}, "terminate": "a"},
        {"pay": {"a": 8, "c": 16}, "truncate": "c", "end": "truncate"},
    ]
    maskrl.record("random", Play(script), tmp_path, episodes=1)
    by_agent = {x.agent: x for x in maskrl.read_dataset(tmp_path)}
    rewards = {agent: episode.rewards.tolist() for agent, episode in by_agent.items()}
    assert rewards == {"a": [1, 8], "b": [6], "c": [16]}
    assert [x.terminated for x in by_agent.values()] == [True, False, False]
    assert by_agent["c"].final_observation["x"].tolist() == [3, 2]


def test_a_turn_based_loser_gets_its_reward(tmp_path):
    maskrl.record(lambda obs: 1, Duel, tmp_path, episodes=2)
    rewards = [(x.agent, *x.rewards) for x in maskrl.read_dataset(tmp_path)]
    assert rewards == [("A", -1), ("B", 1)] * 2


def test_each_policy_gets_a_file(tmp_path):
    team = trainer(lambda: Picks((3, 5)), policies={"agent_0": "a/b", "agent_1": "c"}).policy
    with pytest.raises(maskrl.DataError, match="Give a folder"):
        maskrl.record(team, Picks((3, 5)), tmp_path / "one.parquet")
    assert not list(tmp_path.iterdir())
    maskrl.record(team, Picks((3, 5)), tmp_path, episodes=2)
    by_policy = maskrl.read_dataset(tmp_path).by_policy
    assert {k: x.action_space for k, x in by_policy.items()} == {
        "a/b": spaces.Discrete(3),
        "c": spaces.Discrete(5),
    }


def test_a_recording_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    maskrl.record("random", Pick, tmp_path, episodes=2)
    with pytest.raises(maskrl.DataError, match="overwrite=True"):
        maskrl.record("random", Pick, tmp_path)
    with pytest.raises(maskrl.MaskError):
        maskrl.record(lambda obs: 0, Pick, tmp_path, overwrite=True)
    assert len(maskrl.read_dataset(tmp_path)) == 2
    users_file = tmp_path / "episodes_2024.parquet"
    users_file.touch()
    maskrl.record("random", Pick, tmp_path, episodes=3, overwrite=True)
    users_file.unlink()
    assert len(maskrl.read_dataset(tmp_path)) == 3 and len(list(tmp_path.iterdir())) == 1


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "a.parquet"
    maskrl.record("random", Pick, path, episodes=1)
    table = pyarrow.parquet.read_table(path)
    header = json.loads(table.schema.metadata[b"maskrl"]) | {"format": 99}
    pyarrow.parquet.write_table(table.replace_schema_metadata({"maskrl": json.dumps(header)}), path)
    with pytest.raises(maskrl.DataError, match=r"format 99.*Upgrade"):
        maskrl.read_dataset(path)
