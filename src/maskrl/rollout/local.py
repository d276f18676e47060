"""`LocalCollector`: the base of the collectors that step environments in their own process."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from maskrl.envs import failure_trace
from maskrl.envs.events import EpisodeEnd, Step
from maskrl.envs.make import EnvSet, layers, unwrapped
from maskrl.envs.mask_code import MaskCode
from maskrl.envs.mask_inputs import MaskInputs, Snapshot, changed_names
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.open_spiel import OpenSpielEnv
from maskrl.envs.outside_use import UseDetector
from maskrl.envs.reader import Reading, Slot
from maskrl.envs.runner import EnvHooks
from maskrl.envs.seeding import GlobalRandomness, episode_seeds
from maskrl.errors import SettingsError, say
from maskrl.rollout.callbacks import Callbacks
from maskrl.rollout.collector import Collector, CollectorConfig, PolicySource
from maskrl.rollout.searching import SearchActor
from maskrl.spec.masks.lists import as_bytes
from maskrl.spec.masks.source import MaskSource

Readings = dict[Slot, list[Reading]]
"""Each waiting decision, as read from each place that gives its mask."""


class LocalCollector(Collector):
    """A collector whose environments are in this process.

    Its episodes go on from one rollout to the next. Wherever the user's code runs in between, the
    environments are *lent* to it, and the masks that wait for the next step may become stale. So on
    taking them back, a copy that was stepped or reset starts a new episode, and the masks of the
    others are read again. Where a mask may have changed and cannot be asked for, that copy starts
    a new episode too.
    """

    global_state: GlobalState | None = None
    search_actor: SearchActor | None = None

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
        self._callbacks = callbacks
        episodes_seed, actions_seed = seed.spawn(2)
        self._seeds = episode_seeds(episodes_seed)
        self._rng = np.random.default_rng(actions_seed)
        self._randomness = GlobalRandomness(next(self._seeds))
        self._use_detector = UseDetector(env_set)
        self._is_within_reach = callbacks.has_hooks or env_set.borrowed or not env_set.is_private
        """Whether the user's code may hold a copy. Watching for its calls slows the next steps."""
        self._when_lent: Readings | None = None
        """The waiting decisions as they read when the environments were lent, while they are."""
        self._inputs_when_lent: dict[tuple[int, MaskSource], tuple[MaskInputs, Snapshot]] = {}
        """What the masks of those decisions were computed from, by copy and mask."""
        self._mask_code: dict[Any, MaskCode] = {}
        self._has_reported_stale_mask = False
        self._is_learning = False
        self._is_stepping = False
        self._must_restart = False
        self._has_reported: set[bool] = set()
        """The values of `_is_learning` at which a restart has been reported."""
        with self._randomness.in_force():
            self._start(_DetectingHooks(callbacks, self._use_detector))
        if config.search is not None:
            self.search_actor = SearchActor(env_set.envs[0], policies, config.search, self._rng)

    @property
    @abstractmethod
    def env_slots(self) -> Sequence[Slot]:
        """One slot for each copy of the environment."""

    @abstractmethod
    def _start(self, hooks: EnvHooks) -> None:
        """Build the runner, and begin the first episodes."""

    @abstractmethod
    def _restart(self) -> None:
        """Abandon the running episodes, and begin new ones."""

    @abstractmethod
    def _restart_copies(self, indices: set[int]) -> set[int]:
        """Begin new episodes in these copies, at least. Returns the copies that were reset."""

    @abstractmethod
    def _read_again(self) -> Readings:
        """Return the decisions that wait for the next step, as they read now."""

    @abstractmethod
    def _mask_source_of(self, slot: Any) -> MaskSource:
        """Return where the slot's mask is read from."""

    @abstractmethod
    def _replace_decisions(self, readings: dict[Slot, Reading]) -> None:
        """Put these in place of their slots' waiting decisions."""

    def steps_taken(self) -> int:
        return sum(slot.steps for slot in self.env_slots)

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        if self._is_stepping:
            raise SettingsError(
                "foreach_env was called in the middle of a rollout. Call it from on_update, or "
                "between two calls of learn."
            )
        self._is_within_reach = True
        self.lend()
        self._use_detector.start()
        self._warn_if_masks_are_out_of_reach()
        return [_apply(function, env) for env in self._env_set.reachable_copies()]

    def close(self) -> None:
        self._use_detector.stop()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if self._use_detector.is_blind and self._env_set.borrowed:
            self._use_detector.used.add(0)
        if self._use_detector.used:
            self._take_back()
        self._is_learning = True
        try:
            yield
        except BaseException:
            with suppress(Exception):  # The first error is the one to see.
                self.lend()
            raise
        finally:
            if self._use_detector.used:
                self._report_use()
            self._is_learning = False
        self.lend()

    def lend(self) -> None:
        """Get ready for the user's code, which may do anything to the environments."""
        if self._when_lent is None and not self._must_restart:
            self._must_restart = True  # Until it is known what the user's code finds.
            with self._randomness.in_force() if self._reading_runs_code() else nullcontext():
                self._when_lent = self._read_again()
            self._keep_mask_inputs(self._when_lent)
            if self._is_within_reach:
                self._use_detector.start()
            self._must_restart = False

    def _reading_runs_code(self) -> bool:
        """Whether reading a decision again may call the user's code, which may draw numbers."""
        return True

    def restart_episodes(self) -> None:
        """Begin new episodes in all copies."""
        self._must_restart = True
        self._take_back()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Surround one rollout: take the environments back, and give an error its trace."""
        if self._must_restart and self.steps_taken():
            say("the last rollout was interrupted, so new episodes start.")
        with self._randomness.in_force():
            self._take_back()
            self._must_restart = True  # An exception can leave some copies a step ahead.
            self._is_stepping = True
            try:
                yield
            except Exception as error:
                if not self._env_set.is_vector:
                    failure_trace.attach(error, self.env_slots, self._env_set.first_index)
                raise
            finally:
                self._is_stepping = False
            self._must_restart = False
            if self._callbacks.has_hooks:  # They run after the update, and in evaluations.
                self.lend()

    def _take_back(self) -> None:
        """See to it that no waiting decision is stale, whatever the user's code has done."""
        self._use_detector.stop()
        before = self._when_lent
        self._when_lent = None
        must_restart = self._must_restart
        if before is None and not must_restart:
            return
        self._must_restart = True
        with self._randomness.in_force():
            if before is None or must_restart:
                self._use_detector.used.clear()
                self._restart()
            else:
                restarted = self._restart_used()
                kept = {slot: x for slot, x in before.items() if slot.index not in restarted}
                changed = _with_changed_masks(kept, self._read_again())
                self._replace_decisions(changed)
                self._restart_stale(up_to_date=restarted | {slot.index for slot in changed})
        self._must_restart = False

    def _keep_mask_inputs(self, waiting: Readings) -> None:
        """Take a snapshot of what the masks of these decisions were computed from."""
        if isinstance(self._env_set.envs[0], OpenSpielEnv):
            return  # Its masks can be asked for again.
        envs = {(slot.index, self._mask_source_of(slot)): slot.env for slot in waiting}
        earlier, self._inputs_when_lent = self._inputs_when_lent, {}
        for (index, source), env in envs.items():
            if (index, source) in earlier:
                inputs, _ = earlier[index, source]
            else:
                inputs = MaskInputs(env, source, self._mask_code)
            self._inputs_when_lent[index, source] = inputs, inputs.snapshot()

    def _restart_stale(self, up_to_date: set[int]) -> None:
        """Restart the copies whose masks were computed from something that has changed since."""
        stale = set()
        for (index, source), (inputs, before) in self._inputs_when_lent.items():
            names = [] if index in up_to_date else changed_names(before, inputs.snapshot())
            if names:
                stale.add(index)
                self._report_stale_mask(source, names)
        if stale:
            self._restart_copies(stale)

    def _report_stale_mask(self, source: MaskSource, names: list[str]) -> None:
        if self._has_reported_stale_mask or not self.steps_taken():
            return
        self._has_reported_stale_mask = True
        warnings.warn(
            f"The environment's {', '.join(names)} changed in mid-episode, and {source.name} may "
            "depend on that but cannot be asked for again. So the episode restarts, as it will "
            "each time, and counts in no metric. For episodes to go on, also give the mask from a "
            "method action_masks(), or let the change apply from the next reset.",
            stacklevel=1,
        )

    def _warn_if_masks_are_out_of_reach(self) -> None:
        """Warn, once, that a change inside a vector environment can leave its masks stale."""
        is_hidden = isinstance(unwrapped(self._env_set.reachable_copies()[0]), VectorEnv)
        sources = [source for _, source in self._inputs_when_lent]
        handed_out = [x for x in sources if x.place in ("obs", "info", "tail")]
        if is_hidden and handed_out and not self._has_reported_stale_mask:
            self._has_reported_stale_mask = True
            warnings.warn(
                f"{handed_out[0].name} cannot be asked for again from this vector environment. If "
                "foreach_env changes what is legal, let that apply from the next reset, or reset "
                "it. Otherwise the next action may be illegal.",
                stacklevel=1,
            )

    def _restart_used(self) -> set[int]:
        """Restart the copies that someone else has stepped or reset. Returns all that were."""
        used = set(self._use_detector.used)
        if not used:
            return used
        self._report_use()
        self._use_detector.used.clear()
        return self._restart_copies(used)

    def _report_use(self) -> None:
        """Say why episodes restart: once for callbacks, and once for code between `learn` calls."""
        if self._is_learning in self._has_reported or not self.steps_taken():
            return
        self._has_reported.add(self._is_learning)
        if self._is_learning or self._is_stepping:
            warnings.warn(
                "A callback stepped or reset a training environment, so its episode restarts, as "
                "it will each time. Episodes that are cut off count in no metric. To evaluate or "
                "look ahead, use another instance.",
                stacklevel=1,
            )
        else:
            was = "may have been" if self._use_detector.is_blind else "was"
            say(f"the environment {was} stepped or reset meanwhile, so its episode restarts.")


