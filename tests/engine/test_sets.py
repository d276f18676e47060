"""The kernels for attention over sets, held equal to the reference."""

import numpy as np
import pytest

from maskrl.engine.base import Minibatch
from maskrl.engine.numba_engine import NumbaEngine
from maskrl.kernels import set_layout
from maskrl.spec.sets import layout
from tests.engine.set_cases import FORMS, decisions, twins
from tests.engine.test_structured import CLOSE, assert_same, assert_same_gradients, outcome


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make_form", FORMS)
def test_actions_values_and_gradients_equal_the_references(make_form, seed):
    rng = np.random.default_rng([seed, FORMS.index(make_form)])
    form = make_form(rng)
    fast, reference = twins(rng, form)
    assert type(fast.engine) is NumbaEngine
    count = int(rng.choice([1, 7, 150]))
    obs = decisions(form, fast, count)
    if size := fast.network.rnn_state_size:
        obs.rnn_states = rng.normal(size=(count, size)).astype(np.float32)

    fast.engine.sample_autoregressive = None  # No fault is left for the reference to name.
    for noise in (None, fast.noise(rng, count)):
        got, wanted = (outcome(model, obs, noise) for model in (fast, reference))
        assert_same(got, wanted)

    sample, legal = got
    inputs = fast.normalizer.apply(obs.features)
    batch = Minibatch(
        inputs, legal, np.arange(count), sample.discrete, sample.continuous, obs.rnn_states
    )
    np.testing.assert_allclose(fast.engine.log_probs(batch), sample.log_probs, **CLOSE)
    values = [model.engine.values(inputs, obs.rnn_states) for model in (fast, reference)]
    np.testing.assert_allclose(*values, **CLOSE)

    targets = rng.normal(size=(count, 3)).astype(np.float32)
    assert_same_gradients(fast, reference, batch, targets)


def test_the_kernels_know_the_layout_of_a_row():
    for name in ("HEADER", "ROWS", "SLOTS", "EDGES", "LEAD", "EXISTS", "IS_LEGAL"):
        assert getattr(set_layout, name) == getattr(layout, name)
