"""AlphaZero on tic-tac-toe and small toys, with its loss, its symmetries and the board network."""

from functools import partial

import numpy as np
import pytest
import torch

import maskrl
from maskrl.engine.base import Minibatch
from maskrl.training.imitation import imitation_loss, imitation_loss_derivative
from tests.set_toys import Nearest
from tests.toys import (
    Pick,
    engine_inputs,
    learner_state,
    observations,
    roughened,
    same_weights,
    trainer,
)

GAME = "open_spiel/tic_tac_toe"
QUIET = {"progress": False, "seed": 0}
TINY = QUIET | {"num_envs": 2, "rollout_steps": 8, "hidden": (8,), "eval_episodes": 2}


def symmetry_count(trainer):
    return len(next(iter(trainer._learners.by_name.values()))._symmetries)


def test_it_learns_tic_tac_toe_and_keeps_its_earlier_policies(tmp_path):
    settings = {"hidden": (64, 64), "num_envs": 32, "pool_every": 5000, "eval_every": 5000}
    run = maskrl.AlphaZero(GAME, out=tmp_path, **settings, **QUIET).learn(15_000)
    assert symmetry_count(run) == 8 and "eval/lead" in run.metrics
    result = maskrl.evaluate(run.policy, GAME, opponent="random", episodes=200)
    assert result.wins > 160 and result.losses < 10
    first = min((tmp_path / "earlier").iterdir(), key=lambda folder: int(folder.name))
    assert maskrl.evaluate(tmp_path / "best", GAME, opponent=first).mean_return > 0.3


@pytest.mark.parametrize(
    ("env", "settings", "best"),
    [(partial(Pick, "method"), {}, 5), (partial(Nearest, slots=4), Nearest.settings(), 3.3)],
)
def test_it_learns_with_one_agent(env, settings, best):
    small = {"num_envs": 8, "rollout_steps": 16, "simulations": 6, "hidden": (32,), "gamma": 0.1}
    policy = (
        maskrl.AlphaZero(env, minibatch_size=64, **small, **settings, **QUIET).learn(1200).policy
    )
    assert maskrl.evaluate(policy, env, episodes=30).mean_return >= best


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (GAME, {"workers": 1}),
        ("classic/tictactoe-v3", {"policies": "{agent}", "simulations": 2, "symmetries": []}),
        ("open_spiel/pig(winscore=6)", {"fast": False}),
        ("open_spiel/catch", {"board_blocks": 1, "board_channels": 4}),
    ],
)
def test_a_resumed_run_has_its_weights_optimiser_and_buffer(env, settings, tmp_path):
    with maskrl.AlphaZero(env, out=tmp_path, **TINY, **settings) as first:
        first.learn(1)
    second = maskrl.AlphaZero.resume(tmp_path, progress=False)
    assert same_weights(learner_state(first), learner_state(second))
    assert second.learn(1).metrics["buffer"] > first.metrics["buffer"]


def test_the_loss_is_the_cross_entropy_and_both_engines_agree_on_its_gradient():
    batch, _ = observations(Pick(), 20)
    gradients = []
    for fast in (True, False):
        policy = roughened(trainer(Pick, fast=fast).policy)
        inputs, legal = engine_inputs(policy, batch, None)
        mixture = np.random.default_rng(0).random((20, 6), np.float32) * legal.dense(np.arange(20))
        mixture /= mixture.sum(1, keepdims=True)
        action = mixture.argmax(1)[:, None], np.empty((20, 0), np.float32)
        minibatch = Minibatch(inputs, legal, np.arange(20), *action, mixture=mixture)
        losses = partial(imitation_loss, 2.0), partial(imitation_loss_derivative, 2.0)
        model = policy._model
        metrics = model.engine.backpropagate(minibatch, np.ones((20, 1), np.float32), *losses)

        log_probs = np.log(policy.probs(batch), where=mixture > 0, out=np.zeros((20, 6)))
        assert metrics["policy_loss"] == pytest.approx(-(mixture * log_probs).sum(1).mean())
        assert metrics["value_loss"] == pytest.approx(np.mean((policy.value(batch) - 1) ** 2))
        gradients.append(model.network.gradients.clone())
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


MIRROR = {"obs": np.arange(126).reshape(3, 6, 7)[..., ::-1].tolist(), "action": [*range(6, -1, -1)]}


@pytest.mark.parametrize(
    ("game", "symmetries", "count"),
    [
        ("connect_four", None, 2),
        ("connect_four", [], 1),
        ("connect_four", [MIRROR], 2),
        ("tic_tac_toe", ["quarter_turn"], 4),
        ("hex(board_size=9,plain_obs_tensor=true)", None, 2),  # The sides differ only in the end.
        ("othello", None, 4),  # Its first position has no others.
        ("othello", ["mirror", "transpose"], 8),
    ],
)
def test_symmetries_are_found_or_declared(game, symmetries, count):
    assert (
        symmetry_count(maskrl.AlphaZero(f"open_spiel/{game}", symmetries=symmetries, **TINY))
        == count
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"symmetries": ["flip"]}, "have gone differently"),
        ({"symmetries": ["transpose"]}, "keeps its shape"),
        ({"symmetries": [MIRROR | {"action": [0]}]}, "each of 0 to 6 once"),
        ({"self_play": True}, "always plays itself"),
        ({"policies": "{agent}", "frozen": {"player_1": "random"}}, "Leave frozen out"),
    ],
)
def test_what_cannot_work_is_refused(settings, reason):
    with pytest.raises(maskrl.SettingsError, match=reason):
        maskrl.AlphaZero("open_spiel/connect_four", **settings, **TINY)


@pytest.mark.parametrize("env", ["classic/connect_four-v3", "open_spiel/othello"])
def test_a_board_network_trains_with_ppo_and_acts_alike_when_loaded(env, tmp_path):
    small = {"num_envs": 2, "epochs": 1, "eval_episodes": 2, "board_channels": 4}
    team = trainer(env, board_blocks=1, out=tmp_path, **small).learn(1).policy
    first, second = (maskrl.evaluate(x, env, episodes=2) for x in (team, maskrl.load(tmp_path)))
    assert first.lengths == second.lengths
    with pytest.raises(maskrl.SettingsError, match="rows and columns"):
        trainer(Pick, board_blocks=1)
