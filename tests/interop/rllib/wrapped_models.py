"""RLlib's models with fresh weights, wrapped for `network=` as the manual says."""

import torch
from gymnasium import spaces
from torch import nn

from tests.interop.rllib.rllib_cases import NESTED, rllib_config


class Wrapper(nn.Module):
    """A ModelV2 or an RLModule, which gets an observation from this space as RLlib gives it."""

    def __init__(self, model, space=None):
        super().__init__()
        self.model = model
        self.flattens = space is NESTED
        self.has_mask = isinstance(space, spaces.Dict) and "action_mask" in space.spaces

    def forward(self, obs):
        if self.flattens:
            parts = [obs["a"], nn.functional.one_hot(obs["z"], 3)]
            is_old_stack = hasattr(self.model, "value_function")  # It keeps the space's order.
            obs = torch.cat(parts[::-1] if is_old_stack else parts, 1)
        elif self.has_mask:
            rows = next(iter(obs.values())).shape[0]
            obs = obs | {"action_mask": torch.ones(rows, 5)}
        if hasattr(self.model, "value_function"):
            return self.model({"obs": obs})[0], self.model.value_function()
        # The masking module takes keys out of the dict that it is given.
        first, second = ({"obs": dict(obs) if self.has_mask else obs} for _ in range(2))
        logits = self.model.forward_inference(first)["action_dist_inputs"]
        return logits, self.model.compute_values(second)


def network_for(name, case):
    from ray.rllib.models import ModelCatalog

    config = rllib_config(name, case)
    space = case.observation_space
    if name.startswith("old"):
        flat = ModelCatalog.get_preprocessor_for_space(space).observation_space
        _, outputs = ModelCatalog.get_action_dist(
            case.action_space, config.model, framework="torch"
        )
        model = ModelCatalog.get_model_v2(flat, case.action_space, outputs, config.model, "torch")
    else:
        seen = spaces.flatten_space(space) if space is NESTED else space
        spec = config.get_rl_module_spec(spaces={"default_policy": (seen, case.action_space)})
        model = spec.build()
    return Wrapper(model, space)
