"""`evaluate`: play whole episodes and report their returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from maskrl.collect.callbacks import Callbacks, CallbacksArgument
from maskrl.collect.players import Player, own_spec, player_for, policy_spec
from maskrl.envs.detection import FirstLook
from maskrl.envs.opening import Opened, open_envs
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.envs.stream import Ending
from maskrl.envs.streams import stream_of
from maskrl.errors import EnvError, SettingsError
from maskrl.policy.policy import Policy
from maskrl.report.metrics import mean_by_name
from maskrl.spec.arguments import as_order, whole_number
from maskrl.spec.mask_forms import BinaryMask
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.rules import RuleArgument, as_rules
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure

ENDLESS = 100_000
"""An episode this long is taken never to end, unless `max_steps` is given."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`, with an entry for each episode in the lists."""

    returns: list[float]
    lengths: list[int]
    seeds: list[int | None]
    """What each `reset` was given; None where a vector environment reset itself."""
    metrics: dict[str, float]
    """The mean of each custom metric, over the episodes that have it."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% confidence interval for the mean return; unbounded for one episode."""
        count = len(self.returns)
        if count < 2:
            return -math.inf, math.inf
        half = _student_t(count - 1) * float(np.std(self.returns, ddof=1)) / math.sqrt(count)
        return self.mean_return - half, self.mean_return + half

    def __repr__(self) -> str:
        low, high = self.interval
        metrics = "".join(f", {name} {value:.4g}" for name, value in self.metrics.items())
        return (
            f"mean return {self.mean_return:.2f} (95% interval {low:.2f} to {high:.2f}, "
            f"{len(self.returns)} episodes){metrics}"
        )


def evaluate(
    policy: Any,
    env: Any,
    *,
    episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    env_config: Mapping[str, Any] | None = None,
    mask: MaskArgument = None,
    callbacks: CallbacksArgument = None,
    max_steps: int | None = None,
    binary_mask: BinaryMask = "pairs",
    on_empty_mask: Any = None,
    rule: RuleArgument = None,
    order: Sequence[str | int] | None = None,
    joint_mask: bool | None = None,
) -> Evaluation:
    """Play `episodes` episodes. The same seed gives every player the same episodes.

    Args:
        policy: A `Policy`; `"random"` for a random legal player; or a controller, which is a
            function or an object with an `act` method. A controller's parameters may be any of
            `obs`, `info`, `env` and `mask`, and its actions are checked against the mask.
        env: As for `PPO`.
        episodes: How many to play.
        seed: The episodes' seeds and the player's draws are derived from it.
        deterministic: Whether a policy takes its likeliest action, or draws one.
        env_config: As for `PPO`.
        mask: Where the mask is, if not where it was in training or where it is detected.
        callbacks: As for `PPO`. Their metrics end up in `Evaluation.metrics`.
        max_steps: Cut episodes at this length.
        binary_mask, rule, order, joint_mask: As for `PPO`, for a player that is no `Policy`.
            A policy keeps its own.
        on_empty_mask: As for `PPO`. Left out, a policy's own setting applies, or else "error".
    """
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed, 0)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    player, watcher = player_for(policy, deterministic), Callbacks(callbacks)

    structure = Structure(as_rules(rule), as_order(order), joint_mask)
    if isinstance(policy, Policy) and structure.rules:
        own = policy._spec.structure.to_json()["rules"]
        if any(data not in own for data in structure.to_json()["rules"]):
            raise SettingsError(
                "A policy plays by its own rules. Add one with load(path, rule=...)."
            )

    def make_spec(look: FirstLook) -> Spec:
        is_policy = isinstance(policy, Policy)
        spec = (
            policy_spec(policy, mask, look)
            if is_policy
            else own_spec(mask, binary_mask, structure, look)
        )
        return spec if on_empty_mask is None else spec.tolerating(on_empty_mask)

    with closing(open_envs(env, env_config, None)) as opened:
        return play(player, opened, make_spec, watcher, episodes, seed, max_steps)


def play(
    player: Player,
    opened: Opened,
    make_spec: Callable[[FirstLook], Spec],
    callbacks: Callbacks,
    episodes: int,
    seed: int,
    max_steps: int | None,
) -> Evaluation:
    for_episodes, for_player = np.random.SeedSequence(seed).spawn(2)
    rng, seeds = np.random.default_rng(for_player), episode_seeds(for_episodes)
    # Each copy owes a fixed share. Taking the first to finish would favour short episodes.
    owed = [(episodes + opened.size - 1 - index) // opened.size for index in range(opened.size)]
    finished: list[Ending] = []
    with GlobalRandomness(next(seeds)).in_force():
        stream = stream_of(opened, seeds, callbacks, max_steps)
        stream.start(make_spec)
        while len(finished) < episodes:
            _, endings = stream.step(player(stream, stream.decisions(), rng))
            for ending in endings:
                if owed[ending.seat]:
                    owed[ending.seat] -= 1
                    finished.append(ending)
            for seat in stream.seats:
                if max_steps is None and seat.length >= ENDLESS and owed[seat.index]:
                    raise EnvError(
                        "the episode has not ended. Give the environment a time limit, or set "
                        "max_steps (eval_max_steps in training)."
                    ).at(seat.place)
    return Evaluation(
        [ending.total_reward for ending in finished],
        [ending.length for ending in finished],
        [ending.seed for ending in finished],
        mean_by_name(ending.metrics for ending in finished),
    )


def _student_t(degrees: int) -> float:
    """The 97.5% quantile. With t = sqrt(degrees) tan(x), the density of x is cos(x)^(degrees-1)."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1)
    angle = np.interp(0.95, np.cumsum(density) / density.sum(), angles[1:])
    return math.sqrt(degrees) * math.tan(angle)
