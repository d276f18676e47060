"""Fitted Q evaluation (Le et al. 2019, arXiv:1903.08738) with a network, and a correction to it.

The Q-learner fits the policy's Q, with no discount, to summaries of states and actions and to the
steps that are left. Its errors on episodes that it has not learnt from are then carried back to
the first states, by least-squares temporal differences in its last hidden layer. That removes most
of the optimiser's bias, and tells how much each episode has moved the result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from maskrl.algorithms.q_learning.learner import QLearner, start_at_zero
from maskrl.algorithms.q_learning.settings import QSettings
from maskrl.engine.base import Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.threads import training_threads
from maskrl.errors import nowhere
from maskrl.estimation.choices import Choices
from maskrl.estimation.log import TERMINAL, UNKNOWN, Log
from maskrl.estimation.summaries import Summarizer, Summary
from maskrl.networks.architecture import Architecture
from maskrl.networks.torch_defaults import with_torch_defaults
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_FOLDS = 3
_NETWORK = Architecture((128, 128), "tanh", share_encoder=True)
_MINIBATCH = 256
_ROUND = 4
"""How many minibatches get their targets at once."""
_MOST_ROUNDS = 300
_LEAST_ROUNDS = 60
_LR = 2e-3
_TARGET_RATE = 0.2
_WEIGHT_DECAY = 0.3
_DAMPING = 2.0
"""The correction leaves out what fades by less than this over a whole episode."""
_RIDGE = 1e-3
_SAMPLE = 4096
"""How many rows give the network's input statistics."""


class QFit(NamedTuple):
    """A policy's Q-function, as far as the estimators need it."""

    value: float
    influences: np.ndarray
    """How far each episode has moved `value`. Their squares add up to its variance."""
    q: np.ndarray
    v: np.ndarray
    """For each step: the value of its action, and that of the policy's own in its state."""
    outlasting: float = 0.0
    """From a table: the share of the policy's episodes that are still going at the horizon."""
    unseen_share: float | None = None
    unseen_episodes: float | None = None
    """From a table: the shares of decisions, and of episodes, that do what the log never did."""
    shunned_episodes: float = 0.0
    """The share of episodes that do so in a state that the log has often been in."""
    spread: float = 0.0
    """The standard error that comes from fitting networks, beyond what `influences` show."""


class _Steps(NamedTuple):
    numbers: np.ndarray
    left: np.ndarray
    """How many steps remain until the time limit, counting this one. 0 without a limit."""


class _Examples:
    """The rows that the Q-network reads: a state with its logged action, or with a choice."""

    def __init__(self, log: Log, model: Model, choices: Choices, rng: np.random.Generator) -> None:
        states, logged, chosen = [], [], []
        for block in log.state_blocks():
            summarizer = Summarizer(model, block.obs)
            states.append(summarizer.of_states())
            discrete, continuous = (
                choices.discrete[block.indices],
                choices.continuous[block.indices],
            )
            actions = [(discrete[:, x], continuous[:, x]) for x in range(discrete.shape[1])]
            if block.role == "obs":
                actions.append((log.discrete[block.indices], log.continuous[block.indices]))
            summaries = [_beside_usual(summarizer.of_actions(*x), x, actions[0]) for x in actions]
            if block.role == "obs":
                logged.append(summaries.pop())
            chosen.append(Summary(*(np.stack(x, 1) for x in zip(*summaries, strict=True))))
        self._states, self._logged, self._chosen = (
            Summary(*map(np.concatenate, zip(*x, strict=True))) for x in (states, logged, chosen)
        )
        self._weights = choices.weights
        self.category_sizes = summarizer.category_sizes()
        # Steps that are cut off have no target. As large a share of the last steps must go too.
        share = log.is_cut_off.sum() / max((log.following != TERMINAL).sum(), 1)
        is_dropped = (log.following == TERMINAL) & (rng.random(len(log)) < share)
        self._following = np.where(is_dropped, UNKNOWN, log.following)
        self._log = log
        self._is_always_cut = bool((log.lengths == log.time_limit).mean() > 0.5)

    def at_own_times(self, steps: np.ndarray) -> "_Steps":
        log = self._log
        left = (log.horizon - log.times[steps]).clip(1) * (log.time_limit is not None)
        return _Steps(steps, left)

    def at_any_times(self, steps: np.ndarray, rng: np.random.Generator) -> "_Steps":
        """Where few episodes reach their time limit, a step has to stand for later ones too."""
        if self._log.time_limit is None or self._is_always_cut:
            return self.at_own_times(steps)
        return _Steps(steps, rng.integers(1, self._log.horizon + 1, len(steps)))

    def following(self, steps: "_Steps") -> np.ndarray:
        return np.where(steps.left == 1, TERMINAL, self._following[steps.numbers])

    def logged(self, steps: "_Steps") -> np.ndarray:
        return self._joined(steps.numbers, steps.left, self._logged, steps.numbers)

    def policy_mean(
        self, function: Callable[[np.ndarray], np.ndarray], states: np.ndarray, left: np.ndarray
    ) -> np.ndarray:
        """Return the mean of a function of rows over the policy's choices. 0 where no state is."""
        positions, choices = np.nonzero(self._weights[states.clip(0)])
        index = states.clip(0)[positions], choices
        values = function(self._joined(index[0], left[positions], self._chosen, index))
        weights = self._weights[index] * (states >= 0)[positions]
        firsts = np.searchsorted(positions, np.arange(len(states)))
        return np.add.reduceat((values.T * weights).T, firsts)

    def _joined(
        self, states: np.ndarray, left: np.ndarray, actions: Summary, index: Any
    ) -> np.ndarray:
        numbers = self._states.numbers[states], actions.numbers[index], left.clip(0)[:, None]
        categories = self._states.categories[states], actions.categories[index]
        return np.hstack([*numbers, *categories], dtype=np.float32)


