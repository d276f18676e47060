"""The kernels for dependent parts, candidates and memory, held equal to the reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import maskrl
from maskrl.engine.base import Minibatch
from maskrl.engine.legal_sets import LegalSets
from maskrl.engine.numba_engine import NumbaEngine
from tests.engine.structured_cases import FORMS, decisions, grammar, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*Box.*precision")
CLOSE = {"rtol": 5e-4, "atol": 5e-4}


def loss(new, targets):
    terms = targets[:, 0] * new.log_probs + targets[:, 1] * new.entropies
    return (terms + (new.values - targets[:, 2]) ** 2).mean(), {"entropy": new.entropies.mean()}


def outcome(model, batch, noise):
    """Return a sample with its legal sets, or else the message of the error."""
    legal = LegalSets(batch.spec.actions, len(batch.features))
    try:
        return model.engine.sample(batch, noise, legal), legal
    except maskrl.MaskRLError as error:
        return str(error)


def assert_same(got, wanted):
    (sample, legal), (wanted_sample, wanted_legal) = got, wanted
    rows = np.arange(legal.rows)
    np.testing.assert_array_equal(sample.discrete, wanted_sample.discrete)
    np.testing.assert_array_equal(legal.dense(rows), wanted_legal.dense(rows))
    np.testing.assert_array_equal(legal.counts, wanted_legal.counts)
    np.testing.assert_allclose(legal.bounds_of(rows), wanted_legal.bounds_of(rows), **CLOSE)
    np.testing.assert_allclose(sample.continuous, wanted_sample.continuous, **CLOSE)
    np.testing.assert_allclose(sample.log_probs, wanted_sample.log_probs, rtol=2e-3, atol=2e-2)
    if wanted_sample.rnn_states is not None:
        np.testing.assert_allclose(sample.rnn_states, wanted_sample.rnn_states, **CLOSE)
    assert sample.empty_masks == wanted_sample.empty_masks


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make_form", FORMS)
def test_actions_values_and_gradients_equal_the_references(make_form, seed):
    rng = np.random.default_rng([seed, FORMS.index(make_form)])
    form = make_form(rng)
    fast, reference = twins(rng, form)
    assert type(fast.engine) is NumbaEngine
    read = decisions(rng, form, fast, 16)

    # One at a time, since some random masks are dead ends. Those have to be so on both engines.
    noise = fast.noise(rng, 16)
    sound = []
    for row in range(16):
        results = [
            [outcome(model, read([row]), own_noise) for model in (fast, reference)]
            for own_noise in (None, noise[[row]])
        ]
        for got, wanted in results:
            if isinstance(wanted, str):
                assert got == wanted
            else:
                assert_same(got, wanted)
        if not isinstance(wanted, str):
            sound.append(row)
    assert len(sound) >= 3

    rows = rng.choice(sound, rng.choice([5, 40, 150])).tolist()
    fast.engine.sample_autoregressive = None  # No fault is left for the reference to name.
    got, wanted = (outcome(model, read(rows), noise[rows]) for model in (fast, reference))
    assert_same(got, wanted)

    sample, legal = got
    obs = read(rows)
    inputs = fast.normalizer.apply(obs.features)
    cuts = np.unique([0, len(rows), *rng.integers(len(rows), size=len(rows) // 3)])
    batch = Minibatch(
        inputs, legal, np.arange(len(rows)), sample.discrete, sample.continuous, obs.rnn_states
    )
    np.testing.assert_allclose(fast.engine.log_probs(batch), sample.log_probs, **CLOSE)
    values = [model.engine.values(inputs, obs.rnn_states) for model in (fast, reference)]
    np.testing.assert_allclose(*values, **CLOSE)

    if obs.rnn_states is not None:
        batch = batch._replace(lengths=np.diff(cuts))
    fast.engine._head.max_rows = rng.choice([20, 1000])
    targets = rng.normal(size=(len(rows), 3)).astype(np.float32)
    assert_same_gradients(fast, reference, batch, targets)


def assert_same_gradients(fast, reference, batch, targets):
    got, wanted = (model.engine.backpropagate(batch, targets, loss) for model in (fast, reference))
    assert got == pytest.approx(wanted, rel=2e-4, abs=2e-4)
    got, wanted = (x.network.by_name(x.network.gradients) for x in (fast, reference))
    for name, gradient in wanted.items():
        tolerance = 2e-3 * gradient.abs().max().item() + 1e-5 if gradient.numel() else 0
        torch.testing.assert_close(
            got[name], gradient, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format
        )


def test_threads_may_share_a_policy():
    rng = np.random.default_rng(0)
    form = grammar(rng)
    form = form._replace(draw_mask=lambda: np.ones(form.action_space.nvec.sum()))
    fast, _ = twins(rng, form)
    read = decisions(rng, form, fast, 40)
    noise = fast.noise(rng, 40)

    def act(row):
        return fast.engine.sample(read([row]), noise[[row]]).discrete.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(act, list(range(40)) * 10)) == list(map(act, range(40))) * 10
