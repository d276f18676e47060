"""The policy that made a log: how likely its actions were, and what it never did."""

import math
from typing import NamedTuple

import numpy as np

from maskrl.algorithms.marwil.marwil import MARWILLearner
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers.offline import OfflineBuffer
from maskrl.engine.threads import training_threads
from maskrl.estimation.choices import Choices, follow_log
from maskrl.estimation.log import Log
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.likelihood import policy_log_probs, uniform_log_probs
from maskrl.policy.model import Model
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.offline import EpochProgress

CLONE_SETTINGS = {"beta": 0.0, "label_smoothing": 0.0, "patience": 4, "attention_layers": 1}
"""A clone that is to give probabilities, and soon."""
_MOST_STEPS = 1_000_000
_MOST_STEPS_WITH_SETS = 300_000
_MOST_EPOCHS = 100

_RARE = 0.005
"""An action is one that the log never took if it is less likely than all but this share of those
that it did take, and by far."""
_FAR = math.log(20)


class LoggingPolicy(NamedTuple):
    log_probs: np.ndarray
    """The log-probability of each logged action."""
    unseen_share: float
    """How often the policy that is valued would do, in the log's states, what was never done."""
    excess: float = 0.0
    """How much more often that policy agrees with the log than the logged probabilities allow."""


def from_logged(log_probs: np.ndarray, choices: Choices) -> LoggingPolicy:
    """The ratios of probabilities have a mean of 1, less the share of what is never logged."""
    assert choices.log_probs is not None
    ratios = np.exp(choices.log_probs - log_probs)
    shortfall = 1 - float(ratios.mean())
    if abs(shortfall) <= 3 * ratios.std() / math.sqrt(len(ratios)):
        shortfall = 0.0
    return LoggingPolicy(log_probs, unseen_share=max(shortfall, 0.0), excess=max(-shortfall, 0.0))


def by_cloning(
    log: Log,
    model: Model,
    buffer: OfflineBuffer,
    settings: MARWILSettings,
    choices: Choices,
    rng: np.random.Generator,
) -> LoggingPolicy:
    """Fit a new model to the log by behaviour cloning, and ask it."""
    _clone(model, buffer, settings, rng)
    # Among discrete actions, what counts is the probability beside that of a random one.
    is_discrete = not log.spec.actions.continuous_count
    logged, of_logged, of_choices = [], [], []
    for block in log.state_blocks():
        if block.role != "obs":
            break
        discrete, continuous = choices.discrete[block.indices], choices.continuous[block.indices]
        taken = [follow_log(log, block)]
        taken += [
            block.obs.follow(discrete[:, x], continuous[:, x]) for x in range(discrete.shape[1])
        ]
        log_probs = np.stack([policy_log_probs(model, block.obs, x) for x in taken], 1)
        logged.append(log_probs[:, 0])
        scores = log_probs - is_discrete * np.stack([uniform_log_probs(x) for x in taken], 1)
        of_logged.append(scores[:, 0])
        of_choices.append(scores[:, 1:])

    least = float(np.quantile(np.concatenate(of_logged), _RARE))
    threshold = min(least, -_FAR) if is_discrete else least - 1
    is_unseen = np.concatenate(of_choices) < threshold
    unseen_share = float((choices.weights[: len(log)] * is_unseen).sum()) / len(log)
    return LoggingPolicy(np.concatenate(logged), unseen_share)


def _clone(
    model: Model, buffer: OfflineBuffer, settings: MARWILSettings, rng: np.random.Generator
) -> None:
    warn_of = OddValueWarnings.for_policy(SINGLE_AGENT, model.spec)
    learner = MARWILLearner(model, buffer, settings, warn_of)
    most_steps = _MOST_STEPS if model.spec.sets is None else _MOST_STEPS_WITH_SETS
    with training_threads([model.engine], None):
        for _ in range(min(math.ceil(most_steps / buffer.training_steps), _MOST_EPOCHS)):
            learner.update(EpochProgress(0, lambda steps: None), 0, rng)
            if learner.early_stopping.has_stalled:
                break
    learner.early_stopping.use_best()
