"""`evaluate`: play whole episodes and report their returns, alone or beside a baseline's."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from maskrl.envs.make import EnvSet
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.errors import SettingsError
from maskrl.evaluation.config import EvalConfig
from maskrl.evaluation.copies import Copies
from maskrl.evaluation.greedy_check import warn_if_greedy_is_worse
from maskrl.evaluation.multi_agent import play_multi_agent
from maskrl.evaluation.player import EvalPlayer
from maskrl.evaluation.result import Evaluation
from maskrl.evaluation.search import Search, policy_behind
from maskrl.evaluation.single_agent import play_single_agent
from maskrl.interop.load import load_player
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team, group_of
from maskrl.rollout.callbacks import Callbacks, CallbacksArgument
from maskrl.spec.doubt import Doubt, warn_of
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rows import content_of
from maskrl.spec.rules import RuleArgument, as_rules
from maskrl.spec.spaces import plain
from maskrl.spec.structure import DECLARATIONS, Structure, checked_declarations
from maskrl.validation import as_order, whole_number

_COMPARED_STEPS = 3
"""How many steps at the start of each episode `DeterminismCheck` compares."""


def evaluate(
    policy: Any,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool | None = None,
    env_config: Mapping[str, Any] | None = None,
    mask: MaskArgument = None,
    callbacks: CallbacksArgument = None,
    max_steps: int | None = None,
    binary_mask: BinaryMask = "pairs",
    on_empty_mask: Any = None,
    rule: RuleArgument = None,
    order: Sequence[str | int] | None = None,
    joint_mask: bool | None = None,
    opponent: Any = None,
    seats: Sequence[Any] | None = None,
    baseline: Any = None,
    random_opening: int = 0,
    num_envs: int | None = None,
    **declarations: Any,
) -> Evaluation:
    """Play whole episodes without learning, and report their returns.

    The same seed gives every player the same episodes.

    Args:
        policy: A `Policy` or `Team`, or its folder; a `Search`; `"random"` for random legal play;
            or a controller, which is a function or an object with an `act` method. Its
            parameters may be any of `obs`, `info`, `env`, `mask` and `agent`, and its actions are
            checked against the mask. One that takes `observations` acts for all agents at once.
        env: The environment, in any form that `PPO` takes.
        episodes: How many to play.
        seed: The episodes' seeds and the player's draws are derived from it.
        deterministic: Whether `policy` takes its greedy action, or draws one. Left out, it draws
            against an opposing policy, as that does, and else is greedy. A few more episodes are
            then sampled, unless `env` is an instance, to warn if greedy is clearly worse.
        env_config: The arguments for the environment's constructor.
        mask: Where the mask is, if not where it was in training or where it is detected.
        callbacks: As for `PPO`. Their metrics end up in `Evaluation.metrics`.
        max_steps: Truncate episodes at this length.
        binary_mask: As for `PPO`, for a player that is no `Policy`. A policy keeps its own.
        on_empty_mask: As for `PPO`. Left out, a policy's own setting applies, or else "error".
        rule: As for `PPO`, for a player that is no `Policy`.
        order: As for `PPO`, for a player that is no `Policy`.
        joint_mask: As for `PPO`, for a player that is no `Policy`.
        opponent: With several agents: any kind of player, to play the other seats. Without one,
            `policy` plays for all agents, and a return is the sum of theirs.
        seats: The agents that `policy` plays in turn against the opponent. An entry may be a list
            of agents that play together.
        baseline: Any kind of player, to play the same episodes. See `Evaluation.difference`.
        random_opening: Against an opponent: begin each game with this many steps of random legal
            moves, and play each opening once from every seat. Both policies are then greedy,
            unless `deterministic` is False.
        num_envs: How many episodes to play at once, each on its own copy of the environment. Left
            out, it is up to 32 where that gives the same results sooner, and 1 with a controller
            or callbacks, which may hold state.
        **declarations: `ignore`, `candidates` and what else declares sets, as for `PPO`, for a
            player that is no `Policy`.

    Returns:
        Each episode's return, with their mean and its confidence interval.
    """
    policy = load_player(policy)
    opponent = load_player(opponent)
    _checked_structure(opponent, rule, order, joint_mask)  # Refuses a rule that it lacks.
    eval_config = make_eval_config(
        policy,
        episodes,
        seed,
        callbacks,
        deterministic=deterministic,
        mask=mask,
        max_steps=max_steps,
        binary_mask=binary_mask,
        on_empty_mask=on_empty_mask,
        rule=rule,
        order=order,
        joint_mask=joint_mask,
        **declarations,
    )
    random_opening = whole_number("random_opening", random_opening, 0)
    eval_config = replace(eval_config, random_opening=random_opening, on_doubt=_MaskWarnings())
    with opening_envs(env, env_config, num_envs, eval_config) as (env_set, eval_config):
        if baseline is None:
            result = play(policy, env_set, eval_config, opponent, seats)
        else:
            result = compare(policy, load_player(baseline), env_set, eval_config, opponent, seats)
        if not env_set.borrowed:  # The user's instance may keep statistics or videos of episodes.
            warn_if_greedy_is_worse(policy, env_set, eval_config, result, play)
        return result


@contextmanager
def opening_envs(
    env: Any, env_config: Mapping[str, Any] | None, num_envs: int | None, config: EvalConfig
) -> Iterator[tuple[EnvSet, EvalConfig]]:
    """Build or borrow the environment. Also yields the config with which `play` gets copies."""
    with closing(Copies(env, env_config, num_envs, config.callbacks.has_hooks)) as copies:
        yield copies.first, replace(config, copies=copies)


class _MaskWarnings:
    """Warnings of whatever may get an illegal action past the mask, one of each kind."""

    def __init__(self) -> None:
        self._kinds_left = {"changed action", "hidden mask", "action space"}

    def __call__(self, doubt: Doubt) -> None:
        if doubt.kind in self._kinds_left:
            self._kinds_left.remove(doubt.kind)
            warn_of(doubt)


def make_eval_config(
    player: Any,
    episodes: int,
    seed: int,
    callbacks: CallbacksArgument,
    /,
    *,
    deterministic: bool | None = None,
    mask: MaskArgument = None,
    max_steps: int | None = None,
    binary_mask: BinaryMask = "pairs",
    on_empty_mask: Any = None,
    rule: RuleArgument = None,
    order: Sequence[str | int] | None = None,
    joint_mask: bool | None = None,
    **unknown: Any,
) -> EvalConfig:
    """Check the arguments that other functions share with `evaluate`, and return their config.

    They may also declare sets and durations, which hold for a player that is no policy.
    """
    declared = checked_declarations(unknown)
    if "candidates_part" in unknown:
        declared["candidates_part"] = unknown["candidates_part"]
    if unknown.keys() - declared.keys():
        name = min(unknown.keys() - declared.keys())
        raise SettingsError(
            f"There is no argument {name!r} here. Those shared with evaluate are deterministic, "
            "mask, max_steps, binary_mask, on_empty_mask, rule, order, joint_mask, num_envs, "
            f"{', '.join(DECLARATIONS)}."
        )
    if isinstance(player, Policy):
        trained = player._model.spec.structure
        for name in declared.keys() - {"duration"}:
            if declared[name] not in (None, getattr(trained, name)):
                raise SettingsError(f"A policy reads sets as it was trained to. Leave {name} out.")
    return EvalConfig(
        episodes=whole_number("episodes", episodes, 1),
        seed=whole_number("seed", seed, 0),
        callbacks=Callbacks(callbacks),
        deterministic=None if deterministic is None else bool(deterministic),
        max_steps=None if max_steps is None else whole_number("max_steps", max_steps, 1),
        like=player.policy if isinstance(player, Search) else None,
        mask=mask,
        binary_mask=binary_mask,
        structure=replace(_checked_structure(player, rule, order, joint_mask), **declared),
        on_empty_mask=on_empty_mask,
    )


def _checked_structure(
    player: Any, rule: RuleArgument, order: Sequence[str | int] | None, joint_mask: bool | None
) -> Structure:
    """Return the structure that the arguments describe. A policy must have its rules already."""
    structure = Structure(as_rules(rule), as_order(order), joint_mask)
    if not structure.rules or not isinstance(player, Policy | Team):
        return structure
    trained_rules = []
    for policy in group_of(player).policies().values():
        trained_rules += policy._model.spec.structure.to_json()["rules"]
    if any(wanted not in trained_rules for wanted in structure.to_json()["rules"]):
        raise SettingsError("A policy plays by its own rules. Add one with load(path, rule=...).")
    return structure


def play(
    player: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    opponent: Any = None,
    seats: Sequence[Any] | None = None,
) -> Evaluation:
    """Evaluate a player that has been loaded, on environments that have been made."""
    if seats is not None and opponent is None:
        raise SettingsError('seats= needs an opponent for the others, such as opponent="random".')
    if eval_config.random_opening and opponent is None:
        raise SettingsError("random_opening= is for games against an opponent. Name one.")
    if env_set.adapter_class is not None:
        return play_multi_agent(player, env_set, eval_config, opponent, seats)
    if opponent is not None:
        raise SettingsError(f"An opponent needs several agents, and {env_set.name} has one.")
    player = _unwrap_team(player)
    eval_config = replace(eval_config, like=_unwrap_team(eval_config.like))
    return play_single_agent(player, env_set, eval_config)


def _unwrap_team(player: Any) -> Any:
    """Return a team's only policy, and any other kind of player as it is."""
    if not isinstance(player, Team):
        return player
    if len(player) != 1:
        raise SettingsError(
            f"The environment has one agent, and the team has the policies {list(player)}. "
            "Pick one, as team[name]."
        )
    return player[next(iter(player))]


