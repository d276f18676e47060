"""`limits=`: bounds on an episode's mean costs, held by penalties on the reward.

This is reward-constrained policy optimisation (Tessler et al. 2019, arXiv:1805.11074). The bounds
are on the greedy policy, which may cost more or less than the sampled one. So between updates, a
few greedy episodes are played to measure it.
"""

import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.step_values import Costs
from maskrl.errors import EnvError, say
from maskrl.evaluation.result import Evaluation
from maskrl.policy.checkpoint import StateDict, add_prefix, strip_prefix
from maskrl.policy.group import PolicyGroup
from maskrl.policy.model import Weights
from maskrl.report.metrics import Metrics
from maskrl.rollout.callbacks import Callback
from maskrl.training.multiplier import Multiplier

_MEASURED_SHARE = 0.15
"""The steps of greedy episodes, as a share of those of training."""
_USUAL_EPISODES = 8
_MOST_EPISODES = 64
_MOST_UPDATES_BETWEEN = 4
"""A check waits this long for the usual number of episodes, and then takes fewer."""
_FINAL_EPISODES = 512
"""The most episodes that judge one policy at the end of `learn`."""
_KEPT_POLICIES = 4
_ENOUGH_KEYS = 20
"""How many of the infos' keys are gathered for an error."""

PlayGreedily = Callable[[int, Callback], Evaluation]
"""A function that plays so many new episodes with the run's policy, under a callback."""


class _Kept(NamedTuple):
    """A run's weights at some step."""

    steps: int
    weights: dict[str, Weights]


class CostTally(Callback):
    """The callback that adds up each episode's costs, as its metrics."""

    def __init__(self, places: list[str], takes_turns: bool | None) -> None:
        """`takes_turns` is None for one agent."""
        self.costs = Costs(places)
        self.keys: dict[str, None] = {}
        """Some of the keys that infos have had, for an error."""
        self._rose: Counter[str] = Counter()
        """By place, the episodes in which it rose several times."""
        self._fell: set[str] = set()
        self._places = places
        self._takes_turns = takes_turns

    def on_step(self, step: Step) -> None:
        if self._takes_turns is None:
            costs = np.array(self.costs.read(step.observation, step.info))
            infos = [step.info]
        else:
            agents = step.action if self._takes_turns else {**step.observation, **step.info}
            by_agent = self.costs.read_by_agent(agents, step.observation, step.info)
            costs = np.sum(list(by_agent.values()), 0)
            infos = list(step.info.values())
        step.notes.setdefault("costs", []).append(costs)
        if len(self.keys) < _ENOUGH_KEYS:
            self.keys |= {key: None for info in infos if isinstance(info, Mapping) for key in info}

    def on_episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        costs = np.array(episode.notes.get("costs", [])).reshape(-1, len(self._places))
        for place, column in zip(self._places, costs.T, strict=True):
            rises = np.diff(column)
            self._rose[place] += int((rises > 0).sum() >= 2)
            if (rises < 0).any():
                self._fell.add(place)
        return dict(zip(self._places, costs.sum(0).tolist(), strict=True))

    def is_running_total(self, place: str) -> bool:
        """Whether a value looks like a sum so far, and not like one step's share."""
        return self._rose[place] >= 4 and place not in self._fell


