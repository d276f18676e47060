"""PyTorch's global state changes no result, and is left as the user set it."""

import copy
import pickle
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from tests.toys import Fixed, Pick, box, observations, same_weights, trainer, weights

SMALL = {"num_envs": 2, "rollout_steps": 4, "epochs": 1}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def default_device(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


STATES = {
    "autocast": partial(torch.autocast, "cpu", dtype=torch.bfloat16),
    "float64": partial(default_dtype, torch.float64),
    "default device": partial(default_device, "meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
in_each_state = pytest.mark.parametrize("state", STATES.values(), ids=STATES)


def current_state():
    tensor = torch.empty(0)
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return tensor.dtype, tensor.device, torch.is_autocast_enabled("cpu"), *modes


class Encoder(nn.Linear):
    def __init__(self):
        super().__init__(3, 4)

    def forward(self, x):
        return super().forward(x) + torch.ones(4)  # A tensor of the default type and device.


def mixed():
    env = Fixed(box(3), spaces.Dict(a=spaces.Discrete(3), b=box(1)))
    env.observation_space.seed(0)
    return env


NETWORKS = {
    "kernels": {},
    "encoder": {"encoder": Encoder},
    "reference": {"fast": False, "memory": "lstm", "autoregressive": True, "decoder_size": 8},
}


def results(network):
    """Train, resume, load, act, clone and fine-tune. Returns all the numbers that come of it."""
    settings = NETWORKS[network]
    encoder = settings.get("encoder")
    with TemporaryDirectory() as folder:
        run, log = f"{folder}/run", f"{folder}/log"
        trainer(mixed, out=run, **SMALL, **settings).learn(8)
        maskrl.PPO.resume(run, mixed, encoder=encoder, progress=False).learn(8)
        policy = pickle.loads(pickle.dumps(copy.deepcopy(maskrl.load(run, encoder=encoder))))
        maskrl.record(policy, mixed, log, episodes=3)
        clone = maskrl.MARWIL(log, seed=0, progress=False, hidden=(8,), **settings).learn(1)
    tuned = trainer(mixed, init=policy, warmup_steps=4, **SMALL, **settings).learn(16)

    batch, _ = observations(mixed(), 2)
    action = policy.episode().act(batch[0])
    distribution = policy.module()(batch)
    scores = distribution.log_prob([action, action]), distribution.entropy(), distribution.value()
    numbers = [
        *weights(clone.policy).values(),
        *weights(tuned.policy).values(),
        action["b"],
        policy.value(batch),
        policy.log_prob(batch[0], action),
        *(score.detach().numpy() for score in scores),
    ]
    return np.concatenate([np.ravel(x) for x in numbers])


expected_results = cache(results)


@in_each_state
@pytest.mark.parametrize("network", NETWORKS)
def test_the_results_are_the_same_and_the_state_is_kept(network, state):
    expected = expected_results(network)
    with state():
        before = current_state()
        np.testing.assert_array_equal(results(network), expected)
        assert current_state() == before


@in_each_state
@pytest.mark.parametrize("built_inside", [True, False])
def test_a_trainer_may_be_built_in_one_state_and_learn_in_another(state, built_inside):
    build = partial(trainer, mixed, encoder=Encoder, fast=False, **SMALL)
    with state() if built_inside else nullcontext():
        ppo = build()
    with nullcontext() if built_inside else state():
        ppo.learn(8)
    assert same_weights(ppo.policy, build().learn(8).policy)


def test_a_copy_made_in_inference_mode_can_be_trained():
    original = trainer(mixed, autoregressive=True, **SMALL).policy
    with torch.inference_mode():
        policy = copy.deepcopy(original)
        module = policy.module()
    distribution = module(observations(mixed(), 2)[0])
    distribution.log_prob(distribution.sample()).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert not same_weights(policy, original)


@pytest.mark.parametrize("state", [torch.no_grad, torch.inference_mode])
def test_the_module_keeps_no_graph_where_the_user_wants_none(state):
    module = trainer(mixed, **SMALL).policy.module()
    with state():
        assert not module(observations(mixed(), 2)[0]).value().requires_grad


@in_each_state
def test_environments_and_callbacks_see_the_users_state_and_an_error_keeps_it(state):
    seen = set()

    def note(env, obs, reward):
        seen.add(current_state())
        return obs, reward

    with state():
        before = current_state()
        on_episode_end = lambda episode: seen.add(current_state())  # noqa: E731
        trainer(lambda: Pick(spoil=note), fast=False, callbacks=on_episode_end, **SMALL).learn(16)
        with pytest.raises(maskrl.SettingsError, match="trial batch"):
            trainer(Pick, encoder=Encoder)
        assert seen == {before} == {current_state()}


def test_an_encoder_that_was_built_in_float64_is_named():
    with default_dtype(torch.float64), pytest.raises(maskrl.SettingsError, match=r"\.float\(\)"):
        trainer(mixed, encoder=Encoder())


def test_an_export_in_all_states_at_once_acts_as_the_policy_does(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    policy = trainer(Pick, encoder=nn.Linear(6, 4), **SMALL).learn(8).policy
    with ExitStack() as stack:
        for state in STATES.values():
            stack.enter_context(state())
        before = current_state()
        (path,) = maskrl.export_onnx(policy, tmp_path / "policy.onnx")
        assert current_state() == before
    batch, _ = observations(Pick(), 20)
    feed = {key: np.float32([obs[key] for obs in batch]) for key in batch[0]}
    (actions,) = onnxruntime.InferenceSession(path).run(["action"], feed)
    assert actions.tolist() == policy.act_batch(batch).tolist()
