"""How strong the game players are, with default settings, on one thread.

`connect_four` trains AlphaZero, and plays it against two searchers. `kuhn_poker` and `leduc_poker`
train PPO with `equilibrium=True`. `speed` times the search, and `tour` compares it with `best_of`.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyspiel

import maskrl
from examples import tour
from examples.opponents import MCTS, AlphaBeta
from maskrl.envs.open_spiel import GameFactory, Observer
from maskrl.evaluation.exploitability import GameTree

CONNECT_FOUR = "open_spiel/connect_four"
MINUTES = {"connect_four": 30.0, "kuhn_poker": 2.0, "leduc_poker": 20.0, "tour": 2.0, "speed": 0.1}


class StopAfter(maskrl.Callback):
    """Ends training by the clock, evaluations and checkpoints included."""

    def __init__(self, minutes: float) -> None:
        self.deadline = time.perf_counter() + 60 * minutes

    def on_update(self, trainer: Any, metrics: dict[str, float]) -> bool:
        return time.perf_counter() > self.deadline


def trained(algorithm: Any, env: Any, minutes: float, **settings: Any) -> Any:
    with algorithm(env, callbacks=StopAfter(minutes), progress=False, **settings) as trainer:
        print(f"{trainer.learn(10**12).steps:,} steps in {minutes:g} minutes", flush=True)
    return trainer.policy


def threats(count: int = 2000) -> list[tuple[Any, int]]:
    """Positions of random play with the one column that has to be blocked, and no win at hand."""
    game = pyspiel.load_game("connect_four")
    rng = np.random.default_rng(0)
    found: list[tuple[Any, int]] = []
    while len(found) < count:
        state = game.new_initial_state()
        while not state.is_terminal():
            legal = state.legal_actions()
            if not any(wins(state, action) for action in legal):
                # A column is threatened if it wins after any move that is in another one.
                columns = [
                    column
                    for column in legal
                    if (others := [x for x in legal if x != column])
                    and wins(state.child(others[0]), column)
                ]
                if len(columns) == 1:
                    found.append((state.clone(), columns[0]))
            state.apply_action(rng.choice(legal))
    return found


def wins(state: Any, action: int) -> bool:
    return not state.is_terminal() and any(state.child(action).returns())


def blocked_share(team: Any) -> float:
    states, columns = zip(*threats(), strict=True)
    observer = Observer(states[0].get_game())
    observations = [observer.observe(state, state.current_player()) for state in states]
    return float(np.mean(team["shared"].act_batch(observations) == columns))


def score(player: Any, opponent: Any, games: int) -> str:
    result = maskrl.evaluate(
        player, CONNECT_FOUR, opponent=opponent, episodes=games, random_opening=2
    )
    points = (result.wins + result.draws / 2) / games
    return f"{points:.1%} ({result.wins} wins, {result.draws} draws, {result.losses} losses)"


def connect_four(team: Any, games: int) -> None:
    print(f"blocks without search: {blocked_share(team):.1%}")
    for name, opponent in [("alpha-beta", AlphaBeta), ("MCTS", MCTS)]:
        print(f"against {name}, without search: {score(team, opponent(), games)}")
        print(f"against {name}, with 400: {score(maskrl.Search(team, 400), opponent(), games)}")


def speed(team: Any) -> None:
    """Time whole calls of `Search.act` beside OpenSpiel's own search, in turns."""
    states = []
    for opening in np.random.default_rng(0).integers(7, size=(100, 4)).tolist():
        states.append(pyspiel.load_game("connect_four").new_initial_state())
        for action in opening:
            states[-1].apply_action(action)
    players = {"Search": maskrl.Search(team, 400), "OpenSpiel's MCTS, no network": MCTS(400)}
    for _ in range(3):
        for name, player in players.items():
            player.act(states[0])
            started = time.perf_counter()
            for state in states:
                player.act(state)
            print(f"{name}: {400 * len(states) / (time.perf_counter() - started):,.0f} a second")


def tours(policy: Any, episodes: int) -> None:
    evaluate = partial(maskrl.evaluate, env=tour.Tour, episodes=episodes)
    greedy = evaluate(policy)
    print(f"greedy: {-greedy.mean_return:.3f}")
    for simulations in (32, 200):
        started = time.perf_counter()
        length = -evaluate(maskrl.Search(policy, simulations)).mean_return
        seconds = (time.perf_counter() - started) / episodes
        print(f"search with {simulations}: {length:.3f} in {seconds:.2f} s")
    for attempts in (64, 256):
        started = time.perf_counter()
        best = [maskrl.best_of(policy, tour.Tour, attempts, seed=x) for x in greedy.seeds]
        length = -np.mean([x.total_reward for x in best])
        seconds = (time.perf_counter() - started) / episodes
        print(f"best of {attempts}: {length:.3f} in {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=MINUTES)
    parser.add_argument(
        "--out", type=Path, required=True, help="a run that is there is only scored"
    )
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", type=json.loads, default={}, help="changes, as JSON")
    arguments = parser.parse_args()
    task = arguments.task
    algorithm, env, settings = {
        "connect_four": (maskrl.AlphaZero, CONNECT_FOUR, {}),
        "speed": (maskrl.AlphaZero, CONNECT_FOUR, {"hidden": (64, 64)}),
        "tour": (maskrl.PPO, tour.Tour, tour.SETS),
    }.get(task, (maskrl.PPO, f"open_spiel/{task}", {"equilibrium": True}))
    if not arguments.out.exists():
        settings = settings | arguments.settings | {"seed": arguments.seed, "out": arguments.out}
        trained(algorithm, env, arguments.minutes or MINUTES[task], threads=1, **settings)

    policy = maskrl.load(arguments.out)
    if task == "connect_four":
        connect_four(policy, arguments.games)
    elif task == "speed":
        speed(policy)
    elif task == "tour":
        tours(policy, arguments.games)
    else:
        rows = map(json.loads, (arguments.out / "metrics.jsonl").read_text().splitlines())
        values = [row["eval/exploitability"] for row in rows if "eval/exploitability" in row]
        course = " ".join(f"{x:.3f}" for x in values[:: max(len(values) // 12, 1)])
        last = GameTree.if_small(GameFactory(pyspiel.load_game(task))()).exploitability(policy)
        print(f"exploitability: {course}; of the last policy {last:.4f}")


if __name__ == "__main__":
    main()
