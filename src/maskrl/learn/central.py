"""A central critic (MAPPO; Yu et al. 2022, arXiv:2103.01955), used in training alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from maskrl.engine.legal_sets import LegalSets
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.errors import nowhere
from maskrl.learn.learner import Learner
from maskrl.learn.settings import PPOSettings
from maskrl.networks.actor_critic import Architecture
from maskrl.policy.model import Arrays, Model, under
from maskrl.report.metrics import Metrics
from maskrl.rollout.rollout import Rollout
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec


class CentralLearner(Learner):
    """Takes its advantages from a critic that sees the agent's features, the overview, and which
    agent it is.

    That critic is a model with a single action. Its policy loss is then constant, so an ordinary
    learner trains its values and nothing else.
    """

    def __init__(
        self, model: Model, settings: PPOSettings, global_state: GlobalState, seed: int
    ) -> None:
        super().__init__(model, settings)
        spec, self._order = _critic_spec(model.spec, global_state)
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
    ) -> Metrics:
        legal = LegalSets(self._critic.spec.actions, len(rollout))
        legal.admit(np.ones((len(rollout), 1), np.float32), lambda flat_mask: None, nowhere)
        seen = replace(
            rollout,
            features=self._rows(rollout.features, rollout.global_states),
            bootstrap_features=self._rows(
                rollout.bootstrap_features, rollout.bootstrap_global_states
            ),
            legal=legal,
            discrete=np.zeros((len(rollout), 1), np.int64),
            continuous=np.zeros((len(rollout), 0), np.float32),
            log_probs=np.zeros(len(rollout), np.float32),
            rnn_states=None,
            bootstrap_rnn_states=None,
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

    def _rows(self, features: np.ndarray, global_states: np.ndarray | None) -> np.ndarray:
        assert global_states is not None
        return np.hstack([features, global_states]).take(self._order, 1)


def _critic_spec(own: PolicySpec, global_state: GlobalState) -> tuple[PolicySpec, np.ndarray]:
    """Also returns where each of its columns is, among the own features and then the overview."""
    pieces = [(leaf.space, np.arange(own.width)[leaf.columns]) for leaf in own.features.leaves]
    rest = np.setdiff1d(np.arange(own.width), np.concatenate([[], *(x for _, x in pieces)]))
    if len(rest):  # A copy of the mask, or candidates.
        pieces.append((spaces.Box(-np.inf, np.inf, rest.shape), rest))
    columns = own.width + np.arange(global_state.features.width + 1)
    pieces += [(leaf.space, columns[leaf.columns]) for leaf in global_state.features.leaves]
    pieces.append((spaces.Discrete(len(global_state.agents) + 1), columns[-1:]))
    spec = PolicySpec(spaces.Tuple([x for x, _ in pieces]), spaces.Discrete(1), MaskSource("none"))
    return spec, np.concatenate([pieces[int(leaf.keys[0])][1] for leaf in spec.features.leaves])
