"""Checks on a whole table."""

import numpy as np
import pytest

import maskrl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_forced_moves_alone_are_nothing_to_learn():
    table = {"obs": np.eye(3), "action": np.arange(3), "action_mask": np.eye(3), "done": np.ones(3)}
    with pytest.warns(UserWarning, match="nothing to learn"):
        maskrl.read_dataset(table)
