"""Logs that could be read in two ways are read in the right one, or get a word."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import maskrl
from maskrl.data.cells import parse_cell

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Nothing marks")


def csv_of(tmp_path, *lines):
    (tmp_path / "log.csv").write_text("\n".join(lines), encoding="utf-8")
    return tmp_path / "log.csv"


def test_the_whole_file_tells_what_a_point_and_a_comma_mean(tmp_path):
    header = "obs_0;obs_1;action;done"
    data = maskrl.read_dataset(csv_of(tmp_path, header, "1.250;0,5;0;0", "980;1,250;1;1"))
    assert data[0].observations.tolist() == [[1250, 0.5], [980, 1.25]]
    with pytest.raises(maskrl.DataError, match="1,250"):
        maskrl.read_dataset(csv_of(tmp_path, header, "1,250;0.5;0;0", "980;0.25;1;1"))


def test_a_second_header_in_another_order_is_no_bad_row_to_skip(tmp_path):
    path = csv_of(tmp_path, "obs,action,done", "1,0,1", "action,obs,done", "0,1,1")
    with pytest.raises(maskrl.DataError, match=r"line 3 is the header .* another order"):
        maskrl.read_dataset(path, skip_bad=True)


def test_a_difference_is_no_list_of_two():
    assert parse_cell("[1 -2]") == [1, -2]
    assert parse_cell("[1 - 2]") == ["1 - 2"]


def test_na_among_labels_is_one(tmp_path):
    path = csv_of(tmp_path, "obs,action,is_done", "EU,0,0", "NA,1,0", "NA,0,0", "NA,1,1")
    data = maskrl.read_dataset(path)
    assert data.observation_space.labels == ("EU", "NA") and data[0].terminated


def test_dates_that_cannot_order_the_rows_are_named():
    log = {"obs": [0.5, 1.5], "action": [0, 1], "done": [0, 1], "time": ["03/01/2024 10:02"] * 2}
    with pytest.warns(UserWarning, match="do not tell the day from the month"):
        maskrl.read_dataset(log)


def test_a_mask_inside_an_unused_column_is_named():
    extras = [{"action_mask": [1, 0]}, {"action_mask": [1, 1]}]
    log = pd.DataFrame({"obs": [0.5, 1.5], "action": [0, 1], "done": [0, 1], "extras": extras})
    with pytest.warns(UserWarning, match='"extras.action_mask"'):
        maskrl.read_dataset(log)
    data = maskrl.read_dataset(log, columns={"mask": "extras.action_mask"})
    assert data[0].masks.tolist() == [[1, 0], [1, 1]]


def test_arrays_with_an_axis_of_episodes_are_named():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="If the first axis counts episodes"):
        maskrl.read_dataset({"obs": rng.random((5, 20, 4)), "action": rng.random((5, 20, 1))})


def test_a_sheet_of_statistics_is_passed_over(tmp_path):
    log = pd.DataFrame({"obs": [0.5, 1.5, 2.5], "action": [0, 1, 1], "done": [0, 0, 1]})
    with pd.ExcelWriter(tmp_path / "log.xlsx") as book:
        log.to_excel(book, sheet_name="log")
        log.describe().to_excel(book, sheet_name="summary")
    assert maskrl.read_dataset(tmp_path / "log.xlsx").steps == 3


def test_formulas_without_a_value_are_not_blanks(tmp_path):
    book = openpyxl.Workbook()
    for row in (["obs", "action", "done"], [0.5, 0, "=A2>1"], [1.5, 1, "=A3>1"]):
        book.active.append(row)
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(maskrl.DataError, match="column done: its formulas have never been"):
        maskrl.read_dataset(tmp_path / "log.xlsx")


def test_options_keep_an_index_that_is_a_feature_and_the_reward_of_a_refusal():
    table = {
        "request": [1, 1, 2, 2],
        "vehicle_index": [0, 1, 0, 1],
        "congestion_index": [0.5, 1.5, 2.5, 3.5],
        "chosen": [1, 0, 0, 0],
        "reward": [3, 0, 0, -5],
        "done": [0, 0, 1, 1],
    }
    with pytest.warns(UserWarning, match="no option is chosen"):
        (episode,) = maskrl.read_dataset(table)
    assert episode.observations["candidates"].tolist() == [[[0.5], [1.5]], [[2.5], [3.5]]]
    assert episode.rewards.tolist() == [3, -5]
