"""Seeded episodes, and the ways in which people write them to files."""

import gzip
import json

import numpy as np
import pandas as pd


def logged_rows(seed=0, episodes=4, interleave=False):
    """Rows of a masked log. The last episode is unfinished."""
    rng = np.random.default_rng(seed)
    width = rng.integers(2, 13)
    n = int(rng.integers(3, 13))
    rows = []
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


def dotted_frame(rows):
    flat = [{k: v for k, v in row.items() if not isinstance(v, dict)} for row in rows]
    for row, flat_row in zip(rows, flat, strict=True):
        for name in ("obs", "next_obs"):
            flat_row |= {
                f"{name}.{k}.{i}": x for k, v in row[name].items() for i, x in enumerate(v)
            }
    return pd.DataFrame(flat)


def as_arrays(rows):
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    for name in ("obs", "next_obs"):
        nested = columns.pop(name)
        columns |= {f"{name}/{key}": [x[key] for x in nested] for key in nested[0]}
    return {name: np.array(column) for name, column in columns.items()}


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


WRITERS = {
    "a.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "b.parquet": lambda rows, path: dotted_frame(rows).to_parquet(path, row_group_size=3),
    "a.feather": lambda rows, path: pd.DataFrame(rows).to_feather(path),
    "a.csv": lambda rows, path: dotted_frame(rows).to_csv(path),
    "cells.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "a.tsv.gz": lambda rows, path: dotted_frame(rows).to_csv(path, sep="\t", index=False),
    "a.jsonl": lambda rows, path: path.write_text(json_lines(rows)),
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress(json_lines(rows).encode())),
    "rows.json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "columns.json": lambda rows, path: path.write_text(
        json.dumps({name: [row[name] for row in rows] for name in rows[0]})
    ),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "a.npz": lambda rows, path: np.savez_compressed(path, **as_arrays(rows)),
}


def assert_matches(data, rows):
    ids = list(dict.fromkeys(row["episode"] for row in rows))
    assert len(data) == len(ids) and data.steps == len(rows)
    for episode, name in zip(data, ids, strict=True):
        expected = [row for row in rows if row["episode"] == name]
        assert list(episode.observations) == ["x"]
        assert episode.observations["x"].tolist() == [row["obs"]["x"] for row in expected]
        assert episode.masks.tolist() == [row["obs"]["action_mask"] for row in expected]
        assert episode.actions.tolist() == [row["action"] for row in expected]
        assert episode.rewards.tolist() == [row["reward"] for row in expected]
        assert episode.terminated == expected[-1]["terminated"]
        assert episode.truncated == expected[-1]["truncated"]
        assert episode.final_observation["x"].tolist() == expected[-1]["next_obs"]["x"]


def plain_frame(rows=40):
    """Four episodes of ten steps and a return of 15, in columns that any tool can write."""
    steps = np.arange(rows)
    return pd.DataFrame(
        {
            "episode": steps // 10,
            "obs": steps / 8 + 1 / 16,
            "action": steps % 2,
            "reward": 1.5,
            "done": steps % 10 == 9,
            "action_mask": "[1, 1, 0]",
        }
    )


def assert_is_plain_frame(data):
    assert data.returns.tolist() == [15] * 4
    assert np.concatenate([x.observations for x in data]).tolist() == plain_frame()["obs"].tolist()
    assert all(x.terminated and x.masks.tolist() == [[1, 1, 0]] * 10 for x in data)
