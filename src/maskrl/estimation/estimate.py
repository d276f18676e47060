"""`estimate`: the mean return that a policy would get, from a log of another's decisions."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from maskrl.algorithms.marwil.preparation import init_from_log
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers.offline import OfflineBuffer
from maskrl.data import trees
from maskrl.data.column_mapping import ColumnsArgument
from maskrl.data.dataset import Dataset
from maskrl.data.table import StepTable
from maskrl.envs.make import make_envs, time_limit_of
from maskrl.errors import DataError, SettingsError
from maskrl.estimation import logging_policy
from maskrl.estimation.choices import (
    Choices,
    choices_at_random,
    choices_of_controller,
    choices_of_policy,
)
from maskrl.estimation.declarations import FOR_CONTROLLERS
from maskrl.estimation.fitted import fit_network
from maskrl.estimation.importance import importance_estimates
from maskrl.estimation.log import Log, is_fragment, logged_log_probs
from maskrl.estimation.logging_policy import CLONE_SETTINGS, LoggingPolicy
from maskrl.estimation.reading import ReadingArguments, read_for, with_labels_of
from maskrl.estimation.result import Estimate
from maskrl.estimation.tabular import StateActionTable, fit_table
from maskrl.estimation.verdict import verdict
from maskrl.interop.load import load_player
from maskrl.policy.group import SINGLE_AGENT
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.scripted import needs_env, random_legal, script_for
from maskrl.policy.team import Team
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument
from maskrl.spec.spec import PolicySpec
from maskrl.training.factory.from_log import LogPolicyFactory, copy_for_log
from maskrl.training.odd_values import OddValueWarnings
from maskrl.training.setting_fields import unknown_setting
from maskrl.validation import whole_number

_SALT = 0xE571
"""Keeps our draws apart from those that made a log with the same seed."""
_MOST_STEPS = 500_000
_MOST_FEATURES = 2**27
"""A log with more steps, or more numbers in its observations, is represented by a sample."""


def estimate(
    policy: Any,
    data: Any,
    *,
    deterministic: bool | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    mask: MaskArgument = None,
    columns: ColumnsArgument = None,
    skip_bad: bool = False,
    normalized_actions: bool | None = None,
    rule: RuleArgument = None,
    **declarations: Any,
) -> Estimate:
    """Estimate the mean return that `evaluate` would give, from logs alone.

    Read `problems` before `value`. The log has to show all that its decisions were based on.

    Args:
        policy: A `Policy` or its folder, `"random"`, or a controller as for `evaluate`, whose
            parameters may be `obs`, `info` and `mask`.
        data: A `Dataset` of one agent, or anything that `read_dataset` takes.
        deterministic: Whether a `Policy` takes its greedy action, or draws one. Default: as `act`.
        max_steps: The length at which episodes are cut. Default: the time limit of `env` or of the
            recording, or the one that shows in the log.
        seed: For the networks that are fitted.
        env, env_config: Give the log's spaces and the time limit. No step is taken there.
        mask, columns, skip_bad, normalized_actions: As for `read_dataset`.
        rule, **declarations: `candidates`, `order` and what else describes sets and actions, as for
            `PPO`, for a player that is no `Policy`. A recording brings its own.
    """
    rng = np.random.default_rng([whole_number("seed", seed, 0), _SALT])
    player = _checked_player(load_player(policy), rule, declarations)
    arguments = ReadingArguments(env, env_config, mask, columns, skip_bad, normalized_actions)
    dataset = read_for(player, policy, data, arguments)
    table, notes = _table_to_use(dataset, rng)
    time_limit = _time_limit(table, env, env_config, max_steps)

    spec = None
    if isinstance(player, Policy):
        if player._model.spec.trained_source.masked and "mask" not in table.columns:
            raise DataError(
                'The policy acts under a mask, and the log has none. Name it with columns={"mask": '
                '"NAME"} (--column mask=NAME).'
            )
        table = with_labels_of(player, table)
        player = copy_for_log(player, table, keep_greedy=True, device="cpu")
        spec = player._model.spec
    settings = MARWILSettings.from_dict(CLONE_SETTINGS | declarations)
    clone, buffer = _untrained_clone(table, spec, settings, rule, seed)
    log = Log(table, clone, time_limit)
    if log.is_whole.sum() < 2:
        raise DataError(
            "estimate needs two whole episodes at least, and dozens to say much. Mark where each "
            'ends with columns={"done": "NAME"}, or if they are cut short, value their first steps '
            f"with a max_steps of up to {log.lengths.max()}."
        )
    given_log_probs = logged_log_probs(log)
    choices = _choices(player, log, deterministic, rng)
    if log.is_often_clipped:
        choices = choices._replace(log_probs=None)

    states = StateActionTable.if_states_recur(log)
    fit = fit_network(log, clone, choices, rng) if states is None else fit_table(states, choices)

    if given_log_probs is not None and choices.log_probs is not None:
        behaviour = logging_policy.from_logged(given_log_probs, choices)
    elif states is not None:
        behaviour = LoggingPolicy(np.log(states.logging_policy()[states.pairs]), unseen_share=0.0)
    else:
        behaviour = logging_policy.by_cloning(log, clone, buffer, settings, choices, rng)

    weighted = None
    if choices.log_probs is None:
        notes.append("Importance sampling is not defined for a greedy or clipped number.")
    else:
        weighted = importance_estimates(log, choices.log_probs - behaviour.log_probs, fit)
        if given_log_probs is None:
            notes.append(
                "The log lacks the probabilities of its actions, so its policy was fitted."
            )
    if isinstance(player, Policy) and player._model.network.rnn_state_size:
        notes.append(
            "The policy has memory, and fitted Q evaluation sees one observation at a time."
        )
    return verdict(log, fit, weighted, behaviour, notes)


def _checked_player(player: Any, rule: RuleArgument, declarations: Mapping[str, Any]) -> Any:
    """Return a `Policy`, or the `Script` of any other player."""
    for name in declarations.keys() - set(FOR_CONTROLLERS):
        raise unknown_setting(name, FOR_CONTROLLERS)
    if isinstance(player, Team):
        if len(player) != 1:
            raise SettingsError(
                f"estimate takes one policy, and the team has {list(player)}. Pick one."
            )
        player = player[next(iter(player))]
    if isinstance(player, Policy):
        given = [name for name, x in {"rule": rule, **declarations}.items() if x is not None]
        if given:
            raise SettingsError(f"A policy has its own rules and sets. Leave {given[0]} out.")
        return player
    script = script_for(player)
    if needs_env(script):
        raise SettingsError(
            "The controller asks for env, and a log has none. Let it decide from obs and mask."
        )
    return script


def _table_to_use(dataset: Dataset, rng: np.random.Generator) -> tuple[StepTable, list[str]]:
    """Return the log's one table, or a sample of its episodes with a note that says so."""
    table, *others = dataset._tables.values()
    if others or _has_agents_together(table):
        raise DataError(
            "The log has several agents in an episode, and cannot show how each would answer a "
            "change in another. To value one of them while the others act as logged, give its "
            "steps alone, such as data.by_policy[NAME] where that policy has one agent."
        )
    if "reward" not in table.columns:
        raise DataError(
            "the log has no rewards, which estimate needs. "
            'Name them with columns={"reward": "NAME"}.'
        )._at(table.places.of(table.order.rows[0]))

    table = table.with_ends()
    notes = []
    fragments = is_fragment(table)
    if fragments.any() and not fragments.all():
        table = table.only(~fragments)
        notes.append(f"{fragments.sum():,} episodes begin midway, and were left out.")

    width = sum(array[0].size for _, array in trees.arrays_of(table.columns["obs"]))
    most_steps = min(_MOST_STEPS, _MOST_FEATURES // max(width, 1))
    if len(table.order.rows) <= most_steps:
        return table, notes
    order = rng.permutation(table.episode_count)
    count = max(int((table.lengths[order].cumsum() <= most_steps).sum()), 2)
    sample = table.only(np.isin(np.arange(len(order)), order[:count]))
    return sample, [
        *notes,
        f"This is from {sample.episode_count:,} of its {len(order):,} episodes, drawn at random.",
    ]


def _has_agents_together(table: StepTable) -> bool:
    if len(np.unique(table.episode_agents)) < 2:
        return False
    episode_ids = table.columns["episode"][table.last_rows]
    return len(np.unique(episode_ids)) < len(episode_ids)


def _time_limit(
    table: StepTable, env: Any, env_config: Mapping[str, Any] | None, max_steps: int | None
) -> int | None:
    if max_steps is not None:
        return whole_number("max_steps", max_steps, 1)
    limit = (table.recorded or {}).get("max_steps")
    if env is not None:
        with closing(make_envs(env, env_config, None)) as env_set:
            limit = time_limit_of(env_set) or limit
    return limit


def _untrained_clone(
    table: StepTable,
    spec: PolicySpec | None,
    settings: MARWILSettings,
    rule: RuleArgument,
    seed: int,
) -> tuple[Model, OfflineBuffer]:
    """Make the model that reads the log and has its statistics, and may learn its policy."""
    factory = LogPolicyFactory(settings, (), UserCode(rule=rule), seed)
    clone, buffer = factory.build_untimed(table, spec)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(The clone|the clone|outweighs)")
        warn_of = OddValueWarnings.for_policy(SINGLE_AGENT, clone.spec)
        init_from_log(clone, buffer.windows(buffer.training), settings, warn_of)
    return clone, buffer


def _choices(
    player: Any, log: Log, deterministic: bool | None, rng: np.random.Generator
) -> Choices:
    if isinstance(player, Policy):
        return choices_of_policy(log, player._model, player._model.is_greedy(deterministic), rng)
    if player is random_legal:
        return choices_at_random(log, rng)
    return choices_of_controller(log, player, rng)
