"""`estimate` against enumeration on a tiny problem, and on logs that cannot tell."""

import math
from functools import partial
from itertools import product

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import maskrl
from tests.set_toys import Nearest
from tests.toys import Fixed, Pick, box, trainer

pytestmark = pytest.mark.filterwarnings("ignore:The log's second half")

LEGAL = {0: [0, 1], 1: [0, 2], 2: [1, 2]}
LOGGED = {0: [0, 0, 0, 1], 1: [0, 2], 2: [1, 2, 2, 2]}
"""The logging policy draws from these lists."""
FOLLOWING = {0: [1, 1, 2], 1: [1, 2, 2]}
"""And the process from these, by the first action. An episode has two steps."""


def reward_of(state, action):
    return float((3 * state + 5 * action) % 7)


def mask_of(state):
    return [int(action in LEGAL[state]) for action in range(3)]


def whole_log():
    """Every way that an episode can go, exactly as often as it is likely."""
    rows = []
    for first, draw, second in product(LOGGED[0], range(3), range(4)):
        reached = FOLLOWING[first][draw]
        options = LOGGED[reached]
        for state, action in [(0, first), (reached, options[second % len(options)])]:
            rows.append(
                {
                    "obs": np.eye(3)[state].tolist(),
                    "action_mask": mask_of(state),
                    "action": action,
                    "reward": reward_of(state, action),
                    "terminated": state > 0,
                    "propensity": LOGGED[state].count(action) / len(LOGGED[state]),
                }
            )
    return pd.DataFrame(rows * 20)


def value_by_enumeration(probs):
    return sum(
        probs[0][first]
        / 3
        * probs[state][second]
        * (reward_of(0, first) + reward_of(state, second))
        for first in LEGAL[0]
        for state in FOLLOWING[first]
        for second in LEGAL[state]
    )


def last_legal(mask):
    return int(np.flatnonzero(mask)[-1])


@pytest.mark.parametrize("has_propensities", [True, False])
@pytest.mark.parametrize("player", ["controller", "random", "greedy", "sampled"])
def test_each_estimator_equals_the_value_by_enumeration(player, has_propensities):
    log = whole_log() if has_propensities else whole_log().drop(columns="propensity")
    masks = np.array([mask_of(state) for state in range(3)])
    who, probs = "random", masks / 2
    if player == "controller":
        who, probs = last_legal, np.eye(3)[[1, 2, 2]]
    elif player != "random":
        who = maskrl.MARWIL(log, seed=0, progress=False).learn(2).policy
        probs = who.probs(np.eye(3), mask=masks)
        probs = np.eye(3)[probs.argmax(1)] if player == "greedy" else probs

    result = maskrl.estimate(who, log, deterministic=player != "sampled")
    truth = value_by_enumeration(probs)
    assert result.methods == pytest.approx(dict.fromkeys(["fqe", "wpdis", "dr"], truth), abs=1e-4)
    assert result.interval[0] < truth < result.interval[1] and not result.problems
    assert result.logged == pytest.approx(2 * log["reward"].mean())
    assert ("its policy was fitted" in str(result)) != has_propensities
    assert str(result).startswith("The policy should get about")


def test_no_number_is_given_with_confidence_for_what_the_log_never_did():
    log = whole_log().drop(columns="propensity")
    log = log[np.repeat(log["action"].to_numpy()[::2] == 0, 2)]
    result = maskrl.estimate(last_legal, log)
    assert result.interval == (-math.inf, math.inf) and result.unseen_share == pytest.approx(0.5)
    assert "never did in such a state" in result.problems[0]
    assert str(result).startswith("This log cannot tell")


def test_wrong_probabilities_show_and_make_the_methods_disagree():
    log = whole_log()
    log.loc[(log["action"] == 2) & (log["reward"] == 6), "propensity"] = 0.2
    disagreement, excess = maskrl.estimate(last_legal, log).problems
    assert "methods disagree" in disagreement and "than their probabilities allow" in excess


@pytest.mark.parametrize("probability", [0, -0.2, 1.5, math.nan])
def test_a_bad_probability_is_named_by_file_and_row_and_the_log_still_clones(probability, tmp_path):
    log = whole_log()[:80].copy()
    log.loc[6, "propensity"] = probability
    log.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(maskrl.DataError, match=r"log\.csv, row 6 .*propensity.*above 0"):
        maskrl.estimate("random", tmp_path / "log.csv")
    assert maskrl.BC(tmp_path / "log.csv", progress=False).learn(1).steps


def test_a_log_without_rewards_is_named(tmp_path):
    whole_log()[:80].drop(columns="reward").to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(maskrl.DataError, match=r"log\.csv, (line|row) .*no rewards"):
        maskrl.estimate("random", tmp_path / "log.csv")


def test_a_controller_that_needs_the_environment_is_refused():
    with pytest.raises(maskrl.SettingsError, match="a log has none"):
        maskrl.estimate(lambda env: env.best, whole_log())


def test_a_controller_that_breaks_the_mask_is_an_error():
    with pytest.raises(maskrl.MaskRLError, match="legal"):
        maskrl.estimate(lambda obs: 2, whole_log())


