"""`evaluate`: play whole episodes and report their returns."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from maskrl.envs.make import EnvSet, make_envs
from maskrl.errors import SettingsError
from maskrl.evaluation.config import EvalConfig, play_single_agent
from maskrl.evaluation.determinism import DeterminismCheck
from maskrl.evaluation.multi_agent import play_multi_agent
from maskrl.evaluation.result import Evaluation
from maskrl.interop.load import load_player
from maskrl.policy.policy import Policy
from maskrl.policy.team import Team
from maskrl.rollout.callbacks import Callbacks, CallbacksArgument
from maskrl.spec.masks.parser import BinaryMask
from maskrl.spec.masks.source import MaskArgument
from maskrl.spec.rules import RuleArgument, as_rules
from maskrl.spec.spec import ActionStructure
from maskrl.validation import as_order, whole_number


def evaluate(
    policy: Any,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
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
) -> Evaluation:
    """Play `episodes` episodes. The same seed gives every player the same episodes.

    Args:
        policy: A `Policy` or `Team`, or its folder; `"random"` for a random legal player; or a
            controller, which is a function or an object with an `act` method. A controller's
            parameters may be any of `obs`, `info`, `env`, `mask` and `agent`, and its actions are
            checked against the mask. One that takes `observations` acts for all agents at once.
        env: As for `PPO`.
        episodes: How many to play.
        seed: The episodes' seeds and the player's draws are derived from it.
        deterministic: Whether a policy takes its likeliest action, or draws one.
        env_config: As for `PPO`.
        mask: Where the mask is, if not where it was in training or where it is detected.
        callbacks: As for `PPO`. Their metrics end up in `Evaluation.metrics`.
        max_steps: Cut episodes at this length.
        binary_mask, rule, order, joint_mask: As for `PPO`, for a player that is no `Policy`.
            A policy keeps its own.
        on_empty_mask: As for `PPO`. Left out, a policy's own setting applies, or else "error".
        opponent: With several agents: any kind of player, to play the other seats. Without one,
            `policy` plays for all agents, and a return is the sum of theirs.
        seats: The agents that `policy` plays in turn against the opponent. An entry may be a list
            of agents that play together.
        baseline: Any kind of player, to play the same episodes. See `Evaluation.difference`.
    """
    policy, opponent = load_player(policy), load_player(opponent)
    _structure(opponent, rule, order, joint_mask)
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
    )
    with closing(make_envs(env, env_config, None)) as env_set:
        if baseline is not None:
            return compare(policy, load_player(baseline), env_set, eval_config, opponent, seats)
        return play(policy, env_set, eval_config, opponent, seats)


def compare(
    who: Any, baseline: Any, env_set: EnvSet, eval_config: EvalConfig, *against: Any
) -> Evaluation:
    """A player without masks and rules of its own takes those of the other."""
    check_repeatable(env_set)
    like = next((x for x in (who, baseline) if isinstance(x, Policy | Team)), None)
    eval_config = replace(eval_config, like=like, on_decisions=DeterminismCheck())
    own, other = (play(x, env_set, eval_config, *against) for x in (who, baseline))
    return replace(own, baseline=other)


def check_repeatable(env_set: EnvSet) -> None:
    if env_set.is_vector:
        raise SettingsError("A vector environment does not repeat its episodes. Give a single one.")


def make_eval_config(
    who: Any,
    episodes: int,
    seed: int,
    callbacks: CallbacksArgument,
    /,
    *,
    deterministic: bool = True,
    mask: MaskArgument = None,
    max_steps: int | None = None,
    binary_mask: BinaryMask = "pairs",
    on_empty_mask: Any = None,
    rule: RuleArgument = None,
    order: Sequence[str | int] | None = None,
    joint_mask: bool | None = None,
    **unknown: Any,
) -> EvalConfig:
    for name in unknown:
        raise SettingsError(
            f"There is no argument {name!r} here. Those shared with evaluate are deterministic, "
            "mask, max_steps, binary_mask, on_empty_mask, rule, order and joint_mask."
        )
    return EvalConfig(
        whole_number("episodes", episodes, 1),
        whole_number("seed", seed, 0),
        Callbacks(callbacks),
        deterministic,
        None if max_steps is None else whole_number("max_steps", max_steps, 1),
        mask=mask,
        binary_mask=binary_mask,
        structure=_structure(who, rule, order, joint_mask),
        on_empty_mask=on_empty_mask,
    )


def play(
    who: Any,
    env_set: EnvSet,
    eval_config: EvalConfig,
    opponent: Any = None,
    seats: Sequence[Any] | None = None,
) -> Evaluation:
    if seats is not None and opponent is None:
        raise SettingsError('seats= needs an opponent for the others, such as opponent="random".')
    if env_set.adapter_class is not None:
        return play_multi_agent(who, env_set, eval_config, opponent, seats)
    if opponent is not None:
        raise SettingsError(f"An opponent needs several agents, and {env_set.name} has one.")
    return play_single_agent(
        _alone(who), env_set, replace(eval_config, like=_alone(eval_config.like))
    )


def _alone(who: Any) -> Any:
    if not isinstance(who, Team):
        return who
    if len(who) != 1:
        raise SettingsError(
            f"The environment has one agent, and the team has the policies {list(who)}. "
            "Pick one, as team[name]."
        )
    return who[next(iter(who))]


def _structure(
    who: Any, rule: RuleArgument, order: Sequence[str | int] | None, joint_mask: bool | None
) -> ActionStructure:
    structure = ActionStructure(as_rules(rule), as_order(order), joint_mask)
    policies = [who[name] for name in who] if isinstance(who, Team) else [who]
    if structure.rules and isinstance(who, Policy | Team):
        own = [data for x in policies for data in x._spec.structure.to_json()["rules"]]
        if any(data not in own for data in structure.to_json()["rules"]):
            raise SettingsError(
                "A policy plays by its own rules. Add one with load(path, rule=...)."
            )
    return structure
