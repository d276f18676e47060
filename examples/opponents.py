"""Scripted opponents for games, as controllers: two that search."""

from typing import Any

import numpy as np
import pyspiel


class AlphaBeta:
    """Looks so many moves ahead in an OpenSpiel game for two, and draws lots among the best.

    `heuristic(state, player)` values a position at that depth, from -1 to 1. Without one, only wins
    and losses count, and sooner ones for more.
    """

    def __init__(self, depth: int = 4, heuristic: Any = None, seed: int = 0) -> None:
        self.depth = depth
        self.heuristic = heuristic or (lambda state, player: 0.0)
        self.rng = np.random.default_rng(seed)

    def act(self, env: Any) -> int:
        state = getattr(env, "game_state", env)
        player = state.current_player()
        best_action, best = -1, -np.inf
        for action in self.rng.permutation(state.legal_actions()).tolist():
            value = self.value(state.child(action), player, self.depth - 1, best, np.inf)
            if value > best:
                best_action, best = action, value
        return best_action

    def value(self, state: Any, player: int, depth: int, alpha: float, beta: float) -> float:
        if state.is_terminal():
            return state.player_return(player) * (2 + depth)
        if not depth:
            return self.heuristic(state, player)
        is_own_turn = state.current_player() == player
        for action in state.legal_actions():
            value = self.value(state.child(action), player, depth - 1, alpha, beta)
            if is_own_turn:
                alpha = max(alpha, value)
            else:
                beta = min(beta, value)
            if alpha >= beta:
                break
        return alpha if is_own_turn else beta


class MCTS:
    """OpenSpiel's tree search with a random rollout from each leaf, and its solver for endings."""

    def __init__(self, rollouts: int = 1000, seed: int = 0) -> None:
        self.rollouts = rollouts
        self.rng = np.random.default_rng(seed)

    def act(self, env: Any) -> int:
        state = getattr(env, "game_state", env)
        seed = int(self.rng.integers(2**31))
        evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
        bot = pyspiel.MCTSBot(
            state.get_game(), evaluator, 2.0, self.rollouts, 1000, True, seed, False
        )
        return bot.step(state)
