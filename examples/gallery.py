"""Other people's environments, unedited, each beside a baseline.

Needs: pip install ".[gallery]"
"""

import argparse
import copy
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


def against_random(env: Any, steps: int, games: int, **settings: Any) -> Scores:
    team = trained(env, steps, self_play=True, eval_every=steps, **settings)
    return {"against random": maskrl.evaluate(team, env, opponent="random", episodes=games)}


def leduc(steps: int = 300_000) -> Scores:
    return against_random("classic/leduc_holdem-v4", steps, min(steps // 20, 10_000))


def othello(steps: int = 400_000) -> Scores:
    import shimmy

    return against_random(
        lambda: shimmy.OpenSpielCompatibilityV0(game_name="othello"), steps, min(steps // 100, 500)
    )


def chess(steps: int = 20_000) -> Scores:
    """Speed and legality only. An illegal move would end the game with -1 for its player."""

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
