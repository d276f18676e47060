"""Other libraries' wrappers around environments with several agents."""

import numpy as np
import pytest
from pettingzoo.utils import parallel_to_aec, turn_based_aec_to_parallel, wrappers

import maskrl
from tests.team_toys import Duel, Picks
from tests.toys import collect, trainer


def test_multi_episode_env_plays_all_its_games():
    def make():
        return wrappers.MultiEpisodeEnv(parallel_to_aec(Picks(length=2)), 3)

    ppo = trainer(make, num_envs=1, rollout_steps=12)
    result = collect(ppo)
    (rollout,) = result.rollouts.values()
    assert [episode.length for episode in result.episodes] == [3 * 2 * 2]
    assert (len(rollout), rollout.dones.sum()) == (12, 3 * 2)
    assert rollout.rewards.sum() == result.episodes[0].total_reward


@pytest.mark.parametrize("critic", ["own", "joined"])
@pytest.mark.parametrize(
    ("name", "argument"),
    [("sticky_actions_v0", 0.0), ("max_observation_v0", 1), ("clip_reward_v0", -1)],
)
def test_supersuit_around_turns(name, argument, critic):
    supersuit = pytest.importorskip("supersuit")

    def make():
        return getattr(supersuit, name)(Duel(), argument)

    assert collect(trainer(make, num_envs=1, critic=critic)).episodes


def test_supersuits_vector_environments_are_refused_as_such():
    supersuit = pytest.importorskip("supersuit")
    for env in (
        lambda: supersuit.pettingzoo_env_to_vec_env_v1(Picks(where="info")),
        lambda: supersuit.vectorize_aec_env_v0(parallel_to_aec(Picks(where="info")), 2),
    ):
        with pytest.raises(maskrl.EnvError, match=r"SuperSuit's vector.*environment inside"):
            trainer(env)


@pytest.mark.parametrize("wrap", [lambda env: env, turn_based_aec_to_parallel])
@pytest.mark.parametrize("game", ["laser_tag", "coop_box_pushing"])
def test_open_spiel_pays_the_games_own_returns(game, wrap):
    shimmy = pytest.importorskip("shimmy")
    env = wrap(shimmy.OpenSpielCompatibilityV0(game_name=game, config={"horizon": 300}))
    pairs = []

    def compare(episode):
        pairs.append((list(episode.returns.values()), episode.env.unwrapped.game_state.returns()))

    maskrl.evaluate("random", env, episodes=3, seed=0, callbacks=compare)
    ours, true = np.array(pairs).transpose(1, 0, 2)
    assert true.any() and ours == pytest.approx(true)


def test_an_error_before_the_closing_steps_has_its_place_once():
    class Cut(Duel):
        def state(self):
            return np.float32([np.nan if self.truncations["A"] else 0])

        def step(self, action):
            self.truncations = dict.fromkeys("AB", True)

    with pytest.raises(maskrl.NonFiniteError) as caught:
        trainer(Cut, num_envs=1, critic="state").learn(1)
    assert str(caught.value).count("environment 0") == 1
