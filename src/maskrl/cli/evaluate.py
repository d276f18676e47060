"""`maskrl eval`: scores a saved policy beside a baseline, or against an opponent."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import click

from maskrl.cli.common import command_output, parse_flags, shared_options
from maskrl.cli.eval_common import env_of_run, evaluation_to_json, search_option
from maskrl.cli.values import env_config_of, parse_value
from maskrl.errors import SettingsError

if TYPE_CHECKING:
    from maskrl.envs.make import EnvSet
    from maskrl.evaluation.config import EvalConfig
    from maskrl.evaluation.result import Evaluation


@click.command("eval")
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--episodes", type=click.IntRange(1), default=100, metavar="N", help="Default: 100.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default: 0.")
@click.option(
    "--sample",
    is_flag=True,
    help="Draw actions in place of taking the greedy ones. Default against a policy.",
)
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Cut episodes here.")
@click.option(
    "--opponent",
    metavar="PLAYER",
    help="With several agents: a folder, random, or module:name. Default: random in a zero-sum "
    "game.",
)
@click.option("--seat", "seats", multiple=True, metavar="AGENT", help="Play only here. Repeatable.")
@click.option(
    "--random-opening",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Begin each game with N random legal moves, and let both policies play greedily.",
)
@click.option(
    "--num-envs",
    type=click.IntRange(1),
    metavar="N",
    help="Episodes to play at once. Default: up to 32, where that changes no result.",
)
@click.option("--baseline", metavar="PLAYER", help="Compare with this player. Default: random.")
@click.option("--video", type=Path, metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
@click.option(
    "--on-empty-mask",
    type=parse_value,
    metavar="ANSWER",
    help="error, allow_all or a fallback action. Default: as in training.",
)
@search_option
@shared_options(["vec-normalize"])
@shared_options()
def evaluate(
    folder: Path,
    episodes: int,
    seed: int,
    sample: bool,
    max_steps: int | None,
    seats: tuple[str, ...],
    random_opening: int,
    num_envs: int | None,
    env: str | None,
    env_config: tuple[str, ...],
    as_json: bool,
    video: Path | None,
    on_empty_mask: Any,
    search: int | None,
    **flags: Any,
) -> None:
    """Score a policy beside a random legal player on the same episodes, or against an opponent."""
    with command_output(as_json) as report:
        from maskrl.diagnostics.video import record_video
        from maskrl.evaluation.config import EvalConfig
        from maskrl.evaluation.evaluate import opening_envs, play
        from maskrl.evaluation.greedy_check import warn_if_greedy_is_worse
        from maskrl.evaluation.search import Search
        from maskrl.interop.load import load, load_player
        from maskrl.rollout.callbacks import Callbacks

        values = parse_flags({name: value for name, value in flags.items() if value})
        callbacks = Callbacks(values.pop("callbacks", None))
        opponent = values.pop("opponent", None)
        baseline = load_player(values.pop("baseline", "random"))
        has_named_baseline = bool(flags["baseline"])
        policy = load(folder, **values)
        env_name, config, is_zero_sum = env_of_run(
            folder.expanduser(), env, env_config_of(env_config)
        )
        if opponent is None and (is_zero_sum or seats or random_opening):
            opponent = "random"
        eval_config = EvalConfig(
            episodes=episodes,
            seed=seed,
            callbacks=callbacks,
            deterministic=False if sample else None,
            random_opening=random_opening,
            max_steps=max_steps,
            on_empty_mask=on_empty_mask,
            like=policy,
        )
        if search is not None:
            if sample:
                raise SettingsError(
                    "A search picks its action, and draws none. Leave --sample out."
                )
            policy = Search(policy, search, seed=seed)
        if video is not None:
            record_video(
                policy, env_name, config, eval_config, video, load_player(opponent), seats or None
            )

        with opening_envs(env_name, config, num_envs, eval_config) as (env_set, eval_config):
            if opponent is None:
                is_paired = has_named_baseline and not env_set.is_vector
                scores = _play_beside_baseline(policy, baseline, env_set, eval_config, is_paired)
                if not _looks_zero_sum(scores.baseline):
                    result, text = _describe_comparison(scores, has_named_baseline)
                    report({"env": env_name, **result}, text)
                    warn_if_greedy_is_worse(policy, env_set, eval_config, scores.policy, play)
                    return
                opponent = "random"  # Returns that always sum to 0 say nothing about the policy.
            if has_named_baseline:
                raise SettingsError("In a contest, name the other player with --opponent.")
            evaluation = play(policy, env_set, eval_config, load_player(opponent), seats or None)
        result, text = _describe_match(evaluation, flags["opponent"] or "random")
        report({"env": env_name, **result}, text)


class _Comparison(NamedTuple):
    """The results of a policy and of a baseline in the same environment."""

    policy: "Evaluation"
    baseline: "Evaluation"
    difference: "Evaluation | None"
    """The first less the second, episode by episode, if the episodes were paired."""


def _play_beside_baseline(
    policy: Any, baseline: Any, env_set: "EnvSet", eval_config: "EvalConfig", is_paired: bool
) -> _Comparison:
    from maskrl.evaluation.evaluate import compare, play

    if not is_paired:
        return _Comparison(
            policy=play(policy, env_set, eval_config),
            baseline=play(baseline, env_set, eval_config),
            difference=None,
        )
    paired = compare(policy, baseline, env_set, eval_config)
    return _Comparison(
        policy=replace(paired, baseline=None),
        baseline=cast("Evaluation", paired.baseline),
        difference=paired.difference,
    )


def _looks_zero_sum(evaluation: "Evaluation") -> bool:
    """Tell whether some agent had a return, and yet all returns summed to 0 in every episode."""
    has_returns = any(any(seat.returns) for seat in evaluation.by_seat.values())
    return has_returns and all(abs(total) < 1e-9 for total in evaluation.returns)


def _describe_comparison(
    scores: _Comparison, has_named_baseline: bool
) -> tuple[dict[str, Any], str]:
    """Return the scores as JSON and as text."""
    baseline_key = "baseline" if has_named_baseline else "random"
    baseline_label = "baseline" if has_named_baseline else "random legal"
    result = evaluation_to_json(scores.policy)
    result[baseline_key] = evaluation_to_json(scores.baseline)
    lines = [f"{'policy':14}{scores.policy}", f"{baseline_label:14}{scores.baseline}"]
    if scores.difference is not None:
        result["difference"] = evaluation_to_json(scores.difference)
        lines.append(f"{'difference':14}{scores.difference}")
    return result, "\n".join(lines)


def _describe_match(evaluation: "Evaluation", opponent_name: str) -> tuple[dict[str, Any], str]:
    """Return the results against an opponent as JSON and as text."""
    lines = [f"against {opponent_name}: {evaluation}"]
    lines += [f"as {seat}: {scores}" for seat, scores in evaluation.by_seat.items()]
    return {"opponent": opponent_name, **evaluation_to_json(evaluation)}, "\n".join(lines)
