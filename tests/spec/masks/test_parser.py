"""Each form of mask, read into a flat mask."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.spec.actions import ActionSpec
from maskrl.spec.masks.parser import MaskParser
from tests.toys import box

SHIP = spaces.Dict(rotate=spaces.Discrete(3), thrust=box(1))
MIXED = spaces.Tuple([spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(3), b=box(1))])
THREE_TWO = spaces.MultiDiscrete([3, 2])
BITS = spaces.MultiBinary(3)


def flat_mask(space, mask, listed=False, binary="pairs"):
    actions = ActionSpec(space)
    row = np.full(actions.width, 7, np.float32)
    MaskParser(actions, binary).write(mask, row, "the mask", listed)
    return "".join(str(int(entry)) for entry in row)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(3), [True, False, True], "101"),
        (THREE_TWO, ([1, 0, 1], [0, 1]), "10101"),
        (THREE_TWO, np.array([1, 0, 1, 0, 1]), "10101"),
        (THREE_TWO, (None, [0, 1]), "11101"),
        (spaces.MultiDiscrete([3, 3]), np.array([[1, 0, 0], [0, 1, 1]]), "100011"),
        (spaces.MultiDiscrete([2, 2]), ([1, 0], [1, 1]), "1011"),
        (spaces.MultiDiscrete([[1, 2], [2, 1]]), (([1], [0, 1]), ([1, 0], [1])), "101101"),
        (spaces.Box(1, 3, (2,), np.int64), np.array([[1, 0, 0], [0, 1, 1]]), "100011"),
        (BITS, [1, 0, 0, 1, 1, 1], "100111"),
        (BITS, np.array([[1, 0], [0, 1], [1, 1]]), "100111"),
        (SHIP, {"rotate": [0, 1, 1]}, "011"),
        (SHIP, {"rotate": [0, 1, 1], "thrust": None}, "011"),
        (SHIP, np.array([0, 1, 1]), "011"),
        (MIXED, (None, {"a": [0, 0, 1]}), "11001"),
        (MIXED, [1, 0, 0, 1, 0], "10010"),
    ],
)
def test_each_form_gives_the_same_flat_mask(space, mask, expected):
    assert flat_mask(space, mask) == expected


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(6), [1, 4], "010010"),
        (spaces.Discrete(6), {4, 1}, "010010"),
        (spaces.Discrete(6), range(2), "110000"),
        (spaces.Discrete(6), [], "000000"),
        (spaces.Discrete(4), np.array([3, 0, -1, -1]), "1001"),
        (spaces.Discrete(3, start=-1), [-1, 1], "101"),
        (spaces.Discrete(3, start=5), [6], "010"),
        (SHIP, {"rotate": [2]}, "001"),
    ],
)
def test_a_list_names_actions_not_positions(space, mask, expected):
    assert flat_mask(space, mask, listed=True) == expected


def test_one_entry_a_bit_needs_the_user_to_say_which():
    with pytest.raises(maskrl.MaskError, match=r'binary_mask="gymnasium".*binary_mask="may_be_on"'):
        flat_mask(BITS, np.array([0, 1, 1]))
    assert flat_mask(BITS, np.array([0, 1, 2]), binary="gymnasium") == "100111"
    assert flat_mask(BITS, np.array([0, 1, 1]), binary="may_be_on") == "101111"
    with pytest.raises(maskrl.MaskError, match="holds 2 at index 2"):
        flat_mask(BITS, np.array([0, 1, 2]), binary="may_be_on")


@pytest.mark.parametrize(
    ("space", "mask", "listed", "words"),
    [
        (THREE_TWO, np.ones(6), False, r"shape \(5,\), or a tuple of 2 masks of lengths \[3, 2\]"),
        (THREE_TWO, np.ones((3, 3)), False, r"joint mask of shape \(3, 2\)"),
        (THREE_TWO, ([1, 1], [1, 1]), False, r"action\[0\] has 3 options"),
        (spaces.MultiDiscrete([2, 2]), np.eye(2), False, "table of legal pairs"),
        (spaces.Discrete(6), [1, 4], False, '"list:'),
        (spaces.Discrete(3), 1, False, r"shape \(3,\)"),
        (spaces.Discrete(3), np.ones(1), False, r"shape \(3,\)"),
        (spaces.Discrete(3), ["1", "0", "1"], False, r"shape \(3,\)"),
        (spaces.Discrete(3), None, False, "is None"),
        (spaces.Discrete(6), [1, 6], True, "lists 6.*from 0 to 5"),
        (spaces.Discrete(6), [1.5], True, "lists 1.5"),
        (spaces.Discrete(4), [0, 1, 1, 0], True, "holds flags"),
        (SHIP, {"rotat": [1, 1, 1]}, False, "keys \\['rotate', 'thrust'\\]"),
        (SHIP, {"thrust": [1]}, False, "continuous"),
        (box(2), [1, 1], False, "no discrete part"),
    ],
)
def test_a_malformed_mask_is_refused_with_what_is_accepted(space, mask, listed, words):
    with pytest.raises(maskrl.MaskError, match=words):
        flat_mask(space, mask, listed)
