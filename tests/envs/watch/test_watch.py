import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.envs.watch.watched import Doors, warnings_of
from tests.toys import Fixed, box, trainer

ROWS = np.array([[1, 0, 0, 0, 0], [0, 1, 0, 1, 0]], bool)
"""As rows, these allow (0, 1) and (0, 3). As a table, (0, 0), (1, 1) and (1, 3)."""
PAIR = spaces.MultiDiscrete([2, 5])


def padded(mask=ROWS, space=PAIR):
    return Fixed(box(1), space, {"action_mask": mask})


def played(env, **settings):
    messages = warnings_of(env, steps=128, rollout_steps=128, **settings)
    return {tuple(map(int, action)) for action in env.actions}, messages


def test_rows_that_could_be_a_table_are_warned_of_and_the_setting_decides():
    table = {(0, 0), (1, 1), (1, 3)}
    actions, (message,) = played(padded())
    assert actions == table and "joint_mask=False" in message
    assert played(padded(), joint_mask=True) == (table, [])
    assert played(padded(), joint_mask=False) == ({(0, 1), (0, 3)}, [])
    parts = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)])
    assert played(padded(space=parts), joint_mask=False) == ({(0, 1), (0, 3)}, [])
    assert "joint_mask=False" in str(maskrl.check_env(padded(), steps=20).notes)


def test_a_table_with_a_flag_where_padding_would_be_is_no_doubt():
    assert played(padded(ROWS[::-1]))[1] == []
    with pytest.raises(maskrl.MaskError, match="row 0 has a flag beyond the 2 options"):
        trainer(padded(ROWS[::-1]), joint_mask=False)


def test_padded_rows_of_any_other_shape_need_no_setting():
    assert played(padded(space=spaces.MultiDiscrete([3, 5]))) == ({(0, 1), (0, 3)}, [])


def test_a_saved_policy_keeps_its_reading(tmp_path):
    trainer(padded(), joint_mask=False).policy.save(tmp_path)
    policy = maskrl.load(tmp_path)
    draws = policy.act_batch(np.zeros((50, 1)), mask=[ROWS] * 50, deterministic=False)
    assert set(map(tuple, draws.tolist())) == {(0, 1), (0, 3)}


def test_a_log_with_padded_rows():
    log = {
        "obs": np.linspace(0, 1, 8)[:, None],
        "action": np.array([[0, 1], [0, 3]] * 4),
        "action_mask": np.array([ROWS] * 8),
        "done": np.ones(8, bool),
    }
    data = maskrl.read_dataset(log, action_space=PAIR)
    policy = maskrl.BC(data, joint_mask=False, progress=False).learn(epochs=1).policy
    assert policy.act([0.5], mask=ROWS).tolist() in ([0, 1], [0, 3])
    with pytest.warns(match="joint_mask=False"), pytest.raises(maskrl.DataError):
        maskrl.BC(data, progress=False).learn(epochs=1)


def test_a_value_outside_its_space_is_warned_of_once():
    def make():
        env = Doors()
        env.observation_space = box(3, high=0.5)
        return env

    (message,) = warnings_of(make)
    assert "environment 0, step 0" in message and "which is not in Box" in message


def test_the_watch_ends():
    ppo = trainer(Doors, rollout_steps=128, epochs=1, minibatch_size=2048).learn(2048)
    runner = ppo._collector._runner
    assert runner._watch is None and not any(slot.trace for slot in runner.slots)
