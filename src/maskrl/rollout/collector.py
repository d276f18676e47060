"""`Collector`: what a trainer asks for rollouts, and what it gives and gets."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from maskrl.buffers.rollout import Rollout
from maskrl.envs.make import DEFAULT_ROLLOUT
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.policy.group import PolicyGroup
from maskrl.policy.policy import Policy
from maskrl.report.metrics import Metrics
from maskrl.spec.doubt import Doubt
from maskrl.spec.spec import PolicySpec

OnProgress = Callable[[int], None]
"""Told now and then how many steps have been taken."""


class SearchConfig(NamedTuple):
    """How a collector searches for each action."""

    simulations: int
    random_opening: float | None
    """The mean number of random moves that an episode begins with."""
    opening_in_games: float
    """What None stands for where there are several agents."""


class CollectorConfig(NamedTuple):
    """The settings that a collector goes by."""

    rollout_steps: int | None = None
    """Steps of each copy in a rollout. None for about `rollout_size` decisions in all."""
    rollout_size: int = DEFAULT_ROLLOUT
    """That size, for each policy that learns."""
    epsilon_greedy: bool = False
    """Whether to act epsilon-greedily and keep whole masks, as Q-learning needs."""
    search: SearchConfig | None = None
    """With one, actions are found by search, and whole masks are kept too."""
    global_state: str | None = None
    """The kind of `GlobalState` to store beside each decision, if any."""
    opponent_share: float = 0.0
    """The share of episodes that are played against the opponent, if there is one."""
    collectors: int = 1
    """How many collectors make up a rollout between them."""
    limited: tuple[str, ...] = ()
    """The places of the values that `limits=` bounds."""
    unjoined: tuple[str, ...] = ()
    """The places of an observation that a global state of joined ones leaves out."""

    @property
    def keeps_masks(self) -> bool:
        return self.epsilon_greedy or self.search is not None

    def steps_for(self, copies: int) -> int:
        """Return the steps of each of so many copies of a single-agent environment in a rollout."""
        return self.rollout_steps or math.ceil(self.rollout_size / copies)


class PolicySource(Protocol):
    """Where a collector gets its policies. Each is made when its first agent appears."""

    group: PolicyGroup
    doubts: dict[str, Doubt]

    def map_agents(self, adapter: MultiAgentAdapter) -> None:
        """Settle who follows which policy. Called after the first reset, with several agents."""

    def gamma_of(self, name: str) -> float:
        """Return this policy's discount."""

    def spec_for(self, name: str, first_reset: FirstReset) -> PolicySpec:
        """See to it that `group` has this member, and give the spec that its agents are read by."""


@dataclass(eq=False)
class Opponent:
    """Earlier copies of the policies that learn, or a scripted player, to meet in self-play."""

    policies: Mapping[str, Policy]
    script: Any = None
    """A player for every seat, in place of `policies`."""

    @classmethod
    def copy_of(cls, group: PolicyGroup, names: Iterable[str]) -> "Opponent":
        policies = group.policies()
        return cls({name: copy.deepcopy(policies[name]) for name in names})


class EpisodeSummary(NamedTuple):
    """What is logged of a training episode."""

    total_reward: float
    length: int
    custom_metrics: Metrics
    agent_returns: Sequence[float] = ()
    """With several agents: each one's return."""
    policy_returns: Sequence[tuple[str, float]] = ()
    """With several agents: the policy and the return of each that the opponent did not play."""


class CollectResult(NamedTuple):
    """What one round of collecting has yielded."""

    rollouts: dict[str, Rollout]
    """By the name of the policy that is to learn from it."""
    episodes: list[EpisodeSummary]
    """The episodes that ended."""
    steps: int
    """The decisions of all agents, also those that nobody learns from."""


class Collector(ABC):
    """The training environments, kept running from one rollout to the next."""

    step_multiple: int = 1
    """Every rollout has a multiple of this many steps."""

    @abstractmethod
    def collect(self, opponent: Opponent | None, on_progress: OnProgress) -> CollectResult:
        """Run the current policies for one rollout."""

    @abstractmethod
    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call the function with each copy of the environment, and return its results."""

    @abstractmethod
    def close(self) -> None:
        """Release what the collector has taken. The environments it was given stay open."""

    def metrics(self) -> Metrics:
        """Return what there is to log about the collector itself."""
        return {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark one call of `learn`. Between two, the user's code may reach the environments."""
        yield
