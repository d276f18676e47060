"""Finding the files of a log, and the ids that are not in its columns."""

import json

import pandas as pd
import pytest

import maskrl
from maskrl.data import spill_array
from tests.data.logs import WRITERS, assert_matches, dotted_frame, json_lines, logged_rows

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_episodes_run_across_files_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setattr(spill_array, "MOST_IN_MEMORY", 100)
    rows = logged_rows(episodes=9)
    for index in range(0, len(rows), 2):
        without_ids = pd.DataFrame(rows[index : index + 2]).drop(columns=["episode", "t"])
        without_ids.to_parquet(tmp_path / f"part-{index}.parquet")
    (tmp_path / "params.json").write_text('{"lr": 1}')
    for source in (tmp_path, tmp_path / "part-*.parquet"):
        assert_matches(maskrl.read_dataset(source), rows)


@pytest.mark.parametrize("name", WRITERS)
def test_an_incomplete_file_is_refused(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](logged_rows(), path)
    path.write_bytes(path.read_bytes()[:-70])
    with pytest.raises(maskrl.DataError, match=name):
        maskrl.read_dataset(path)


def test_nothing_to_read_is_an_error(tmp_path):
    for source, fault in [("", "is empty"), ("x", "does not exist"), ("*.csv", "matches nothing")]:
        with pytest.raises(maskrl.DataError, match=fault):
            maskrl.read_dataset(tmp_path / source)


def test_ids_may_be_in_an_index_in_folders_names_or_said_once(tmp_path):
    rows = logged_rows(interleave=True)
    frame = dotted_frame(rows)
    assert_matches(maskrl.read_dataset(frame.set_index(["episode", "t"])), rows)
    frame.to_parquet(tmp_path / "parts", partition_cols=["episode"])
    assert_matches(maskrl.read_dataset(tmp_path / "parts"), rows)
    records = [
        {
            "episode_id": n,
            "obs": [[0.5, 1]] * (n + 1),
            "actions": [1] * n,
            "rewards": [1] * n,
            "terminated": n > 1,
        }
        for n in (1, 3)
    ]
    (tmp_path / "a.jsonl").write_text(json_lines(records))
    assert [(len(x), x.terminated) for x in maskrl.read_dataset(tmp_path / "a.jsonl")] == [
        (1, False),
        (3, True),
    ]


@pytest.mark.parametrize("action", [["throttle", "steer"], "drehmoment_ü"], ids=["list", "umlaut"])
def test_small_json_logs_with_named_actions_are_not_taken_for_settings(action, tmp_path):
    for index in range(2):
        step = {"obs": [0.5, index], "throttle": 0.25, "steer": 0.5, "drehmoment_ü": 0.75}
        steps = [step | {"done": False}, step | {"done": True}]
        (tmp_path / f"{index}.json").write_text(json.dumps(steps))
    (tmp_path / "params.json").write_text('{"lr": 1}')
    data = maskrl.read_dataset(tmp_path, columns={"action": action})
    assert (len(data), data.steps) == (2, 4)


def test_small_json_tables_with_a_named_chosen_flag_are_not_taken_for_settings(tmp_path):
    for index in range(2):
        options = [
            {"decision": index, "price": price, "won": price == 2.5 + index, "done": True}
            for price in (2.5, 3.5)
        ]
        (tmp_path / f"{index}.json").write_text(json.dumps(options))
    data = maskrl.read_dataset(tmp_path, columns={"chosen": "won"})
    assert [episode.actions.tolist() for episode in data] == [[0], [1]]


def test_a_list_of_steps_is_recognised_by_the_names_in_columns():
    steps = [{"obs": [0.5, t], "move": t, "gain": 1.5, "done": t == 2} for t in range(3)]
    (episode,) = maskrl.read_dataset(steps, columns={"action": "move", "reward": "gain"})
    assert episode.actions.tolist() == [0, 1, 2]
    assert episode.rewards.tolist() == [1.5] * 3
