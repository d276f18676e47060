import numpy as np
import torch
from gymnasium import spaces

from maskrl.spec.fast_read import reader_into
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import unstack
from maskrl.spec.spec import PolicySpec
from tests.toys import box

IN_INFO = MaskSource("info", ("action_mask",))


def test_only_networks_that_are_not_trained_yet_read_a_new_joint_mask():
    spec = PolicySpec(box(1), spaces.MultiDiscrete([3, 4]), IN_INFO, mask_as_input=True)
    assert spec.with_joint_mask((0, 1), trained=True).mask_copy == 3 + 4
    assert spec.with_joint_mask((0, 1), trained=False).mask_copy == 3 + 4 + 3 * 4


def test_tensors_are_converted_whole_and_take_the_fast_path():
    spec = PolicySpec(box(2), spaces.Discrete(3), IN_INFO)
    (features,), (flat_mask,) = spec.allocate(1)
    read = reader_into(spec, features, flat_mask)
    spec.read = None
    obs = torch.tensor([0.5, 0.25], requires_grad=True)
    read(obs, {"action_mask": torch.tensor([True, False, True])}, None)
    assert features.tolist() == [0.5, 0.25] and flat_mask.tolist() == [1, 0, 1]
    assert [type(row) for row in unstack(torch.zeros(2, 3))] == [np.ndarray] * 2
