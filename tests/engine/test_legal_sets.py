import numpy as np
import pytest
from gymnasium import spaces

from maskrl.engine.legal_sets import LegalSets
from maskrl.spec.actions import ActionSpec


@pytest.mark.parametrize(("legal", "most_bytes"), [(1, 4), (33, 132), (4672, 584)])
def test_mask_memory_follows_the_legal_actions_up_to_a_bit_each(legal, most_bytes):
    rng = np.random.default_rng(0)
    masks = rng.permuted(np.tile(np.arange(4672) < legal, (256, 1)), axis=1)
    sets = LegalSets(ActionSpec(spaces.Discrete(4672)), 256)
    sets.append(masks.astype(np.float32), repair=None, locate=None)
    np.testing.assert_array_equal(sets.dense(np.arange(256)), masks)
    assert sets.starts[-1] * sets.words.itemsize == 256 * most_bytes
    assert sets.words.nbytes <= 2 * (256 * most_bytes + 1200)
