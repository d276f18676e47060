import copy
import gc
import os
import pickle
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo.utils import parallel_to_aec

import maskrl
from tests.team_toys import Picks
from tests.toys import Pick, box, collect, trainer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Door(gym.Env):
    """Only the action `open` is legal. The mask is one array, or else a method."""

    observation_space, action_space = box(1, high=999), spaces.Discrete(5)

    def __init__(self, where="info"):
        self.where, self.mask = where, np.zeros(5, np.int8)
        self.move(0)
        if where != "info":
            self.action_masks = lambda: np.arange(5) == self.open

    def move(self, to):
        self.open = to % 5
        self.mask[:] = np.arange(5) == self.open

    def reset(self, *, seed=None, options=None):
        self.t, self.first_open = 0, self.open
        return self._observe()

    def step(self, action):
        assert action == self.open
        self.t += 1
        obs, info = self._observe()
        return obs, 1.0, False, False, info

    def _observe(self):
        masks = {"info": self.mask, "twins": self.mask.copy()}
        info = {"action_mask": masks[self.where]} if self.where in masks else {}
        return np.float32([self.t]), info


def on_update(function):
    class Hook(maskrl.Callback):
        def on_update(self, trainer, metrics):
            function(trainer)

    return Hook()


def clocks(ppo):
    return ppo.foreach_env(lambda env: env.unwrapped.t)


@pytest.mark.parametrize("where", ["info", "method", "twins"])
@pytest.mark.parametrize("kind", ["instance", "copies", "vector"])
def test_a_changed_mask_is_followed_and_episodes_go_on(kind, where):
    def make():
        return gym.Wrapper(Door(where))

    def move(ppo):
        ppo.foreach_env(lambda env: env.unwrapped.move(env.unwrapped.open + 1))

    env = {"instance": make(), "copies": make, "vector": SyncVectorEnv([make] * 2)}[kind]
    count = 1 if kind == "instance" else 2
    with trainer(env, num_envs=count, rollout_steps=4, callbacks=on_update(move)) as ppo:
        for _ in range(2):
            move(ppo)
            ppo.learn(8 * count)
        assert clocks(ppo) == [16] * count


class Ladder(gym.Env):
    """Only the action `rung` is legal, and each step returns a new mask. `pay` is the reward."""

    observation_space, action_space = box(1, high=999), spaces.Discrete(5)
    rung, pay = 0, 1.0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([self.pay]), {"action_mask": np.arange(5) == self.rung}

    def step(self, action):
        assert action == self.rung
        self.t += 1
        mask = np.arange(5) == self.rung
        return np.float32([self.pay]), self.pay, False, False, {"action_mask": mask}


class TailLadder(gym.Env):
    observation_space, action_space = box(6, high=999), spaces.Discrete(5)
    rung, pay = 0, 1.0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([self.pay, *self._legal()]), {}

    def step(self, action):
        assert action == self.rung
        self.t += 1
        return np.float32([self.pay, *self._legal()]), self.pay, False, False, {}

    def _legal(self):
        return np.arange(5) == self.rung


class Ladders(Ladder):
    possible_agents = agents = ("a",)

    def reset(self, *, seed=None, options=None):
        return tuple({"a": x} for x in super().reset())

    def step(self, actions):
        return tuple({"a": x} for x in super().step(actions["a"]))


LADDERS = {
    "instance": lambda: (Ladder(), {}),
    "copies": lambda: (lambda: gym.Wrapper(Ladder()), {"num_envs": 2}),
    "vector": lambda: (SyncVectorEnv([Ladder] * 2), {"num_envs": 2}),
    "tail": lambda: (TailLadder(), {"mask": "tail"}),
    "agents": lambda: (Ladders(), {}),
}


@pytest.mark.parametrize("kind", LADDERS)
def test_a_new_array_restarts_an_episode_only_if_what_it_was_computed_from_changes(kind):
    def raise_by_one(name):
        def change(env):
            setattr(env.unwrapped, name, (getattr(env.unwrapped, name) + 1) % 5)

        return on_update(lambda ppo: ppo.foreach_env(change))

    def run(name):
        env, settings = LADDERS[kind]()
        with trainer(env, rollout_steps=4, callbacks=raise_by_one(name), **settings) as ppo:
            return set(clocks(ppo.learn(12 * settings.get("num_envs", 1))))

    assert run("pay") == {12}
    with pytest.warns(UserWarning, match="rung changed in mid-episode") as heard:
        assert run("rung") == {4}
    assert len(heard) == 1


def test_a_method_beside_the_new_array_lets_episodes_go_on():
    class Asked(Ladder):
        def action_masks(self):
            return np.arange(5) == self.rung

    env = Asked()
    ppo = trainer(env, rollout_steps=4).learn(4)
    env.rung = 3
    assert clocks(ppo.learn(4)) == [8]


