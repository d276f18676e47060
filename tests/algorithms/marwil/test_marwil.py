import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from examples.knapsack import Knapsack
from maskrl import rules
from maskrl.algorithms.marwil.marwil import (
    AdvantageWeights,
    MARWILCoefficients,
    marwil_loss,
    marwil_loss_derivative,
)
from maskrl.algorithms.marwil.settings import MARWILSettings
from maskrl.buffers import offline
from maskrl.data import spill_array
from maskrl.engine.base import PolicyOutputs
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, same_weights, weights

QUIET = {"seed": 0, "progress": False}


def bandit(rewards, shares=None, count=4000):
    """One-step episodes in one state, where the last of four actions is illegal."""
    actions = np.random.default_rng(0).choice(3, count, p=shares)
    return {
        "obs": np.zeros((count, 1)),
        "action": actions,
        "reward": np.take(rewards, actions),
        "done": np.ones(count),
        "action_mask": np.tile([1, 1, 1, 0], (count, 1)),
    }


def probs(trainer):
    return trainer.policy.probs([[0.0]], mask=[[1, 1, 1, 0]])[0]


def test_the_loss_is_the_papers_and_its_gradients_are_autograds():
    # The advantages are 2, -2 and 50, and c is 2. So the weights are e^0.5, e^-0.5 and the most.
    arrays = PolicyOutputs(*np.array([[-1.0, -2, -3], [1, 1, 4], [0, 1, 0]]))
    targets = np.array([[2.0, 1], [-1, 0], [50, 1]])  # The second action was swapped.
    weights = AdvantageWeights(MARWILSettings(beta=0.5))
    weights.mean_square = 4.0
    coefficients = MARWILCoefficients(value=0.5, entropy=0.1)
    by_hand = {
        "policy_loss": (math.exp(0.5) + 2 * math.exp(-0.5) + 3 * 20) / 3,
        "value_loss": (4 + 4 + 2500) / 3,
        "entropy": 2,
        "log_likelihood": -4 / 3,
        "advantage_square": (4 + 4 + 20**2) / 3,  # None counts as more than 10 c.
    }

    tensors = PolicyOutputs(*(torch.tensor(array, requires_grad=True) for array in arrays))
    loss, metrics = marwil_loss(coefficients, weights, tensors, torch.tensor(targets))
    assert {name: value.item() for name, value in metrics.items()} == pytest.approx(by_hand)
    assert loss.item() == pytest.approx(by_hand["policy_loss"] + 0.5 * by_hand["value_loss"] - 0.2)

    loss.backward()
    gradients, metrics = marwil_loss_derivative(coefficients, weights, arrays, targets)
    assert metrics == pytest.approx(by_hand)
    for gradient, tensor in zip(gradients, tensors, strict=True):
        np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-6)


def test_the_loss_is_rllibs_under_the_same_advantage_norm():
    """RLlib moves the norm before it weighs a minibatch, and maskrl after."""
    from ray.rllib.algorithms.marwil import MARWILConfig

    env, rng = Pick("none"), np.random.default_rng(0)
    config = MARWILConfig().environment(
        observation_space=env.observation_space, action_space=env.action_space
    )
    config.training(
        beta=0.7,
        vf_coeff=1.0,
        moving_average_sqd_adv_norm_start=2.0,
        moving_average_sqd_adv_norm_update_rate=0.25,
    )
    spaces_by_name = {"default_policy": (env.observation_space, env.action_space)}
    learner = config.build_learner(spaces=spaces_by_name)
    obs, returns = (torch.tensor(rng.normal(size=x), dtype=torch.float32) for x in [(32, 6), 32])
    batch = {
        "obs": obs,
        "actions": torch.tensor(rng.integers(6, size=32)),
        "value_targets": returns,
    }
    module = learner.module["default_policy"]
    outputs = module.forward_train(batch)
    advantages = (returns - module.compute_values(batch)).detach()
    theirs = learner.compute_loss_for_module(
        module_id="default_policy",
        config=config,
        batch=batch | {"advantages": advantages},
        fwd_out=outputs,
    )
    log_probs = outputs["action_dist_inputs"].log_softmax(1)[range(32), batch["actions"]]
    weights = AdvantageWeights(MARWILSettings(beta=0.7, max_weight=1e9, advantage_norm_rate=0.25))
    weights.mean_square = 2.0
    scores = PolicyOutputs(log_probs, torch.zeros(32), returns - advantages)
    weights.move_towards(weights.bounded_mean_square(advantages.numpy()))
    targets = torch.stack([returns, torch.ones(32)], 1)
    ours, _ = marwil_loss(MARWILCoefficients(value=0.5, entropy=0), weights, scores, targets)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("beta", [0, 1])