def _beside_usual(
    summary: Summary, action: tuple[np.ndarray, ...], usual: tuple[np.ndarray, ...]
) -> Summary:
    """Add how the action differs from the policy's most usual one, which a summary may not show."""
    differs = action[0] != usual[0]
    gaps = action[1] - usual[1]
    extra = [differs.any(1), differs.sum(1), gaps, gaps**2]
    return summary._replace(numbers=np.column_stack([summary.numbers, *extra]).astype(np.float32))


def fit_network(log: Log, model: Model, choices: Choices, rng: np.random.Generator) -> QFit:
    """Fit on all folds of episodes but one, correct on that one, and average over the folds."""
    examples = _Examples(log, model, choices, rng)
    episode_count = len(log.starts)
    fold_count = min(_FOLDS, episode_count)
    folds = (rng.permutation(episode_count) % fold_count)[log.episodes]
    fits = []
    for fold in range(fold_count):
        network = _train(log, examples, np.flatnonzero(folds != fold), rng)
        fits.append(_correct(log, examples, network, np.flatnonzero(folds == fold), rng))

    values = np.array([fit.value for fit in fits])
    return QFit(
        value=float(values.mean()),
        influences=np.mean([fit.influences for fit in fits], 0),
        q=np.choose(folds, [fit.q for fit in fits]),
        v=np.choose(folds, [fit.v for fit in fits]),
        spread=float(values.std(ddof=1)) / math.sqrt(fold_count),
    )


