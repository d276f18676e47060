"""A TorchModelV2 that cuts a mask off a flat observation, in the wrapper that the manual shows."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import maskrl
from tests.toys import Pick, trainer

pytestmark = pytest.mark.xdist_group("rllib")


@pytest.fixture(scope="module")
def model():
    from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
    from ray.rllib.utils.torch_utils import FLOAT_MIN

    class TailModel(TorchModelV2, nn.Module):
        def __init__(self, obs_space, action_space, num_outputs, model_config, name):
            TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
            nn.Module.__init__(self)
            self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
            self.logits, self.value = nn.Linear(16, num_outputs), nn.Linear(16, 1)

        def forward(self, input_dict, state, seq_lens):
            features, mask = input_dict["obs"].split(6, 1)
            self.hidden = self.body(features)
            return self.logits(self.hidden) + mask.log().clamp(min=FLOAT_MIN), state

        def value_function(self):
            return self.value(self.hidden).squeeze(1)

    env = Pick("tail")
    torch.manual_seed(0)
    return TailModel(env.observation_space, env.action_space, 6, {}, "model")


def wrapper_in_the_manual():
    page = (Path(__file__).parents[3] / "docs" / "networks.md").read_text(encoding="utf-8")
    names = {"torch": torch, "nn": nn}
    exec(re.search(r"class MaskAtTail.*?(?=```)", page, re.S)[0], names)
    return names["MaskAtTail"]


def test_it_trains_and_reloads_in_the_wrapper(model, tmp_path):
    network = wrapper_in_the_manual()(model)
    settings = {"mask": "tail", "hidden": None, "num_envs": 4, "lr": 0.01, "out": tmp_path}
    trainer(lambda: Pick("tail"), network=network, **settings).learn(1000)
    policy = maskrl.load(tmp_path, network=network)
    assert maskrl.evaluate(policy, Pick("tail"), episodes=10).mean_return == 5


@pytest.mark.parametrize("argument", ["encoder", "network"])
def test_without_it_the_error_shows_the_wrapper(argument, model):
    for given in (model, type(model), lambda: model):
        with pytest.raises(maskrl.SettingsError, match=r"TailModel, an RLlib.*value_function\(\)"):
            trainer(Pick("tail"), mask="tail", **{argument: given})
