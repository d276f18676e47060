"""RLlib's logs have Box actions from -1 to 1."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.data.logs import json_lines
from tests.toys import Fixed, box

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BOX = spaces.Box(0, 10, (1,))
DRAWN = [[-1.5], [-0.5], [0.25]]
IN_BOX = [[0], [2.5], [6.25]]


def log(folder, actions, is_sampled=True):
    columns = {"obs": [[0.5]] * 3, "actions": actions, "dones": [0, 0, 1], "action_logp": [0] * 3}
    outputs = {"action_dist_inputs": [[0, 0]] * 3} if is_sampled else {}
    (folder / "a.json").write_text(json_lines([{"type": "SampleBatch"} | columns | outputs]))
    return folder / "a.json"


def test_sampled_actions_are_what_rllib_gives_the_environment(tmp_path, capsys):
    from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

    space = spaces.Dict(
        gear=spaces.Box(2, 5, (1,), np.int64),
        lane=spaces.Discrete(2),
        push=BOX,
        free=spaces.Box(0, np.inf, (1,)),
    )
    drawn = [{"gear": [i], "lane": 1, "push": x, "free": [0.5]} for i, x in enumerate(DRAWN)]
    (episode,) = maskrl.read_dataset(log(tmp_path, drawn), action_space=space)
    assert "were rescaled" in capsys.readouterr().err
    for step, action in enumerate(drawn):
        arrays = {key: np.array(value) for key, value in action.items()}
        for key, value in unsquash_action(arrays, get_base_struct_from_space(space)).items():
            assert episode.actions[key][step].tolist() == value.tolist()


@pytest.mark.parametrize(
    ("logged", "is_sampled", "setting", "expected"),
    [
        (DRAWN, True, None, IN_BOX),
        (DRAWN, False, True, IN_BOX),
        ([[0.5]] * 3, True, False, [[0.5]] * 3),
        ([[7]] * 3, True, None, [[7]] * 3),  # It ran with normalize_actions=False.
        (IN_BOX, False, None, IN_BOX),
    ],
)
def test_the_setting_settles_it(logged, is_sampled, setting, expected, tmp_path):
    path = log(tmp_path, logged, is_sampled)
    (episode,) = maskrl.read_dataset(path, action_space=BOX, normalized_actions=setting)
    assert episode.actions.tolist() == expected


def test_what_the_file_leaves_open_is_said(tmp_path):
    with pytest.warns(UserWarning, match="taken as they are.*normalized_actions"):
        maskrl.read_dataset(log(tmp_path, [[0.5]] * 3, is_sampled=False), action_space=BOX)
    with pytest.warns(UserWarning, match="does not hold the environment's bounds"):
        maskrl.read_dataset(log(tmp_path, DRAWN))
    with pytest.raises(maskrl.SettingsError, match="needs the bounds"):
        maskrl.read_dataset(log(tmp_path, DRAWN), normalized_actions=True)


@pytest.mark.parametrize("setting", [None, False])
def test_a_resumed_clone_reads_its_log_as_before(setting, tmp_path):
    path = log(tmp_path, [[0.5]] * 3)
    env = {"env": lambda: Fixed(box(1), BOX), "eval_episodes": 1, "progress": False}
    maskrl.BC(path, normalized_actions=setting, out=tmp_path / "run", **env).learn(1)
    policy = maskrl.BC.resume(tmp_path / "run", path, **env).policy
    assert policy.act([0.5]) == pytest.approx(7.5 if setting is None else 0.5, abs=0.3)
