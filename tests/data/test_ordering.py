"""From rows to episodes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import maskrl
from tests.data.logs import assert_is_plain_frame, json_lines, logged_rows, plain_frame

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


def timed_frame():
    """`plain_frame` with dates, of which the 15th and 16th are the same."""
    minutes = np.arange(40) - (np.arange(40) == 15)
    return plain_frame().assign(
        timestamp=pd.Timestamp("2024-03-01") + pd.to_timedelta(minutes, "m")
    )


def in_order(data):
    return sorted(x.observations.tolist() for x in data)


IN_ORDER = plain_frame()["obs"].to_numpy().reshape(4, 10).tolist()
CLOCKS = {
    "dates": lambda x: x,
    "text": lambda x: x.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "German": lambda x: x.dt.strftime("%d.%m.%Y %H:%M"),
    "Japanese": lambda x: x.dt.strftime("%Y/%m/%d %H:%M:%S"),
    "unix": lambda x: (x - pd.Timestamp(0)) // pd.Timedelta("1s"),
    "simulated": lambda x: x.dt.minute * 0.7,
}


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("columns", [None, {"t": "timestamp"}])
@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("direction", [1, -1])
def test_rows_by_time_with_a_tie_either_way_round(clock, columns, has_ids, direction):
    frame = timed_frame()[::direction].drop(columns=[] if has_ids else ["episode"])
    table = pa.table(frame.assign(timestamp=CLOCKS[clock](frame["timestamp"])))
    assert in_order(maskrl.read_dataset(table, columns=columns)) == IN_ORDER


def test_shuffled_rows_are_sorted_and_a_tie_among_them_is_named():
    frame = timed_frame().sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="1 share their time"):
        found = in_order(maskrl.read_dataset(frame))
    assert [sorted(x) for x in found] == IN_ORDER and found[2:] == IN_ORDER[2:]


def test_steps_newest_first_without_ids():
    frame = plain_frame().assign(t=np.arange(40) % 10).drop(columns="episode")
    assert in_order(maskrl.read_dataset(frame[::-1])) == IN_ORDER


def test_a_column_named_like_a_time_does_not_upset_a_sound_log():
    rng = np.random.default_rng(0)
    other_dates = timed_frame()["timestamp"].sample(frac=1, random_state=0).to_numpy()
    for column in ({"time": rng.random(40)}, {"timestamp": other_dates}, {"ts": "soon"}):
        assert_is_plain_frame(maskrl.read_dataset(plain_frame().assign(**column)))


def test_rows_after_an_ending_are_named():
    with pytest.warns(UserWarning, match="4 places an episode has ended and its id goes on"):
        maskrl.read_dataset(plain_frame()[::-1])


@pytest.mark.parametrize("dropped", [[], ["done"], ["timestamp"], ["done", "timestamp"]])
def test_a_log_pasted_twice_counts_once(dropped):
    frame = timed_frame().drop(columns=dropped)
    with pytest.warns(UserWarning, match="40 duplicate rows were left out"):
        assert in_order(maskrl.read_dataset(pd.concat([frame, frame]))) == IN_ORDER


@pytest.mark.parametrize("has_clock", [True, False])
def test_exports_that_overlap_count_once(has_clock):
    frame = timed_frame() if has_clock else plain_frame().assign(t=np.arange(40) % 10)
    with pytest.warns(UserWarning, match="15 duplicate rows"):
        assert in_order(maskrl.read_dataset([frame[:25], frame[10:]])) == IN_ORDER


def test_repeats_without_proof_are_kept():
    frame = plain_frame().drop(columns="episode")
    with pytest.warns(UserWarning, match="second half, from .* row 40, repeats its first"):
        assert len(maskrl.read_dataset(pd.concat([frame, frame]))) == 8
    assert len(maskrl.read_dataset(pd.concat([frame[:10]] * 6))) == 6
    other_day = plain_frame().assign(reward=np.where(np.arange(40) < 10, 1.5, 2))
    with pytest.warns(UserWarning, match="its id goes on"):
        assert len(maskrl.read_dataset([plain_frame(), other_day])) == 8


def test_an_episode_goes_on_in_a_file_of_another_format(tmp_path):
    frame = plain_frame().assign(t=np.arange(40) % 10)
    frame[:15].to_csv(tmp_path / "a.csv")
    frame[15:].to_parquet(tmp_path / "b.parquet")
    assert_is_plain_frame(maskrl.read_dataset(tmp_path))


def test_ids_that_a_spreadsheet_has_rounded_are_named():
    frame = plain_frame().assign(episode=[f"1.2345{i // 10}E+17" for i in range(40)])
    with pytest.warns(UserWarning, match="lost their last digits"):
        maskrl.read_dataset(frame)


def test_exports_that_overlap_without_ids_are_named():
    frame = timed_frame().drop(columns="episode")
    with pytest.warns(UserWarning, match="15 rows repeat earlier ones with the same time"):
        assert maskrl.read_dataset(pd.concat([frame[:25], frame[10:]])).steps == 55


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    "rows", [np.arange(40).repeat(2), np.r_[:40, 17:23], np.r_[:25, 13:40], np.r_[:40, 5]]
)
def test_a_step_that_is_logged_again_counts_once_wherever_it_stands(rows, is_shuffled):
    frame = plain_frame().assign(t=np.arange(40) % 10).iloc[rows]
    if is_shuffled:
        frame = frame.sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match=f"{len(rows) - 40} duplicate rows"):
        assert in_order(maskrl.read_dataset(frame)) == IN_ORDER


def test_a_nan_does_not_hide_that_a_log_was_pasted_twice():
    frame = plain_frame()
    frame.loc[13, "obs"] = np.nan
    with pytest.warns(UserWarning, match="40 duplicate rows|Skipped"):
        assert maskrl.read_dataset(pd.concat([frame, frame]), skip_bad=True).steps == 39


@pytest.mark.parametrize("row", [10, 14, 19])
def test_a_missing_step_number_does_not_keep_its_episode_shuffled(row):
    frame = plain_frame().assign(t=np.where(np.arange(40) == row, None, np.arange(40) % 10))
    with pytest.warns(UserWarning, match="Skipped 1 |Steps are missing at 1 "):
        data = maskrl.read_dataset(frame.sample(frac=1, random_state=0), skip_bad=True)
    assert in_order(data) == [[x for x in xs if x != frame["obs"][row]] for xs in IN_ORDER]