def test_a_bandit_reaches_the_closed_form(beta, fast):
    """The optimum is the logged share times exp(beta A / c), where c is the spread of A."""
    rewards, log = np.array([0.0, 1.0, 3.0]), bandit([0.0, 1.0, 3.0], [0.5, 0.3, 0.2])
    wanted = np.bincount(log["action"]) * np.exp(beta * rewards / log["reward"].std())
    settings = {"beta": beta, "fast": fast, "validation": 0, "total_steps": 32_000, "lr": 5e-3}
    trainer = maskrl.MARWIL(log, **settings, **QUIET).learn(10)
    assert probs(trainer)[:3] == pytest.approx(wanted / wanted.sum(), abs=0.02)
    assert probs(trainer)[3] == 0
    assert trainer.policy.value([[0.0]])[0] == pytest.approx(log["reward"].mean(), abs=0.05)


def test_masks_apply_in_the_loss():
    """Action 0 is taken whenever it is legal, which is rarely. Unmasked BC would prefer 1."""
    is_legal = np.arange(2000) % 10 == 0
    log = {"obs": np.zeros((2000, 1)), "action": 1 - is_legal, "done": np.ones(2000)}
    log["action_mask"] = np.stack([is_legal, np.ones(2000)], 1)
    policy = maskrl.BC(log, **QUIET).learn(5).policy
    assert policy.probs([[0.0]], mask=[[1, 1]])[0, 0] > 0.9


@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("truncated", 2)])
@pytest.mark.parametrize("has_next", [True, False])
def test_a_cut_episode_bootstraps(end, value, has_next):
    log = {"obs": np.zeros((640, 1)), "action": np.arange(640) % 2, "reward": np.ones(640)}
    log |= {end: np.ones(640)} | ({"next_obs": log["obs"]} if has_next else {})
    policy = maskrl.MARWIL(log, gamma=0.5, validation=0, lr=0.01, **QUIET).learn(15).policy
    assert policy.value([[0.0]])[0] == pytest.approx(value, abs=0.03)


def test_a_long_episode_is_learnt_from_in_pieces_on_disk(monkeypatch):
    monkeypatch.setattr(offline, "_MAX_ROWS", 300)
    monkeypatch.setattr(spill_array, "MOST_IN_MEMORY", 1000)
    state = np.arange(2000) % 2
    log = {"obs": state, "action": state, "reward": 1.0 * state, "done": np.arange(2000) == 1999}
    trainer = maskrl.MARWIL(log, gamma=0.5, **QUIET).learn(10)
    assert trainer.steps == 20_000 and trainer.policy.act_batch([0, 1]).tolist() == [0, 1]
    assert trainer.policy.value([0, 1]) == pytest.approx([2 / 3, 4 / 3], abs=0.05)


def test_validation_stops_a_run_that_only_memorises_and_keeps_the_best():
    rng = np.random.default_rng(0)
    log = {"obs": rng.normal(size=(400, 20)), "action": rng.integers(3, size=400)}
    log["done"] = np.arange(400) % 10 == 9
    trainer = maskrl.BC(log, patience=4, **QUIET).learn(100)
    best = int(trainer.metrics["best_epoch"])
    assert trainer.metrics["epochs"] == best + 4 and trainer.steps == 360 * (best + 4)
    assert same_weights(trainer.policy, maskrl.BC(log, **QUIET).learn(best).policy)


def test_learning_in_two_calls_is_learning_in_one():
    one, two = (maskrl.MARWIL(bandit([0, 1, 2], count=300), **QUIET) for _ in range(2))
    assert same_weights(one.learn(6).policy, two.learn(3).learn(3).policy)


def test_continuous_actions_keep_their_mean_and_spread_and_may_sit_on_a_bound():
    rng = np.random.default_rng(0)
    action = np.stack([rng.normal(7, 0.5, 2000), np.full(2000, 10)], 1)
    log = {"obs": rng.normal(size=(2000, 1)), "action": action, "done": np.ones(2000)}
    data = maskrl.read_dataset(log, action_space=box(2, low=0, high=10))
    policy = maskrl.BC(data, **QUIET).learn(5).policy
    draws = policy.act_batch([[0.0]] * 2000, deterministic=False)
    assert policy.act([0.0]) == pytest.approx([7, 10], abs=0.1) and draws.max() == 10
    assert draws[:, 0].std() == pytest.approx(0.5, abs=0.05)


