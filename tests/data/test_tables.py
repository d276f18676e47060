"""Seeded episodes, written as people write them, must read back the same."""

import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces

import maskrl
from maskrl.data import spill_array
from maskrl.data.remote import shown
from tests.toys import Pick

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def steps(seed=0, episodes=4, interleave=False):
    """Rows of a masked log. The last episode is unfinished."""
    rng, rows = np.random.default_rng(seed), []
    width, n = rng.integers(2, 13), int(rng.integers(3, 13))
    for episode in range(episodes):
        length = int(rng.integers(2, 7))
        masks = (rng.random((length + 1, n)) < 0.6) | np.eye(n, dtype=bool)[rng.integers(n)]
        seen = [
            {
                "x": (rng.integers(-99, 99, width) / 8 + 1 / 16).tolist(),
                "action_mask": (1 * m).tolist(),
            }
            for m in masks
        ]
        for t in range(length):
            is_end = t == length - 1 and episode < episodes - 1
            rows.append(
                {
                    "episode": 10**17 + episode,
                    "t": t,
                    "obs": seen[t],
                    "action": int(rng.choice(np.flatnonzero(masks[t]))),
                    "reward": int(rng.integers(-9, 9)) / 4,
                    "terminated": is_end and episode % 2 == 0,
                    "truncated": is_end and episode % 2 == 1,
                    "next_obs": seen[t + 1],
                }
            )
    return sorted(rows, key=lambda row: row["t"]) if interleave else rows


def dotted(rows):
    flat = [{k: v for k, v in row.items() if not isinstance(v, dict)} for row in rows]
    for row, own in zip(rows, flat, strict=True):
        for name in ("obs", "next_obs"):
            own |= {f"{name}.{k}.{i}": x for k, v in row[name].items() for i, x in enumerate(v)}
    return pd.DataFrame(flat)


def arrays(rows):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name in ("obs", "next_obs"):
        nested = columns.pop(name)
        columns |= {f"{name}/{key}": [x[key] for x in nested] for key in nested[0]}
    return {name: np.array(column) for name, column in columns.items()}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


WRITERS = {
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "b.parquet": lambda rows, path: dotted(rows).to_parquet(path, row_group_size=3),
    "a.feather": lambda rows, path: pd.DataFrame(rows).to_feather(path),
    "a.csv": lambda rows, path: dotted(rows).to_csv(path),
    "cells.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "a.tsv.gz": lambda rows, path: dotted(rows).to_csv(path, sep="\t", index=False),
    "a.jsonl": lambda rows, path: path.write_text(lines(rows)),
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress(lines(rows).encode())),
    "rows.json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "columns.json": lambda rows, path: path.write_text(
        json.dumps({name: [row[name] for row in rows] for name in rows[0]})
    ),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "a.npz": lambda rows, path: np.savez_compressed(path, **arrays(rows)),
}


