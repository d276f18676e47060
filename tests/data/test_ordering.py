"""From rows to episodes."""

import pytest

import maskrl
from tests.data.logs import json_lines, logged_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def episode_lengths(source, **keywords):
    return [len(episode) for episode in maskrl.read_dataset(source, **keywords)]


def test_a_next_observation_that_differs_is_a_warning():
    rows = logged_rows()
    rows[0]["next_obs"] = rows[0]["obs"]
    with pytest.warns(UserWarning, match=r"next observation differs.*row 0"):
        assert maskrl.read_dataset(rows).steps == len(rows)


def test_episodes_are_not_joined_in_silence(tmp_path):
    rows = [{"obs": 0.5, "action": t % 2, "done": t == 2} for t in range(5)]
    for day in (2, 10):
        (tmp_path / f"day{day}_log.jsonl").write_text(json_lines(rows))
    with pytest.warns(UserWarning, match=r"go on in another file, the first at .*day10"):
        assert episode_lengths(tmp_path) == [3, 5, 2]
    (tmp_path / "damaged.jsonl").write_text(
        json_lines(rows[:2]) + '{"obs": 0.5, "ac\n' + json_lines(rows)
    )
    with pytest.warns(UserWarning, match="Skipped"):
        assert episode_lengths(tmp_path / "damaged.jsonl", skip_bad=True) == [2, 3, 2]
