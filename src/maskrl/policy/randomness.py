"""Where the draws of a policy or a team come from.

One that was seeded holds a generator, which its copies take along. One that was not holds none,
since all its copies, pickles and forks would then draw the same actions.
"""

import os
from functools import lru_cache

import numpy as np

from maskrl.validation import whole_number


def seeded_rng(seed: int | None) -> np.random.Generator | None:
    """Return the generator to hold for this seed, or None without one."""
    return None if seed is None else np.random.default_rng(whole_number("seed", seed, 0))


def current_rng(held: np.random.Generator | None) -> np.random.Generator:
    """Return the generator to draw from: the one that is held, or else this process's own."""
    return _rng_of_process(os.getpid()) if held is None else held


@lru_cache(maxsize=1)
def _rng_of_process(process_id: int) -> np.random.Generator:
    return np.random.default_rng()