def check(data, rows):
    ids = list(dict.fromkeys(row["episode"] for row in rows))
    assert len(data) == len(ids) and data.steps == len(rows)
    for episode, name in zip(data, ids, strict=True):
        own = [row for row in rows if row["episode"] == name]
        assert list(episode.observations) == ["x"]
        assert episode.observations["x"].tolist() == [row["obs"]["x"] for row in own]
        assert episode.masks.tolist() == [row["obs"]["action_mask"] for row in own]
        assert episode.actions.tolist() == [row["action"] for row in own]
        assert episode.rewards.tolist() == [row["reward"] for row in own]
        assert (episode.terminated, episode.truncated) == (
            own[-1]["terminated"],
            own[-1]["truncated"],
        )
        assert episode.final_observation["x"].tolist() == own[-1]["next_obs"]["x"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_reads_back(name, seed, tmp_path):
    rows, path = steps(seed, interleave=seed % 2), tmp_path / "dös [1]" / name
    path.parent.mkdir()
    WRITERS[name](rows, path)
    check(maskrl.read_dataset(path if seed < 2 else path.parent), rows)


@pytest.mark.parametrize("make", [pd.DataFrame, dotted, pa.Table.from_pylist, arrays, list])
def test_a_table_in_memory_reads_back(make):
    check(maskrl.read_dataset(make(steps())), steps())


def test_episodes_run_across_files_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setattr(spill_array, "MOST_IN_MEMORY", 100)
    rows = steps(episodes=9)
    for index in range(0, len(rows), 2):
        without_ids = pd.DataFrame(rows[index : index + 2]).drop(columns=["episode", "t"])
        without_ids.to_parquet(tmp_path / f"part-{index}.parquet")
    (tmp_path / "params.json").write_text('{"lr": 1}')
    for source in (tmp_path, tmp_path / "part-*.parquet"):
        check(maskrl.read_dataset(source), rows)


def test_a_uri_is_read_through_arrows_file_system_and_named_in_errors(tmp_path):
    rows, uri = steps(), tmp_path.as_uri()
    WRITERS["a.jsonl"](rows, tmp_path / "a.jsonl")
    for source in (uri, f"{uri}/a.jsonl", f"{uri}/*.jsonl"):
        check(maskrl.read_dataset(source), rows)
    rows[5]["action"] = None
    WRITERS["a.jsonl"](rows, tmp_path / "a.jsonl")
    with pytest.raises(maskrl.DataError, match=f"^{uri}/a.jsonl, row 5"):
        maskrl.read_dataset(uri)
    with pytest.raises(maskrl.DataError, match="holds no files"):
        maskrl.read_dataset(f"{uri}/none")


def test_other_names_are_given_with_columns():
    frame = dotted(steps()).rename(columns={"action": "choice", "reward": "pay"})
    with pytest.raises(maskrl.DataError, match=r'columns=\{"action"'):
        maskrl.read_dataset(frame)
    check(maskrl.read_dataset(frame, columns={"action": "choice", "reward": "pay"}), steps())


def test_an_environment_unflattens_observations():
    env = Pick(n=3)
    seen = [env.reset(seed=seed)[0] for seed in range(8)]
    table = {
        "obs": np.array([spaces.flatten(env.observation_space, obs) for obs in seen]),
        "actions": np.array([obs["x"].argmax() for obs in seen]),
        "dones": np.ones(8, bool),
    }
    with pytest.warns(UserWarning, match="mask may be among"):
        assert maskrl.read_dataset(table).inferred
    data = maskrl.read_dataset(table, env=env)
    assert not data.inferred and data.observation_space == env.observation_space
    assert [x.masks[0].tolist() for x in data] == [obs["action_mask"].tolist() for obs in seen]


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
    rows = steps()
    FAULTS[fault](rows[5])
    WRITERS[name](rows, tmp_path / name)
    with pytest.raises(maskrl.DataError, match=rf"{name}, (line 1, )?row 5\b.*{fault}"):
        maskrl.read_dataset(tmp_path / name)
    with pytest.warns(UserWarning, match="Skipped 1 bad rows"):
        data = maskrl.read_dataset(tmp_path / name, skip_bad=True)
    assert (data.steps, data.skipped) == (len(rows) - 1, 1)


@pytest.mark.parametrize("name", WRITERS)
def test_a_cut_file_is_refused(name, tmp_path):
    WRITERS[name](steps(), path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-70])
    with pytest.raises(maskrl.DataError, match=name):
        maskrl.read_dataset(path)


def test_numbers_as_text_are_read_unless_they_are_ambiguous():
    table = {"obs": [["1.5", "2"], ["3", "4"]], "action": [0, 1], "done": [0, 1]}
    assert maskrl.read_dataset(table)[0].observations.tolist() == [[1.5, 2], [3, 4]]
    with pytest.raises(maskrl.DataError, match=r"row 1, column reward: the value is '\(2.5\)'"):
        maskrl.read_dataset(table | {"reward": ["1", "(2.5)"]})


def test_nothing_to_read_is_an_error(tmp_path):
    for source, fault in [("", "is empty"), ("x", "does not exist"), ("*.csv", "matches nothing")]:
        with pytest.raises(maskrl.DataError, match=fault):
            maskrl.read_dataset(tmp_path / source)


def test_a_next_observation_that_differs_is_a_warning():
    rows = steps()
    rows[0]["next_obs"] = rows[0]["obs"]
    with pytest.warns(UserWarning, match=r"next observation differs.*row 0"):
        assert maskrl.read_dataset(rows).steps == len(rows)


def test_forced_moves_alone_are_nothing_to_learn():
    table = {"obs": np.eye(3), "action": np.arange(3), "action_mask": np.eye(3), "done": np.ones(3)}
    with pytest.warns(UserWarning, match="nothing to learn"):
        maskrl.read_dataset(table)


def lengths(source, **keywords):
    return [len(episode) for episode in maskrl.read_dataset(source, **keywords)]


