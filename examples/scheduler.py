"""A scheduler's whole job: record a dispatching rule, clone it, fine-tune, schedule unseen shops.

Training is on random shops of 15 jobs and 15 machines. Taillard's ten of that size are never seen
before they are scored. Needs: pip install JSSEnv
"""

import argparse
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from JSSEnv import dispatching, envs

import maskrl

SIZE = 15
UNSEEN = [Path(envs.__file__).parent / "instances" / f"ta{number:02}" for number in range(1, 11)]
MOST_WORK_REMAINING = dispatching.get_rule("MWR")


class Shops(gym.Env):
    """Each episode is one of these JSSEnv shops, picked by its seed.

    JSSEnv's features and reward suit learning one shop by heart: they leave out what a job still
    has to do. So jobs are described here, and a step costs what it adds to an estimate of the
    makespan. The costs of an episode add up to its makespan, less a constant.
    """

    def __init__(self, paths: list[Path]) -> None:
        self.paths, self.action_space = paths, gym.spaces.Discrete(SIZE + 1)
        jobs = gym.spaces.Box(-np.inf, np.inf, (SIZE, 7))
        self.observation_space = gym.spaces.Dict(
            jobs=jobs, action_mask=gym.spaces.MultiBinary(SIZE + 1)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.shop = envs.JssEnv({"instance_path": self.paths[(seed or 0) % len(self.paths)]})
        return self.observe(self.shop.reset()), {}

    def step(self, action: int) -> Any:
        before, (obs, _, *ends) = self.estimate, self.shop.step(action)
        return self.observe(obs), before - self.estimate, *ends

    def observe(self, obs: dict) -> dict:
        shop, (machines, hours) = self.shop, self.shop.instance_matrix.transpose(2, 0, 1)
        to_do = hours * (shop.solution < 0)
        job_left = to_do.sum(1) + shop.time_until_finish_current_op_jobs
        busy = shop.time_until_available_machine
        machine_left = np.bincount(machines.ravel(), to_do.ravel()) + busy
        self.estimate = (
            shop.current_time_step + np.linalg.norm([job_left, machine_left], 4, 1).max()
        )
        done = shop.todo_time_step_job
        now, then = ((np.arange(SIZE), np.minimum(done + x, SIZE - 1)) for x in (0, 1))
        waiting = np.bincount(machines[now], to_do[now], SIZE) + busy
        jobs = [job_left - job_left.mean(), job_left, hours[now], hours[then], done]
        jobs += [machine_left[machines[then]] - machine_left.mean(), waiting[machines[then]]]
        return {"jobs": np.stack(jobs, 1, dtype=np.float32), "action_mask": obs["action_mask"]}


def random_shops(folder: Path, count: int) -> list[Path]:
    """As Taillard drew his: a random route for each job, and durations from 1 to 99."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, paths = np.random.default_rng(0), [folder / str(index) for index in range(count)]
    for path in paths:
        jobs = [
            np.stack([rng.permutation(SIZE), rng.integers(1, 100, SIZE)], 1).ravel()
            for _ in range(SIZE)
        ]
        np.savetxt(path, jobs, "%d", header=f"{SIZE} {SIZE}", comments="")
    return paths


def rule(env: Shops) -> int:
    return MOST_WORK_REMAINING(env.shop)


def makespan(episode: maskrl.EpisodeEnd) -> dict[str, float]:
    return {"makespan": episode.env.shop.last_time_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100, help="to record, and to compare on")
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--out", type=Path, default="runs/scheduler")
    arguments = parser.parse_args()
    shops, log = random_shops(arguments.out / "shops", 1200), arguments.out / "rule.parquet"
    training = {"paths": shops[:1000]}

    maskrl.record(
        rule, Shops, log, env_config=training, episodes=arguments.episodes, overwrite=True
    )
    clone = maskrl.BC(log, candidates="obs.jobs", decoder_size=64, seed=0).learn(epochs=10).policy
    settings = {"total_steps": arguments.steps, "gamma": 1.0, "entropy_coef": 0.0}
    policy = (
        maskrl.PPO(Shops, env_config=training, init=clone, seed=0, **settings)
        .learn(arguments.steps)
        .policy
    )
    policy.save(arguments.out / "policy")

    print("Makespan on unseen random shops, less the rule's on the same ones:")
    for name, player in [("clone", clone), ("policy", policy)]:
        result = maskrl.evaluate(
            player,
            Shops(shops[1000:]),
            baseline=rule,
            episodes=2 * arguments.episodes,
            callbacks=makespan,
        )
        (low, high), mean = (
            result.difference.interval_of("makespan"),
            result.difference.metrics["makespan"],
        )
        print(
            f"  {name:7}{result.metrics['makespan']:.0f}, {mean:+.0f} ({low:+.0f} to {high:+.0f})"
        )

    print(f"Mean makespan on Taillard's ten, once and as the best of {arguments.samples}:")
    by_makespan: dict[str, Any] = {"metric": "makespan", "mode": "min", "callbacks": makespan}
    for name, player in [("rule", rule), ("policy", policy)]:
        bests = [
            maskrl.best_of(player, Shops([path]), arguments.samples, **by_makespan)
            for path in UNSEEN
        ]
        print(
            f"  {name:7}{np.mean([x.scores[0] for x in bests]):.0f}, "
            f"{np.mean([min(x.scores) for x in bests]):.0f}"
        )
    print(
        f"The best schedule for {UNSEEN[-1].name} starts with the jobs {bests[-1].actions[:SIZE]}"
    )


if __name__ == "__main__":
    main()
