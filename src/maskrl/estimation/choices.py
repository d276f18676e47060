"""What the policy that is valued would do in each state of a log."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from maskrl.data import trees
from maskrl.data.table import as_logged
from maskrl.engine.obs_batch import IllegalAction, LegalActions, ObsBatch
from maskrl.errors import DataError, SpaceError
from maskrl.estimation.log import Log, StateBlock
from maskrl.policy.likelihood import encode_all, policy_log_probs, uniform_log_probs
from maskrl.policy.model import Model
from maskrl.policy.scripted import AgentView, Script, draw_uniformly
from maskrl.spec.spaces import assemble
from maskrl.spec.spec import PolicySpec

_DRAWS = 4
"""How many actions stand for a policy that draws, where they are too many to list."""
_MOST_LISTED = 8
_TRIAL_STATES = 300
"""In how many states a controller is asked twice, to see whether it draws."""

Actions = tuple[np.ndarray, np.ndarray]
"""Discrete and continuous parts, with a row for each state."""


class Choices(NamedTuple):
    """A few actions for each state, with the probability that the policy takes each."""

    discrete: np.ndarray
    continuous: np.ndarray
    """Both (states, choices, parts). The first choice is the policy's most usual one."""
    weights: np.ndarray
    """(states, choices). Each row adds up to 1."""
    log_probs: np.ndarray | None
    """The policy's log-probability of each logged action. None if it has no density."""


def choices_of_policy(log: Log, model: Model, greedy: bool, rng: np.random.Generator) -> Choices:
    rnn_states = _rnn_states_along(log, model)

    def blocks() -> Iterator[StateBlock]:
        for block in log.state_blocks():
            block.obs.rnn_states = None if rnn_states is None else rnn_states[block.indices]
            yield block

    def act(obs: ObsBatch, noise: np.ndarray | None) -> Actions:
        sample = model.engine.sample(obs, noise)
        actions = obs.spec.actions
        clipped = sample.continuous.copy()
        for column in np.flatnonzero(~actions.squashed).tolist():  # As the environment gets them.
            clipped[:, column] = clipped[:, column].clip(*actions.stored_range(column))
        return sample.discrete, clipped

    if greedy:
        return _with_frequencies(log, [[act(block.obs, None)] for block in blocks()])
    return _drawn(
        log,
        blocks(),
        usual=lambda obs: act(obs, None),
        draw=lambda obs: act(obs, model.noise(rng, len(obs.features))),
        score=lambda obs, taken: policy_log_probs(model, obs, taken),
    )


def choices_at_random(log: Log, rng: np.random.Generator) -> Choices:
    def draw(obs: ObsBatch) -> Actions:
        return draw_uniformly(obs, rng)

    return _drawn(log, log.state_blocks(), draw, draw, lambda _, taken: uniform_log_probs(taken))


def choices_of_controller(log: Log, script: Script, rng: np.random.Generator) -> Choices:
    """Ask a controller in each state, in the log's order. One that draws is asked several times."""

    def ask(block: StateBlock, rows: slice = slice(None)) -> Actions:
        views = [_view_of(log, block, row) for row in range(len(block.indices))[rows]]
        try:
            return encode_all(log.spec.actions, script(block.obs.take(rows), views, rng))
        except SpaceError as error:
            error.add_note("maskrl: that is the controller's answer there. The log's row is sound.")
            raise
        except (KeyError, IndexError) as error:
            error.add_note(
                "maskrl: a log gives a controller its obs, and of the info the mask alone."
            )
            raise

    answers = [[ask(block)] for block in log.state_blocks()]
    again = ask(next(log.state_blocks()), slice(_TRIAL_STATES))
    first = answers[0][0]
    if not all(np.array_equal(x[:_TRIAL_STATES], y) for x, y in zip(first, again, strict=True)):
        for _ in range(_DRAWS - 1):
            for of_block, block in zip(answers, log.state_blocks(), strict=True):
                of_block.append(ask(block))
    return _with_frequencies(log, answers)


def follow_log(log: Log, block: StateBlock) -> LegalActions:
    """Return the logged actions of a block of steps, with what they were chosen from."""
    try:
        return block.obs.follow(log.discrete[block.indices], log.continuous[block.indices])
    except IllegalAction as illegal:
        raise DataError(
            f"{block.obs.locate(illegal.row)}: the logged value of "
            f"{log.spec.actions.part_name(illegal.part)} is not legal under the policy's rules. "
            "Give a log that was made under them."
        ) from None


