"""`EvalPlayer`: a policy, "random" or a controller, made ready to act in an evaluation."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from maskrl.engine.obs_batch import RNNStates
from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.envs.watch.wrappers import has_wrappers_to_follow
from maskrl.evaluation.search import Search
from maskrl.evaluation.streams import EpisodeStreams
from maskrl.policy.likelihood import encode_all, policy_log_probs, uniform_log_probs
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, random_legal
from maskrl.policy.team import Team
from maskrl.rollout.players import (
    act_fn_for,
    adapt_to_env,
    obs_batch_of,
    spec_for_env,
    spec_for_script,
)
from maskrl.spec.spec import PolicySpec

if TYPE_CHECKING:
    from maskrl.evaluation.config import EvalConfig


def has_controller(player: Any) -> bool:
    """Return whether the user's own code, which may hold state, picks any of a player's actions."""
    members = player._group.members.values() if isinstance(player, Team) else [player]
    scripts = [x.script if isinstance(x, ScriptedPolicy) else x for x in members]
    return not all(x is None or x is random_legal or isinstance(x, Policy | str) for x in scripts)


class EvalPlayer:
    """A player in an evaluation, which is adapted to the environment at its first reset.

    Args:
        player: A `Policy`, a `ScriptedPolicy`, "random" or a controller.
        like: The policy whose masks and rules hold if `player` has none of its own, or None.
        eval_config: The evaluation's settings.
        greedy: Whether a policy takes its greedy action, or samples.
        name: The name of the agent group that it plays, if there are several agents.
        is_opponent: Whether it plays against the player that is evaluated.
    """

    first_reset: FirstReset
    """The reset that `spec_for` was called with."""

    def __init__(
        self,
        player: Any,
        like: Any,
        eval_config: "EvalConfig",
        greedy: bool,
        name: str = "",
        is_opponent: bool = False,
    ) -> None:
        if isinstance(player, Policy):
            greedy = greedy and player._model.is_greedy(eval_config.deterministic)
        if isinstance(player, Search) and eval_config.mask is not None:
            player = player._with_mask(eval_config.mask)
        self.name = name
        self._player = player
        self._like = like
        self._eval_config = eval_config
        self._greedy = greedy
        self._act = act_fn_for(player, greedy, name)
        self._streams = EpisodeStreams(
            eval_config.seed, f"{eval_config.stream} {is_opponent} {name}"
        )
        self._rng: np.random.Generator | None = None
        self.is_script = not isinstance(player, Policy)
        is_random = isinstance(player, str) or (
            isinstance(player, ScriptedPolicy) and player.script is random_legal
        )
        self.draws = is_random if self.is_script else not greedy
        """Whether it is known to draw its actions. A controller may do so unseen."""
        self._model = None if self.is_script else player._model
        self._rnn_state_size = 0 if self._model is None else self._model.network.rnn_state_size
        self._rnn_states: RNNStates = None
        """What it remembered before its latest actions, if it has drawn them."""

    @property
    def tells_log_probs(self) -> bool:
        """Whether its actions have a known likelihood. Greedy continuous actions have none."""
        if self._model is None or self.draws:
            return self.draws
        return not self._model.spec.actions.continuous_count

    def log_probs_of(self, reader: ObsReader, due: DecisionBatch, actions: list[Any]) -> np.ndarray:
        """Return how likely the actions were that `act` has just given, or NaN."""
        if not self.draws:
            return np.full(len(actions), 0.0 if self.tells_log_probs else np.nan)
        obs = obs_batch_of(reader, due)
        obs.masks = obs.flat_mask.copy()
        obs.rnn_states = self._rnn_states
        taken = obs.follow(*encode_all(obs.spec.actions, actions))
        if self._model is None:
            return uniform_log_probs(taken)
        return policy_log_probs(self._model, obs, taken)

    def act(self, reader: ObsReader, due: DecisionBatch) -> list[Any]:
        """Return an action for each decision that is due."""
        if self._rnn_state_size and self.draws:
            self._rnn_states = obs_batch_of(reader, due, self._rnn_state_size).rnn_states
        return self._act(reader, due, self._rng or self._streams.for_decisions(reader, due))

    def draw_from(self, rng: np.random.Generator) -> None:
        """Use one stream for all episodes, as where a vector environment does not repeat them."""
        self._rng = rng

    def open_or_act(
        self, reader: ObsReader, due: DecisionBatch, opening: int
    ) -> tuple[list[Any], list[bool]]:
        """Do as `act`, with random legal moves in a game's first steps. Also says which those are.

        Such a move follows from the episode's seed, the step and the agent, whoever has that seat.
        """
        is_opening = [slot.whole.length < opening for slot in reader.slots]
        has_memory = self._rnn_state_size > 0
        # A recurrent policy also acts in the opening, so that its state follows the game.
        rows = np.flatnonzero([has_memory or not x for x in is_opening])
        actions: list[Any] = [None] * len(is_opening)
        if len(rows):
            chosen = self.act(reader, DecisionBatch(*(array[rows] for array in due)))
            for row, action in zip(rows.tolist(), chosen, strict=True):
                actions[row] = action

        obs_batch = obs_batch_of(reader, due)
        for row in np.flatnonzero(is_opening).tolist():
            slot = reader.slots[row]
            entropy = slot.whole.seed, slot.whole.length, zlib.crc32(str(slot.agent).encode())
            (actions[row],) = random_legal(
                obs_batch.take([row]), (), np.random.default_rng(entropy)
            )
        return actions, is_opening

    def spec_for(self, first_reset: FirstReset) -> PolicySpec:
        """Adapt the player to the environment, and return the spec to read that by."""
        self.first_reset = first_reset
        config = self._eval_config
        has_spec = isinstance(self._player, Policy | ScriptedPolicy)
        spec_owner = self._player if has_spec else self._like

        if isinstance(spec_owner, Policy):
            policy = adapt_to_env(spec_owner, config.mask, first_reset)
            spec = policy._model.spec
            if has_spec:
                self._model = policy._model
                self._act = act_fn_for(policy, self._greedy, self.name)
        elif isinstance(spec_owner, ScriptedPolicy):
            spec = spec_for_env(spec_owner, config.mask, first_reset)
        else:
            spec = spec_for_script(config.mask, config.binary_mask, config.structure, first_reset)

        if config.on_empty_mask is not None:
            spec = spec.with_on_empty_mask(config.on_empty_mask)
        if (
            config.on_doubt is not None
            and spec.source.masked
            and has_wrappers_to_follow(first_reset)
        ):
            first_reset.watch(spec, first_reset, config.on_doubt)
        return spec
