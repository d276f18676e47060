"""Whose decision gets which reward, checked against scripts worked out by hand."""

import numpy as np
import pytest

import maskrl
from tests.team_toys import Play
from tests.toys import collect, trainer


def rollouts(script, steps, count, **settings):
    """[{(step, agent): (reward, "ended" | the step that it bootstraps from | None)}]."""
    ppo = trainer(Play(script), rollout_steps=steps, **settings)
    found = []
    for _ in range(count):
        found.append({})
        for rollout in collect(ppo).rollouts.values():
            cuts = dict(zip(rollout.bootstrap_rows, rollout.bootstrap_features[:, 0], strict=True))
            for row, (t, agent) in enumerate(rollout.features.astype(int).tolist()):
                assert (t, "abcd"[agent]) not in found[-1]
                after = cuts.get(row, "ended" if rollout.dones[row] else None)
                found[-1][t, "abcd"[agent]] = rollout.rewards[row], after
    return found


def test_a_reward_on_anothers_move_reaches_the_last_decision():
    script = [{"due": "a"}, {"due": "b"}, {"pay": {"a": -1, "b": 1}, "end": "terminate"}]
    assert rollouts(script, 2, 1) == [{(0, "a"): (-1, "ended"), (1, "b"): (1, "ended")}]


def test_an_open_decision_moves_to_the_next_rollout_with_all_that_it_earns():
    script = [
        {"due": "ab"},
        {"due": "ab", "pay": {"a": 1}},
        {"due": "b", "pay": {"a": 2}},
        {"due": "b", "waiting": "a", "pay": {"a": 4, "b": 16}},
        {"due": "a", "pay": {"a": 8}},
        {"pay": {"b": 32}, "end": "terminate"},
    ]
    first, second = rollouts(script, 3, 2)
    assert first == {(0, "a"): (1, 1), (0, "b"): (0, None), (1, "b"): (0, None), (2, "b"): (16, 3)}
    assert second[1, "a"] == (14, None)
    assert (second[4, "a"], second[3, "b"]) == ((0, "ended"), (32, "ended"))


def test_agents_leave_around_the_end_of_a_rollout_while_another_joins():
    script = [
        *[{"due": "abc"}] * 3,
        {"due": "bcd", "terminate": "a", "pay": {"a": 3}},
        {"due": "cd", "terminate": "b", "pay": {"b": 4}},
        {"due": "d", "truncate": "c", "pay": {"c": 5}},
        *[{"due": "d"}] * 4,
    ]
    first, second = rollouts(script, 4, 2)
    assert (first[2, "a"], first[3, "b"], first[3, "c"]) == ((3, "ended"), (4, "ended"), (0, 4))
    assert second[4, "c"] == (5, 5)
    assert sum(reward for one in (first, second) for reward, _ in one.values()) == 12
    assert len(first) + len(second) == 3 + 4 + 5 + 5


def test_a_truncated_agent_that_is_not_observed_bootstraps_from_its_last_decision():
    script = [{"due": "a"}, {"due": "b"}, {"waiting": "b", "end": "truncate"}]
    assert rollouts(script, 2, 1) == [{(0, "a"): (0, 0), (1, "b"): (0, 2)}]


def test_pay_after_leaving_is_learnt_from_once_it_is_known_to_happen():
    script = [
        {"due": "ab"},
        {"due": "b", "terminate": "a"},
        {"pay": {"a": 7}, "end": "terminate"},
    ]
    with pytest.warns(UserWarning, match="agent 'a'.*paid after leaving"):
        found = rollouts(script, 1, 4)
    assert [one.get((0, "a")) for one in found] == [(0, "ended"), None, None, (7, "ended")]


def test_an_agent_that_sits_out_keeps_its_trajectory_and_memory():
    script = [{"due": "ab"}, *[{"due": "b"}] * 3, {"due": "ab"}, {"end": "terminate"}]
    ppo = trainer(Play(script), rollout_steps=5, memory="lstm")
    (rollout,) = collect(ppo).rollouts.values()
    before, after = np.flatnonzero(rollout.features[:, 1] == 0)
    assert rollout.slots[before] == rollout.slots[after] and not rollout.dones[before]
    episode = ppo.policy["shared"].episode()
    episode.act(Play(script).reset()[0]["a"])
    np.testing.assert_allclose(rollout.rnn_states[after], episode._rnn_states[0], atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"memory": "lstm"}, {"critic": "joined"}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_any_script_pays_each_reward_once_and_starts_ratios_at_one(seed, settings):
    rng = np.random.default_rng(seed)
    script = [{"due": "abcd"}] + [
        {
            "due": [agent for agent in "abcd" if rng.random() < 0.4],
            "pay": {agent: rng.random() for agent in "abcd" if rng.random() < 0.5},
        }
        for _ in range(23)
    ]
    script.append({"end": "truncate", "pay": {"a": 1.0}})
    found = rollouts(script, 3, 8, policies={"a": "x", "b": "x", "c": "y", "d": "y"}, **settings)
    paid = sum(reward for one in found for reward, _ in one.values())
    assert paid == pytest.approx(sum(sum(line.get("pay", {}).values()) for line in script))
    assert sum(map(len, found)) == sum(len(line.get("due", "")) for line in script)

    ppo = trainer(Play(script), rollout_steps=7, epochs=1, minibatch_size=999, lr=0.05, **settings)
    assert all(abs(ppo.learn(1).metrics.get("kl", 0)) < 1e-6 for _ in range(6))


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ({"due": "a", "pay": {"zed": 1}}, maskrl.EnvError, "reward for 'zed', which is not an"),
        ({"due": "a", "pay": {"b": np.nan}}, maskrl.NonFiniteError, "agent 'b' in environment 0"),
        ({"due": "a", "terminate": ["all"]}, maskrl.EnvError, "end flag for 'all'"),
        ({"due": "z"}, maskrl.SettingsError, "Agent 'z' has no policy"),
    ],
)
def test_a_fault_names_the_agent(line, error, message):
    with pytest.raises(error, match=message):
        trainer(Play([{"due": "a"}, line]), policies=dict.fromkeys("abcd", "one")).learn(1)


def test_an_environment_where_nobody_can_act_does_not_hang(monkeypatch):
    monkeypatch.setattr("maskrl.envs.multi_agent.runner.MAX_IDLE_STEPS", 20)
    with pytest.raises(maskrl.EmptyMaskError, match="no agent has had a legal action for 20"):
        trainer(Play([{"waiting": "a"}] * 99)).learn(1)


def test_an_agent_that_is_still_shown_after_terminating_is_paid_on_its_last_decision():
    script = [
        {"due": "ab"},
        {"due": "b", "terminate": "a"},
        {"due": "b", "waiting": "a"},
        {"pay": {"a": 5}, "end": "terminate"},
    ]
    assert rollouts(script, 3, 1)[0][0, "a"] == (5, "ended")


def test_an_episode_goes_on_between_agents_that_were_never_declared():
    class Undeclared(Play):
        possible_agents = ()

    script = [{"due": "a"}, {"terminate": "a", "pay": {"a": 1}}, {"due": "b"}]
    env = Undeclared([*script, {"pay": {"b": 2}, "end": "terminate"}])
    assert maskrl.evaluate("random", env, episodes=2).returns == [3, 3]