def test_a_change_before_the_first_step_is_followed_without_a_word():
    env = Ladder()
    ppo = trainer(env, rollout_steps=4)
    env.rung = 3
    assert clocks(ppo.learn(4)) == [4]


def test_copies_that_hand_out_one_array_keep_their_own_masks():
    shared = np.zeros(6, np.int8)

    class Sharing(Pick):
        def _draw(self):
            obs, _ = super()._draw()
            shared[:] = self.mask
            return obs, {"action_mask": shared}

    env = lambda: Sharing("info", length=99)  # noqa: E731
    with trainer(env, num_envs=4, rollout_steps=2, callbacks=on_update(id)) as ppo:
        assert clocks(ppo.learn(80)) == [20] * 4


@pytest.mark.parametrize("where", ["obs", "info", "method", "dict", "turns"])
def test_agents_follow_changed_masks(where):
    inner = Picks(where="obs" if where == "turns" else where, length=999)

    def flip(ppo):
        for mask in inner.masks.values():
            first_illegal = np.argmin(mask)
            mask[:] = np.arange(4) == first_illegal

    env = parallel_to_aec(inner) if where == "turns" else inner
    steps = 4 if where == "turns" else 2
    with trainer(env, rollout_steps=steps, callbacks=on_update(flip)) as ppo:
        ppo.learn(40)
    assert inner.t == 20


def test_a_change_can_make_an_agent_wait_or_act():
    class Shifts(Picks):
        off = "agent_0"

        def action_masks(self, agent):
            return np.full(4, agent != self.off)

        def step(self, actions):
            self.log.append(*actions)
            return self._draw()[0], {}, {}, {}, {}

    env = Shifts(where="none")
    env.log = []
    ppo = trainer(env, rollout_steps=2).learn(1)
    env.off = "agent_1"
    ppo.learn(1)
    assert env.log == ["agent_1"] * 2 + ["agent_0"] * 2


