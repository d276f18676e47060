"""The fast reader, held to `PolicySpec.read`."""

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.spec.fast_read import reader_into
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

SPACE = spaces.Dict(
    grid=spaces.Box(-9, 9, (2, 3)),
    more=spaces.Tuple([spaces.MultiDiscrete([4, 4])]),
    action_mask=spaces.MultiBinary(3),
)
GRID = np.arange(6.0).reshape(3, 2).T
GRIDS = [GRID, GRID.astype(np.int8), GRID.tolist(), GRID.T, GRID[0], GRID.astype(str), GRID + 1j]
MASKS = [
    np.array([1, 0, 1]),
    np.array([True, False, True]),
    [0, 1, 1],
    np.array([0, 2]),
    np.ones(4),
]


@pytest.mark.parametrize("where", ["obs.action_mask", "info.legal", "env.legal", "list:info.legal"])
def test_the_fast_reader_writes_and_refuses_what_the_general_one_does(where):
    spec = PolicySpec(SPACE, spaces.Discrete(3), MaskSource.parse(where, SPACE))

    def outcome(make_read, *arguments):
        (features,), (flat_mask,) = spec.allocate(1)
        try:
            make_read(features, flat_mask)(*arguments)
        except maskrl.MaskRLError as error:
            return str(error)
        return features.tolist(), flat_mask.tolist()

    def general(features, flat_mask):
        return lambda obs, info, from_env: spec.read(obs, info, features, flat_mask, from_env)

    kinds = set()
    for grid in [*GRIDS, None]:
        for mask in MASKS:
            obs = {
                "more": (np.array([3, 1]),),
                "action_mask": mask if where[0] == "o" else MASKS[0],
            }
            obs |= {} if grid is None else {"grid": grid}
            arguments = obs, {"legal": mask}, mask if where == "env.legal" else None
            expected = outcome(general, *arguments)
            assert outcome(lambda *rows: reader_into(spec, *rows), *arguments) == expected
            kinds.add(type(expected))
    assert kinds == {str, tuple}
