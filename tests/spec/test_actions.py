"""Action spaces as parts, and actions decoded from them."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.spec.actions import ActionSpec
from tests.toys import Fixed, box, trainer


def test_decode_clips_to_the_box_unless_told_not_to():
    actions = ActionSpec(box(2, low=0, high=10))  # A stored x stands for 5 + 5 x.
    discrete = np.zeros((2, 0), np.int64)
    continuous = np.float32([[0.5, 3], [-2, -1]])
    assert np.array(actions.decode(discrete, continuous)).tolist() == [[7.5, 10], [0, 0]]
    unclipped = np.array(actions.decode(discrete, continuous, clip=False))
    assert unclipped.tolist() == [[7.5, 20], [-5, 0]]
    assert unclipped.dtype == np.float32


def test_only_gaussian_parts_are_left_unclipped():
    space = spaces.Dict(
        kind=spaces.Discrete(3, start=1),
        spend=box(2, low=0, high=4),
        speed=box(1, low=2, high=np.inf),  # A stored x stands for 2 + x.
    )
    actions = ActionSpec(space)
    actions.squash(actions.find("spend.1"))
    discrete, continuous = actions.encode({"kind": 3, "spend": [6, 6], "speed": [-1]})
    (action,) = actions.decode(discrete[None], continuous[None], clip=False)
    assert action["kind"] == 3
    assert action["spend"].tolist() == [6, 4]
    assert action["speed"].tolist() == [-1]


def test_a_plain_discrete_action_is_its_index_either_way():
    actions = ActionSpec(spaces.Discrete(4))
    assert actions.decode(np.array([[3], [0]]), np.zeros((2, 0)), clip=False) == [3, 0]


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Dict(a=spaces.Text(3)), r'action\["a"\] is a .*Text'),
        (spaces.Box(-np.inf, np.inf, (1,), np.int64), "Tighten its bounds"),
        (spaces.Tuple([]), "empty"),
    ],
)
def test_an_unsupported_action_space_is_named(space, words):
    with pytest.raises(maskrl.SpaceError, match=words):
        trainer(Fixed(box(1), space))
