from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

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
