"""`EvalPlayer`: a policy, "random" or a controller, made ready to act in an evaluation."""

from typing import TYPE_CHECKING, Any

from maskrl.envs.mask_detection import FirstReset
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy
from maskrl.rollout.players import ActFn, act_fn_for, adapt_to_env, spec_for_env, spec_for_script
from maskrl.spec.spec import PolicySpec

if TYPE_CHECKING:
    from maskrl.evaluation.config import EvalConfig


class EvalPlayer:
    """A player in an evaluation, which is adapted to the environment at its first reset.

    Args:
        player: A `Policy`, a `ScriptedPolicy`, "random" or a controller.
        like: The policy whose masks and rules hold if `player` has none of its own, or None.
        eval_config: The evaluation's settings.
        greedy: Whether a policy takes its likeliest action when `eval_config` is deterministic.
            If not, it always samples.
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
        self._deterministic = greedy and eval_config.deterministic
        self.act = act_fn_for(player, self._deterministic, name)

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
                self.act = act_fn_for(policy, self._deterministic, self.name)
        elif isinstance(spec_owner, ScriptedPolicy):
            spec = spec_for_env(spec_owner, config.mask, first_reset)
        else:
            spec = spec_for_script(config.mask, config.binary_mask, config.structure, first_reset)

        if config.on_empty_mask is None:
            return spec
        return spec.with_on_empty_mask(config.on_empty_mask)
