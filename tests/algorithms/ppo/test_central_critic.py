import numpy as np
import pytest

from tests.team_toys import Picks
from tests.toys import trainer


class Windfall(Picks):
    """Nearly all of the reward is luck, which agent 1 sees and agent 0 does not."""

    def __init__(self, has_state):
        super().__init__(length=1)
        self.has_state = has_state

    def state(self):
        return np.eye(4)[self.best["agent_1"]] if self.has_state else super().state()

    def step(self, actions):
        luck = 10.0 * self.best["agent_1"]
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: x + luck for agent, x in rewards.items()}, *rest


@pytest.mark.parametrize(("has_state", "sees"), [(True, "env.state()"), (False, "observations")])
def test_a_central_critic_explains_what_an_agent_cannot_see(has_state, sees, capsys):
    config = {"has_state": has_state}
    ppo = trainer(Windfall, env_config=config, policies="{agent}", critic="central", lr=0.01)
    metrics = ppo.learn(6000).metrics
    assert metrics["policy/agent_0/central/explained_variance"] > 0.95
    assert metrics["policy/agent_0/explained_variance"] < 0.2
    assert metrics["policy/agent_0/entropy"] < 0.3
    assert sees in capsys.readouterr().err
