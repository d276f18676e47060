"""`maskrl eval`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from maskrl.cli.common import reporting, shared_options, with_code
from maskrl.cli.eval_common import as_plain, recorded_env
from maskrl.cli.values import pairs_of, value_of
from maskrl.errors import SettingsError

if TYPE_CHECKING:
    from maskrl.evaluation.result import Evaluation


@click.command("eval")
@click.argument("folder", type=Path, metavar="DIR")
@click.option("--episodes", type=click.IntRange(1), default=100, metavar="N", help="Default: 100.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default: 0.")
@click.option("--sample", is_flag=True, help="Draw actions in place of taking the likeliest.")
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Cut episodes here.")
@click.option(
    "--opponent",
    metavar="PLAYER",
    help="With several agents: a folder, random, or module:name. Default: random in a contest.",
)
@click.option("--seat", "seats", multiple=True, metavar="AGENT", help="Play only here. Repeatable.")
@click.option("--baseline", metavar="PLAYER", help="Compare with this player. Default: random.")
@click.option("--video", type=Path, metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
@click.option(
    "--on-empty-mask",
    type=value_of,
    metavar="ANSWER",
    help="error, allow_all or a fallback action. Default: as in training.",
)
@shared_options()
def evaluate(
    folder: Path,
    episodes: int,
    seed: int,
    sample: bool,
    max_steps: int | None,
    seats: tuple[str, ...],
    env: str | None,
    env_config: tuple[str, ...],
    as_json: bool,
    video: Path | None,
    on_empty_mask: Any,
    **flags: Any,
) -> None:
    """Score a policy beside a random legal player on the same episodes, or against an opponent."""
    with reporting(as_json) as report:
        from maskrl.diagnostics.video import record_video
        from maskrl.envs.make import make_envs
        from maskrl.evaluation.config import EvalConfig
        from maskrl.evaluation.evaluate import compare, play
        from maskrl.interop.load import load, load_player
        from maskrl.rollout.callbacks import Callbacks

        values = with_code({name: value for name, value in flags.items() if value})
        callbacks, opponent = Callbacks(values.pop("callbacks", None)), values.pop("opponent", None)
        baseline = load_player(values.pop("baseline", "random"))
        policy = load(folder, **values)
        config = pairs_of("--env-config", env_config) if env_config else None
        name, config, is_contest = recorded_env(folder.expanduser(), env, config)
        eval_config = EvalConfig(
            episodes,
            seed,
            callbacks,
            not sample,
            max_steps,
            on_empty_mask=on_empty_mask,
            like=policy,
        )
        if video is not None:
            rival = load_player(opponent or ("random" if is_contest or seats else None))
            record_video(policy, name, config, eval_config, video, rival, seats or None)
        with closing(make_envs(name, config, None)) as env_set:
            if opponent is None and not (is_contest or seats):
                if is_paired := flags["baseline"] and not env_set.is_vector:
                    both = compare(policy, baseline, env_set, eval_config)
                    mine, other = replace(both, baseline=None), cast("Evaluation", both.baseline)
                else:
                    mine, other = (play(who, env_set, eval_config) for who in (policy, baseline))
                if not _is_zero_sum(other):
                    key = "baseline" if flags["baseline"] else "random"
                    result = {"env": name, **as_plain(mine), key: as_plain(other)}
                    lines = [
                        f"policy        {mine}",
                        f"{'baseline' if flags['baseline'] else 'random legal':14}{other}",
                    ]
                    if is_paired:
                        difference = both.difference
                        result["difference"] = as_plain(difference)
                        lines.append(f"difference    {difference}")
                    report(result, "\n".join(lines))
                    return
            if flags["baseline"]:
                raise SettingsError("In a contest, name the other player with --opponent.")
            mine = play(
                policy, env_set, eval_config, load_player(opponent or "random"), seats or None
            )
        against = flags["opponent"] or "random"
        lines = [f"against {against}: {mine}", *(f"as {k}: {v}" for k, v in mine.by_seat.items())]
        report({"env": name, "opponent": against, **as_plain(mine)}, "\n".join(lines))


def _is_zero_sum(result: "Evaluation") -> bool:
    is_decided = any(any(own.returns) for own in result.by_seat.values())
    return is_decided and all(abs(total) < 1e-9 for total in result.returns)
