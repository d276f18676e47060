"""`duration=`: time in advantages, returns and logs, for one agent and several."""

from functools import partial
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from maskrl.buffers.rollout import Values
from maskrl.diagnostics.reproduce import reproduce_failure
from maskrl.training.returns import generalized_advantages
from tests.toys import box, collect, trainer

QUIET = {"progress": False, "seed": 0}


class Timed(gym.Env):
    """Steps that each pay 1 and take these times. The observation is (the step, its time)."""

    observation_space = spaces.Dict(t=box(1, low=0, high=9), dt=box(1, low=-9, high=9))
    action_space = spaces.Discrete(2)

    def __init__(self, times=(2, 0, 1, 3), key="dt"):
        self.times, self.key = times, key

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"t": np.float32([0]), "dt": np.float32([0])}, {}

    def step(self, action):
        dt = self.times[self.t]
        self.t += 1
        obs = {"t": np.float32([self.t]), "dt": np.float32([dt if dt in range(9) else 0])}
        info = {} if dt is None else {self.key: dt}
        return obs, 1.0, self.t == len(self.times), False, info


RETURNS = [1 + 0.25 * 2.5, 1 + 1.5, 1 + 0.5, 1]
"""At a discount of 0.5 for each unit of time."""


def returns_of(rollout):
    no_values = Values(np.zeros(len(rollout), np.float32), np.zeros(len(rollout.bootstrap_rows)))
    return generalized_advantages(rollout, rollout.rewards, no_values, 0.5, 1.0)


@pytest.mark.parametrize("place", ["info.dt", "obs.dt"])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_returns_are_discounted_by_time(mode, place):
    env = Timed if mode is None else gym.vector.SyncVectorEnv([Timed] * 2, autoreset_mode=mode)
    rollout = collect(trainer(env, duration=place)).rollouts[""]
    assert returns_of(rollout)[rollout.slots == 1][:8].tolist() == RETURNS * 2


def test_the_critic_learns_them_and_fine_tuning_keeps_the_setting(tmp_path):
    policy = trainer(Timed, duration="info.dt", gamma=0.5, out=tmp_path).learn(6000).policy
    states = [{"t": [t], "dt": [dt]} for t, dt in enumerate([0, 2, 0, 1])]
    np.testing.assert_allclose(policy.value(states), RETURNS, atol=0.1)
    for ppo in (trainer(Timed, init=tmp_path), maskrl.PPO.resume(tmp_path, Timed, progress=False)):
        assert collect(ppo).rollouts[""].durations[::16][:4].tolist() == [2, 0, 1, 3]


@pytest.mark.parametrize(
    ("dt", "message"),
    [
        (-1, "negative"),
        (np.nan, "is nan"),
        (np.inf, "is inf"),
        (None, "missing"),
        ("2", "one number"),
        (np.timedelta64(2, "m"), "one number"),
    ],
)
def test_a_duration_that_is_none_is_an_error(dt, message):
    env = partial(Timed, (1, dt, 1))
    with pytest.raises(maskrl.MaskRLError, match=rf'step 2.*info\["dt"\].*{message}'):
        trainer(env, duration="info.dt").learn(1)
    (problem,) = maskrl.check_env(env, duration="info.dt", steps=50).problems
    assert message in problem.cause


@pytest.mark.parametrize("key", ["dt", "elapsed_minutes", "stepTime", "duration"])
def test_something_like_a_steps_length_is_pointed_out(key):
    env = partial(Timed, (1, 3, 2, 1), key)
    with pytest.warns(UserWarning, match=f'duration="info.{key}"'):
        trainer(env).learn(1)
    assert any("duration=" in note for note in maskrl.check_env(env, steps=50).notes)


@pytest.mark.filterwarnings("error")
def test_a_clock_a_constant_and_no_discount_get_no_warning():
    trainer(partial(Timed, (1, 2, 3, 4), "elapsed")).learn(1)
    trainer(partial(Timed, (2, 2, 2, 2))).learn(1)
    trainer(partial(Timed, (1, 3, 2, 1), "queue_length")).learn(1)
    trainer(partial(Timed, (1, 3, 2, 1)), gamma=1).learn(1)


@pytest.mark.parametrize(
    ("times", "message"),
    [((0, 0), "0 in every step"), (range(1, 9), "like a clock"), ((900, 700), "larger unit")],
)
def test_a_duration_that_cannot_be_meant(times, message):
    with pytest.warns(UserWarning, match=message):
        trainer(partial(Timed, times), duration="info.dt").learn(1)


class Relay:
    """a moves, then b, then a. The steps take 2, 1 and 3, and the last two pay each agent 1."""

    possible_agents: ClassVar = ["a", "b"]
    observation_space = spaces.Discrete(4)
    action_space = spaces.Discrete(2)

    def __init__(self, told="next"):
        self.told = told

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": 0}, {}

    def step(self, actions):
        self.t += 1
        mover = "abab"[self.t]
        told = {"next": mover, "mover": next(iter(actions))}.get(self.told, self.told)
        infos = {told: {"dt": [2, 1, 3][self.t - 1], "late": 1}}
        rewards = dict.fromkeys("ab", float(self.t > 1))
        return {mover: self.t}, rewards, {"__all__": self.t == 3}, {"__all__": False}, infos


