"""Seeded episodes, written as people write them, must read back the same, or be refused."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import maskrl
from maskrl import safe_pickle
from tests.data.logs import (
    WRITERS,
    as_arrays,
    assert_matches,
    dotted_frame,
    logged_rows,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_reads_back(name, seed, tmp_path):
    rows = logged_rows(seed, interleave=seed % 2)
    path = tmp_path / "dös [1]" / name
    path.parent.mkdir()
    WRITERS[name](rows, path)
    assert_matches(maskrl.read_dataset(path if seed < 2 else path.parent), rows)


@pytest.mark.parametrize(
    "make", [pd.DataFrame, dotted_frame, pa.Table.from_pylist, as_arrays, list]
)
def test_a_table_in_memory_reads_back(make):
    assert_matches(maskrl.read_dataset(make(logged_rows())), logged_rows())


def break_mask(row):
    row["obs"] = row["obs"] | {"action_mask": list(row["obs"]["action_mask"])}
    row["obs"]["action_mask"][row["action"]] = 0


FAULTS = {
    r"column reward: .*(NaN|missing)": lambda row: row.update(reward=float("nan")),
    r"column action: .*missing": lambda row: row.update(action=None),
    r"column obs\.x: .*shape": lambda row: row.update(obs=row["obs"] | {"x": [1.0]}),
    r"column action: .*illegal under its own mask": break_mask,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["a.jsonl", "columns.json", "a.parquet", "cells.csv"])
def test_a_bad_row_is_named_or_on_request_skipped_and_counted(name, fault, tmp_path):
    rows = logged_rows()
    FAULTS[fault](rows[5])
    WRITERS[name](rows, tmp_path / name)
    with pytest.raises(maskrl.DataError, match=rf"{name}, (line 1, )?row 5\b.*{fault}"):
        maskrl.read_dataset(tmp_path / name)
    with pytest.warns(UserWarning, match="Skipped 1 bad rows"):
        data = maskrl.read_dataset(tmp_path / name, skip_bad=True)
    assert (data.steps, data.skipped) == (len(rows) - 1, 1)


def test_what_would_be_misread_is_refused(tmp_path):
    table = {"obs": np.ones((9, 2)), "action": np.arange(9) % 3, "done": np.ones(9)}
    masked = table | {"action_mask": np.ones((9, 3))}
    stray = np.append(np.arange(8) % 3, -1)
    (tmp_path / "a.csv").write_text('obs,action,done,note\n1,0,0,"5 inch\n2,1,0,a\n3,0,1,b\n')
    for source, message in [
        (tmp_path, "line 2, column note: a quote"),
        ([table, masked], "it has masks, and the dict has none"),
        (masked | {"action": stray}, "row 8, column action: -1 is not in"),
        (table | {"next_obs": np.ones((9, 3))}, "next_obs has the keys and shapes"),
        (table | {"action": ["2024-03-01"] * 9}, "holds no numbers"),
    ]:
        with pytest.raises(maskrl.DataError, match=message):
            maskrl.read_dataset(source)
    with pytest.raises(maskrl.MaskError, match='"mask": "valid"'):
        maskrl.read_dataset(table | {f"valid_{i}": np.ones(9) for i in range(3)})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", "obs,action\n1,0\n1,0,0\n"),  # A line that the reader refuses.
        ("log.csv", "obs,obs,action\n"),  # A file that the reader refuses.
        ("log.csv", "obs,action\n1,0\n,0\n"),  # A row that the parser refuses.
        ("log.csv", "obs,reward\n1,0\n"),  # Columns that the parser refuses.
        ("log.json", '{"type": "SampleBatch", "obs": "BCJNxx", "actions": [0]}'),
        ("log.json", "[" + " " * 200 + "]"),  # A line that is too long.
        ("log.npz", None),  # A column that is too large.
        ("log.parquet", "PAR1"),
    ],
)
def test_an_error_begins_with_its_file_and_names_it_once(name, content, tmp_path, monkeypatch):
    monkeypatch.setattr(safe_pickle, "MOST_BYTES", 100)
    path = tmp_path / name
    if content is None:
        np.savez(path, obs=np.array([{"x": 1}] * 99))
    else:
        path.write_text(content)
    with pytest.raises(maskrl.DataError) as caught:
        maskrl.read_dataset(path)
    assert str(caught.value).startswith(str(path))
    assert str(caught.value).count(str(path)) == 1


def test_a_file_is_named_even_if_its_name_is_a_word_of_the_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "action").write_text("obs,reward\n1,0\n")
    with pytest.raises(maskrl.DataError, match=r"^action: There is no column for the action"):
        maskrl.read_dataset("action")
