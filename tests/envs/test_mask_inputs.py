from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

from maskrl.envs.mask_inputs import MaskInputs, changed_names
from maskrl.spec.masks.source import MaskSource

IN_INFO = MaskSource("info", ("action_mask",))
LIMIT = 3


class Shelf:
    def __init__(self):
        self.stock = [1, 0, 2]

    def in_stock(self):
        return [count > 0 for count in self.stock]


class Base(gym.Env):
    def __init__(self):
        self.level = self.pay = 1
        self.config = {"level": 1, "pay": 1}
        self.options = SimpleNamespace(level=1, pay=1)
        self.shelf = Shelf()
        self.shut = np.zeros(3, bool)


class Inline(Base):
    def step(self, action):
        return 0, self.pay, False, False, dict(action_mask=np.arange(3) < self.level)  # noqa: C408


class Loop(Base):
    def step(self, action):
        flags = []
        for door in range(self.level):
            if not self.shut[door]:
                flags.append(door)
        info = {"pay": self.pay}
        info["action_mask"] = flags
        return 0, self.pay, False, False, info


class Nested(Base):
    def _get_info(self):
        return {"pay": self.config["pay"] * self.options.pay, "action_mask": self._flags}

    @property
    def _flags(self):
        return np.array(self.shelf.in_stock()[: self.config["level"] + self.options.level + LIMIT])


class Drawn(Base):
    """Its mask is part of its state, so `level` only bears on the next one."""

    def step(self, action):
        mask = self.np_random.random(3) < self.level
        self.shut = mask
        return 0, self.pay, False, False, {"action_mask": mask}


class Opaque(Base):
    pass


def changed(env, change, source=IN_INFO):
    inputs = MaskInputs(gym.Wrapper(env), source, {})
    before = inputs.snapshot()
    change(env)
    return changed_names(before, inputs.snapshot())


def change_everything(env):
    env.level = env.pay = 2
    env.shut[1] = True


@pytest.mark.parametrize(
    ("cls", "names"),
    [
        (Inline, ["level"]),
        (Loop, ["level", "shut"]),
        (Drawn, ["shut"]),
        (Opaque, ["level", "pay", "shut"]),
    ],
)
def test_only_what_the_mask_is_computed_from_counts(cls, names):
    assert changed(cls(), change_everything) == names
    assert changed(cls(), lambda env: setattr(env, "level", 1)) == []


@pytest.mark.parametrize(
    ("change", "names"),
    [
        (lambda env: env.config.update(level=2), ["config"]),
        (lambda env: env.config.update(pay=2), []),
        (lambda env: setattr(env.options, "level", 2), ["options"]),
        (lambda env: setattr(env.options, "pay", 2), []),
        (lambda env: env.shelf.stock.reverse(), ["shelf"]),
    ],
)
def test_changes_inside_an_attribute_are_told_apart(change, names):
    assert changed(Nested(), change) == names


def test_a_global_variable_and_a_class_attribute_count(monkeypatch):
    class Shared(Inline):
        __init__, level = gym.Env.__init__, 1

    assert changed(Nested(), lambda env: monkeypatch.setitem(globals(), "LIMIT", 0)) == ["LIMIT"]
    assert changed(Shared(), lambda env: monkeypatch.setitem(globals(), "level", 2)) == []
    assert changed(Shared(), lambda env: setattr(Shared, "level", 2)) == ["level"]


@pytest.mark.parametrize("source", [MaskSource("absent"), MaskSource("env", ("action_masks",))])
def test_nothing_counts_if_no_mask_was_handed_out(source):
    assert changed(Opaque(), change_everything, source) == []


class Holder(gym.Env):
    def __init__(self, held):
        self.held = held

    def step(self, action):
        return 0, 0, False, False, {"action_mask": self.held}


@dataclass(slots=True)
class Gate:
    is_open: bool = True


class Rule:
    def __init__(self):
        self.is_open = True

    def __call__(self):
        return self.is_open


def roster():
    return pd.DataFrame({"on": [True, True], "due": pd.to_datetime([0, 1]), "pay": [0.5, np.nan]})


def ring():
    ring = {"a": {"b": {"c": {"on": True}}}}
    ring["a"]["b"]["c"]["top"] = ring
    return ring


HELD = {
    "frame": (roster, lambda env: env.held.replace({"on": {True: False}}, inplace=True)),
    "tensor": (lambda: torch.ones(3), lambda env: env.held.zero_()),
    "bytearray": (lambda: bytearray([1, 0]), lambda env: env.held.reverse()),
    "slots": (Gate, lambda env: setattr(env.held, "is_open", False)),
    "objects": (lambda: np.array([Gate()]), lambda env: setattr(env.held[0], "is_open", False)),
    "function": (lambda: roster, lambda env: setattr(env, "held", ring)),
    "partial": (lambda: partial(min, 1), lambda env: setattr(env, "held", partial(min, 2))),
    "method": (lambda: Shelf().in_stock, lambda env: env.held.__self__.stock.reverse()),
    "callable": (Rule, lambda env: setattr(env.held, "is_open", False)),
    "deep": (ring, lambda env: env.held["a"]["b"]["c"].update(on=False)),
    "edges": (lambda: nx.path_graph(3).edges, lambda env: env.held[0, 1].update(on=False)),
}


@pytest.mark.parametrize("kind", HELD)
def test_a_change_is_seen_whatever_holds_the_state(kind):
    make, change = HELD[kind]
    assert changed(Holder(make()), lambda env: None) == []
    assert changed(Holder(make()), change) == ["held"]


def test_a_tensor_that_numpy_cannot_read_counts_by_its_identity():
    env = Holder(torch.ones(3, dtype=torch.bfloat16))
    assert changed(env, lambda env: None) == []
    assert changed(env, lambda env: setattr(env, "held", env.held * 0)) == ["held"]
