import copy
import os
import pickle

import pytest
from gymnasium import spaces

import maskrl
from tests.team_toys import Duel, Picks
from tests.toys import Pick, trainer


def draws(player):
    """Forty draws from about equally likely actions, which two players do not share by chance."""
    if isinstance(player, maskrl.Team):
        obs, _ = Picks().reset(seed=0)
        obs = {agent: x | {"action_mask": [1] * 4} for agent, x in obs.items()}
        return [tuple(player.act(obs, deterministic=False).values()) for _ in range(40)]
    obs = {"x": [0] * 6, "action_mask": [1] * 6}
    return player.act_batch([obs] * 40, deterministic=False).tolist()


def in_a_fork(player):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, pickle.dumps(draws(player)))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result


COPIES = [
    pytest.param(lambda player: draws(copy.deepcopy(player)), id="deep"),
    pytest.param(lambda player: draws(pickle.loads(pickle.dumps(player))), id="pickle"),
    pytest.param(in_a_fork, marks=pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")),
]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("draws_of_a_copy", COPIES)
@pytest.mark.parametrize("env", [Pick, Picks])
def test_copies_draw_alike_only_if_someone_gave_a_seed(env, draws_of_a_copy, tmp_path):
    seeded = trainer(env, seed=1).policy
    seeded.save(tmp_path)
    loaded = maskrl.load(tmp_path)
    for player in (loaded, trainer(env, seed=None).policy):
        draws(player)
        assert draws_of_a_copy(player) != draws_of_a_copy(player)
    loaded.set_seed(5)
    for player in (seeded, loaded):
        assert draws_of_a_copy(player) == draws_of_a_copy(player) == draws(player)


@pytest.mark.parametrize("seed", [None, 1])
def test_a_resumed_run_knows_whether_its_seed_was_given(seed, tmp_path):
    trainer(Pick, seed=seed, out=tmp_path, num_envs=1).learn(1)
    policy = maskrl.PPO.resume(tmp_path, Pick, progress=False).policy
    assert (draws(copy.deepcopy(policy)) == draws(policy)) == (seed is not None)


def test_a_policy_whose_agent_appears_late_is_unseeded_too():
    class Late(Duel):
        def action_space(self, agent):
            return spaces.Discrete(2 if agent == "A" else 3)

    ppo = trainer(Late, seed=None, num_envs=1)
    assert list(ppo.policy) == ["A"]
    late = ppo.learn(1).policy["B"]
    first, second = (copy.deepcopy(late).act_batch([0] * 60, deterministic=False) for _ in "12")
    assert first.tolist() != second.tolist()
