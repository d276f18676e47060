"""Weights go on learning although something moves them out of the flat buffer."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.devices import move_weights
from tests.toys import Fixed, Pick, box, observations, same_weights, trainer, weights

SMALL = {"num_envs": 2, "rollout_steps": 8, "epochs": 2}


class Reader(nn.Module):
    """A GRU over the features. `before(self)` runs at the start of each `forward`."""

    def __init__(self, before):
        super().__init__()
        self.rnn = nn.GRU(1, 4, batch_first=True)
        self.before = before

    def forward(self, x):
        self.before(self)
        return self.rnn(x[..., None])[0][:, -1]


def do_nothing(reader):
    pass


def flatten(reader):
    reader.rnn.flatten_parameters()


def call_to(reader):
    reader.to("cpu")


def move(reader):
    move_weights(reader.rnn)


def clip_by_assignment(reader):
    reader.rnn.weight_hh_l0.data = reader.rnn.weight_hh_l0.data.clamp(-0.1, 0.1)


def clip_in_place(reader):
    reader.rnn.weight_hh_l0.data.clamp_(-0.1, 0.1)


@pytest.fixture(autouse=True)
def like_cudnn():
    with mock.patch.object(nn.RNNBase, "flatten_parameters", move_weights):
        yield


def with_reader(before, **settings):
    return trainer(Pick, encoder=lambda: Reader(before), **SMALL, **settings)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    ("moving", "staying"),
    [
        (flatten, do_nothing),
        (call_to, do_nothing),
        (move, do_nothing),
        (clip_by_assignment, clip_in_place),
    ],
)
def test_an_encoder_that_moves_its_weights_learns_as_one_that_does_not(moving, staying, fast):
    ppo = with_reader(moving, fast=fast)
    name = "network.actor.encoder.module.rnn.weight_ih_l0"
    untrained = weights(ppo.policy)[name]
    ppo.learn(32)
    assert (weights(ppo.policy)[name] != untrained).any()
    assert same_weights(ppo.policy, with_reader(staying, fast=fast).learn(32).policy)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_that_has_acted_takes_new_weights_and_the_original_does_not(clone):
    original = with_reader(move).learn(16).policy
    before = weights(original)
    other = clone(original)
    other.act(Pick().reset(seed=0)[0])
    trained = with_reader(move, seed=1).learn(16).policy
    other._model.set_weights(trained._model.get_weights())
    assert all(
        torch.equal(*pair)
        for pair in zip(*(x._model.network.parameters() for x in (other, trained)), strict=True)
    )
    assert same_weights(original, before)


def test_an_optimiser_of_the_module_trains_the_policy():
    def stepped(before):
        policy = with_reader(before).policy
        module = policy.module()
        module(observations(Pick(), 4)[0]).value().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        return policy

    assert same_weights(stepped(move), stepped(do_nothing))


def test_the_memory_and_the_decoder_learn_after_flatten_parameters():
    env = lambda: Fixed(box(2), spaces.MultiDiscrete([2, 3]))  # noqa: E731
    ppo = trainer(env, memory="lstm", autoregressive=True, **SMALL)
    for network in (ppo.policy._model.network, ppo.policy.module()):
        for module in network.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
    before = weights(ppo.policy)
    after = weights(ppo.learn(16).policy)
    seen_by_module = ppo.policy.module().state_dict()
    for name in ("network.actor.memory.lstm.weight_ih_l0", "network.head.recurrent.weight_ih_l0"):
        assert (after[name] != before[name]).any()
        assert (seen_by_module[name].numpy() == after[name]).all()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_torchscript_encoder_learns_as_the_plain_one_does(grad_mode):
    def trained(encoder):
        with grad_mode():
            first = trainer(Pick, encoder=encoder, **SMALL).learn(16).policy
            tuned = trainer(Pick, init=first, warmup_steps=0, **SMALL).learn(16).policy
            policy = copy.deepcopy(tuned)
            module = policy.module()
        module(observations(Pick(), 4)[0]).value().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        return weights(policy)

    plain = nn.Linear(6, 4)
    torch.testing.assert_close(trained(torch.jit.script(plain)), trained(plain))
    assert plain.weight.grad is None