def test_ids_may_be_in_an_index_in_folders_names_or_said_once(tmp_path):
    frame = dotted(rows := steps(interleave=True))
    check(maskrl.read_dataset(frame.set_index(["episode", "t"])), rows)
    frame.to_parquet(tmp_path / "parts", partition_cols=["episode"])
    check(maskrl.read_dataset(tmp_path / "parts"), rows)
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
    (tmp_path / "a.jsonl").write_text(lines(records))
    assert [(len(x), x.terminated) for x in maskrl.read_dataset(tmp_path / "a.jsonl")] == [
        (1, False),
        (3, True),
    ]


@pytest.mark.parametrize("action", [[0.5, 0.3], {"rotate": 1, "thrust": [0.2]}])
def test_lines_of_steps_are_not_taken_for_columns(action, tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([{"obs": {"pos": [0.1, 0.2]}, "action": action}] * 3))
    with pytest.warns(UserWarning, match="Nothing marks"):
        (episode,) = maskrl.read_dataset(tmp_path)
    assert episode.observations["pos"].shape == (3, 2)


def test_episodes_are_not_joined_in_silence(tmp_path):
    rows = [{"obs": 0.5, "action": t % 2, "done": t == 2} for t in range(5)]
    for day in (2, 10):
        (tmp_path / f"day{day}_log.jsonl").write_text(lines(rows))
    with pytest.warns(UserWarning, match=r"go on in another file, the first at .*day10"):
        assert lengths(tmp_path) == [3, 5, 2]
    (tmp_path / "cut.jsonl").write_text(lines(rows[:2]) + '{"obs": 0.5, "ac\n' + lines(rows))
    with pytest.warns(UserWarning, match="Skipped"):
        assert lengths(tmp_path / "cut.jsonl", skip_bad=True) == [2, 3, 2]


def test_columns_go_to_the_keys_that_they_are_named_after():
    table = {
        "obs_speed": [1.5],
        "obs_angle": [2.5],
        "src": [0],
        "dst": [2],
        "done": [1],
        "note": [1],
    }
    space = spaces.Dict(dst=spaces.Discrete(3), src=spaces.Discrete(3))
    data = maskrl.read_dataset(table, action_space=space, columns={"action": ["src", "dst"]})
    assert data[0].actions == {"src": [0], "dst": [2]} and data.unused_columns == ["note"]
    assert data[0].observations == {"speed": [1.5], "angle": [2.5]}
    with pytest.warns(UserWarning, match=r"obs_speed.*not used"):
        maskrl.read_dataset(table | {"obs_0": [1.5], "action": [1]})


def test_gyms_time_limit_is_a_truncation():
    table = {"obs": [0.5] * 4, "action": [0, 1] * 2, "done": [0, 1] * 2}
    data = maskrl.read_dataset(table | {"info": [{}, {"TimeLimit.truncated": True}, {}, {}]})
    assert [x.truncated for x in data] == [True, False]


def test_what_would_be_misread_is_refused(tmp_path):
    table = {"obs": np.ones((9, 2)), "action": np.arange(9) % 3, "done": np.ones(9)}
    masked, stray = table | {"action_mask": np.ones((9, 3))}, np.append(np.arange(8) % 3, -1)
    (tmp_path / "a.csv").write_text('obs,action,done,note\n1,0,0,"5 inch\n2,1,0,a\n3,0,1,b\n')
    for source, message in [
        (tmp_path, "line 2, column note: a quote"),
        ([table, masked], "it has masks, and the dict has none"),
        (masked | {"action": stray}, "row 8, column action: -1 is not in"),
        (table | {"next_obs": np.ones((9, 3))}, "next_obs has the keys and shapes"),
        (table | {"action": ["left"] * 9}, "holds no numbers"),
    ]:
        with pytest.raises(maskrl.DataError, match=message):
            maskrl.read_dataset(source)
    with pytest.raises(maskrl.MaskError, match='"mask": "valid"'):
        maskrl.read_dataset(table | {f"valid_{i}": np.ones(9) for i in range(3)})


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://key:ab/cd+ef@bucket/logs?region=x", "s3://bucket/logs"),
        ("s3://key:secret@bucket/a@b", "s3://bucket/a@b"),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b"),
    ],
)
def test_a_uri_is_shown_without_its_secret(uri, expected):
    assert shown(uri) == expected
