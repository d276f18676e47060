"""From cells to numbers."""

import pytest

import maskrl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_numbers_as_text_are_read_unless_they_are_ambiguous():
    table = {"obs": [["1.5", "2"], ["3", "4"]], "action": [0, 1], "done": [0, 1]}
    assert maskrl.read_dataset(table)[0].observations.tolist() == [[1.5, 2], [3, 4]]
    with pytest.raises(maskrl.DataError, match=r"row 1, column reward: the value is '\(2.5\)'"):
        maskrl.read_dataset(table | {"reward": ["1", "(2.5)"]})
