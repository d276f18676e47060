"""A central critic (MAPPO; Yu et al. 2022, arXiv:2103.01955), used in training alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from maskrl.collect.rollout import Rollout
from maskrl.envs.overview import Overview
from maskrl.errors import nowhere
from maskrl.learn.learner import Learner
from maskrl.learn.settings import PPOSettings
from maskrl.policy.legal import LegalSets
from maskrl.policy.model import Arrays, Model, under
from maskrl.policy.network import Architecture
from maskrl.report.metrics import Row
from maskrl.spec.mask_source import MaskSource
from maskrl.spec.spec import Spec


class CentralLearner(Learner):
    """Takes its advantages from a critic that sees the agent's features, the overview, and which
    agent it is.

    That critic is a model with a single action. Its policy loss is then constant, so an ordinary
    learner trains its values and nothing else.
    """

    def __init__(self, model: Model, settings: PPOSettings, overview: Overview, seed: int) -> None:
        super().__init__(model, settings)
        spec, self._order = _critic_spec(model.spec, overview)
        architecture = Architecture(
            model.architecture.hidden or settings.default_hidden,
            settings.activation,
            share_encoder=True,
            normalize_obs=settings.normalize_obs,
        )
        self._critic = Model(spec, architecture, device=model.device, fast=model.fast, seed=seed)
        self._critic_learner = Learner(self._critic, settings)

    def update(
        self, rollout: Rollout, steps: int, rng: np.random.Generator, baseline: object = None
    ) -> Row:
        legal = LegalSets(self._critic.spec.actions, len(rollout))
        legal.admit(np.ones((len(rollout), 1), np.float32), lambda flags: None, nowhere)
        seen = replace(
            rollout,
            features=self._rows(rollout.features, rollout.overviews),
            cut_features=self._rows(rollout.cut_features, rollout.cut_overviews),
            legal=legal,
            choices=np.zeros((len(rollout), 1), np.int64),
            numbers=np.zeros((len(rollout), 0), np.float32),
            log_probs=np.zeros(len(rollout), np.float32),
            states=None,
            cut_states=None,
        )
        central = self._critic_learner.update(seen, steps, rng)
        row = super().update(rollout, steps, rng, self._critic_learner.last_values)
        names = ("value_loss", "explained_variance")
        return row | {f"central/{name}": central[name] for name in names if name in central}

    def arrays(self) -> Arrays:
        parts = {"central": self._critic.arrays(), "central_learner": self._critic_learner.arrays()}
        own = {f"{part}.{name}": x for part, arrays in parts.items() for name, x in arrays.items()}
        return super().arrays() | own

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        super().load(arrays)
        self._critic.load(under("central", arrays))
        self._critic_learner.load(under("central_learner", arrays))

    def snapshot(self) -> Callable[[], None]:
        undo_own, undo_central = super().snapshot(), self._critic_learner.snapshot()

        def undo() -> None:
            undo_own()
            undo_central()

        return undo

    def _rows(self, features: np.ndarray, overviews: np.ndarray | None) -> np.ndarray:
        assert overviews is not None
        return np.hstack([features, overviews]).take(self._order, 1)


def _critic_spec(own: Spec, overview: Overview) -> tuple[Spec, np.ndarray]:
    """Also returns where each of its columns is, among the own features and then the overview."""
    pieces = [(leaf.space, np.arange(own.width)[leaf.columns]) for leaf in own.features.leaves]
    rest = np.setdiff1d(np.arange(own.width), np.concatenate([[], *(x for _, x in pieces)]))
    if len(rest):  # A copy of the mask, or candidates.
        pieces.append((spaces.Box(-np.inf, np.inf, rest.shape), rest))
    columns = own.width + np.arange(overview.features.width + 1)
    pieces += [(leaf.space, columns[leaf.columns]) for leaf in overview.features.leaves]
    pieces.append((spaces.Discrete(len(overview.agents) + 1), columns[-1:]))
    spec = Spec(spaces.Tuple([x for x, _ in pieces]), spaces.Discrete(1), MaskSource("none"))
    return spec, np.concatenate([pieces[int(leaf.keys[0])][1] for leaf in spec.features.leaves])
