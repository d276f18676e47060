"""`Policy.module()`: the policy under autograd."""

import copy
import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import maskrl
from maskrl import rules
from tests.toys import Fixed, Pick, box, observations, roughened, same_weights, trainer, weights

HYBRID = spaces.Dict(kind=spaces.Discrete(3), force=box(2, low=-3, high=5))


def new_policy(env, **settings):
    return roughened(trainer(env, **settings).policy)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("where", ["obs", "info"])
def test_it_gives_what_the_policy_does(where, fast):
    policy = trainer(lambda: Pick(where), fast=fast).learn(200).policy
    batch, infos = observations(Pick(where), 20)
    distribution = policy.module()(batch, infos)
    actions = distribution.sample()

    probs = policy.probs(batch, infos)
    entropies = -(probs * np.log(probs, where=probs > 0, out=np.zeros_like(probs))).sum(1)
    log_probs = np.log(probs[range(20), actions])
    np.testing.assert_allclose(distribution.log_prob(actions).detach(), log_probs, atol=1e-5)
    np.testing.assert_allclose(distribution.entropy().detach(), entropies, atol=1e-5)
    np.testing.assert_allclose(distribution.value().detach(), policy.value(batch, infos), atol=1e-4)


def test_a_box_is_scored_in_its_own_units():
    env = Fixed(box(3), HYBRID)
    policy = new_policy(env)
    batch, _ = observations(env, 200)
    distribution = policy.module()(batch)
    assert all(map(HYBRID.contains, distribution.sample()))

    actions = distribution.sample(clip=False)
    assert not all(map(HYBRID.contains, actions))
    expected = [policy.log_prob(obs, action) for obs, action in zip(batch, actions, strict=True)]
    np.testing.assert_allclose(distribution.log_prob(actions).detach(), expected, atol=1e-4)
    assert distribution.entropy().mean().item() == pytest.approx(-np.mean(expected), abs=0.3)


def test_under_a_rule_it_is_a_distribution_over_the_legal_actions():
    policy = new_policy(Fixed(box(3), spaces.MultiDiscrete([3, 3])), rule=rules.NoRepeat())
    module = policy.module()
    obs = np.float32([0.1, -0.5, 0.9])
    pairs = list(itertools.product(range(3), repeat=2))
    probs = module([obs] * 9).log_prob(pairs).exp().detach().numpy().reshape(3, 3)
    assert probs.sum() == pytest.approx(1) and not probs.diagonal().any()

    torch.manual_seed(0)
    distribution = module([obs] * 6000)
    counts = np.zeros((3, 3))
    np.add.at(counts, tuple(distribution.sample().T), 1)
    np.testing.assert_allclose(counts / 6000, probs, atol=0.02)
    assert not counts.diagonal().any()
    entropy = -sum(p * math.log(p) for p in probs.ravel() if p)
    assert distribution.entropy().mean().item() == pytest.approx(entropy, abs=0.01)


def test_the_gradient_is_the_softmaxs_over_what_is_legal():
    policy = new_policy(lambda: Pick("info", n=4))
    module = policy.module()
    obs, mask = torch.eye(4)[:1], torch.tensor([[True, False, True, True]])
    module(obs, mask=mask).log_prob(torch.tensor([2])).sum().backward()
    expected = np.eye(4)[2] - policy.probs(obs.numpy(), mask=mask.numpy())[0]
    np.testing.assert_allclose(module.network.head.bias.grad, expected, atol=1e-6)


def test_an_illegal_action_has_no_probability_and_spoils_no_gradient():
    module = new_policy(lambda: Pick("info", n=3)).module()
    log_probs = module(np.eye(3), mask=[[1, 1, 0]] * 3).log_prob([0, 2, 7])
    assert log_probs[0] > -math.inf and log_probs[1:].tolist() == [-math.inf] * 2
    log_probs.exp().sum().backward()
    assert all(x.grad.isfinite().all() for x in module.parameters() if x.grad is not None)


def test_an_optimiser_trains_the_policy_itself(tmp_path):
    ppo = trainer(Pick, normalize_obs=False)
    policy, frozen = ppo.policy, copy.deepcopy(ppo.policy)
    before = weights(frozen)
    module = policy.module()
    assert isinstance(module, torch.nn.Module) and module is policy.module()

    batch, _ = observations(Pick(), 64)
    best = [obs["x"].argmax() for obs in batch]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    for _ in range(40):
        optimizer.zero_grad()
        (-module(batch).log_prob(best).mean()).backward()
        optimizer.step()

    policy.save(tmp_path)
    assert maskrl.evaluate(maskrl.load(tmp_path), Pick, episodes=20).mean_return == 5
    assert same_weights(frozen, before)
    assert ppo.learn(1).metrics["gradient_norm"] > 0


def test_it_follows_its_trainer_and_does_not_disturb_it():
    ppo, undisturbed = trainer(Pick).learn(1), trainer(Pick).learn(1)
    module = ppo.policy.module()
    batch, _ = observations(Pick(), 4)
    module(batch).value().sum().backward()
    module.zero_grad()
    assert same_weights(ppo.learn(1).policy, undisturbed.learn(1).policy)
    np.testing.assert_allclose(module(batch).value().detach(), ppo.policy.value(batch), atol=1e-4)


