"""Every path gives on a second device what it gives on the CPU. CUDA is used where there is one."""

import copy
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from maskrl.workers import parallel_collector
from maskrl.workers.sending import dumps_for_worker
from tests.devices import second_device
from tests.networks.test_anchoring import Reader, flatten
from tests.networks.test_candidates import Best
from tests.team_toys import Duel, Picks
from tests.toys import Fixed, Pick, box, observations, same_weights, trainer, weights

SMALL = {"num_envs": 2, "rollout_steps": 4, "epochs": 1, "fast": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")
on_each_device = pytest.mark.parametrize("name", ["meta", "cuda"])


def everything():
    image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    env = Fixed(
        spaces.Dict(x=box(3), kind=spaces.Discrete(4), image=image),
        spaces.Dict(a=spaces.Discrete(3), b=box(1)),
    )
    env.observation_space.seed(0)
    return env


def reader():
    return Reader(flatten)


def numbers(policy):
    policy = policy[next(iter(policy))] if isinstance(policy, maskrl.Team) else policy
    return np.concatenate([np.ravel(x) for x in weights(policy).values()])


def assert_same_on(name, run):
    expected = run("cpu")
    with second_device(name) as device:
        np.testing.assert_allclose(run(device), expected, atol=1e-4)


@on_each_device
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (everything, {"memory": "lstm", "autoregressive": True, "decoder_size": 8}),
        (Best, {"candidates": "obs.jobs", "decoder_size": 8}),
        (Picks, {"critic": "central"}),
        (Duel, {"self_play": True, "eval_episodes": 2}),
    ],
    ids=["memory and decoder", "candidates", "central critic", "self-play"],
)
def test_training_and_resuming(env, settings, name, tmp_path):
    def run(device):
        trainer(env, device=device, out=tmp_path / device, **SMALL, **settings).learn(1)
        resumed = maskrl.PPO.resume(tmp_path / device, env, device=device, progress=False)
        return numbers(resumed.learn(1).policy)

    assert_same_on(name, run)


@on_each_device
def test_cloning_loading_copying_fine_tuning_and_the_module(name, tmp_path):
    maskrl.record("random", Pick, tmp_path / "log", episodes=3)
    batch, _ = observations(Pick(), 2)

    def run(device):
        shared = {"encoder": reader, "device": device}
        settings = {"seed": 0, "progress": False, "fast": False, "hidden": (16,), **shared}
        maskrl.MARWIL(tmp_path / "log", out=tmp_path / device, **settings).learn(1)
        clone = pickle.loads(pickle.dumps(copy.deepcopy(maskrl.load(tmp_path / device, **shared))))
        policy = trainer(Pick, init=clone, warmup_steps=4, device=device, **SMALL).learn(1).policy
        module = policy.module()
        distribution = module(batch)
        scores = distribution.log_prob([np.argmax(obs["x"]) for obs in batch])
        (scores + distribution.entropy() + distribution.value()).sum().backward()
        torch.optim.SGD(module.parameters(), 0.01).step()
        assert clone._model.device.type == scores.device.type == device
        return np.concatenate([numbers(policy), policy.value(batch), *policy.probs(batch)])

    assert_same_on(name, run)


@on_each_device
def test_workers_get_init_frozen_and_encoder_on_the_cpu(name):
    with second_device(name) as device, mock.patch.object(parallel_collector, "WorkerPool") as pool:
        encoder = nn.Linear(4, 5).to(device)
        start = trainer(partial(Pick, n=4), encoder=encoder, device=device, **SMALL).policy
        arguments = {
            "policies": {"agent_0": "learner", "agent_1": "other"},
            "init": {"learner": start},
            "frozen": {"other": start},
            "encoder": {"learner": lambda: encoder},
        }
        trainer(Picks, workers=1, device=device, **arguments, **SMALL)
        _, _, first_message, *_ = pool.call_args.args
        message = first_message(0, 0)
        expected = weights(start)
        expected_bias = encoder.bias.detach().cpu()

    factory = pickle.loads(message).args[1]
    given = factory.initial.of("learner"), factory.code.frozen["other"]
    for sent in (*given, *factory.group.members.values()):
        assert sent._model.device.type == "cpu" and same_weights(sent, expected)
    assert torch.equal(factory.code.encoder["learner"]().bias, expected_bias)


def test_a_tensor_of_the_environments_own_stays_on_its_device():
    lazy = nn.LazyLinear(2, device="meta")
    tensor, encoder = pickle.loads(dumps_for_worker((torch.ones(2, device="meta"), lazy), lazy))
    assert tensor.is_meta and encoder.weight.is_cpu and encoder(torch.ones(1, 3)).shape == (1, 2)


def test_a_pickle_from_an_absent_device_opens_on_the_cpu():
    with second_device("meta") as device:
        policy = trainer(Pick, encoder=reader, device=device, **SMALL).policy
        expected = weights(policy)
        policy._model.device = torch.device("cuda", 99)
        pickled = pickle.dumps(policy)
    with pytest.warns(UserWarning, match="pickled on cuda:99"):
        assert same_weights(pickle.loads(pickled), expected)


@on_each_device
def test_the_graph_for_export_is_on_the_cpu_and_leaves_the_policy_where_it_is(name):
    from maskrl.interop.onnx.check import random_feed
    from maskrl.interop.onnx.graph import Graph

    def run(device):
        policy = trainer(Pick, memory="lstm", device=device, **SMALL).policy
        graph = Graph(policy)
        feed = random_feed(graph, policy, rows=3, rng=np.random.default_rng(0))
        assert {x.device.type for x in policy._model.network.parameters()} == {device}
        return graph(*map(torch.from_numpy, feed.values()))[-1].numpy()

    assert_same_on(name, run)
