"""`Collector`: what a trainer asks for rollouts, and what the collectors in a process share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from maskrl.buffers.rollout import Rollout
from maskrl.envs import failure_trace
from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.ownership import fingerprint, take_over
from maskrl.envs.reader import Slot
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.policy.group import PolicyGroup
from maskrl.policy.policy import Policy
from maskrl.report.metrics import Metrics
from maskrl.rollout.callbacks import Callbacks
from maskrl.spec.doubt import Doubt
from maskrl.spec.spec import PolicySpec

DEFAULT_ENVS = 16
DEFAULT_ROLLOUT = 2048
"""Decisions in a rollout, for each policy that learns."""

OnProgress = Callable[[int], None]
"""Told now and then how many steps have been taken."""


class CollectorConfig(NamedTuple):
    """The settings that a collector goes by."""

    rollout_steps: int | None = None
    """Steps of each copy in a rollout. None for about `DEFAULT_ROLLOUT` decisions in all."""
    global_state: str | None = None
    """The kind of `GlobalState` to store beside each decision, if any."""
    opponent_share: float = 0.0
    """The share of episodes that are played against the opponent, if there is one."""
    collectors: int = 1
    """How many collectors make up a rollout between them."""


class PolicySource(Protocol):
    """Where a collector gets its policies. Each is made when its first agent appears."""

    group: PolicyGroup
    doubts: dict[str, Doubt]

    def map_agents(self, adapter: MultiAgentAdapter) -> None:
        """Settle who follows which policy. Called after the first reset, with several agents."""

    def spec_for(self, name: str, first_reset: FirstReset) -> PolicySpec:
        """See to it that `group` has this member, and give the spec that its agents are read by."""


@dataclass(eq=False)
class Opponent:
    """Earlier copies of the policies that learn, to play against in self-play."""

    policies: Mapping[str, Policy]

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

    def metrics(self) -> Metrics:
        """Return what there is to log about the collector itself."""
        return {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Mark one call of `learn`. Between two, the user may move an instance of theirs."""
        yield

    @contextmanager
    def running_user_code(self) -> Iterator[None]:
        """Mark the user's code between two rollouts, which may move an instance of theirs."""
        yield


class LocalCollector(Collector):
    """A collector whose environments are in this process.

    Its episodes go on from one rollout to the next, unless an environment may have moved in
    between. The waiting mask would then be stale, and an action picked under it could be illegal.
    """

    global_state: GlobalState | None = None

    def __init__(
        self,
        env_set: EnvSet,
        policies: PolicySource,
        config: CollectorConfig,
        callbacks: Callbacks,
        seed: np.random.SeedSequence,
    ) -> None:
        """Reset the environments, and have `policies` make those of the agents that appear."""
        self._env_set = env_set
        self._policies = policies
        self._config = config
        episodes_seed, actions_seed = seed.spawn(2)
        self._seeds = episode_seeds(episodes_seed)
        self._rng = np.random.default_rng(actions_seed)
        self._randomness = GlobalRandomness(next(self._seeds))
        with self._randomness.in_force():
            self._start(callbacks)
        self._can_continue = True
        self._last_fingerprint = self._fingerprint()

    @property
    @abstractmethod
    def env_slots(self) -> Sequence[Slot]:
        """One slot for each copy of the environment."""

    @abstractmethod
    def _start(self, callbacks: Callbacks) -> None:
        """Build the runner, and begin the first episodes."""

    @abstractmethod
    def _restart(self) -> None:
        """Abandon the running episodes, and begin new ones."""

    def steps_taken(self) -> int:
        return sum(slot.steps for slot in self.env_slots)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._last_fingerprint is None or self._fingerprint() != self._last_fingerprint:
            self._can_continue = False
        try:
            yield
        finally:
            self._last_fingerprint = self._fingerprint()

    @contextmanager
    def running_user_code(self) -> Iterator[None]:
        before = self._fingerprint()
        yield
        if self._fingerprint() != before:
            self._can_continue = False

    @contextmanager
    def _stepping(self, runner: object) -> Iterator[None]:
        """Surround one rollout: restart if need be, and give an error its trace."""
        with self._randomness.in_force():
            was_used_by_another = take_over(runner, self._env_set)
            needs_restart = was_used_by_another or not self._can_continue
            self._can_continue = False  # An exception can leave some copies a step ahead.
            if needs_restart:
                self._restart()
            try:
                yield
            except Exception as error:
                if not self._env_set.is_vector:
                    failure_trace.attach(error, self.env_slots, self._env_set.first_index)
                raise
            self._can_continue = True

    def _fingerprint(self) -> bytes | None:
        return fingerprint(self._env_set.envs[0]) if self._env_set.borrowed else b""
