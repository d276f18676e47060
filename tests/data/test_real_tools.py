"""Logs that RLlib, Ray Data and Minari write here and now."""

import numpy as np
import pytest

import maskrl
from tests.toys import Pick


def played(seed, where="obs"):
    """Return the observations, infos, actions and rewards of one random episode."""
    env = Pick(where)
    rng = np.random.default_rng(seed)
    obs, info = env.reset(seed=seed)
    seen, infos = [obs], [info]
    actions, rewards = [], []
    for _ in range(env.length):
        actions.append(int(rng.choice(np.flatnonzero(env.mask))))
        obs, reward, _, _, info = env.step(actions[-1])
        seen.append(obs)
        infos.append(info)
        rewards.append(reward)
    return seen, infos, actions, rewards


def assert_matches_played(data, count):
    assert len(data) == count
    for seed, episode in enumerate(data):
        seen, _, actions, rewards = played(seed)
        observations = episode.observations
        if isinstance(observations, dict):
            observations = observations["x"]
        assert observations.tolist() == [obs["x"].tolist() for obs in seen[:-1]]
        assert episode.masks.tolist() == [obs["action_mask"].tolist() for obs in seen[:-1]]
        assert (episode.actions.tolist(), episode.rewards.tolist()) == (actions, rewards)
        assert episode.terminated


@pytest.mark.parametrize("fragment", [5, 2])
@pytest.mark.parametrize("compressed", [[], ["obs", "new_obs"]])
def test_rllibs_json_writer(ray, compressed, fragment, tmp_path):
    from ray.rllib.offline.json_writer import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch

    writer = JsonWriter(str(tmp_path), max_file_size=1, compress_columns=compressed)
    for seed in range(3):
        seen, _, actions, rewards = played(seed)
        steps = np.array([{key: x.tolist() for key, x in obs.items()} for obs in seen])
        columns = {"obs": steps[:-1], "new_obs": steps[1:], "actions": actions, "rewards": rewards}
        columns |= {"eps_id": [f"e{seed}"] * 5, "t": np.arange(5), "terminateds": np.arange(5) == 4}
        for start in range(0, 5, fragment):
            writer.write(SampleBatch({k: v[start : start + fragment] for k, v in columns.items()}))
    writer.cur_file.close()
    assert_matches_played(maskrl.read_dataset(tmp_path), 3)


def test_ray_data(ray, tmp_path):
    rows = [
        {"obs": seen[t], "new_obs": seen[t + 1], "actions": a[t], "rewards": r[t], "dones": t == 4}
        for seen, _, a, r in map(played, range(3))
        for t in range(5)
    ]
    ray.data.from_items(rows, override_num_blocks=1).write_parquet(str(tmp_path))
    assert_matches_played(maskrl.read_dataset(tmp_path), 3)


@pytest.mark.parametrize("as_episodes", [True, False])
def test_rllibs_recorder_and_its_duplicates(ray, as_episodes, tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1").env_runners(batch_mode="complete_episodes")
    config.offline_data(output=f"local://{tmp_path}", output_write_episodes=as_episodes)
    runner = OfflineSingleAgentEnvRunner(config=config)
    lengths = [len(x) for _ in range(2) for x in runner.sample(num_episodes=2)]
    with pytest.warns(UserWarning, match=f"{sum(lengths[:2])} duplicate rows"):
        data = maskrl.read_dataset(tmp_path)
    assert [len(x) for x in data] == data.returns.tolist() == lengths


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("form", ["hdf5", "arrow"])
def test_minari(form, where, tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    def columns(rows):
        is_nested = isinstance(rows[0], dict)
        return {k: np.array([x[k] for x in rows]) for k in rows[0]} if is_nested else np.array(rows)

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Pick(where)
    buffers = []
    for seed in range(3):
        seen, infos, actions, rewards = played(seed, where)
        buffer = EpisodeBuffer(
            seed,
            observations=columns(seen),
            actions=np.array(actions),
            rewards=rewards,
            terminations=np.arange(5) == 4,
            truncations=np.zeros(5, bool),
            infos=columns(infos),
        )
        buffers.append(buffer)
    minari.create_dataset_from_buffers(
        "pick/random-v0",
        buffers,
        observation_space=env.observation_space,
        action_space=env.action_space,
        data_format=form,
    )
    data = maskrl.read_dataset(tmp_path / "pick" / "random-v0")
    assert_matches_played(data, 3)
    assert not data.inferred and data.action_space == env.action_space
