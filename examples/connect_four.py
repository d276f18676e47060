"""PettingZoo's Connect Four by self-play, scored against a random legal player in both seats.

Needs: pip install "pettingzoo[classic]"
"""

import argparse

import maskrl

ENV = "classic/connect_four-v3"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600_000)
    parser.add_argument("--games", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ppo = maskrl.PPO(
        ENV,
        self_play=True,
        gamma=0.9,  # A quick win counts for more, and a loss is put off.
        total_steps=arguments.steps,
        eval_every=50_000,
        seed=arguments.seed,
    ).learn(arguments.steps)
    result = maskrl.evaluate(ppo.policy, ENV, opponent="random", episodes=arguments.games, seed=1)
    print("both seats", result)
    for seat, own in result.by_seat.items():
        print(f"{seat:10}", own)


if __name__ == "__main__":
    main()
