"""`maskrl rank`: a round robin, with Elo ratings."""

import math
from itertools import permutations
from pathlib import Path
from typing import Any

import click

import maskrl
from maskrl.cli.common import (
    command_output,
    parse_flags,
    parse_player,
    passed_flags,
    shared_options,
)
from maskrl.cli.eval_common import env_of_run, evaluation_to_json, search_option
from maskrl.cli.values import env_config_of
from maskrl.errors import SettingsError, say


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="PLAYERS")
@click.option(
    "--games", type=click.IntRange(2), default=100, metavar="N", help="Of each pair. Default: 100."
)
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Default: 0.")
@click.option(
    "--random-opening",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Begin each game with N random legal moves, and let policies play greedily.",
)
@search_option
@shared_options(["env", "env-config", "mask", "encoder", "network", "rule", "device", "json"])
def rank(
    names: tuple[str, ...],
    games: int,
    seed: int,
    random_opening: int,
    search: int | None,
    env: str | None,
    env_config: tuple[str, ...],
    as_json: bool,
    **flags: Any,
) -> None:
    """Let each of some players meet each other from every seat, and rate them.

    \b
    maskrl rank runs/a runs/b random bots.py:minimax --env open_spiel/connect_four
    maskrl rank runs/a/earlier/* --random-opening 2
    """
    with command_output(as_json) as report:
        from maskrl.evaluation.ranking import rate

        if len(set(names)) < max(len(names), 2):
            raise SettingsError("Give two or more players, each once: maskrl rank A B --env GAME")
        players = [parse_player(name) for name in names]
        folders = [Path(x).expanduser() for x in players if isinstance(x, str) and x != "random"]
        for_load = parse_flags(passed_flags(flags))
        for index, player in enumerate(players):
            if isinstance(player, str) and player != "random":
                policy = maskrl.load(player, **for_load)
                players[index] = policy if search is None else maskrl.Search(policy, search)
        config = env_config_of(env_config)
        if env is None and not folders:
            raise SettingsError("--env is missing: maskrl rank A B --env GAME")
        if env is None:
            env, config, _ = env_of_run(folders[0], env, config)

        matches = {}
        for first, second in permutations(range(len(names)), 2):
            result = matches[first, second] = maskrl.evaluate(
                players[first],
                env,
                opponent=players[second],
                episodes=math.ceil(games / 2),
                seed=2 * seed + (first > second),
                random_opening=random_opening,
                env_config=config,
                mask=for_load.get("mask"),
            )
            counts = f"{result.wins} wins, {result.draws} draws, {result.losses} losses"
            say(f"{names[first]} against {names[second]}: {counts}.")

        ratings = sorted(
            zip(names, rate(matches, len(names)), strict=True), key=lambda x: -x[1].elo
        )
        width = max(map(len, ["player", *names]))
        lines = [f"{'player':{width}}     Elo    95% interval   score  payoff"]
        for name, (elo, (low, high), score, payoff) in ratings:
            interval = f"{low:+.0f} to {high:+.0f}"
            lines.append(f"{name:{width}} {elo:+7.0f} {interval:>15} {score:7.1%} {payoff:+7.2f}")
        if any(result.replays > games / 4 for result in matches.values()):
            lines.append("Some pairs mostly replayed one game. Vary them with --random-opening 2.")
        pairs = [
            {"player": names[first], "opponent": names[second], **evaluation_to_json(result)}
            for (first, second), result in matches.items()
        ]
        rows = [{"player": name, **rating._asdict()} for name, rating in ratings]
        report({"env": env, "ratings": rows, "matches": pairs}, "\n".join(lines))
