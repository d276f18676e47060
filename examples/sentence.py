"""A whole sentence as one action, under a grammar and a mask for each position.

Each episode gives every word a score, and bars a few words from each position. The reward is the
sentence's total score. An automaton keeps it grammatical, and an end token lets it be short.
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np

import maskrl
from maskrl import rules

KINDS = {
    "end": ["."],
    "article": ["the", "a", "every"],
    "adjective": ["old", "red", "shy"],
    "noun": ["cat", "dog", "fox", "owl"],
    "verb": ["sees", "likes", "bites", "finds"],
}
WORDS = [word for words in KINDS.values() for word in words]
LENGTH, END, ACCEPT = 8, 0, 7

# article [adjective] noun verb article [adjective] noun
MOVES = [
    {"article": 1},
    {"adjective": 2, "noun": 3},
    {"noun": 3},
    {"verb": 4},
    {"article": 5},
    {"adjective": 6, "noun": ACCEPT},
    {"noun": ACCEPT},
    {},
]
TRANSITIONS = np.array([[moves.get(k, -1) for k in KINDS for _ in KINDS[k]] for moves in MOVES])
GRAMMAR = [rules.Automaton(TRANSITIONS, [ACCEPT]), rules.EndToken(END, required=True)]


class Poet(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (len(WORDS),))
    action_space = gym.spaces.MultiDiscrete([len(WORDS)] * LENGTH)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.scores = self.np_random.uniform(-1, 1, len(WORDS)).astype(np.float32)
        self.mask = np.ones((LENGTH, len(WORDS)), bool)
        for position in self.mask:
            position[self.np_random.integers(1, len(WORDS), 2)] = False
        return self.scores, {"action_mask": self.mask}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        state, sentence = 0, action[: action.tolist().index(END)]
        for position, word in enumerate(sentence):
            state = TRANSITIONS[state, word]
            if state < 0 or not self.mask[position, word]:
                raise ValueError(f"illegal sentence {action}")
        if state != ACCEPT:
            raise ValueError(f"unfinished sentence {action}")
        return self.scores, float(self.scores[sentence].sum()), True, False, {}


def best_sentence(env: Poet) -> np.ndarray:
    """The exact optimum, by dynamic programming over the automaton's states."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    finished = []
    for allowed in env.mask[:-1]:
        longer = [
            (total + env.scores[word], TRANSITIONS[state, word], [*words, word])
            for state, (total, words) in best.items()
            for word in np.flatnonzero(allowed & (TRANSITIONS[state] >= 0))
        ]
        best = {state: (total, words) for total, state, words in sorted(longer)}
        finished += [best[ACCEPT]] if ACCEPT in best else []
    words = max(finished)[1]
    return np.array(words + [END] * (LENGTH - len(words)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80_000)
    steps = parser.parse_args().steps

    ppo = maskrl.PPO(Poet, rule=GRAMMAR, num_envs=256, lr=2e-3, epochs=2, total_steps=steps, seed=0)
    policy = ppo.learn(steps).policy

    print(" ".join(WORDS[word] for word in policy.act(*Poet().reset(seed=0))))
    for name, player in [("policy", policy), ("optimum", best_sentence), ("random", "random")]:
        print(f"{name:8}", maskrl.evaluate(player, Poet, episodes=300, rule=GRAMMAR))


if __name__ == "__main__":
    main()
