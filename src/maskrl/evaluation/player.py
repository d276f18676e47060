"""`EvalPlayer`: a policy, "random" or a controller, made ready to act in an evaluation."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from maskrl.envs.mask_detection import FirstReset
from maskrl.envs.reader import DecisionBatch, ObsReader
from maskrl.envs.watch.wrappers import has_wrappers_to_follow
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, random_legal
from maskrl.rollout.players import (
    ActFn,
    act_fn_for,
    adapt_to_env,
    obs_batch_of,
    spec_for_env,
    spec_for_script,
)
from maskrl.spec.spec import PolicySpec

if TYPE_CHECKING:
    from maskrl.evaluation.config import EvalConfig


class EvalPlayer:
    """A player in an evaluation, which is adapted to the environment at its first reset.

    Args:
        player: A `Policy`, a `ScriptedPolicy`, "random" or a controller.
        like: The policy whose masks and rules hold if `player` has none of its own, or None.
        eval_config: The evaluation's settings.
        greedy: Whether a policy takes its greedy action, or samples.
        name: The name of the agent group that it plays, if there are several agents.
    """

    act: ActFn
    first_reset: FirstReset
    """The reset that `spec_for` was called with."""

    def __init__(
        self, player: Any, like: Any, eval_config: "EvalConfig", greedy: bool, name: str = ""
    ) -> None:
        self.name = name
        self._player = player
        self._like = like
        self._eval_config = eval_config
        self._greedy = greedy
        self.act = act_fn_for(player, greedy, name)
        self.is_script = not isinstance(player, Policy)
        is_random = isinstance(player, str) or (
            isinstance(player, ScriptedPolicy) and player.script is random_legal
        )
        self.draws = is_random if self.is_script else not greedy
        """Whether it is known to draw its actions. A controller may do so unseen."""

    def open(self, reader: ObsReader, due: DecisionBatch, rng: np.random.Generator) -> list[Any]:
        """Return a random legal move for each agent that is due, in place of the player's own.

        A move follows from the episode's seed, the step and the agent, whoever has that seat.
        """
        if isinstance(self._player, Policy) and self._player._model.network.rnn_state_size:
            self.act(reader, due, rng)  # Its memory has to follow the game.
        obs_batch = obs_batch_of(reader, due)
        actions = []
        for row, slot in enumerate(reader.slots):
            entropy = slot.env_slot.seed, slot.env_slot.length, zlib.crc32(str(slot.agent).encode())
            actions += random_legal(obs_batch.take([row]), (), np.random.default_rng(entropy))
        return actions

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
                self.act = act_fn_for(policy, self._greedy, self.name)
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
