import numpy as np
import pytest
from gymnasium import spaces

import maskrl
from tests.team_toys import Picks
from tests.toys import Fixed, Pick, box, observations, roughened, trainer


def test_features_and_a_mask_stand_for_a_dict_of_just_those():
    policy = roughened(trainer(Pick).policy)
    whole, _ = observations(Pick(), 5)
    features = [obs["x"] for obs in whole]
    masks = [obs["action_mask"] for obs in whole]
    assert policy.act(features[0], mask=masks[0]) == policy.act(whole[0])
    assert np.array_equal(policy.probs(features, mask=masks), policy.probs(whole))
    assert np.array_equal(policy.value(features), policy.value(whole))
    with pytest.raises(maskrl.SpaceError, match="missing"):
        policy.act(features[0])


def test_a_team_takes_features_and_masks_too():
    team = trainer(Picks).policy
    whole, _ = Picks().reset(seed=0)
    (key,) = set(whole["agent_0"]) - {"action_mask"}
    features = {agent: obs[key] for agent, obs in whole.items()}
    masks = {agent: obs["action_mask"] for agent, obs in whole.items()}
    assert team.act(features, mask=masks) == team.act(whole)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ([[[0, 1], [0, None], [1, 1]]], r'obs\["items"\]\[1\] is a list of 2'),
        ([[[0, 1], [1, 1], [0]]], r'obs\["items"\]\[2\] has shape \(1,\)'),
        ([[[0, 1], None, [0, 0]]], r'obs\["items"\]\[1\] is None'),
        ([np.zeros((3, 2)), np.zeros((2, 2))], "has 2 rows, and 3 in the first"),
    ],
)
def test_a_fault_among_fewer_candidates_is_not_blamed_on_the_mask(batch, words):
    env = Fixed(spaces.Dict(items=box(5, 2)), spaces.Discrete(5), {"action_mask": np.ones(5)})
    policy = trainer(env, candidates="obs.items").policy
    with pytest.raises(maskrl.SpaceError, match=words):
        policy.act_batch([{"items": x} for x in batch], mask=[np.ones(len(x)) for x in batch])
