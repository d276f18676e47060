"""AlphaZero (Silver et al. 2018) with Gumbel search (Danihelka et al. 2022), from top to bottom.

- `AlphaZero.learn` is the loop: play by search, update, log.
- `AlphaZeroLearner.update` stores the moves with their targets, and learns from the buffer.
- `imitation_loss` is the loss: the cross-entropy to the search's policy, and the value's error.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, Self

import numpy as np

from maskrl.algorithms.alphazero.settings import AlphaZeroSettings
from maskrl.algorithms.alphazero.symmetries import (
    declared_symmetries,
    find_symmetries,
    symmetry_group,
)
from maskrl.buffers.replay import MOST_SAVED_BYTES, ReplayBuffer, default_capacity
from maskrl.buffers.rollout import Rollout, Values
from maskrl.engine.base import Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.envs.gym_compat import reset
from maskrl.envs.make import make_envs
from maskrl.errors import SettingsError, nowhere, say
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.model import Model
from maskrl.report.metrics import Metrics
from maskrl.rollout.searching import SEARCH_COLUMNS, SearchActor, SearchRecord
from maskrl.search.simulator import Simulator
from maskrl.spec.board import Symmetry
from maskrl.training.data_parallel import Compute
from maskrl.training.imitation import Imitation
from maskrl.training.learner import Learner
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.online import OnlineTrainer
from maskrl.training.returns import generalized_advantages
from maskrl.training.statistics import OptionCounts, update_obs_statistics
from maskrl.training.value_scale import back_up_values, set_value_scale, shrink_values
from maskrl.validation import whole_number

_MOST_MOVES = 300_000
_LEAST_WINDOW = 20_000
_WINDOW_SHARE = 0.3
"""Of all moves so far, this share is learnt from. Older ones came from a much weaker player."""
_SCALE_RATE = 0.1


class AlphaZero(OnlineTrainer[AlphaZeroSettings]):
    """AlphaZero: training on what tree search finds, for one agent or players who take turns.

    The result is an ordinary `Policy` or `Team`. It is strongest in a `Search`. The environment
    has to be one that `Search` takes, with nothing hidden from the player who moves.

    Args:
        env, env_config, eval_env, eval_opponent, mask, rule, encoder, network: As for `PPO`.
        policies, init, workers, learners, cluster, device: As for `PPO`.
        seed, out, callbacks, progress: As for `PPO`.
        **settings: `simulations` and the others in docs/settings.md, or `maskrl train --help`.
    """

    _algorithm = "AlphaZero"
    _settings_class = AlphaZeroSettings
    _run_format = 6

    def learn(self, steps: int) -> Self:
        """Play this many more moves, rounded up to whole rollouts. Saves as `PPO` does."""
        last_step = self.steps + whole_number("steps", steps, 0)
        with self._session(last_step):
            while self.steps < last_step:
                rollouts = self._collect()  # One for each policy, by search.
                self._update(rollouts)  # `AlphaZeroLearner.update` on each.
                if self._evaluate_log_save(is_last=self.steps >= last_step):
                    break
        return self

    def _set_up(self) -> None:
        if self._factory.group.frozen:
            raise SettingsError(
                "Search plans every player's moves with a policy that learns. Leave frozen out, or "
                "train against those players with PPO."
            )
        super()._set_up()

    def _make_learner(self, name: str, model: Model, saved_state: StateDict) -> Learner:
        settings = self._settings.for_policy(name)
        if settings.symmetries is None:
            found = find_symmetries(self._simulator, model.spec)
            generators = list(found.values())
            if found:
                names = " and ".join(found)
                say(f"random games were alike under {names}. If not all are, pass symmetries=[].")
        else:
            generators = declared_symmetries(settings.symmetries, self._simulator, model.spec)
        symmetries = symmetry_group(generators, model.spec)
        is_pretrained = self._factory.is_pretrained(name)
        if not (saved_state or is_pretrained):
            shrink_values(model)
        warn_of = OddValueWarnings.for_policy(name, model.spec)
        return AlphaZeroLearner(model, settings, symmetries, warn_of, is_pretrained, self._compute)

    @cached_property
    def _simulator(self) -> Simulator:
        """The simulator that symmetries are tried in. With workers, it gets its own environment."""
        if (actor := getattr(self._collector, "search_actor", None)) is not None:
            return actor.simulator
        with closing(make_envs(self._arguments.env, self._arguments.env_config, None)) as env_set:
            (env,) = env_set.envs
            reset(env, 0)
            rng = np.random.default_rng(0)
            return SearchActor(env, self._factory, self._settings.search, rng).simulator


class AlphaZeroLearner:
    """AlphaZero's update for one policy."""

    def __init__(
        self,
        model: Model,
        settings: AlphaZeroSettings,
        symmetries: list[Symmetry],
        warn_of: OddValueWarnings,
        is_pretrained: bool,
        compute: Compute,
    ) -> None:
        self.model = model
        self.settings = settings
        self._imitation = Imitation(model, settings.value_coef, settings.max_grad_norm, compute)
        self.optimizer = self._imitation.optimizer
        capacity = settings.buffer_size or default_capacity(model.spec, _MOST_MOVES)
        self.replay = ReplayBuffer(model.spec, capacity, SEARCH_COLUMNS)
        self._symmetries = symmetries
        self._warn_of = warn_of
        self._is_pretrained = is_pretrained
        self._option_counts = OptionCounts(model.spec.actions)

    def update(self, rollout: Rollout, steps: int, rng: np.random.Generator) -> Metrics:
        """Store a rollout that began after `steps` steps, and learn from the buffer."""
        model = self.model
        settings = self.settings
        if not self._is_pretrained:
            update_obs_statistics(model, rollout, self._warn_of, settings.gamma)
        record = self._with_value_targets(rollout)
        self.replay.add(rollout, record.to_array())
        self._follow_scale(record.values)

        lr = settings.scheduled(steps)["lr"]
        window = max(int(_WINDOW_SHARE * steps), _LEAST_WINDOW)
        count = math.ceil(settings.replay_ratio * len(rollout) / settings.minibatch_size)
        minibatches = (
            self._minibatch(self.replay.sample(settings.minibatch_size, rng, newest=window))
            for _ in range(count)
        )
        metrics = self._imitation.learn_from(minibatches, lr)
        return metrics | {"buffer": self.replay.size, "lr": lr} | self._option_counts.add(rollout)

    def _with_value_targets(self, rollout: Rollout) -> SearchRecord:
        """Move each of the search's values part of the way to its lambda-return.

        A random move of the opening says nothing of its position, which keeps the search's value.
        """
        assert rollout.search is not None
        model = self.model
        settings = self.settings
        record = SearchRecord.from_array(rollout.search)
        inputs = model.normalizer.apply(rollout.bootstrap_features)
        values = Values(record.values.copy(), model.value_scale * model.engine.values(inputs))
        advantages = generalized_advantages(
            rollout, rollout.rewards, values, settings.gamma, settings.td_lambda
        )
        shift = np.where(record.is_opening, 0, settings.td_lambda * advantages)
        return record._replace(values=record.values + shift)

    def _follow_scale(self, values: np.ndarray) -> None:
        """Move the unit that the critic predicts in towards the size of these targets."""
        rate = _SCALE_RATE if self.optimizer.steps or self._is_pretrained else 1.0
        mean_square = (1 - rate) * self.model.value_scale**2 + rate * float(np.mean(values**2))
        set_value_scale(self.model, math.sqrt(mean_square) or self.model.value_scale)

    def _minibatch(self, rows: np.ndarray) -> tuple[Minibatch, np.ndarray]:
        """Return these moves, each under one of the symmetries, and their scaled value targets."""
        model = self.model
        features, flat_mask = self.replay.states(rows)
        record = SearchRecord.from_array(self.replay.targets(rows))
        positions = np.arange(len(rows))
        policy = np.zeros((len(rows), model.spec.actions.width), np.float32)
        np.add.at(policy, (positions[:, None], record.options), record.probs)
        if model.spec.constraints:  # The rules have allowed at least what the search considered.
            flat_mask = (policy > 0).astype(np.float32)

        for index, symmetry in enumerate(self._symmetries[1:]):  # The first changes nothing.
            some = slice(index, None, len(self._symmetries))
            features[some] = features[some, symmetry.features]
            flat_mask[some] = flat_mask[some, symmetry.options]
            policy[some] = policy[some, symmetry.options]

        legal = LegalSets(model.spec.actions, len(rows))
        legal.append(flat_mask, model.spec.repair_mask, nowhere)
        likeliest = policy.argmax(1)[:, None]
        no_numbers = np.empty((len(rows), 0), np.float32)
        inputs = model.normalizer.apply(features)
        minibatch = Minibatch(inputs, legal, positions, likeliest, no_numbers, mixture=policy)
        return minibatch, (record.values / model.value_scale).astype(np.float32)[:, None]

    def back_up(self) -> Callable[[], None]:
        """Return a function that undoes an update, without a copy of the buffer."""
        undo_adding = self.replay.back_up()
        undo_steps = self.optimizer.back_up()
        undo_scale = back_up_values(self.model)

        def roll_back() -> None:
            undo_steps()
            undo_scale()
            undo_adding()

        return roll_back

    def state_dict(self) -> StateDict:
        return {
            "is_pretrained": np.array(self._is_pretrained),
            **self._option_counts.state_dict(),
            **add_prefix("adam", self.optimizer.state_dict()),
            **add_prefix("replay", self.replay.state_dict(MOST_SAVED_BYTES)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_pretrained = bool(state["is_pretrained"].item())
        self._option_counts.load_state_dict(state)
        self.optimizer.load_state_dict(strip_prefix("adam", state))
        self.replay.load_state_dict(strip_prefix("replay", state))
