"""Train Gymnasium's Taxi under its action mask, save, reload and print the score."""

import argparse

import gymnasium as gym

import maskrl

TAXI = max(name for name in gym.registry if name.startswith("Taxi-v"))  # v3 in Gymnasium 1.0.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    parser.add_argument("--out", default="runs/taxi-example", help="replaced on each run")
    arguments = parser.parse_args()

    # total_steps lets the learning rate decay, which steadies the last policy.
    with maskrl.PPO(
        TAXI, seed=0, total_steps=arguments.steps, out=arguments.out, overwrite=True
    ) as ppo:
        ppo.learn(steps=arguments.steps)

    policy = maskrl.load(arguments.out)
    print("policy       ", maskrl.evaluate(policy, TAXI, episodes=1000))
    print("random legal ", maskrl.evaluate("random", TAXI, episodes=100))
    print("The best possible mean return is 7.93.")


if __name__ == "__main__":
    main()