USES = {
    "reset": lambda env, ppo: env.reset(),
    "step": lambda env, ppo: env.unwrapped.step(env.unwrapped.best),
    "evaluate": lambda env, ppo: maskrl.evaluate(ppo.policy, env, episodes=1, max_steps=2),
    "trainer": lambda env, ppo: trainer(env.unwrapped, rollout_steps=2).learn(1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_use_by_others_restarts_the_episode_and_is_said_once(use, capsys):
    env = gym.Wrapper(Pick(n=30, length=1000))
    ppo = trainer(env, rollout_steps=8).learn(8).learn(8)
    assert clocks(ppo) == [16]
    for _ in range(4):  # A stale mask would soon make `Pick` raise.
        use(env, ppo)
        assert clocks(ppo.learn(8)) == [8]
    assert capsys.readouterr().err.count("episode restarts") == 1

    ppo = trainer(env, rollout_steps=8, callbacks=on_update(lambda ppo: use(env, ppo)))
    with pytest.warns(UserWarning, match="A callback stepped or reset") as heard:
        ppo.learn(40)
    assert len(heard) == 1


@pytest.mark.parametrize("make", [lambda: Pick(length=99), lambda: Picks((4,), length=99)])
def test_only_the_copy_that_was_used_restarts(make):
    with trainer(make, num_envs=3, rollout_steps=4) as ppo:
        ppo.learn(12).foreach_env(lambda env: env)[1].reset()
        assert clocks(ppo.learn(12)) == [8, 4, 8]


def test_a_copy_in_a_vector_environment_is_watched():
    env = SyncVectorEnv([lambda: Pick(length=99)] * 2)
    ppo = trainer(env, rollout_steps=4)
    for used in (env, env.envs[1]):
        ppo.learn(8)
        used.reset()
        assert clocks(ppo.learn(8)) == [4, 4]


def test_a_reset_in_on_step_cuts_the_trajectory_there():
    class Impatient(maskrl.Callback):
        def on_step(self, step):
            if step.index == 0 and step.env.t == 3:
                step.env.reset()

    ppo = trainer(Door, num_envs=2, rollout_steps=5, callbacks=Impatient())
    with pytest.warns(UserWarning, match="episode restarts"):
        (rollout,) = collect(ppo).rollouts.values()
    assert rollout.features[:, 0].tolist() == [0, 0, 1, 1, 2, 2, 0, 3, 1, 4]
    assert np.flatnonzero(rollout.dones).tolist() == [4]
    bootstraps = zip(rollout.bootstrap_rows, rollout.bootstrap_features[:, 0], strict=True)
    assert dict(bootstraps) == {4: 3, 8: 2, 9: 5}


def test_agents_never_act_on_masks_from_before_a_reset_in_on_step():
    class Impatient(maskrl.Callback):
        def on_step(self, step):
            if step.env.t == 3:
                step.env.reset()

    with pytest.warns(UserWarning, match="episode restarts"):
        ppo = trainer(Picks, num_envs=2, rollout_steps=31, callbacks=Impatient()).learn(1)
    assert clocks(ppo) == [1, 1]


def test_methods_that_were_assigned_or_bound_earlier_are_watched():
    env = Pick(length=99)
    bound_reset = env.reset
    env.step = assigned_step = env.step
    with trainer(env, rollout_steps=4) as ppo:
        for use in (bound_reset, lambda: env.step(env.best)):
            ppo.learn(4)
            use()
            assert clocks(ppo.learn(4)) == [4]
    assert env.step is assigned_step


def test_an_instance_that_cannot_be_watched_restarts_at_each_learn(capsys):
    class Immutable(type):
        def __setattr__(cls, name, value):
            raise TypeError("immutable type")

    class Native(metaclass=Immutable):
        observation_space, action_space = Door.observation_space, Door.action_space
        __init__, move, _observe = Door.__init__, Door.move, Door._observe
        reset, step = Door.reset, Door.step

    env = Native()
    trainer(env).learn(16).learn(16)
    assert env.t == 16 and "may have been stepped" in capsys.readouterr().err


def test_a_lent_instance_is_as_it_was_and_is_never_pickled():
    class Local(Pick):
        pickled = 0

        def step(self, action):
            return super().step(action)

    class Ballast:
        def __reduce__(self):
            Local.pickled += 1
            return int, ()

    step = Local.step
    env = Local(length=99)
    env.ballast = Ballast()
    ppo = trainer(env, callbacks=on_update(id))
    names = set(vars(env))
    ppo.learn(32)
    assert (Local.pickled, set(vars(env)), type(env), Local.step) == (0, names, Local, step)
    for twin in (copy.copy(env), copy.deepcopy(env), pickle.loads(cloudpickle.dumps(env))):
        twin.step(twin.best)
        assert (twin.t, env.t) == (33, 32)
    assert clocks(ppo.learn(16)) == [48]
    del ppo
    gc.collect()
    assert vars(Local)["step"] is Local.step


def test_a_restart_after_an_error_is_said(capsys):
    env = Pick(length=99)
    ppo = trainer(env).learn(16)
    env.spoil = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        ppo.learn(16)
    env.spoil = None
    assert clocks(ppo.learn(16)) == [16] and "new episodes start" in capsys.readouterr().err


def test_foreach_env_says_when_masks_are_out_of_reach():
    env = AsyncVectorEnv([Ladder], context="spawn")
    with trainer(env) as ppo, pytest.warns(UserWarning, match="from this vector environment"):
        ppo.foreach_env(lambda vector: vector.set_attr("rung", 1))
    env.close()


def test_mistakes_with_foreach_env_are_named():
    ppo = trainer(lambda: gym.Wrapper(Pick()), num_envs=1, callbacks=lambda _: clocks(ppo))
    with pytest.warns(UserWarning, match=r"Set env\.unwrapped\.length"):
        ppo.foreach_env(lambda env: setattr(env, "length", 9))
    with pytest.raises(maskrl.SettingsError, match="Give a function"):
        ppo.foreach_env("length")
    with pytest.raises(maskrl.SettingsError, match="from on_update"):
        ppo.learn(16)
    ppo.close()
    with pytest.raises(maskrl.SettingsError, match="closed"):
        clocks(ppo)


def test_workers_and_their_replacements_get_each_change_once():
    def make(config):
        env = Door()
        env.is_new, env.is_doomed = config.recreated_worker, False
        return gym.wrappers.TransformReward(env, lambda x: os._exit(1) if env.is_doomed else x)

    def state(env):
        door = env.unwrapped
        return door.is_new, door.first_open, door.open, door.t

    with trainer(make, workers=1, num_envs=2, rollout_steps=4) as ppo:
        for _ in range(2):
            ppo.learn(8).foreach_env(lambda env: env.unwrapped.move(env.unwrapped.open + 1))
        assert ppo.foreach_env(state) == [(False, 0, 2, 8)] * 2
        ppo.foreach_env(lambda env: setattr(env.unwrapped, "is_doomed", not env.unwrapped.is_new))
        with pytest.warns(UserWarning, match="replaced"):
            ppo.learn(8)
        assert ppo.foreach_env(state) == [(True, 2, 2, 4)] * 2
        unpicklable = threading.Lock()
        with pytest.raises(maskrl.SettingsError, match="cannot be sent"):
            ppo.foreach_env(lambda env: unpicklable)