def _view_of(log: Log, block: StateBlock, row: int) -> AgentView:
    """Return what a controller sees. Of the info, a log keeps the mask alone."""
    table = log.table
    source = table.source
    table_row = block.table_rows[row]
    obs = as_logged(trees.take(table.columns[block.role], [table_row]), table.observation_space)
    obs = table.with_sets(trees.take(obs, 0))
    info = {}
    if source.place in ("obs", "info") and "mask" in table.columns:
        mask = trees.take(table.columns["mask" if block.role == "obs" else "next_mask"], table_row)
        if table.recorded or source.listed:
            mask = _unflattened(log.spec, block.obs.flat_mask[row].astype(np.int8))
        if source.place == "obs":
            obs = trees.with_node(obs, source.keys, mask)
        else:
            info[source.keys[0]] = mask
    return AgentView(obs, info, env=None, agent=None)


def _unflattened(spec: PolicySpec, flat_mask: np.ndarray) -> Any:
    """Return a flat mask in the form that an environment is likeliest to have given it."""
    actions = spec.actions
    if spec.source.listed and actions.discrete_count == 1:
        return np.flatnonzero(flat_mask) + actions.starts[0]
    for parts, columns in spec.joint.columns.items():
        if len(parts) == actions.discrete_count:
            axes = spec.joint.trained_axes[0] if spec.joint.trained_axes else parts
            return flat_mask[columns].reshape(actions.sizes).transpose(axes)
    if spec.joint.columns or not isinstance(actions.space, spaces.Dict | spaces.Tuple):
        return flat_mask
    edges = {
        x.keys: actions.offsets[[x.parts.start, x.parts.stop]]
        for x in actions.leaves
        if x.is_discrete
    }
    return assemble(
        actions.space, lambda keys: flat_mask[slice(*edges[keys])] if keys in edges else None
    )


def _with_frequencies(log: Log, answers: list[list[Actions]]) -> Choices:
    """Take a policy to be what it has answered. `answers` are by block, and then by round."""
    discrete, continuous = _stacked(answers)
    is_same = (discrete[:, :, None] == discrete[:, None]).all(3)
    is_same &= (continuous[:, :, None] == continuous[:, None]).all(3)
    by_frequency = np.argsort(-is_same.sum(2), axis=1, kind="stable")[..., None]
    discrete = np.take_along_axis(discrete, by_frequency, 1)
    continuous = np.take_along_axis(continuous, by_frequency, 1)

    log_probs = None
    if not log.spec.actions.continuous_count:
        with np.errstate(divide="ignore"):
            log_probs = np.log((discrete[: len(log)] == log.discrete[:, None]).all(2).mean(1))
    weights = np.full(discrete.shape[:2], 1 / discrete.shape[1])
    return Choices(discrete, continuous, weights, log_probs)


def _drawn(
    log: Log,
    blocks: Iterator[StateBlock],
    usual: Callable[[ObsBatch], Actions],
    draw: Callable[[ObsBatch], Actions],
    score: Callable[[ObsBatch, LegalActions], np.ndarray],
) -> Choices:
    """Return the choices of a policy that has probabilities: all actions, or a few draws."""
    actions = log.spec.actions
    sizes = actions.sizes.tolist()
    can_list = not actions.continuous_count and np.prod(sizes, dtype=float) <= _MOST_LISTED
    can_list &= not log.spec.constraints
    answers = []
    weights = []
    log_probs = []
    for block in blocks:
        obs = block.obs
        count = len(block.indices)
        if block.role == "obs":
            log_probs.append(score(obs, follow_log(log, block)))
        of_block = [usual(obs)]
        weights_of_block = [np.zeros(count)]
        if can_list:
            for action in np.ndindex(*sizes):
                is_legal = obs.flat_mask[:, actions.offsets[:-1] + action].min(1) > 0
                listed = np.where(is_legal[:, None], action, of_block[0][0]), of_block[0][1]
                of_block.append(listed)
                weights_of_block.append(is_legal * np.exp(score(obs, obs.follow(*listed))))
        else:
            of_block += [draw(obs) for _ in range(_DRAWS)]
            weights_of_block += [np.full(count, 1 / _DRAWS)] * _DRAWS
        answers.append(of_block)
        weights.append(np.stack(weights_of_block, 1))
    all_weights = np.concatenate(weights)
    all_weights /= all_weights.sum(1, keepdims=True)
    return Choices(*_stacked(answers), all_weights, np.concatenate(log_probs))


def _stacked(answers: list[list[Actions]]) -> Actions:
    discrete, continuous = (
        np.concatenate([np.stack([x[kind] for x in of_block], 1) for of_block in answers])
        for kind in range(2)
    )
    return discrete, continuous


def _rnn_states_along(log: Log, model: Model) -> np.ndarray | None:
    """Return what the policy would remember in each state, had it seen the log's episode."""
    if not model.network.rnn_state_size:
        return None
    inputs = np.concatenate([model.normalizer.apply(x.obs.features) for x in log.state_blocks()])
    states = np.zeros((log.state_count, model.network.rnn_state_size), np.float32)
    steps = log.starts
    while len(steps := steps[log.following[steps] >= 0]):
        following = log.following[steps]
        states[following] = model.engine.next_rnn_states(inputs[steps], states[steps])
        steps = following[following < len(log)]
    return states