def test_a_recording_brings_its_ready_rules_and_asks_for_its_functions(tmp_path):
    env, calls = Fixed(box(2), spaces.MultiDiscrete([4] * 3)), []

    def not_first(obs, chosen):
        calls.append(obs)
        return np.arange(4) > 0

    maskrl.record(
        lambda obs: [3, 1, 2], env, tmp_path, episodes=30, rule=[rules.NoRepeat(), not_first]
    )
    with pytest.raises(maskrl.SettingsError, match="recorded with the rule function not_first"):
        maskrl.BC(tmp_path)
    calls.clear()
    trainer = maskrl.BC(tmp_path, rule=not_first, **QUIET).learn(3)
    assert len(calls) == 30 * 4 * 3
    assert trainer.policy.act([0, 0]).tolist() == [3, 1, 2]
    assert trainer.policy.log_prob([0, 0], [3, 3, 2]) == -math.inf


def test_an_action_that_breaks_a_rule_is_named():
    log = {"obs": np.zeros((3, 1)), "action": [[0, 1], [1, 0], [1, 1]], "done": np.ones(3)}
    with pytest.raises(maskrl.DataError, match=r"row 2, column action: .*\[1, 1\].*action\[1\]"):
        maskrl.BC(log, rule=rules.NoRepeat())


def test_a_joint_mask_holds_in_a_log_of_either_kind(tmp_path):
    table = np.array([[0, 1, 0], [1, 0, 1]])
    env = Fixed(box(2), spaces.MultiDiscrete([2, 3]), {"action_mask": table})
    maskrl.record("random", env, tmp_path, episodes=20)
    actions = np.concatenate([x.actions for x in maskrl.read_dataset(tmp_path)])
    plain = {
        "obs": np.zeros((80, 2)),
        "action": actions,
        "action_mask": [table] * 80,
        "done": [1] * 80,
    }
    for log in (tmp_path, plain):
        policy = maskrl.BC(log, **QUIET).learn(2).policy
        found = [policy.log_prob([0, 0], pair, env.info) for pair in np.ndindex(2, 3)]
        assert (np.isfinite(found) == table.ravel()).all() and np.exp(found).sum() == pytest.approx(
            1
        )


def test_a_budget_may_be_spent_whole_or_be_zero():
    budgets = np.tile([0, 0.1, 0.7, 3], 100)[:, None]
    log = {"obs": budgets, "action": budgets * [0.3, 0.7], "done": np.ones(400)}
    data = maskrl.read_dataset(log, action_space=box(2, low=0, high=5))
    policy = maskrl.BC(data, rule=rules.Bounds(high="obs.0", total=True), **QUIET).learn(10).policy
    assert policy.act([3.0]) == pytest.approx([0.9, 2.1], abs=0.3) and policy.act([3.0]).sum() <= 3


def test_unused_parameters_may_hold_anything():
    action = {
        "kind": np.arange(200) % 2,
        "size": np.where(np.arange(200) % 2, 2, np.arange(200) % 3),
    }
    log = {"obs": np.zeros((200, 1)), "action": action, "done": np.ones(200)}
    policy = maskrl.BC(log, rule=rules.OnlyIf("size", "kind", 1), **QUIET).learn(4).policy
    for chosen in ({"kind": 0, "size": 1}, {"kind": 1, "size": 2}):
        assert math.exp(policy.log_prob([0.0], chosen)) == pytest.approx(0.5, abs=0.1)


def test_candidates_are_cloned(tmp_path):
    maskrl.record("random", Knapsack, tmp_path, episodes=20)
    trainer = maskrl.MARWIL(tmp_path, candidates="obs.items", env=Knapsack, **QUIET).learn(2)
    assert trainer.metrics["eval/return"] > 0


def test_memory_recalls_a_cue():
    cues = np.random.default_rng(0).integers(2, size=200)
    log = {"obs": np.outer(2.0 * cues - 1, [1, 0, 0, 0]).reshape(-1, 1), "action": cues.repeat(4)}
    log["done"] = np.arange(800) % 4 == 3
    policy = maskrl.BC(log, memory="lstm", memory_size=8, lr=0.02, **QUIET).learn(4).policy
    for cue in (0, 1):
        episode = policy.episode()
        assert [episode.act([x]) for x in (2.0 * cue - 1, 0, 0, 0)] == [cue] * 4


