import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import binomtest

import maskrl
from tests.team_toys import Duel, Picks
from tests.toys import roughened, trainer


@pytest.fixture
def saved(tmp_path):
    ppo = trainer(
        Picks, env_config={"sizes": (4, 4, 4)}, policies=lambda agent, episode: agent[-1:]
    )
    for name in ppo.policy:
        roughened(ppo.policy[name])
    ppo.policy.save(tmp_path)
    return tmp_path, ppo.policy, Picks((4, 4, 4)).reset(seed=1)[0]


def test_a_new_process_acts_with_one_call(saved):
    path, team, observations = saved
    plain = {
        x: {key: value.tolist() for key, value in obs.items()} for x, obs in observations.items()
    }
    code = f"import maskrl, sys; print(maskrl.load(sys.argv[1]).act({plain}), 'ray' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    expected = {agent: team[agent[-1]].act(obs) for agent, obs in observations.items()}
    assert printed.stdout.strip() == f"{expected} False"


def test_a_new_agent_needs_a_mapping(saved):
    path, team, observations = saved
    newcomer = {"other_1": observations["agent_0"]}
    with pytest.raises(maskrl.SettingsError, match=r"'other_1' has no policy.*policies="):
        maskrl.load(path).act(newcomer)
    assert maskrl.load(path, policies="1").act(newcomer) == team.act(newcomer)
    with pytest.raises(maskrl.SettingsError, match="the team has only"):
        maskrl.load(path, policies="9").act(newcomer)
    with pytest.raises(maskrl.MaskRLError, match="no policy 'x'"):
        team["x"]


def test_a_waiting_agent_gets_no_action_and_an_explicit_mask_wins(saved):
    _, team, observations = saved
    observations["agent_1"]["action_mask"][:] = 0
    actions = team.act(observations, mask={"agent_2": [0, 0, 0, 1]})
    assert list(actions) == ["agent_0", "agent_2"] and actions["agent_2"] == 3
    assert team.act(observations, on_empty_mask=2)["agent_1"] == 2
    assert team.act({}) == {}


def test_bad_input_names_the_agent(saved):
    _, team, observations = saved
    with pytest.raises(maskrl.SpaceError, match="dicts by agent"):
        team.act(observations["agent_0"])
    observations["agent_2"]["x"][1] = np.nan
    with pytest.raises(maskrl.NonFiniteError, match="agent 'agent_2'"):
        team.act(observations)


def test_outcomes_are_counted_by_seat_also_for_a_player_who_never_moved():
    result = maskrl.evaluate(lambda obs: 0, Duel, opponent=lambda obs: 2, episodes=7)
    a, b = result.by_seat["A"], result.by_seat["B"]
    assert (a.returns, b.returns) == ([0] * 4, [1] * 3)  # As A the opponent resigns.
    assert (result.wins, result.draws, result.losses) == (3, 4, 0)
    expected = binomtest(1, 1).proportion_ci(method="wilson")  # One game, played three times.
    assert b.rate_intervals["wins"] == pytest.approx(tuple(expected), abs=1e-6)


def test_an_opponent_may_be_a_checkpoint_and_seats_may_be_chosen(tmp_path):
    team = trainer(Duel, lr=0.01, out=tmp_path).learn(4000).policy
    result = maskrl.evaluate(team, Duel, opponent=tmp_path, seats=["B"], episodes=20)
    assert list(result.by_seat) == ["B"] and result.wins == 20
    with pytest.raises(maskrl.SettingsError, match="Give some, but not all"):
        maskrl.evaluate(team, Duel, opponent="random", seats=["C"])


def test_a_controller_acts_for_one_agent_or_for_all():
    def one(obs, agent, env):
        assert obs["x"].argmax() == env.best[agent]
        return env.best[agent]

    def everyone(observations):
        return {agent: obs["x"].argmax() for agent, obs in observations.items()}

    assert all(maskrl.evaluate(x, Picks, episodes=3).mean_return == 10 for x in (one, everyone))
    with pytest.raises(maskrl.MaskError, match=r"agent 'agent_.*not legal"):
        maskrl.evaluate(lambda mask: mask.argmin(), Picks)
