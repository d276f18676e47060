"""Learning from masked history, as RLlib's JsonWriter leaves it.

One machine works through a queue, and every waiting job costs its weight for each unit of time.
The history is scripted: on most days the first job in the queue went first, and on some the one
with the most weight per unit of time, which is optimal. BC copies the habit, MARWIL the best days.
"""

import argparse
import base64
import json
import pickle
from pathlib import Path
from typing import Any

import gymnasium as gym
import lz4.frame
import numpy as np

import maskrl

JOBS = 6


class Queue(gym.Env):
    action_space = gym.spaces.Discrete(JOBS)
    observation_space = gym.spaces.Dict(
        observations=gym.spaces.Box(0, 1, (2 * JOBS,)),
        action_mask=gym.spaces.Box(0, 1, (JOBS,)),
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.durations, self.weights = self.np_random.uniform(0.1, 1, (2, JOBS))
        self.waiting, self.time, self.late = np.ones(JOBS, np.float32), 0.0, 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        if not self.waiting[action]:
            raise ValueError(f"job {action} is done")
        cost = self.durations[action] * self.weights @ self.waiting
        self.waiting[action] = 0
        self.time += self.durations[action]
        self.late += self.time > 2 and self.weights[action] > 0.5
        return self._observe(), -cost, not self.waiting.any(), False, {}

    def _observe(self) -> dict:
        features = np.float32([self.durations * self.waiting, self.weights * self.waiting]).ravel()
        return {"observations": features, "action_mask": self.waiting.copy()}


def optimal(obs: dict) -> int:
    durations, weights = obs["observations"].reshape(2, JOBS)
    return int((weights / np.maximum(durations, 1e-9)).argmax())


def write_history(path: Path, days: int, seed: int = 0) -> None:
    """One episode a line, with string ids and packed observations that are a dict for each step."""

    def packed(steps: list[dict]) -> str:
        plain = np.array([{key: x.tolist() for key, x in obs.items()} for obs in steps])
        return base64.b64encode(lz4.frame.compress(pickle.dumps(plain))).decode()

    env, rng = Queue(), np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for day in range(days):
            is_careful = rng.random() < 0.35
            seen, actions, rewards = [env.reset(seed=int(rng.integers(2**31)))[0]], [], []
            for _ in range(JOBS):
                actions.append(optimal(seen[-1]) if is_careful else int(env.waiting.argmax()))
                obs, reward, *_ = env.step(actions[-1])
                seen.append(obs)
                rewards.append(reward)
            line = {
                "type": "SampleBatch",
                "eps_id": [f"day-{day}"] * JOBS,
                "obs": packed(seen[:-1]),
                "new_obs": packed(seen[1:]),
                "actions": actions,
                "rewards": rewards,
                "terminateds": [t == JOBS - 1 for t in range(JOBS)],
            }
            file.write(json.dumps(line) + "\n")


def late_jobs(episode: maskrl.EpisodeEnd) -> dict[str, int]:
    return {"late_jobs": episode.env.late}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=4000)
    parser.add_argument("--out", type=Path, default="runs/history")
    arguments = parser.parse_args()
    write_history(arguments.out / "logs" / "output-0.json", arguments.days)

    data = maskrl.read_dataset(arguments.out / "logs")
    players: dict[str, Any] = {"optimum": optimal}
    for name, beta in [("BC", 0.0), ("MARWIL", 1.0)]:
        trainer = maskrl.MARWIL(
            data, beta=beta, hidden=(256, 256), eval_env=Queue, callbacks=late_jobs, seed=0
        )
        players[name] = trainer.learn(epochs=30).policy
    print(f"log      mean return {data.returns.mean():.2f}")
    for name, player in players.items():
        print(f"{name:8}", maskrl.evaluate(player, Queue, episodes=2000, callbacks=late_jobs))


if __name__ == "__main__":
    main()
