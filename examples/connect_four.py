"""OpenSpiel's Connect Four by AlphaZero, scored against alpha-beta from both seats.

Needs: pip install ".[open-spiel]"
"""

import argparse
import runpy
from pathlib import Path

import maskrl

GAME = "open_spiel/connect_four"
AlphaBeta = runpy.run_path(str(Path(__file__).with_name("opponents.py")))["AlphaBeta"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--games", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    trainer = maskrl.AlphaZero(GAME, total_steps=arguments.steps, seed=arguments.seed)
    team = trainer.learn(arguments.steps).policy
    for name, player in [("alone", team), ("searching", maskrl.Search(team, simulations=400))]:
        result = maskrl.evaluate(
            player, GAME, opponent=AlphaBeta(depth=4), episodes=arguments.games, random_opening=2
        )
        print(f"{name:10}", result)


if __name__ == "__main__":
    main()