class Limits:
    """A run's limits, their multipliers, and the greedy episodes that steer those."""

    def __init__(
        self, bounds: Mapping[str, float], group: PolicyGroup, play: PlayGreedily, tally: CostTally
    ) -> None:
        self._multipliers = {place: Multiplier(bound) for place, bound in bounds.items()}
        self._group = group
        self._play = play
        self._tally = tally
        self._credit = 0.0
        """How many steps of greedy episodes training has earned."""
        self._updates_waited = 0
        self._episode_steps = 0.0
        """The steps of one episode in the latest check. 0 before any."""
        self._steps_in_call = 0
        self._kept: deque[_Kept] = deque(maxlen=_KEPT_POLICIES)
        """The latest policies of this call of `learn` that were within the limits when checked."""
        self._warned: set[tuple[str, str]] = set()

    @property
    def seem_to_hold(self) -> bool:
        costs = [(x.recent_cost, x.limit) for x in self._multipliers.values()]
        return all(cost is not None and cost <= limit for cost, limit in costs)

    def penalised(self, rollouts: Mapping[str, Rollout]) -> dict[str, Rollout]:
        """Take the penalties off the rewards, and scale them so that their size stays."""
        multipliers = list(self._multipliers.values())
        penalised = {}
        for name, rollout in rollouts.items():
            assert rollout.costs is not None
            for multiplier, costs in zip(multipliers, rollout.costs.T, strict=True):
                multiplier.find_unit(rollout.rewards, costs)
            rewards = rollout.rewards - rollout.costs @ [x.value for x in multipliers]
            scale = 1 + sum(x.weight for x in multipliers if x.unit)
            penalised[name] = replace(rollout, rewards=rewards / scale)
        return penalised

    def after_update(self, new_steps: int, steps: int) -> None:
        """Measure the greedy policy if that is due, and move the multipliers."""
        self._steps_in_call += new_steps
        self._credit += _MEASURED_SHARE * new_steps
        self._updates_waited += 1
        episodes = _USUAL_EPISODES
        if self._episode_steps:
            episodes = min(int(self._credit / self._episode_steps), _MOST_EPISODES)
        has_waited = self._updates_waited >= _MOST_UPDATES_BETWEEN
        if episodes < (1 if has_waited else _USUAL_EPISODES):
            return
        costs = self._measure(episodes)
        self._credit = 0
        self._updates_waited = 0
        for (place, multiplier), column in zip(self._multipliers.items(), costs.T, strict=True):
            self._check_place(place, multiplier)
            multiplier.update(column)
            if multiplier.is_out_of_reach:
                self._warn_once(
                    place,
                    "reach",
                    f"The limit of {multiplier.limit:g} on {place} looks out of reach: it is still "
                    f"{multiplier.recent_cost:.4g} an episode, although by now the reward hardly "
                    "counts. Raise the limit, or give the policy a way to avoid that cost.",
                )
        if (costs.mean(0) <= self._bounds).all():
            self._kept.append(self._keep(steps))

    def settle(self, steps: int) -> None:
        """End a call of `learn` with a policy that is within the limits, or warn that it is not."""
        latest = self._keep(steps)
        earlier = [x for x in reversed(self._kept) if x.steps != steps]
        self._kept.clear()
        most_steps = _MEASURED_SHARE * self._steps_in_call / 2
        self._steps_in_call = 0
        means = self._judge(most_steps)
        if (means <= self._bounds).all():
            return
        try:
            for kept in earlier:
                self._restore(kept)
                if (self._judge(most_steps) <= self._bounds).all():
                    say(
                        f"the last policy is over its limits, so that of step {kept.steps:,} stays."
                    )
                    latest = kept
                    return
        finally:
            self._restore(latest)
        for (place, multiplier), mean in zip(self._multipliers.items(), means, strict=True):
            if mean > multiplier.limit:
                self._warn_once(
                    place,
                    "end",
                    f"The limit of {multiplier.limit:g} on {place} does not hold: the policy has "
                    f"about {mean:.4g} an episode. Train for longer. If that does not help, the "
                    "limit is out of reach.",
                )

    def metrics(self) -> Metrics:
        metrics = {}
        for place, multiplier in self._multipliers.items():
            metrics[f"limit/{place}/multiplier"] = multiplier.value
            if multiplier.recent_cost is not None:
                metrics[f"limit/{place}/mean"] = multiplier.recent_cost
        return metrics

    def state_dict(self) -> StateDict:
        state: StateDict = {}
        for place, multiplier in self._multipliers.items():
            state |= add_prefix(f"{place}/", multiplier.state_dict())
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """A limit that the saved run did not have starts from 0."""
        for place, multiplier in self._multipliers.items():
            if own := strip_prefix(f"{place}/", state):
                multiplier.load_state_dict(own)

    @property
    def _bounds(self) -> np.ndarray:
        return np.array([multiplier.limit for multiplier in self._multipliers.values()])

    def _measure(self, episodes: int) -> np.ndarray:
        """Play greedily, and return the costs as (episodes, limits)."""
        result = self._play(episodes, self._tally)
        self._episode_steps = max(float(np.mean(result.lengths)), 1)
        return np.array([[x[place] for place in self._multipliers] for x in result.episode_metrics])

    def _judge(self, most_steps: float) -> np.ndarray:
        """Return the policy's mean costs, from as many episodes as it takes to be fairly sure.

        Where that takes too many, one standard error is added.
        """
        most = min(max(int(most_steps / (self._episode_steps or math.inf)), 2), _FINAL_EPISODES)
        costs = self._measure(min(most, 4 * _USUAL_EPISODES))
        while True:
            means = costs.mean(0)
            error = costs.std(0) / math.sqrt(len(costs))
            is_within = (means + 2.5 * error <= self._bounds).all()
            if is_within or (means - 2.5 * error > self._bounds).any():
                return means
            if len(costs) >= most:
                return means + error
            costs = np.vstack([costs, self._measure(min(len(costs), most - len(costs)))])

    def _check_place(self, place: str, multiplier: Multiplier) -> None:
        if not multiplier.unit and place not in self._tally.costs.seen:
            raise EnvError(
                f"limits names {place}, which no step has had. The infos have the keys "
                f"{list(self._tally.keys)}. Correct the name, or give 0 where there is no cost."
            )
        if self._tally.is_running_total(place):
            self._warn_once(
                place,
                "total",
                f"{place} only ever rose through an episode, like a running total, and limits adds "
                "up its value at every step. Give each step's own share, or the total at the last "
                "step alone.",
            )

    def _keep(self, steps: int) -> _Kept:
        return _Kept(steps, {name: x.get_weights() for name, x in self._group.trainable().items()})

    def _restore(self, kept: _Kept) -> None:
        for name, weights in kept.weights.items():
            self._group.trainable()[name].set_weights(weights)

    def _warn_once(self, place: str, kind: str, message: str) -> None:
        if (place, kind) not in self._warned:
            self._warned.add((place, kind))
            warnings.warn(message, stacklevel=1)
