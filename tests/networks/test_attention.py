"""What a policy over sets sees, and what makes no difference to it."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import maskrl
from examples import fleet
from maskrl.networks.attention import HEADS, AttentionLayer
from tests.set_toys import Follow, Nearest
from tests.toys import roughened, trainer

FULL = {"progress": False, "seed": 0}


def rough(form, **settings):
    ppo = trainer(partial(Nearest, form), **Nearest.settings(form) | settings)
    return roughened(ppo.learn(1).policy)


def test_a_layer_is_attention_as_written_out_head_by_head():
    torch.manual_seed(0)
    layer = AttentionLayer(32, torch.randn(3, HEADS))
    tokens, pairs = torch.randn(1, 4, 32), torch.randn(1, 4, 4, 2)
    exists = torch.tensor([[True, True, False, True]])
    queries, keys, values = layer.project(tokens[0]).chunk(3, 1)
    mixed = torch.zeros(4, 6, HEADS)
    for token in range(4):
        for head in range(HEADS):
            logits = [
                queries[token, head::HEADS] @ keys[other, head::HEADS] / math.sqrt(4)
                + pairs[0, token, other] @ layer.pair_logits[:2, head]
                + (other == token) * layer.pair_logits[2, head]
                for other in (0, 1, 3)
            ]
            read = torch.cat([values[:, head::HEADS], pairs[0, token]], 1)[[0, 1, 3]]
            mixed[token, :, head] = torch.stack(logits).softmax(0) @ read
    merged = tokens[0] + layer.merge(mixed.flatten(1))
    wanted = merged + layer.contract(layer.expand(merged).relu())
    torch.testing.assert_close(layer(tokens, exists, pairs)[0], wanted)


@pytest.mark.parametrize("fast", [True, False])
def test_order_padding_and_the_number_of_slots_do_not_matter(fast):
    policy = rough("padded", fast=fast)
    rng = np.random.default_rng(0)
    rows = rng.random((5, 3))
    legal = np.array([1, 0, 1, 1, 0])

    def scores(slots, places):
        obs = {
            "rows": np.full((slots, 3), rng.choice([np.nan, 1e9, -3])),
            "present": np.zeros(slots),
            "action_mask": np.eye(slots + 1)[-1],
        }
        obs["rows"][places], obs["present"][places], obs["action_mask"][places] = rows, 1, legal
        return [*policy.probs([obs])[0, [*places, slots]], *policy.value([obs])]

    first = scores(6, range(5))
    for slots in (5, 6, 40):
        np.testing.assert_allclose(scores(slots, rng.permutation(slots)[:5]), first, atol=1e-5)
    rows[1] += 0.5  # It cannot be picked, and is context all the same.
    assert np.abs(np.subtract(scores(6, range(5)), first)[:5]).max() > 1e-4


@pytest.mark.parametrize("form", ["padded", "dicts"])
def test_a_distance_is_learnt_and_holds_for_more_rows(form):
    ppo = maskrl.PPO(Nearest, env_config={"form": form}, **Nearest.settings(form), **FULL)
    policy = ppo.learn(40_000).policy
    assert maskrl.evaluate(policy, partial(Nearest, form)).mean_return > 3.5
    larger = Nearest(form, slots=12)
    assert maskrl.evaluate(policy, larger).mean_return > 2.8
    hits = [policy.act(larger.reset(seed=seed)[0]) == larger.best for seed in range(100)]
    assert sum(hits) > 70


def test_the_direction_and_the_kind_of_an_edge_are_learnt():
    policy = maskrl.PPO(Follow, candidates="obs", **FULL).learn(16_000).policy
    assert maskrl.evaluate(policy, partial(Follow, 15)).mean_return > 0.95


def test_a_table_of_pairs_may_have_any_size_also_a_square_one(tmp_path):
    roughened(trainer(fleet.Fleet, **fleet.DECLARATIONS).learn(1).policy).save(tmp_path)
    policy = maskrl.load(tmp_path)
    rng = np.random.default_rng(0)
    obs = {"vehicles": rng.random((3, 7)), "jobs": rng.random((4, 8)), "time": [5]}
    legal = rng.random((3, 4)) < 0.6
    scores = []
    for vehicles, jobs in [(8, 24), (3, 4), (12, 11), (30, 5)]:
        table = np.zeros((vehicles, jobs + 1), bool)
        table[:3, :4], table[0, jobs] = legal, True
        actions = [{"vehicle": v, "job": j} for v, j in np.argwhere(table)]
        scores.append([policy.log_prob(obs, x, {"action_mask": table}) for x in actions])
    assert np.exp(scores[0]).sum() == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(scores[1:], [scores[0]] * 3, atol=1e-5)


class RowEncoder(nn.Module):
    def __init__(self, space):
        super().__init__()
        assert isinstance(space["rows"], spaces.Sequence) and list(space) == ["rows"]
        self.layer = nn.Linear(3, 5)

    def forward(self, obs):
        rows = self.layer(obs["rows"]["rows"])
        return (rows * obs["rows"]["exists"][..., None]).sum(1), {"obs.rows": rows}


@pytest.mark.parametrize("layers", [0, 2])
def test_the_users_encoder_gives_a_vector_for_each_row(layers, tmp_path):
    settings = Nearest.settings("sequence") | {"encoder": RowEncoder, "attention_layers": layers}
    ppo = trainer(partial(Nearest, "sequence"), **settings)
    layer = ppo.policy._model.network.user_module.module.layer
    before = layer.weight.clone()
    ppo.learn(1).policy.save(tmp_path)
    assert not torch.equal(layer.weight, before)
    obs = {"rows": np.eye(3), "action_mask": [1, 1, 1, 0, 0, 0, 1]}
    loaded = maskrl.load(tmp_path, encoder=RowEncoder)
    np.testing.assert_allclose(loaded.probs([obs]), ppo.policy.probs([obs]), atol=1e-6)
    swapped = obs | {"rows": np.eye(3)[::-1]}
    np.testing.assert_allclose(
        loaded.probs([swapped])[0, 2::-1], loaded.probs([obs])[0, :3], atol=1e-6
    )


def test_an_encoder_that_returns_something_else_is_refused():
    class Wrong(RowEncoder):
        def forward(self, obs):
            return {"obs.rows": obs["rows"]["rows"].sum(1)}

    with pytest.raises(maskrl.SettingsError, match=r"\(batch, rows, d\)"):
        trainer(partial(Nearest, "sequence"), encoder=Wrong, **Nearest.settings("sequence"))
