import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.toys import Fixed, box


def test_an_empty_box_in_place_of_a_logged_category_is_a_mismatch():
    log = {"obs": np.arange(40) % 4, "action": np.arange(40) % 2, "episode": np.arange(40) // 4}
    clone = maskrl.BC(log, progress=False).learn(1).policy
    with pytest.raises(maskrl.SpaceError, match="made for the observation"):
        maskrl.evaluate(clone, Fixed(box(0), spaces.Discrete(2)))