def test_a_run_with_an_encoder_callbacks_and_evaluation(tmp_path):
    class Stop(maskrl.Callback):
        def on_episode_end(self, episode):
            return {"twice": 2 * episode.total_reward}

        def on_update(self, trainer, metrics):
            return metrics["epochs"] == 6

    def encoder():
        return nn.Sequential(nn.Linear(6, 32), nn.ReLU())

    maskrl.record("random", Pick, tmp_path / "log", episodes=300)
    out, settings = tmp_path / "run", {"gamma": 0, "eval_every": 1, "beta": 2, "lr": 0.01}
    with maskrl.MARWIL(
        tmp_path / "log", env=Pick, encoder=encoder, callbacks=Stop, out=out, **settings, **QUIET
    ) as trainer:
        trainer.learn(50)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["epochs"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1]["eval/custom/twice"] == 10
    assert same_weights(maskrl.load(out, encoder=encoder), trainer.policy)
    assert same_weights(maskrl.load(out / "best", encoder=encoder), trainer.best_policy)
    with pytest.raises(maskrl.CheckpointError, match="init="):
        maskrl.PPO.resume(out, Pick)


@pytest.mark.parametrize(
    ("sizes", "policies"), [((3, 5), None), ((4, 4), None), ((4, 4), "{agent}")]
)
def test_a_team_is_cloned_by_policy(sizes, policies, tmp_path):
    maskrl.record(lambda env, agent: env.best[agent], Picks(sizes), tmp_path, episodes=40)
    team = maskrl.BC(tmp_path, policies=policies, **QUIET).learn(5).policy
    assert list(team) == (
        ["shared"] if sizes == (4, 4) and not policies else ["agent_0", "agent_1"]
    )
    assert maskrl.evaluate(team, Picks(sizes), episodes=10).mean_return == 10


def test_cloning_goes_on_from_a_policy():
    first = maskrl.BC(bandit([0, 0, 0], [0.8, 0.1, 0.1]), **QUIET).learn(2)
    before = weights(first.policy)
    second = maskrl.BC(bandit([0, 0, 0], [0.1, 0.1, 0.8]), init=first.policy, **QUIET)
    assert probs(second) == pytest.approx(probs(first))
    assert probs(second.learn(3))[2] > 0.7 and same_weights(first.policy, before)
    with pytest.raises(maskrl.SpaceError, match="the log has"):
        maskrl.BC(bandit([0, 0, 0]) | {"obs": np.zeros((4000, 2))}, init=first.policy)


def test_an_interrupted_epoch_is_dropped_and_the_rest_saved(tmp_path, monkeypatch):
    def interrupt(self, steps):
        if steps > 5000:
            raise KeyboardInterrupt

    one_epoch = maskrl.BC(bandit([0, 1, 2]), validation=0, **QUIET).learn(1).policy
    monkeypatch.setattr("maskrl.report.progress.ProgressDisplay.advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        maskrl.BC(bandit([0, 1, 2]), validation=0, out=tmp_path, **QUIET).learn(3)
    assert same_weights(maskrl.load(tmp_path), one_epoch)


def test_what_cannot_work_is_refused():
    log = {name: x for name, x in bandit([0, 1, 2]).items() if name != "reward"}
    with pytest.raises(maskrl.DataError, match="no rewards"):
        maskrl.MARWIL(log)
    with pytest.raises(maskrl.SettingsError, match="Did you mean 'beta'"):
        maskrl.MARWIL(log, betta=1)
    with pytest.raises(maskrl.SettingsError, match="BC has no beta"):
        maskrl.BC(log, beta=1)


def test_one_huge_advantage_does_not_set_the_norm():
    advantages = np.append(np.ones(99), 1e6)
    weights = AdvantageWeights(MARWILSettings())
    weights.start_from(advantages)
    assert weights.mean_square == pytest.approx((99 + 10**2) / 100)


def test_the_log_likelihood_is_that_of_the_logged_actions():
    log = {
        "obs": np.zeros((2000, 1)),
        "action": 9 * (np.arange(2000) % 100 == 0),
        "done": np.ones(2000),
    }
    settings = {"validation": 0, "label_smoothing": 0.5, "seed": 0, "progress": False}
    clone = maskrl.BC(log, **settings).learn(10)
    # Half of the labels are spread over ten actions, so the clone gives 0 about 0.55.
    assert clone.metrics["log_likelihood"] == pytest.approx(math.log(0.55), abs=0.1)