@pytest.mark.parametrize("told", ["next", "mover", "__common__"])
def test_an_agents_decision_lasts_until_its_next(told, tmp_path):
    ppo = trainer(partial(Relay, told), duration="info.dt", gamma=0.5, num_envs=1)
    (rollout,) = collect(ppo).rollouts.values()
    assert rollout.durations[:3].tolist() == [3, 4, 3]
    # a is first paid after 2. b is paid at once, and again after 1.
    assert returns_of(rollout)[:3].tolist() == [0.25 + 0.125, 1 + 0.5, 1]
    maskrl.record(ppo.policy, partial(Relay, told), tmp_path, episodes=2)
    assert log_window(tmp_path).durations[:3].tolist() == [3, 3, 4]


def log_window(data, **settings):
    (buffer,) = maskrl.MARWIL(data, **QUIET, **settings)._buffers.values()
    return next(buffer.windows(buffer.training))


@pytest.mark.parametrize("settings", [{}, {"duration": "info.dt"}, {"duration": "obs.dt"}])
def test_a_recording_keeps_durations(settings, tmp_path):
    maskrl.record("random", Timed, tmp_path, episodes=3, duration="info.dt")
    assert returns_of(log_window(tmp_path, **settings)).tolist() == RETURNS * 3
    assert log_window(tmp_path, duration=None).durations is None


def test_a_logs_column_is_a_duration(tmp_path):
    def log(name, *cells):
        rows = [f"{t},{t % 2},1,{t == 3},{cell}" for t, cell in enumerate(cells)]
        (tmp_path / "log.csv").write_text("\n".join([f"obs,action,reward,done,{name}", *rows]))
        return tmp_path / "log.csv"

    data = maskrl.read_dataset(log("took", 2, 0, 1, 3))
    assert returns_of(log_window(data, duration="took")).tolist() == RETURNS
    assert (
        returns_of(log_window(log("info.dt", 2, 0, 1, 3), duration="info.dt")).tolist() == RETURNS
    )
    shifted = log_window(log("info.dt", "", 2, 0, 1), duration="info.dt")  # A reset's info first.
    assert returns_of(shifted).tolist() == RETURNS
    with pytest.raises(maskrl.DataError, match=r"no column of numbers.*'took'"):
        log_window(data, duration="dt")
    for cell, shown in [(-1, "-1"), ("", "missing")]:
        with pytest.raises(maskrl.DataError, match=f"line 4.*column took: the duration is {shown}"):
            log_window(log("took", 2, 0, cell, 3), duration="took")
    with pytest.warns(UserWarning, match='duration="minutes"'):
        log_window(log("minutes", 2, 1, 4, 3))

    clone = maskrl.MARWIL(data, duration="took", **QUIET).policy
    flat = partial(gym.wrappers.TransformObservation, func=lambda x: int(x["t"][0]) % 4)
    with pytest.raises(maskrl.SettingsError, match="Say where the environment has it"):
        trainer(
            lambda: flat(Timed(), observation_space=spaces.Discrete(4)), init=clone, hidden=None
        )


@pytest.mark.parametrize(("told", "costs"), [("mover", [1, 1, 1]), ("__common__", [2, 2, 1])])
def test_a_cost_goes_to_its_agent_and_a_common_one_to_all(told, costs):
    ppo = trainer(partial(Relay, told), limits={"info.late": 9}, num_envs=1, gamma=1)
    (rollout,) = collect(ppo).rollouts.values()
    assert rollout.costs[:3, 0].tolist() == costs
    assert ppo.learn(1).metrics["limit/info.late/mean"] == 3


@pytest.mark.parametrize("value", [np.array(3), np.float32(3), {1, 2}, "text", None])
def test_an_unused_entry_that_is_no_column_is_passed_over(value):
    log = {"obs": np.arange(2), "action": np.arange(2), "reward": np.ones(2), "done": np.ones(2)}
    assert maskrl.read_dataset(log | {"version": value}).steps == 2


class SpoiltRelay(Relay):
    def step(self, actions):
        *outcome, infos = super().step(actions)
        return *outcome, {agent: {"dt": np.nan if self.t == 2 else 1} for agent in infos}


@pytest.mark.parametrize("env", [partial(Timed, (1, np.nan, 1)), SpoiltRelay])
@pytest.mark.parametrize("settings", [{"duration": "info.dt"}, {"limits": {"info.dt": 9}}])
def test_a_bad_duration_or_cost_is_replayed(env, settings, tmp_path):
    with pytest.raises(maskrl.MaskRLError, match="is nan"):
        trainer(env, out=tmp_path, **settings).learn(1)
    with pytest.raises(maskrl.MaskRLError, match=r"step 2.*is nan"):
        reproduce_failure(tmp_path, env, None, None, None)