class _DetectingHooks:
    """The user's callbacks, with the environments watched while `on_step` runs."""

    def __init__(self, callbacks: Callbacks, use_detector: UseDetector) -> None:
        self.wants_steps = callbacks.wants_steps
        self._callbacks = callbacks
        self._use_detector = use_detector

    def step(self, step: Step) -> None:
        self._use_detector.start()
        self._callbacks.step(step)
        self._use_detector.pause()

    def episode_end(self, episode: EpisodeEnd) -> dict[str, float]:
        return self._callbacks.episode_end(episode)


def _with_changed_masks(before: Readings, now: Readings) -> dict[Slot, Reading]:
    """Return the new reading of each decision whose mask has changed, in any place that gives it.

    The rows themselves are no basis for that, since copies may hand out one and the same array.
    """
    return {
        slot: new
        for slot, readings in before.items()
        for old, new in zip(readings, now[slot], strict=False)
        if as_bytes(old.mask) != as_bytes(new.mask)
    }


def _apply(function: Callable[[Any], Any], env: Any) -> Any:
    """Call the function, and warn if it sets on a wrapper what is meant for a layer inside."""
    names_before = set(getattr(env, "__dict__", ()))
    result = function(env)
    for name in set(getattr(env, "__dict__", ())) - names_before:
        if not hasattr(type(env), name) and any(hasattr(x, name) for x in layers(env)[1:]):
            warnings.warn(
                f"foreach_env set {name} on the wrapper {type(env).__name__}, where the "
                f"environment does not see it. Set env.unwrapped.{name}.",
                stacklevel=1,
            )
    return result
