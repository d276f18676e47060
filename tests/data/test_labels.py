"""Labels as actions and observations, from the log to a saved policy."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Fixed, box

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ORDERS = ("buy", "hold", "sell")
FEATURES = {"obs": ["trend", "cash"]}
QUICK = {"seed": 0, "progress": False, "hidden": (16,), "lr": 0.02, "validation": 0}


def trades(rows=300):
    """A trader sells when the trend is down, and else buys if there is cash."""
    rng = np.random.default_rng(0)
    trend = rng.choice(["up", "down"], rows)
    cash = rng.integers(3, size=rows)
    action = np.where(trend == "down", "sell", np.where(cash > 0, "buy", "hold"))
    return pd.DataFrame({"trend": trend, "cash": cash, "action": action, "done": True})


def legal(frame):
    return [ORDERS if cash else ORDERS[1:] for cash in frame["cash"]]


MASKS = {
    "lists": lambda x: {"action_mask": list(map(list, legal(x)))},
    "JSON": lambda x: {"action_mask": list(map(json.dumps, legal(x)))},
    "bars": lambda x: {"action_mask": list(map("|".join, legal(x)))},
    "columns": lambda x: {f"action_mask.{k}": [k in row for row in legal(x)] for k in ORDERS[::-1]},
    "dicts": lambda x: {"info": [{"action_mask": dict.fromkeys(row, True)} for row in legal(x)]},
    "flags": lambda x: {"action_mask": [[k in row for k in ORDERS] for row in legal(x)]},
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("as_csv", [True, False])
def test_masks_over_labels(form, as_csv, tmp_path):
    frame = trades(30).assign(**MASKS[form](trades(30)))
    frame.to_csv(tmp_path / "a.csv")
    data = maskrl.read_dataset(tmp_path if as_csv else frame, columns=FEATURES)
    assert data.action_space.labels == ORDERS
    assert [x.actions[0] for x in data] == frame["action"].tolist()
    assert [x.observations["trend"][0] for x in data] == frame["trend"].tolist()
    assert [x.masks[0].tolist() for x in data] == [[cash > 0, 1, 1] for cash in frame["cash"]]


def test_plain_flags_give_the_order_if_the_log_proves_it():
    log = {"obs": [0.5] * 3, "action": ["N", "E", "S"], "done": [0, 0, 1]}
    masks = np.eye(3, dtype=int)
    with pytest.warns(UserWarning, match="nothing to learn"):
        data = maskrl.read_dataset(log | {"action_mask": masks})
    assert data.action_space.labels == ("N", "E", "S") and data[0].actions.tolist() == log["action"]
    with pytest.raises(maskrl.DataError, match="which flag of action_mask is for which"):
        maskrl.read_dataset(log | {"action_mask": np.ones((3, 4))})


def test_labels_are_in_natural_order_and_a_word_among_numbers_is_a_bad_cell():
    log = {"obs": ["1", "2", "3"], "action": ["V10", "V2", "7"], "done": [0, 0, 1]}
    assert maskrl.read_dataset(log).action_space.labels == ("7", "V2", "V10")
    with pytest.raises(maskrl.DataError, match="row 1, column obs: the value is 'unknown'"):
        maskrl.read_dataset(log | {"obs": ["1", "unknown", "3"]})
    for cells in (["$1", "$2", "$3"], ["5%", "6%", "7%"], ["1/3/24", "2/3/24", "3/3/24"]):
        with pytest.raises(maskrl.DataError, match="obs holds no numbers"):
            maskrl.read_dataset(log | {"obs": cells})
    data = maskrl.read_dataset(log | {"obs": ["yes", "no", "no"], "action": ["yes", "no", "no"]})
    assert data[0].observations.tolist() == [1, 0, 0] and data.action_space.labels == ("no", "yes")


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    frame = trades().assign(**MASKS["lists"](trades()))
    maskrl.BC(frame, columns=FEATURES, out=folder, **QUICK).learn(8)
    assert json.loads((folder / "policy.json").read_text())["format"] == 2
    return maskrl.load(folder)


def test_a_clone_takes_and_returns_labels(clone):
    up, down = {"trend": "up", "cash": 2}, {"trend": "down", "cash": 2}
    assert clone.act(up, mask=ORDERS) == "buy"
    assert clone.act_batch([up, down], mask=[ORDERS] * 2).tolist() == ["buy", "sell"]
    for mask in (["hold"], {"hold"}, {"hold": True, "buy": False}, [0, 1, 0]):
        assert clone.act(up, mask=mask) == "hold"
    assert clone.act(up, {"action_mask": ["hold"]}) == "hold"
    assert clone.log_prob(up, "hold", mask=["hold"]) == 0
    assert "not allowed: buy, sell" in clone.explain(up, mask=["hold"])
    with pytest.raises(maskrl.SpaceError, match=r"obs\[\"trend\"\] is 'Down'.*mean 'down'"):
        clone.act(up | {"trend": "Down"}, mask=ORDERS)
    with pytest.raises(maskrl.SpaceError, match="an entry of mask= is 'wait'"):
        clone.act(up, mask=["wait"])


def test_an_export_has_positions_and_lists_the_labels(clone, tmp_path):
    maskrl.export_onnx(clone, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    assert labels == {"trend": ["down", "up"], "action": list(ORDERS)}


def test_other_labels_or_numbers_are_not_matched_in_silence(clone):
    frame = trades().replace("sell", "short")
    with pytest.raises(maskrl.SpaceError, match="labels must be the same"):
        maskrl.BC(frame, columns=FEATURES, init=clone, progress=False)
    space = spaces.Dict(trend=spaces.Discrete(2), cash=box())
    env = Fixed(space, spaces.Discrete(3), {"action_mask": [1, 1, 1]})
    with pytest.warns(UserWarning, match="are taken for Labels"):
        maskrl.evaluate(clone, env, episodes=1)
    assert set(env.actions) <= {0, 1, 2}


@pytest.mark.parametrize("cell", ["#N/A", "#REF!", "NaN", "<NA>", "\\N"])
def test_what_a_tool_writes_for_no_value_is_no_label(cell):
    log = {"obs": [0.5] * 4, "action": ["buy", "None", cell, "NA"], "done": [1] * 4}
    with pytest.warns(UserWarning, match="Skipped 1 .*row 2, column action: the value is missing"):
        data = maskrl.read_dataset(log, skip_bad=True)
    assert data.action_space.labels == ("NA", "None", "buy")


@pytest.mark.parametrize("cell", ["1.5;2.5", "\u22121.5", "1e-05 2e-05", "tensor([1., 2."])
def test_numbers_that_cannot_be_read_are_no_labels(cell):
    with pytest.raises(maskrl.DataError, match="holds no numbers"):
        maskrl.read_dataset({"obs": [cell] * 2, "action": [0, 1], "done": [0, 1]})


def test_a_tensor_with_a_gradient_is_no_label():
    log = {
        "obs": ["tensor([1., 2.], grad_fn=<MulBackward0>)"] * 2,
        "action": [0, 1],
        "done": [0, 1],
    }
    assert maskrl.read_dataset(log)[0].observations.tolist() == [[1, 2]] * 2
