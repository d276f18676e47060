"""Taxi's exact score: the greedy return from each of its 300 starts, with no sampling."""

from typing import Any

import gymnasium as gym
import numpy as np

import maskrl


def taxi_id() -> str:
    """v3 in Gymnasium 1.0, v4 later."""
    return max(name for name in gym.registry if name.startswith("Taxi-v"))


def optimal_actions() -> np.ndarray:
    """The best action in each state, by value iteration."""
    taxi: Any = gym.make(taxi_id()).unwrapped
    outcomes = np.array([[x[0] for x in state.values()] for state in taxi.P.values()], float)
    _, following, rewards, ends = np.moveaxis(outcomes, 2, 0)
    values = np.zeros(len(outcomes))
    for _ in range(100):
        q = rewards + (1 - ends) * values[following.astype(int)]
        values = q.max(1)
    return q.argmax(1)


def masks() -> np.ndarray:
    taxi: Any = gym.make(taxi_id()).unwrapped
    return np.array([taxi.action_mask(state) for state in range(taxi.observation_space.n)])


def exact_return(policy: maskrl.Policy) -> float:
    legal = masks()
    return return_of_actions(policy.act_batch(list(range(len(legal))), mask=legal))


def return_of_actions(actions: np.ndarray) -> float:
    env = gym.make(taxi_id())
    taxi: Any = env.unwrapped
    returns = []
    for state in np.flatnonzero(taxi.initial_state_distrib):
        total = 0.0
        for _ in range(env.spec.max_episode_steps):
            ((_, state, reward, done),) = taxi.P[state][actions[state]]
            total += reward
            if done:
                break
        returns.append(total)
    return float(np.mean(returns))
