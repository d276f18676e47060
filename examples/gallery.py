"""Other people's environments, unedited, each beside a baseline.

Needs: pip install ".[gallery]"
"""

import argparse
import copy
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl

Scores = dict[str, Any]


def trained(env: Any, steps: int, **settings: Any) -> Any:
    with maskrl.PPO(env, seed=0, total_steps=steps, **settings) as ppo:
        return ppo.learn(steps).policy


def taxi(steps: int = 500_000) -> Scores:
    env = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"
    players = {"policy": trained(env, steps), "random": "random"}
    return {name: maskrl.evaluate(player, env, episodes=1000) for name, player in players.items()}


def self_played(env: Any, steps: int, **settings: Any) -> Any:
    return trained(env, steps, eval_every=steps, eval_episodes=2, **settings)


def leduc_rule(obs: dict[str, Any]) -> int:
    """Raise with a pair or a king, fold a jack against a raise after the flop, and else call."""
    call, bet, fold, check = range(4)
    own, public = obs["observation"][:6].reshape(2, 3)
    wishes = [check, call]
    if own @ public or own[2]:
        wishes.insert(0, bet)
    elif own[0] and public.any():
        wishes.insert(1, fold)
    return next(action for action in wishes if obs["action_mask"][action])


def leduc(steps: int = 300_000) -> Scores:
    env = "classic/leduc_holdem-v4"
    team = self_played(env, steps, equilibrium=True)
    hands = min(steps // 20, 10_000)
    return {
        f"against {name}": maskrl.evaluate(team, env, opponent=opponent, episodes=hands)
        for name, opponent in [("a rule", leduc_rule), ("random", "random")]
    }


def othello(steps: int = 60_000) -> Scores:
    env = "open_spiel/othello"
    team = maskrl.AlphaZero(env, seed=0, total_steps=steps, eval_episodes=2).learn(steps).policy
    mcts = runpy.run_path(str(Path(__file__).with_name("opponents.py")))["MCTS"](rollouts=100)
    games = {"opponent": mcts, "episodes": max(steps // 1500, 2), "random_opening": 2}
    players = {"alone": team, "searching": maskrl.Search(team, 100)}
    return {name: maskrl.evaluate(player, env, **games) for name, player in players.items()}


def takes_the_most(env: Any, mask: np.ndarray) -> int:
    """The chess move that mates, or else that takes the most valuable piece."""
    from pettingzoo.classic.chess import chess_utils

    board = env.unwrapped.board
    player = env.possible_agents.index(env.agent_selection)

    def gain(action: int) -> float:
        move = chess_utils.action_to_move(board, action, player)
        taken = board.piece_type_at(move.to_square) or 0
        board.push(move)
        is_mate = board.is_checkmate()
        board.pop()
        return 100 * is_mate + taken + np.random.random()

    return int(max(np.flatnonzero(mask), key=gain))


def chess(steps: int = 20_000) -> Scores:
    """Speed and legality above all. An illegal move would end the game with -1 for its player."""

    def illegal(episode: maskrl.EpisodeEnd) -> dict[str, bool]:
        return {
            "illegal": min(episode.returns.values()) < 0
            and not episode.env.unwrapped.board.is_game_over()
        }

    env = "classic/chess-v6"
    with maskrl.PPO(
        env, seed=0, num_envs=4, rollout_steps=256, eval_episodes=1, callbacks=illegal
    ) as ppo:
        rate = ppo.learn(steps).steps / ppo.metrics["seconds"]
    games = maskrl.evaluate(
        ppo.policy, env, episodes=max(steps // 2000, 1), deterministic=False, callbacks=illegal
    )
    alone = maskrl.check_env(env).found["steps_per_second"]
    return {
        "steps a second": f"{rate:.0f}; the environment's step alone {alone:.0f}",
        "games with an illegal move": games.metrics["illegal"],
        "against a rule that takes what it can": maskrl.evaluate(
            ppo.policy, env, opponent=takes_the_most, episodes=max(steps // 1000, 2)
        ),
    }


def knapsack(steps: int = 300_000) -> Scores:
    """Its constructor draws the items unseeded, so the factory copies one that has been seeded."""
    first = gym.make("or_gymnasium:Knapsack-v1").unwrapped
    first.randomize_params_on_reset = True
    first.reset(seed=0)
    first.randomize_params_on_reset = False
    weights, values = first.item_weights, first.item_values
    best = np.zeros(first.max_weight + 1)
    for weight, value in zip(weights, values, strict=True):
        best[weight:] = np.maximum(best[weight:], best[:-weight] + value)

    def env() -> gym.Env:
        return copy.deepcopy(first)

    def greedy(mask: np.ndarray) -> int:
        return int(np.where(mask, values / weights, -1).argmax())

    # When nothing fits, the mask is empty and any action ends the episode.
    policy = trained(env, steps, on_empty_mask=0, gamma=1.0)
    players = {"policy": policy, "greedy": greedy, "random": "random"}
    scores = {
        k: maskrl.evaluate(x, env, episodes=20, on_empty_mask=0).mean_return
        for k, x in players.items()
    }
    return scores | {"optimum": best[-1]}


def job_shop(steps: int = 400_000) -> Scores:
    """Taillard's first instance, whose optimal makespan is 1,231."""
    from JSSEnv import dispatching, envs

    config = {"instance_path": Path(envs.__file__).parent / "instances" / "ta01"}

    def makespan(episode: maskrl.EpisodeEnd) -> dict[str, float]:
        return {"makespan": episode.env.last_time_step}

    players = {
        "policy": trained(envs.JssEnv, steps, env_config=config, gamma=1.0),
        "random": "random",
    }
    players |= {name: dispatching.get_rule(name) for name in ("SPT", "FIFO", "MWR", "MOR")}
    shop = {"env_config": config, "callbacks": makespan, "episodes": 20}
    return {
        k: maskrl.evaluate(x, envs.JssEnv, **shop).metrics["makespan"] for k, x in players.items()
    }


GALLERY: dict[str, Callable[..., Scores]] = {
    x.__name__: x for x in (taxi, leduc, othello, chess, knapsack, job_shop)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=GALLERY)
    parser.add_argument("--steps", type=int)
    arguments, started = parser.parse_args(), time.perf_counter()
    for name, score in GALLERY[arguments.name](*[arguments.steps] * bool(arguments.steps)).items():
        print(f"{name}: {score}")
    print(f"seconds: {time.perf_counter() - started:.0f}")


if __name__ == "__main__":
    main()
