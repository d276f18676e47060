"""A central critic (MAPPO; Yu et al. 2022, arXiv:2103.01955), which is used in training alone.

It sees an agent's own features, the global state, and which agent it is. It is a model with a
single action, whose policy loss is constant, so that a `PPOLearner` trains its values and no more.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from maskrl.algorithms.ppo.settings import PPOSettings
from maskrl.buffers.rollout import Rollout
from maskrl.engine.legal_sets import LegalSets
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.errors import nowhere
from maskrl.networks.architecture import Architecture
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spaces import dotted
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure
from maskrl.training.learner import Learner
from maskrl.training.statistics import updating_obs_statistics

if TYPE_CHECKING:
    from maskrl.algorithms.ppo.ppo import PPOLearner


class CriticColumns(NamedTuple):
    """How a critic's row of features is made. The policy's sets follow at its end, as they are."""

    own_width: int
    """How many of the policy's features come before its sets."""
    sources: np.ndarray
    """Where each other feature is, among those of the policy's and then the global state's."""


class CentralCriticLearner:
    """A learner that trains a central critic, and has the policy's take its advantages from that.

    The policy's own critic learns as well.
    """

    def __init__(self, of_policy: Learner, of_critic: "PPOLearner", columns: CriticColumns) -> None:
        self._of_policy = of_policy
        self._of_critic = of_critic
        self._columns = columns

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        critic = self._of_critic
        seen = self._as_critic_sees(rollout)
        with updating_obs_statistics(
            critic.model, seen, critic.minibatches, critic.warn_of
        ) as seen:
            minibatches = critic.minibatches(seen)
            seen = critic.update_reward_scale(seen)
            values = critic.predict_values(seen, minibatches.inputs)
            targets = critic.compute_targets(seen, values)
            central = critic.optimize(minibatches, targets, steps, rng)
        central |= critic.extra_metrics(seen, targets, steps)

        metrics = self._of_policy.update(replace(rollout, central_values=values), steps, rng)
        for name in ("value_loss", "explained_variance"):
            if name in central:
                metrics[f"central/{name}"] = central[name]
        return metrics

    def state_dict(self) -> StateDict:
        return {
            **self._of_policy.state_dict(),
            **add_prefix("central", self._of_critic.model.state_dict()),
            **add_prefix("central_learner", self._of_critic.state_dict()),
        }

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._of_policy.load_state_dict(state)
        self._of_critic.model.load_state_dict(strip_prefix("central", state))
        self._of_critic.load_state_dict(strip_prefix("central_learner", state))

    def _as_critic_sees(self, rollout: Rollout) -> Rollout:
        """Return the same rewards and episodes, with the critic's features and its only action."""
        size = len(rollout)
        legal = LegalSets(self._of_critic.model.spec.actions, size)
        legal.append(np.ones((size, 1), np.float32), lambda row: None, nowhere)
        return replace(
            rollout,
            features=self._join(rollout.features, rollout.global_states),
            bootstrap_features=self._join(
                rollout.bootstrap_features, rollout.bootstrap_global_states
            ),
            legal=legal,
            discrete=np.zeros((size, 1), np.int64),
            continuous=np.zeros((size, 0), np.float32),
            log_probs=np.zeros(size, np.float32),
            rnn_states=None,
            bootstrap_rnn_states=None,
        )

    def _join(self, features: np.ndarray, global_states: np.ndarray | None) -> np.ndarray:
        assert global_states is not None
        own_width = self._columns.own_width
        plain = np.hstack([features[:, :own_width], global_states]).take(self._columns.sources, 1)
        return np.hstack([plain, features[:, own_width:]])


def central_critic_for(
    policy: Model, settings: PPOSettings, global_state: GlobalState, seed: int
) -> tuple[Model, CriticColumns]:
    """Build a policy's central critic."""
    own_width = policy.spec.width if policy.spec.sets is None else policy.spec.features.width
    inputs = _inputs_of(policy.spec, own_width, global_state)
    sets, coordinates = _sets_of(policy.spec, position=len(inputs))
    observation_space = spaces.Tuple([*(space for space, _ in inputs), sets])
    structure = Structure(coordinates=coordinates or None)
    spec = PolicySpec(
        observation_space, spaces.Discrete(1), MaskSource("none"), structure=structure
    )
    architecture = Architecture(
        hidden=policy.architecture.hidden or settings.default_hidden,
        activation=settings.activation,
        share_encoder=True,
        normalize_obs=settings.normalize_obs,
        attention_size=policy.architecture.attention_size,
        attention_layers=policy.architecture.attention_layers,
    )
    critic = Model(spec, architecture, device=policy.device, fast=policy.fast, seed=seed)
    columns_by_position = [columns for _, columns in inputs]
    columns = [columns_by_position[int(leaf.keys[0])] for leaf in spec.features.leaves]
    return critic, CriticColumns(own_width, np.concatenate(columns))


def state_feature_name(
    global_state: GlobalState, columns: CriticColumns, column: int
) -> str | None:
    """Name a critic's feature that comes from `env.state()`. The policies name the others."""
    state_columns = columns.sources - columns.own_width
    if global_state.kind != "state" or column >= len(state_columns) or state_columns[column] < 0:
        return None
    return global_state.features.name_of(state_columns[column], root="env.state()")


def _sets_of(spec: PolicySpec, position: int) -> tuple[Space, dict[str, Any]]:
    """Return a space with the policy's sets in their order, and `coordinates` for it there."""
    sets: dict[str, Space] = {}
    coordinates = {}
    for index, member in enumerate(spec.sets.members if spec.sets is not None else ()):
        key = f"{index:05}"
        sets[key] = spaces.Sequence(member.row.space) if member.is_padded else member.space
        place = (spec.structure.coordinates or {}).get(dotted(("obs", *member.keys)))
        if place is not None:
            coordinates[f"obs.{position}.{key}"] = place
    return spaces.Dict(sets), coordinates


def _inputs_of(
    spec: PolicySpec, own_width: int, global_state: GlobalState
) -> list[tuple[Space, np.ndarray]]:
    """List the space and the columns of each thing that the critic reads."""
    policy_columns = np.arange(own_width)
    inputs = [(leaf.space, policy_columns[leaf.columns]) for leaf in spec.features.leaves]
    covered = np.concatenate([[], *(columns for _, columns in inputs)])
    rest = np.setdiff1d(policy_columns, covered)
    if len(rest):  # A copy of the mask, or candidates.
        inputs.append((spaces.Box(-np.inf, np.inf, rest.shape), rest))

    state_columns = own_width + np.arange(global_state.features.width + 1)
    inputs += [(leaf.space, state_columns[leaf.columns]) for leaf in global_state.features.leaves]
    agent_number = spaces.Discrete(len(global_state.agents) + 1)
    return [*inputs, (agent_number, state_columns[-1:])]