def _train(log: Log, examples: _Examples, steps: np.ndarray, rng: np.random.Generator) -> Model:
    """Learn the policy's Q from these steps. The network has one action, so its Q is its V."""

    def draw(count: int) -> _Steps:
        own, other = np.split(rng.choice(steps, count), 2)
        return _mixed(examples.at_own_times(own), examples.at_any_times(other, rng))

    first_rows = examples.logged(draw(_SAMPLE))
    model = _new_network(first_rows.shape[1], examples.category_sizes, int(rng.integers(2**31)))
    model.normalizer.update(first_rows)
    start_at_zero(model, log.rewards[steps])
    learner = QLearner(model, QSettings(minibatch_size=_MINIBATCH, target_rate=_TARGET_RATE))
    size = _ROUND * _MINIBATCH
    only_action = LegalSets(model.spec.actions, size)
    only_action.append(np.ones((size, 1), np.float32), lambda row: None, nowhere)
    no_parts = np.zeros((size, 1), np.int64), np.zeros((size, 0), np.float32)

    decaying = [x for x in learner.online.network.actor.layers.parameters() if x.ndim == 2]
    least, most = _plausible_values(log)
    rounds = min(max(len(steps) // 8, _LEAST_ROUNDS), _MOST_ROUNDS)
    with training_threads([learner.online.engine], None):
        for done in range(rounds):
            drawn = draw(size)
            following = examples.following(drawn)
            next_values = examples.policy_mean(partial(_q, model), following, drawn.left - 1)
            next_values = next_values.clip(least, most)
            inputs = model.normalizer.apply(examples.logged(drawn))
            batch = Minibatch(inputs, only_action, np.arange(size), *no_parts)
            lr = _LR * min(2 * (1 - done / rounds), 1)
            with torch.no_grad():
                for weight in decaying:
                    weight.mul_(1 - lr * _WEIGHT_DECAY * _ROUND)
            learner.regress(
                batch, log.rewards[drawn.numbers] + next_values, following != UNKNOWN, lr
            )
    return model


def _plausible_values(log: Log) -> tuple[float, float]:
    """Return bounds that stop Q from running away where the network extrapolates.

    A log can show a policy to be much worse than any of its episodes, but not much better.
    """
    totals = np.cumsum(log.rewards[::-1])[::-1]
    after_episode = np.append(totals[log.starts[1:]], 0)
    to_go = np.append(totals - after_episode[log.episodes], 0)
    span = float(np.ptp(to_go))
    least = min(to_go.min() - 3 * span, log.horizon * log.rewards.mean())
    most = to_go.max() + span / 4
    if not (log.rewards > 0).any():
        most = 0.0
    elif log.time_limit is not None and log.rewards.mean() > 0:
        most = max(most, log.horizon * log.rewards.mean())
    return float(least), float(most)


def _mixed(first: _Steps, second: _Steps) -> _Steps:
    return _Steps(*(np.stack(x, 1).ravel() for x in zip(first, second, strict=True)))


def _q(network: Model, rows: np.ndarray) -> np.ndarray:
    return network.value_scale * network.engine.values(network.normalizer.apply(rows))


def _new_network(width: int, category_sizes: list[int], seed: int) -> Model:
    parts: list[spaces.Space] = [spaces.Box(-np.inf, np.inf, (width - len(category_sizes),))]
    if category_sizes:
        parts.append(spaces.MultiDiscrete(category_sizes))
    spec = PolicySpec(spaces.Tuple(parts), spaces.Discrete(1), MaskSource("none"))
    return Model(spec, _NETWORK, seed=seed)


@with_torch_defaults
@torch.no_grad()
def _features(network: Model, rows: np.ndarray) -> np.ndarray:
    """Return Q, a one, and the last hidden layer."""
    inputs = network.normalizer.apply(rows)
    hidden = network.network.actor(torch.from_numpy(inputs))
    q = network.value_scale * network.network.value(hidden)
    return torch.cat([q, torch.ones_like(q), hidden], 1).double().numpy()


def _correct(
    log: Log, examples: _Examples, network: Model, numbers: np.ndarray, rng: np.random.Generator
) -> QFit:
    """Add the network's errors on these steps to its value, as often as the policy meets them."""
    own = examples.at_own_times(numbers)
    steps = _mixed(own, examples.at_any_times(numbers, rng))
    following = examples.following(steps)
    features = partial(_features, network)
    taken = features(examples.logged(steps))
    after = examples.policy_mean(features, following, steps.left - 1)
    v = examples.policy_mean(partial(_q, network), *own)
    is_first = log.times[numbers] == 0
    firsts = examples.policy_mean(features, numbers[is_first], own.left[is_first])
    q = taken[::2, 0]

    # Solve for the change of the last layer that leaves no error along any of its features.
    is_known = following != UNKNOWN
    errors = (log.rewards[steps.numbers] + after[:, 0] - taken[:, 0])[is_known]
    taken, after = taken[is_known, 1:], after[is_known, 1:]
    whitening = _whitening(taken)
    taken, after, starts = taken @ whitening, after @ whitening, firsts[:, 1:] @ whitening
    flow = taken.T @ (taken - after) / len(taken)
    length = log.time_limit or log.lengths.mean()
    damping = (_DAMPING / length) ** 2
    inverse = np.linalg.solve(flow.T @ flow + damping * np.eye(len(flow)), flow.T)
    change = inverse @ (taken.T @ errors / len(taken))
    weights = taken @ (starts.mean(0) @ inverse) / len(taken)

    first_values = firsts[:, 0] + starts @ change
    value = float(first_values.mean())
    residuals = errors - (taken - after) @ change
    effects = np.bincount(steps.numbers[is_known], weights * residuals, len(log))
    effects[numbers[is_first]] += (first_values - value) / len(first_values)
    return QFit(
        value=value,
        influences=log.sum_by_episode(effects),
        q=np.bincount(numbers, q, len(log)),
        v=np.bincount(numbers, v, len(log)),
    )


def _whitening(features: np.ndarray) -> np.ndarray:
    """Return the matrix that makes these features uncorrelated, and no larger than 1."""
    variances, directions = np.linalg.eigh(features.T @ features / len(features))
    return directions / np.sqrt(variances.clip(0) + _RIDGE * features.var(0).mean() + 1e-12)
