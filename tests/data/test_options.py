"""A dispatcher's table, with a row for each option offered."""

import numpy as np
import pandas as pd
import pytest

import maskrl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def offers(decisions=400):
    """The nearest of two to five vehicles is sent, and the reward is its distance."""
    rng = np.random.default_rng(0)
    rows = []
    for decision in range(decisions):
        distances = rng.random(rng.integers(2, 6))
        for vehicle, distance in enumerate(distances):
            chosen = distance == distances.min()
            rows.append(
                {
                    "episode": decision // 10,
                    "decision_id": f"order {decision}",
                    "vehicle_id": vehicle,
                    "hour": decision % 24,
                    "distance": distance,
                    "load": rng.random(),
                    "chosen": "yes" if chosen else "no",
                    "reward": -distance if chosen else None,
                    "minutes_taken": 9 * distance if chosen else None,
                }
            )
    return pd.DataFrame(rows)


def test_options_become_candidates_wherever_their_rows_are(tmp_path):
    frame = offers(30)
    frame[frame["vehicle_id"] < 2].to_csv(tmp_path / "a.csv", index=False)
    frame[frame["vehicle_id"] >= 2].to_csv(tmp_path / "b.csv", index=False)
    data = maskrl.read_dataset(tmp_path)
    assert data.unused_columns == ["minutes_taken", "vehicle_id"]
    assert data.returns == pytest.approx(frame.groupby("episode")["reward"].sum().to_numpy())
    for step, (_, rows) in enumerate(frame[frame["episode"] == 0].groupby("decision_id")):
        obs = {key: column[step] for key, column in data[0].observations.items()}
        np.testing.assert_allclose(obs["candidates"][: len(rows)], rows[["distance", "load"]], 1e-6)
        assert obs["context"].tolist() == [step]
        assert data[0].masks[step].tolist() == [slot < len(rows) for slot in range(5)]
        assert data[0].actions[step] == rows["distance"].argmin()


def test_a_clone_picks_among_any_number_of_them():
    policy = maskrl.BC(offers(), seed=0, progress=False, decoder_size=16, lr=0.02).learn(4).policy
    vehicles = [[0.9 - 0.1 * i, 0.5] for i in range(7)] + [[0.05, 0.5]]
    assert policy.act({"candidates": vehicles, "context": [3]}, mask=[1] * 8) == 7


def test_columns_of_other_names():
    frame = offers(10).rename(columns={"chosen": "sent", "decision_id": "order"})
    with pytest.raises(maskrl.DataError, match=r'columns={"decision"'):
        maskrl.read_dataset(frame, columns={"chosen": "sent"})
    data = maskrl.read_dataset(
        frame, columns={"chosen": "sent", "decision": "order", "obs": ["load"]}
    )
    assert data[0].observations["candidates"].shape == (10, 5, 1)


def test_no_choice_is_an_action_and_two_are_a_fault():
    frame = offers(10).fillna(0).drop(columns="minutes_taken")
    is_fourth = frame["decision_id"] == "order 3"
    with pytest.warns(UserWarning, match="In 1 decisions no option is chosen"):
        (episode,) = maskrl.read_dataset(frame.assign(chosen=frame["chosen"].mask(is_fourth, "no")))
    assert episode.actions[3] == 5 and episode.masks[:, 5].all()

    twice = frame.assign(chosen=frame["chosen"].mask(is_fourth, "yes"))
    with pytest.raises(maskrl.DataError, match=f"row {is_fourth.argmax()}, column chosen"):
        maskrl.read_dataset(twice)
    with pytest.warns(UserWarning, match="Skipped 1 bad"):
        assert list(map(len, maskrl.read_dataset(twice, skip_bad=True))) == [3, 6]


def test_an_outcome_among_the_features_is_named():
    with pytest.warns(UserWarning, match="minutes_taken is 0 but for the chosen options"):
        maskrl.read_dataset(offers(10).fillna(0))


def test_decisions_that_are_logged_again_count_once():
    frame = offers(30)
    again = frame[frame["episode"] == 1]
    with pytest.warns(UserWarning, match=f"{len(frame) + len(again)} duplicate rows"):
        data = maskrl.read_dataset(pd.concat([frame, frame, again]))
    assert data.returns == pytest.approx(frame.groupby("episode")["reward"].sum().to_numpy())
    assert sum(episode.masks.sum() for episode in data) == len(frame)