def test_assigning_to_a_parameters_data_reaches_the_policy():
    policy, other = new_policy(Pick), trainer(Pick, seed=1).policy
    vector_to_parameters(
        parameters_to_vector(other.module().parameters()), policy.module().parameters()
    )
    assert same_weights(policy, other)
    batch, _ = observations(Pick(), 4)
    np.testing.assert_array_equal(policy.probs(batch), other.probs(batch))


def test_the_state_dict_holds_all_that_the_policy_computes_with(tmp_path):
    trained, fresh = trainer(lambda: Pick(offset=100)).learn(200).policy, new_policy(Pick)
    torch.save(trained.module().state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    fresh.module().load_state_dict(state)
    assert same_weights(fresh, trained)
    del state["normalizer.mean"]
    with pytest.raises(RuntimeError, match=r"Missing.*normalizer\.mean"):
        fresh.module().load_state_dict(state)


@pytest.mark.parametrize("settings", [{}, {"autoregressive": True}])
def test_a_distribution_stays_as_it_was_made(settings):
    env = Fixed(box(3), HYBRID)
    module = new_policy(env, **settings).module()
    with torch.no_grad():
        old = module(observations(env, 8)[0])

    def read():
        torch.manual_seed(0)
        return torch.stack([old.log_prob(old.sample()), old.entropy(), old.value()])

    before = read()
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter)
    assert torch.equal(read(), before) and not before.requires_grad


@pytest.mark.parametrize("settings", [{}, {"autoregressive": True, "memory": "lstm"}])
def test_every_gradient_is_the_finite_difference(settings):
    env = Fixed(box(3), spaces.Dict(HYBRID.spaces, more=spaces.Discrete(2)))
    module = new_policy(env, decoder_size=8, memory_size=4, **settings).module()
    batch, _ = observations(env, 8)
    actions = module(batch).sample()

    def objective():
        distribution = module(batch, state=module(batch).state)
        return (
            distribution.log_prob(actions) + distribution.entropy() + distribution.value()
        ).sum()

    objective().backward()
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        direction = torch.randn_like(parameter)
        direction /= direction.norm()
        parameter.data += 0.01 * direction
        above = objective().item()
        parameter.data -= 0.02 * direction
        below = objective().item()
        parameter.data += 0.01 * direction
        slope = (parameter.grad * direction).sum().item()
        assert (above - below) / 0.02 == pytest.approx(slope, rel=0.02, abs=2e-3), name


def test_training_mode_turns_on_no_dropout():
    encoder = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.BatchNorm1d(8))
    policy = trainer(Pick, encoder=encoder).policy
    before = weights(policy)
    batch, _ = observations(Pick(), 4)
    values = policy.module().train()(batch).value().detach()
    np.testing.assert_allclose(values, policy.value(batch), atol=1e-5)
    assert same_weights(policy, before)


def test_a_copy_of_it_has_weights_of_its_own():
    module = new_policy(Pick).module()
    target = copy.deepcopy(module)
    batch, _ = observations(Pick(), 4)
    before = target(batch).value()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 1
    assert torch.equal(target(batch).value(), before)
    target.load_state_dict(module.state_dict())
    assert torch.equal(target(batch).value(), module(batch).value())


def test_memory_is_passed_from_step_to_step_with_its_gradient():
    policy = new_policy(Pick, memory="lstm")
    module, episode = policy.module(), policy.episode()
    states = [None]
    for obs in observations(Pick(), 3)[0]:
        distribution = module([obs], state=states[-1])
        action = distribution.sample()
        log_prob = distribution.log_prob(action)
        assert log_prob.item() == pytest.approx(episode.log_prob(obs, action[0]), abs=1e-5)
        episode.act(obs)
        states.append(distribution.state)
    (gradient,) = torch.autograd.grad(distribution.value(), states[1])
    assert gradient.abs().sum() > 0


def test_torchs_seed_repeats_the_draws():
    distribution = new_policy(Pick).module()(observations(Pick(), 50)[0])
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(distribution.sample().tolist())
    assert draws[0] == draws[1] != draws[2]


def test_mistakes_are_named():
    module = new_policy(lambda: Pick("info", n=3)).module()
    batch, masks = np.eye(3), np.ones((3, 3))
    with pytest.raises(maskrl.MaskError):
        module(batch)
    ended = module(batch, mask=np.zeros((3, 3)))
    assert ended.value().isfinite().all()  # A final observation may be bootstrapped from.
    for method in (ended.sample, ended.entropy, lambda: ended.log_prob([0, 1, 2])):
        with pytest.raises(maskrl.EmptyMaskError, match="row 0"):
            method()
    with pytest.raises(maskrl.SpaceError, match="2 rows for 3 observations"):
        module(batch, mask=masks).log_prob([0, 1])
    with pytest.raises(maskrl.SettingsError, match="no memory"):
        module(batch, mask=masks, state=torch.zeros(3, 4))
    assign = partial(module.load_state_dict, module.state_dict(), assign=True)
    for move in (module.double, module.share_memory, assign):
        with pytest.raises(maskrl.SettingsError, match="shares the policy's weights"):
            move()
    with pytest.warns(UserWarning, match="no observation statistics"):
        module(100 * batch, mask=masks)
