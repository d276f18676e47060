"""No type or layout of a table loses a value, a mask or an ending."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces

import maskrl
from tests.data.logs import assert_is_plain_frame, plain_frame

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MASK = [1, 1, 0]
INFO = json.dumps({"action_mask": MASK})
COLUMNS = {
    "decimal": ("reward", Decimal("1.50"), None),
    "half": ("reward", np.float16(1.5), pa.float16()),
    "string view": ("reward", "1.5", pa.string_view()),
    "list view": ("action_mask", MASK, pa.list_view(pa.int8())),
    "list of decimals": ("action_mask", MASK, pa.list_(pa.decimal128(1))),
    "info as a string view": ("info", INFO, pa.string_view()),
    "info as bytes": ("info", INFO.encode(), pa.binary()),
    "info as a dictionary": ("info", INFO, pa.dictionary(pa.int8(), pa.string())),
    "info as a map": ("info", [("action_mask", MASK)], pa.map_(pa.string(), pa.list_(pa.int8()))),
    "info as a warehouse lists a map": ("info", [{"key": "action_mask", "value": MASK}], None),
    "info as pandas prints a map": ("info", str([("action_mask", MASK), ("n", 1)]), None),
    "info in a list of one": ("info", [{"action_mask": MASK}], None),
    "info after a space": ("info", f" {INFO}", None),
    "info as Python prints it": (
        "info",
        "{'job': <shop.Job object at 0x7f>, 'gap': nan, 'due': datetime.date(2024, 3, 1), "
        "'action_mask': array([ True,  True, False])}",
        None,
    ),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_of_any_type(kind):
    name, value, arrow_type = COLUMNS[kind]
    columns = dict(plain_frame().drop(columns=["action_mask"] if name == "info" else []))
    table = pa.table(columns | {name: pa.array([value] * 40, arrow_type)})
    assert_is_plain_frame(maskrl.read_dataset(table))


def test_decimals_in_a_frame():
    assert_is_plain_frame(maskrl.read_dataset(plain_frame().assign(reward=Decimal("1.5"))))


def test_a_mask_in_infos_that_cannot_be_found_or_read_is_named():
    frame = plain_frame().drop(columns="action_mask")
    with pytest.raises(maskrl.MaskError, match=r'mask="info\.env\.action_mask"'):
        maskrl.read_dataset(frame.assign(info=f'{{"env": {INFO}}}'))
    with pytest.raises(maskrl.DataError, match=r"info\.action_mask holds no numbers"):
        maskrl.read_dataset(frame.assign(info=INFO[:-3]))


def test_an_ending_may_be_a_partition(tmp_path):
    frame = plain_frame().assign(t=np.arange(40) % 10)
    frame.to_parquet(tmp_path / "reward=dense", partition_cols=["done", "action"])
    data = maskrl.read_dataset(tmp_path / "reward=dense")
    assert sorted(x.observations[0] for x in data) == frame["obs"][::10].tolist()
    assert all(x.terminated and x.actions.tolist() == [0, 1] * 5 for x in data)


def test_two_columns_of_one_name_are_refused():
    table = pa.table(plain_frame())
    with pytest.raises(maskrl.DataError, match="'reward' 2 times"):
        maskrl.read_dataset(table.append_column("reward", table["obs"]))


def test_values_are_not_cut_to_fit_a_space():
    log = {"obs": [[0.5], [300]], "action": [[0.5, 0.25, 0.25]] * 2, "done": [0, 1]}
    with pytest.raises(maskrl.DataError, match="row 0, column action"):
        maskrl.read_dataset(log, action_space=spaces.Discrete(3))
    data = maskrl.read_dataset(log, observation_space=spaces.Box(0, 9, (1,), np.uint8))
    assert data[0].observations.tolist() == [[0.5], [300]]


def test_a_map_keeps_its_mask_through_pandas():
    infos = pa.array([[("action_mask", MASK)]] * 40, pa.map_(pa.string(), pa.list_(pa.int8())))
    frame = plain_frame().drop(columns="action_mask").assign(info=infos.to_pandas())
    assert_is_plain_frame(maskrl.read_dataset(frame))
