"""Finding the files of a log, and the ids that are not in its columns."""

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
