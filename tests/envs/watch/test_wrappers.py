import copy

import gymnasium as gym
import pettingzoo
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper, conversions

import maskrl
from tests.envs.watch.watched import Doors, TwoHalls, warnings_of
from tests.toys import same_weights, trainer


def flipped(env):
    return wrappers.TransformAction(env, lambda action: 3 - action, spaces.Discrete(4))


def as_turns(env):
    return conversions.parallel_to_aec(env)


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class OwnFlip(gym.Wrapper):
    def step(self, action):
        return self.env.step(3 - action)


class FlipBoth(gym.Wrapper):
    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return obs, {"action_mask": info["action_mask"][::-1]}

    def step(self, action):
        *rest, info = self.env.step(3 - action)
        info["action_mask"] = info["action_mask"][::-1]
        return *rest, info


class Twice(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] else self.env.step(action)


class TeamFlip(BaseParallelWrapper):
    def step(self, actions):
        return self.env.step({agent: 3 - action for agent, action in actions.items()})


class TurnFlip(BaseWrapper):
    def step(self, action):
        self.env.step(None if action is None else 8 - action)


class NoInfo(gym.Wrapper):
    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


class BoardOnly(BaseWrapper):
    def observation_space(self, agent):
        return self.env.observation_space(agent)["observation"]

    def observe(self, agent):
        return self.env.observe(agent)["observation"]


class Masker(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.open[::-1]


@pytest.mark.parametrize("where", ["obs", "info", "method", "tail"])
def test_a_wrapper_that_renumbers_actions_is_named_wherever_the_mask_is(where):
    mask = "tail" if where == "tail" else None
    (message,) = warnings_of(lambda: flipped(Doors(where)), mask=mask)
    assert message.startswith("TransformAction turned the action")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (lambda: OwnFlip(Doors(length=1)), "OwnFlip turned"),
        (lambda: Twice(Doors("method")), "Twice repeated"),
        (lambda: SyncVectorEnv([lambda: flipped(Doors(length=1))] * 4), "TransformAction turned"),
        (
            lambda: wrappers.vector.TransformAction(SyncVectorEnv([Doors] * 4), lambda x: 3 - x),
            "TransformAction turned",
        ),
        (lambda: TeamFlip(TwoHalls()), "TeamFlip turned"),
        (lambda: TurnFlip(tictactoe()), "TurnFlip turned"),
        (lambda: NoInfo(Doors()), "NoInfo drops"),
        (lambda: BoardOnly(tictactoe()), "BoardOnly around it"),
        (
            lambda: conversions.aec_to_parallel_wrapper(as_turns(TwoHalls("method"))),
            "env.action_masks, but",
        ),
    ],
)
def test_training_and_the_checker_name_a_wrapper_that_defeats_the_mask(env, words):
    (message,) = warnings_of(env, steps=1, rollout_steps=6, eval_episodes=1)
    assert words in message
    assert words in maskrl.check_env(env, steps=60).problems[0].cause


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (lambda: pettingzoo.utils.wrappers.FrameSkipV1(tictactoe(), 2), "FrameSkipV1 repeated"),
        (lambda: pytest.importorskip("supersuit").frame_skip_v0(tictactoe(), 2), "repeated"),
        (
            lambda: pytest.importorskip("supersuit").sticky_actions_v0(tictactoe(), 0.5),
            "StickyActionsModifier turned",
        ),
    ],
)
def test_a_move_that_is_played_again_in_a_later_turn_is_named(wrap, words):
    env = wrap()
    (message,) = warnings_of(env, steps=1, rollout_steps=32, eval_episodes=1)
    assert words in message
    with pytest.warns(UserWarning, match=words) as heard:
        maskrl.evaluate("random", env, opponent="random", episodes=10)
    assert sum(words in str(x.message) for x in heard) == 1


def test_evaluation_names_sticky_actions_that_training_did_not_have():
    with pytest.warns(UserWarning, match="StickyAction turned"):
        maskrl.evaluate(trainer(Doors).policy, wrappers.StickyAction(Doors(), 0.5), episodes=10)


def test_a_wrapper_that_delays_the_mask_is_named():
    delays = pytest.warns(UserWarning, match=r'DelayObservation delays obs\["action_mask"\]')
    with delays, pytest.raises(maskrl.EmptyMaskError):
        trainer(wrappers.DelayObservation(Doors("obs"), 1)).learn(1)
    assert warnings_of(wrappers.DelayObservation(Doors("info"), 1), steps=1, rollout_steps=8) == []

    env = pettingzoo.utils.wrappers.DelayObservationParallelV1(TwoHalls("obs"), 1)
    with pytest.raises(maskrl.EmptyMaskError, match="DelayObservationParallelV1 delays"):
        warnings_of(env)


def test_a_wrapper_in_another_process_is_named():
    def make():
        return AsyncVectorEnv([lambda: wrappers.RecordEpisodeStatistics(flipped(Doors()))])

    (message,) = warnings_of(make, steps=1)
    assert message.startswith("TransformAction changes")


@pytest.mark.parametrize(
    "env",
    [
        lambda: wrappers.TransformAction(Doors(), lambda x: x, spaces.Discrete(4)),
        lambda: wrappers.TransformAction(Doors(), lambda x: x - 1, spaces.Discrete(4, start=1)),
        lambda: FlipBoth(Doors()),
        lambda: SyncVectorEnv([lambda: FlipBoth(Doors())] * 8),
        lambda: Masker(flipped(Doors("method"))),
        lambda: flipped(Doors("nowhere")),
        lambda: wrappers.FrameStackObservation(Doors("obs"), 2),
        lambda: as_turns(TwoHalls("method")),
        tictactoe,
    ],
)
def test_sound_wrappers_raise_no_alarm(env):
    assert warnings_of(env, steps=128, rollout_steps=8, eval_episodes=1) == []


def test_none_silences_a_hidden_mask():
    assert warnings_of(lambda: NoInfo(Doors()), mask="none") == []


def test_watching_changes_nothing_and_leaves_nothing_behind(monkeypatch):
    class Lookahead(gym.Wrapper):
        def step(self, action):
            copy.deepcopy(self.env).step(action)
            return self.env.step(action)

    def run():
        env = Lookahead(Doors())
        policy = trainer(env).learn(32).policy
        assert not {"step", "reset"} & {*vars(env), *vars(env.env)}
        return policy, env.unwrapped.calls

    watched, watched_calls = run()
    monkeypatch.setattr("maskrl.envs.reader.ObsReader.watch", lambda *arguments: None)
    plain, plain_calls = run()
    assert same_weights(watched, plain) and watched_calls == plain_calls
    assert len([call for call in plain_calls if call != "reset"]) == 32
