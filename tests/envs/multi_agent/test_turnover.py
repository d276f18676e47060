import gc

import numpy as np
import pytest
from gymnasium import spaces

from maskrl.envs.multi_agent import turnover
from maskrl.envs.multi_agent.group import AgentSlot
from tests.toys import box, collect, trainer


class Jobs:
    """Each job is an agent that decides once. It is paid 1 when `delay` more have left."""

    observation_space, action_space = box(1), spaces.Discrete(2)

    def __init__(self, length, delay=0):
        self.length, self.delay, self.agents = length, delay, []

    def reset(self, *, seed=None, options=None):
        self.agents = [0]
        return {0: np.zeros(1, np.float32)}, {}

    def step(self, actions):
        (job,) = actions
        self.agents = [job + 1]
        rewards = {job - self.delay: 1.0} if job >= self.delay else {}
        terminated = {job: True, "__all__": job + 1 == self.length}
        return {job + 1: np.zeros(1, np.float32)}, rewards, terminated, {}, {}


@pytest.fixture(autouse=True)
def short_memory(monkeypatch):
    monkeypatch.setattr(turnover, "_KEPT_IN_ALL", 16)
    monkeypatch.setattr(turnover, "_KEPT_BY_EACH_COPY", 16)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("delay", [0, 10])
def test_an_endless_episode_keeps_a_bounded_record_and_loses_no_reward(delay):
    env = Jobs(500, delay)
    ppo = trainer(env, rollout_steps=100)
    results = [collect(ppo) for _ in range(4)]
    gc.collect()
    (env_slot,) = ppo._collector.env_slots
    slots = [x for x in gc.get_objects() if type(x) is AgentSlot and x.env is env]
    records = [slots, env_slot.returns, env_slot.action_history, env_slot.adapter._gone]
    assert max(map(len, records)) <= 25
    results.append(collect(ppo))
    assert [episode.total_reward for episode in results[-1].episodes] == [500 - delay]
    assert sum(result.rollouts["shared"].rewards.sum() for result in results) == 500 - delay


def test_pay_for_a_forgotten_agent_counts_in_the_return_with_a_warning():
    with pytest.warns(UserWarning, match="counts in the return alone"):
        result = collect(trainer(Jobs(100, delay=50), rollout_steps=100))
    assert [episode.total_reward for episode in result.episodes] == [50]