def compare(
    player: Any,
    baseline: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    opponent: Any = None,
    seats: Sequence[Any] | None = None,
) -> Evaluation:
    """Evaluate a player and a baseline on the same episodes.

    If one of them has no masks and rules of its own, it takes those of the other.
    """
    check_repeatable(env_set)
    like = next((x for x in map(policy_behind, (player, baseline)) if x is not None), None)
    eval_config = replace(eval_config, like=like, on_decisions=DeterminismCheck())
    result = play(player, env_set, eval_config, opponent, seats)
    baseline_result = play(baseline, env_set, eval_config, opponent, seats)
    return replace(result, baseline=baseline_result)


def check_repeatable(env_set: EnvSet) -> None:
    """Raise if the environments cannot be made to play the same episodes twice."""
    if env_set.is_vector:
        raise SettingsError("A vector environment does not repeat its episodes. Give a single one.")


class DeterminismCheck:
    """A `DecisionHook` that warns, once, if episodes that are compared as the same one are not.

    The same seed and the same first actions must lead to the same observation and rewards.
    """

    def __init__(self) -> None:
        self._state_by_history: dict[tuple[Any, ...], int] = {}
        self._has_warned = False

    def __call__(
        self, eval_player: EvalPlayer, reader: ObsReader, due: DecisionBatch, actions: list[Any]
    ) -> None:
        for position, features in zip(due.slots, due.features, strict=True):
            slot = reader.slots[position]
            env_slot = slot.whole
            if env_slot.length >= _COMPARED_STEPS or self._has_warned:
                continue
            past_actions = repr(plain(env_slot.action_history))
            # Players with different specs read the same state into rows of different lengths.
            history = (env_slot.seed, slot.agent, reader.spec.width, past_actions)
            state = hash((content_of(features), slot.total_reward))
            if self._state_by_history.setdefault(history, state) != state:
                self._has_warned = True
                warnings.warn(
                    f"Seed {env_slot.seed} gave two different episodes, so the scores that are "
                    "compared also differ by luck. `maskrl check` says what to mend.",
                    stacklevel=2,
                )