def test_record_writes_the_probabilities_of_what_it_drew(tmp_path):
    policy = trainer(Pick).learn(500).policy
    maskrl.record(policy, Pick, tmp_path / "log.parquet", episodes=3, deterministic=False)
    for row in pd.read_parquet(tmp_path / "log.parquet").to_dict("records"):
        expected = policy.log_prob(row["obs"], row["action"], mask=row["action_mask"])
        assert row["action_logp"] == pytest.approx(expected, abs=1e-5)


class Aim(gym.Env):
    """Three steps, each of which costs the squared gap between the action and the observation."""

    observation_space = action_space = box(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        reward = -float((action - self.x)[0] ** 2)
        self.t += 1
        return self._draw(), reward, self.t == 3, False, {}

    def _draw(self):
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x


def test_a_greedy_continuous_action_has_fitted_q_evaluation_alone(tmp_path):
    maskrl.record("random", Aim, tmp_path, episodes=400)
    result = maskrl.estimate(lambda obs: obs / 2, tmp_path)
    assert list(result.methods) == ["fqe"] and not result.problems
    assert result.interval[0] < 3 * -(1 / 4) / 3 < result.interval[1]  # The mean of x^2 is 1/3.
    assert result.value == pytest.approx(-0.25, abs=0.15)
    assert result.logged == pytest.approx(-2, abs=0.2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["sets", "memory", "mixed", "ruled"])
def test_the_policy_that_made_a_log_is_worth_what_the_log_got(kind, tmp_path):
    mixed = spaces.Dict(pick=spaces.Discrete(3), spend=box(1, low=-np.inf, high=np.inf))
    env, settings = {
        "sets": (partial(Nearest, "sequence"), Nearest.settings("sequence")),
        "memory": (partial(Fixed, box(2), spaces.Discrete(3)), {"memory": "lstm"}),
        "mixed": (partial(Fixed, box(2), mixed), {}),
        "ruled": (
            partial(Fixed, box(2), spaces.MultiDiscrete([4, 4])),
            {"rule": maskrl.rules.NoRepeat()},
        ),
    }[kind]
    policy = trainer(env, **settings).learn(200).policy
    maskrl.record(policy, env, tmp_path, episodes=110, deterministic=False)
    result = maskrl.estimate(policy, tmp_path, deterministic=False)
    assert result.effective_episodes == pytest.approx(110, rel=0.01)
    assert result.methods["wpdis"] == pytest.approx(result.logged, abs=1e-3)
    assert result.interval[0] < result.logged < result.interval[1]


def subscriptions(cut_off=False):
    """Each month pays 1 and ends a tenth of them, whatever is done. So each is worth 10."""
    rng = np.random.default_rng(0)
    rows = []
    for episode in range(3000):
        length = rng.geometric(0.1)
        shown = min(length, rng.integers(1, 60)) if cut_off else length
        for t in range(shown):
            rows.append(
                (episode, t, int(rng.integers(3)), int(rng.integers(2)), 1.0, t == length - 1)
            )
    return pd.DataFrame(rows, columns=["episode", "t", "obs", "action", "reward", "terminated"])


@pytest.mark.parametrize("fault", ["cut off", "no ends", "begun midway"])
def test_episodes_that_are_not_whole_do_not_bias_the_result(fault):
    log = subscriptions(cut_off=fault == "cut off")
    if fault == "no ends":
        log = log.drop(columns="terminated")
    if fault == "begun midway":
        log = log[(log["episode"] % 3 > 0) | (log["t"] >= 6)]
    result = maskrl.estimate("random", log)
    assert [result.logged, *result.methods.values()] == pytest.approx([10] * 4, abs=0.6)
    assert not result.problems


def test_a_logs_time_limit_is_no_chance_of_ending(tmp_path):
    env = gym.wrappers.TimeLimit(Endless(), 20)
    maskrl.record("random", env, tmp_path, episodes=100)
    assert maskrl.estimate(lambda obs: 1, tmp_path, max_steps=15).value == pytest.approx(15)
    with pytest.raises(maskrl.DataError, match="max_steps of up to 20"):
        maskrl.estimate(lambda obs: 1, tmp_path, max_steps=100)


class Endless(gym.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return int(action), float(action), False, False, {}


def test_a_rare_kind_of_customer_who_never_got_the_action_is_flagged():
    rng = np.random.default_rng(0)
    is_rare = rng.random(4000) < 0.03
    actions = np.where(is_rare, 0, rng.integers(2, size=4000))
    log = {"obs": 1 * is_rare, "action": actions, "reward": 1.0 * actions, "done": np.ones(4000)}
    assert "never did" in maskrl.estimate(lambda obs: 1, log).problems[0]


def test_a_later_log_is_read_with_the_clones_columns_and_labels(tmp_path):
    kinds = np.resize(["new", "old", "vip"], 300)
    log = pd.DataFrame({"kind": kinds, "did": np.resize(["a", "b"], 300), "reward": 1.0, "done": 1})
    maskrl.BC(log, columns={"obs": "kind", "action": "did"}, out=tmp_path, progress=False).learn(1)
    assert maskrl.estimate(tmp_path, log[log["kind"] != "new"]).value == pytest.approx(1)
