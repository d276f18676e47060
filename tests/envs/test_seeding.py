import random

import numpy as np

from tests.toys import Pick, same_weights, trainer


def test_every_episode_gets_its_own_seed_from_the_runs():
    seeds = []
    for seed in (0, 0, 1):
        trainer(env := Pick(), seed=seed).learn(200)
        seeds.append(env.seeds)
    assert seeds[0] == seeds[1] and not set(seeds[0]) & set(seeds[2])
    assert len(set(seeds[0])) == len(seeds[0]) > 40 and None not in seeds[0]


def test_global_generators_are_repeatable_inside_and_untouched_outside():
    def noisy(env, obs, reward):
        return obs, reward + np.random.random() + random.random()

    before = random.getstate(), np.random.get_state()[1].tolist()
    assert same_weights(*(trainer(Pick(spoil=noisy)).learn(64).policy for _ in range(2)))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
