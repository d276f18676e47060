"""`skip_bad` loses only the bad rows, and counts them."""

import json

import pytest

import maskrl
from tests.data.logs import json_lines


def skipping(source):
    with pytest.warns(UserWarning, match="Skipped"):
        data = maskrl.read_dataset(source, skip_bad=True)
    return data.steps, data.skipped


def batch(episode, steps, width=2):
    columns = {"obs": [[0.5] * width], "actions": [1], "rewards": [episode], "eps_id": [episode]}
    return {"type": "SampleBatch"} | {name: cells * steps for name, cells in columns.items()}


@pytest.mark.parametrize("steps", [1, 20])
@pytest.mark.parametrize("odd", [0, 2])
def test_a_batch_of_another_shape(steps, odd, tmp_path):
    batches = [batch(episode, steps, width=3 if episode == odd else 2) for episode in range(5)]
    (tmp_path / "a.json").write_text(json_lines(batches))
    assert skipping(tmp_path) == (4 * steps, steps)


def test_a_batch_whose_columns_differ_in_length(tmp_path):
    batches = [batch(episode, 20) for episode in range(3)]
    batches[1]["rewards"].pop()
    (tmp_path / "a.json").write_text(json_lines(batches))
    assert skipping(tmp_path) == (40, 20)


def test_a_stray_key():
    rows = [{"obs": {"x": step / 2}, "action": 1, "done": 1} for step in range(9)]
    rows[4]["obs"]["debug"] = 1
    assert skipping(rows) == (8, 1)


def test_a_line_skipped_at_a_uri_ends_its_episode(tmp_path):
    lines = [json.dumps({"obs": t / 2, "action": 1, "done": t == 4}) for t in range(5)]
    lines[2] = "{"
    (tmp_path / "run[1]").mkdir()
    (tmp_path / "run[1]/a.jsonl").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match=r"file://.*a.jsonl, line 3"):
        data = maskrl.read_dataset((tmp_path / "run[1]").as_uri(), skip_bad=True)
    assert list(map(len, data)) == [2, 2]
