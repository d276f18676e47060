from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.team_toys import Duel, Picks
from tests.toys import box, roughened, same_weights, trainer, weights

UNEVEN = {"env_config": {"sizes": (3, 5, 3)}}


def test_agents_with_equal_spaces_share_a_policy_by_default():
    team = trainer(Picks, lr=0.01, **UNEVEN).learn(12_000).policy
    assert list(team) == ["agent_0", "agent_1"] and team.policy_of("agent_2") is team["agent_0"]
    assert maskrl.evaluate(team, Picks, episodes=5, **UNEVEN).mean_return == 15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policies": "one"}, "Agent 'agent_1' has the spaces.*cannot share the policy 'one'"),
        ({"policies": {"agent_0": "x", "agent_1": "y"}}, "Agent 'agent_2' has no policy"),
        ({"frozen": {"agent_9": "random"}}, "'agent_9', which no agent follows"),
        ({"frozen": {"agent_0": "random", "agent_1": "random"}}, "Every policy is frozen"),
        ({"per_policy": {"nobody": {"lr": 1}}}, "per_policy names 'nobody'"),
        ({"per_policy": {"agent_0": {"num_envs": 1}}}, "holds for the whole run"),
        ({"critic": "state"}, r"needs env.state\(\)"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(arguments, message):
    with pytest.raises(maskrl.MaskRLError, match=message):
        trainer(Picks, **UNEVEN, **arguments)


@pytest.mark.parametrize(
    "arguments", [{"policies": "x"}, {"self_play": True}, {"mask": {}}], ids=str
)
def test_settings_for_teams_are_refused_for_one_agent(arguments):
    with pytest.raises(maskrl.SettingsError, match="for several agents"):
        trainer("CartPole-v1", **arguments)


def test_a_frozen_opponent_stays_as_it_is_while_the_learner_moves(tmp_path):
    old = trainer(Picks).learn(1).policy
    old.save(tmp_path)
    ppo = trainer(Picks, policies={"agent_0": "new", "agent_1": "old"}, frozen={"old": tmp_path})
    before = weights(ppo.policy["new"])
    team = ppo.learn(1000).policy
    assert same_weights(team["old"], old["shared"]) and not same_weights(team["new"], before)
    assert weights(team["new"])["normalizer.count"] == ppo.steps / 2


def test_a_scripted_opponent_is_exploited_and_must_be_passed_again(tmp_path):
    frozen = {"B": lambda obs: 0}  # A draws by 1, and loses by 0 or 2.
    ppo = trainer(Duel, policies="{agent}", frozen=frozen, lr=0.01, out=tmp_path).learn(3000)
    assert ppo.policy.act({"A": 2, "B": 1}) == {"A": 1, "B": 0}
    assert maskrl.load(tmp_path).act({"A": 2}) == {"A": 1}
    with pytest.raises(maskrl.SettingsError, match="frozen="):
        maskrl.load(tmp_path).act({"B": 1})
    with pytest.raises(maskrl.SettingsError, match="frozen="):
        maskrl.PPO.resume(tmp_path, Duel)
    assert maskrl.PPO.resume(tmp_path, Duel, frozen=frozen).learn(1).steps > ppo.steps


def test_one_forward_pass_serves_all_agents_of_all_copies():
    ppo, sizes = trainer(Picks, num_envs=3, rollout_steps=4, env_config={"sizes": [4] * 7}), []
    engine = ppo.policy["shared"]._model.engine
    sample = engine.sample
    engine.sample = lambda obs, *rest: sizes.append(len(obs.features)) or sample(obs, *rest)
    assert ppo.learn(1).steps == 84 and sizes == [21] * 4


class Cues:
    """One agent must repeat its first cue, and the other pick three distinct items."""

    observation_spaces: ClassVar = {"recaller": box(1), "picker": box(1)}
    action_spaces: ClassVar = {
        "recaller": spaces.Discrete(2),
        "picker": spaces.MultiDiscrete([4] * 3),
    }

    def reset(self, *, seed=None, options=None):
        self.cue, self.t = np.random.default_rng(seed).integers(2), 0
        return {"recaller": np.float32([2 * self.cue - 1])}, {}

    def step(self, actions):
        self.t += 1
        assert len(set(actions.get("picker", range(3)))) == 3
        rewards = {"recaller": actions["recaller"] == self.cue} if self.t == 3 else {}
        due = "picker" if self.t == 1 else "recaller"
        return {due: np.zeros(1, np.float32)}, rewards, {"__all__": self.t == 3}, {}, {}


def test_rules_and_memory_work_per_policy(tmp_path):
    rule, own = {"picker": maskrl.rules.NoRepeat()}, {"recaller": {"memory": "lstm"}}
    trainer(Cues, rule=rule, per_policy=own, lr=0.01, out=tmp_path).learn(5000)
    team, env = maskrl.load(tmp_path), Cues()
    assert maskrl.evaluate(team, Cues, episodes=20).mean_return == 1
    for seed in range(4):
        episode, observations = team.episode(), env.reset(seed=seed)[0]
        for _ in range(3):
            observations, rewards, *_ = env.step(episode.act(observations))
        assert rewards["recaller"]
    for cue in (-1, 1):  # Once it has forgotten, an agent acts as at an episode's start.
        used, new, blank = team.episode(), team.episode(), {"recaller": np.zeros(1)}
        used.act({"recaller": np.float32([cue])})
        used.forget("recaller")
        assert [used.act(blank) for _ in "12"] == [new.act(blank) for _ in "12"]
    with pytest.raises(maskrl.SettingsError, match=r"team.episode\(\)"):
        team.act(env.reset()[0])


def test_callbacks_get_dicts_by_agent():
    class Tally(maskrl.Callback):
        def on_step(self, step):
            assert step.action.keys() == step.rewards.keys() == {"agent_0", "agent_1"}
            step.notes["first"] = step.notes.get("first", 0) + step.rewards["agent_0"]

        def on_episode_end(self, episode):
            return {"gap": episode.notes["first"] - episode.returns["agent_0"], "t": episode.env.t}

    metrics = trainer(Picks, callbacks=Tally()).learn(1).metrics
    assert (metrics["custom/gap"], metrics["custom/t"]) == (0, 5)


def test_a_failed_update_leaves_every_policy_as_it_was():
    ppo = trainer(Picks, policies="{agent}", per_policy={"agent_1": {"lr": 1e38}})
    before = weights(roughened(ppo.policy["agent_0"]))
    with pytest.raises(maskrl.NonFiniteNetworkError, match="policy 'agent_1'"):
        ppo.learn(1)
    assert same_weights(ppo.policy["agent_0"], before)


def test_a_rule_and_a_mask_hold_for_a_frozen_policy(tmp_path):
    old, rule = trainer(Duel).policy, {"B": lambda obs, picked: [0, 1, 1]}
    settings = {"policies": "{agent}", "mask": lambda obs, info: [1, 1, obs != 2]}
    trainer(Duel, frozen={"B": old}, rule=rule, **settings).learn(1).policy.save(tmp_path)
    team = maskrl.load(tmp_path, rule=rule, mask=settings["mask"])
    assert {team.act({"B": 0}, deterministic=False)["B"] for _ in range(50)} == {1, 2}


def test_a_policy_that_has_not_appeared_yet_stays_frozen(tmp_path):
    settings = {"rollout_steps": 1, "num_envs": 1, "out": tmp_path}

    class Later(Cues):
        def step(self, actions):
            self.t = self.t or 1
            return super().step(actions)

    trainer(Later, frozen={"picker": "random"}, **settings).learn(1)
    with pytest.raises(maskrl.SettingsError, match="frozen player 'picker'"):
        maskrl.PPO.resume(tmp_path, Later)
    resumed = maskrl.PPO.resume(tmp_path, Later, frozen={"picker": "random"})
    assert list(resumed.policy) == ["recaller"]
