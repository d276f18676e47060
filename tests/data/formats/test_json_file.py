"""Telling JSON's steps from its tables."""

import pytest

import maskrl
from tests.data.logs import json_lines

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("action", [[0.5, 0.3], {"rotate": 1, "thrust": [0.2]}])
def test_lines_of_steps_are_not_taken_for_columns(action, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        json_lines([{"obs": {"pos": [0.1, 0.2]}, "action": action}] * 3)
    )
    with pytest.warns(UserWarning, match="Nothing marks"):
        (episode,) = maskrl.read_dataset(tmp_path)
    assert episode.observations["pos"].shape == (3, 2)
