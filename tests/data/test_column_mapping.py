"""Which column plays which role."""

import pytest
from gymnasium import spaces

import maskrl
from tests.data.logs import assert_matches, dotted_frame, logged_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_other_names_are_given_with_columns():
    frame = dotted_frame(logged_rows()).rename(columns={"action": "choice", "reward": "pay"})
    with pytest.raises(maskrl.DataError, match=r'columns=\{"action"'):
        maskrl.read_dataset(frame)
    assert_matches(
        maskrl.read_dataset(frame, columns={"action": "choice", "reward": "pay"}), logged_rows()
    )


def test_columns_go_to_the_keys_that_they_are_named_after():
    table = {
        "obs_speed": [1.5],
        "obs_angle": [2.5],
        "src": [0],
        "dst": [2],
        "done": [1],
        "note": [1],
    }
    space = spaces.Dict(dst=spaces.Discrete(3), src=spaces.Discrete(3))
    data = maskrl.read_dataset(table, action_space=space, columns={"action": ["src", "dst"]})
    assert data[0].actions == {"src": [0], "dst": [2]} and data.unused_columns == ["note"]
    assert data[0].observations == {"speed": [1.5], "angle": [2.5]}
    with pytest.warns(UserWarning, match=r"obs_speed.*not used"):
        maskrl.read_dataset(table | {"obs_0": [1.5], "action": [1]})


def test_gyms_time_limit_is_a_truncation():
    table = {"obs": [0.5] * 4, "action": [0, 1] * 2, "done": [0, 1] * 2}
    data = maskrl.read_dataset(table | {"info": [{}, {"TimeLimit.truncated": True}, {}, {}]})
    assert [x.truncated for x in data] == [True, False]
