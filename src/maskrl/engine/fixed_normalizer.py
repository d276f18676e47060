"""The observation filter of an imported policy, which its own tool fitted."""

from collections.abc import Mapping

import numpy as np

from maskrl.engine.normalizer import Normalizer
from maskrl.spec.features import FeatureSpec


class FixedNormalizer(Normalizer):
    """A `Normalizer` whose statistics are loaded, and never updated.

    Each dense feature has its own clip. `variance` includes whatever floor the tool adds.
    """

    def __init__(self, features: FeatureSpec) -> None:
        super().__init__(features, kinds=())

    def state_dict(self) -> dict[str, np.ndarray]:
        *_, clip = self._constants
        return super().state_dict() | {"clip": clip.copy()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        super().load_state_dict(state)
        dense = self._features.dense_columns
        _, _, shift, scale, clip = self._constants
        shift[dense] = self.mean[dense]
        scale[dense] = self.variance[dense] ** -0.5
        clip[dense] = state["clip"][dense]
