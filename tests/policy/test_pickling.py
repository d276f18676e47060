"""A policy pickles as its checkpoint, so that a pickle names nothing that may move."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
from gymnasium import spaces
from torch import nn

from maskrl import rules
from tests.toys import Fixed, Pick, box, observations, roughened, same_weights, trainer


def encoder():
    return nn.Sequential(nn.Linear(6, 4), nn.Tanh())


def mask_of(obs, info):
    return info["allowed"]


def not_zero(obs, chosen):
    return np.arange(3) > 0


class Distinct(rules.NoRepeat):
    pass


CASES = {
    "plain": (Pick, {}),
    "memory": (Pick, {"memory": "lstm"}),
    "encoder": (Pick, {"encoder": encoder}),
    "mask function": (lambda: Pick("info.allowed"), {"mask": mask_of}),
    "rules": (
        lambda: Fixed(box(2), spaces.MultiDiscrete([3, 3])),
        {"rule": [rules.NoRepeat(), not_zero]},
    ),
    "subclass": (lambda: Fixed(box(2), spaces.MultiDiscrete([3, 3])), {"rule": Distinct()}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pickled_policy_acts_the_same_and_names_only_the_public_class(case):
    env, settings = CASES[case]
    policy = roughened(trainer(env, **settings).learn(1).policy)
    data = pickle.dumps(policy)
    loaded = pickle.loads(data)

    assert same_weights(loaded, policy)
    original, copied = policy.episode(), loaded.episode()
    for obs, info in zip(*observations(env(), 20), strict=True):
        drawn = original.act(obs, info, deterministic=False)
        assert np.array_equal(copied.act(obs, info, deterministic=False), drawn)

    texts = {x for _, x, _ in pickletools.genops(data) if isinstance(x, str)}
    assert {x for x in texts if x.startswith("maskrl.")} <= {"maskrl.policy.policy"}


def test_copies_keep_the_users_own_attributes():
    policy = trainer(Pick).policy
    policy.version = "v3"
    policy.module()
    for other in (copy.copy(policy), copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert other.version == "v3" and other.module()._model is other._model
