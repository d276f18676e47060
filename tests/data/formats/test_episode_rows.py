"""The layouts of Stable-Baselines and the imitation library."""

import json

import numpy as np
import pyarrow as pa
import pytest

import maskrl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OBS = np.arange(14).reshape(7, 2) / 4


def assert_two_episodes(data):
    assert [x.observations.tolist() for x in data] == [OBS[:3].tolist(), OBS[4:6].tolist()]
    assert [x.final_observation.tolist() for x in data] == OBS[[3, 6]].tolist()
    assert [(x.terminated, x.truncated) for x in data] == [(False, True), (True, False)]
    assert data.returns.tolist() == [6, 9]


def test_an_npz_of_imitation(tmp_path):
    ends = {"indices": [3], "terminal": [False, True]}
    np.savez(tmp_path / "a.npz", obs=OBS, acts=[0, 1, 0, 1, 1], rews=[1, 2, 3, 4, 5], **ends)
    assert_two_episodes(maskrl.read_dataset(tmp_path))


def test_a_folder_of_imitation_with_masks_in_its_infos(tmp_path):
    info = json.dumps({"action_mask": [1, 1, 0]})
    table = pa.table(
        {
            "obs": [OBS[:4].tolist(), OBS[4:].tolist()],
            "acts": [[0, 1, 0], [1, 1]],
            "infos": [[info] * 3, [info] * 2],
            "terminal": [False, True],
            "rews": [[1, 2, 3], [4, 5]],
        }
    )
    with pa.ipc.new_stream(str(tmp_path / "data-00000-of-00001.arrow"), table.schema) as writer:
        writer.write_table(table)
    (tmp_path / "dataset_info.json").write_text('{"features": {"acts": {}}}')
    data = maskrl.read_dataset(tmp_path, columns={"acts": "action"})
    assert_two_episodes(data)
    assert data[1].masks.tolist() == [[1, 1, 0]] * 2


def test_flags_on_the_first_rows_of_episodes():
    log = {"obs": OBS, "actions": np.zeros(7, int), "episode_starts": np.arange(7) % 3 == 0}
    data = maskrl.read_dataset(log | {"episode_returns": np.ones(3)})
    assert [(len(x), x.terminated) for x in data] == [(3, True), (3, True), (1, False)]
    with pytest.warns(UserWarning, match="cut a step late"):
        maskrl.read_dataset(log, columns={"done": "episode_starts"})
