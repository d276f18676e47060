"""For every way to say what is legal: the support is exactly the legal set, by enumeration."""

import itertools
import math
import pickle
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import maskrl
from maskrl import rules
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.rules import ReadyRule
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure
from tests import random_spaces as rs
from tests.toys import Fixed, box, roughened, trainer

OBS = np.array([0.5], np.float32)
RNG = np.random.default_rng(0)
CUBE = RNG.random((2, 3, 4)) < 0.3
SQUARE = np.array([[0, 1, 0], [0, 0, 0], [1, 1, 0]], bool)
BY_UNIT = np.array([[1, 0, 1], [0, 1, 0]])
BY_TARGET = np.array([[0, 0, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0]])
UNEVEN = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 0, 0]])
AB = [[1, -1, -1], [1, 2, -1], [-1, 2, -1]]  # a+ b+, beside a third token that it never reads
AB_RULE = rules.Automaton(AB, [2])


def tokens(vocabulary, length):
    return spaces.MultiDiscrete([vocabulary] * length)


def keyed(**sizes):
    return spaces.Dict({name: spaces.Discrete(n) for name, n in sizes.items()})


def spells(pattern):
    return lambda action: bool(re.fullmatch(pattern, "".join("ab._"[token] for token in action)))


def distinct(action):
    return len(set(action)) == len(action)


def strip_prefix(rows, action):
    return all(row[token] for row, token in zip(rows, action, strict=True))


def rising(obs, chosen):
    return np.arange(4) >= chosen[-1] if chosen else None


def rising_batched(observations, chosen):
    assert observations.shape == (len(chosen), 1)
    return np.arange(4) >= chosen[:, -1:] if chosen.shape[1] else None


# name: (action space, the environment's mask, settings, whether an action is legal)
CASES = {
    "asked for": (tokens(3, 2), None, {"autoregressive": True}, lambda a: True),
    "per position": (
        tokens(4, 3),
        UNEVEN,
        {"autoregressive": True},
        lambda a: strip_prefix(UNEVEN, a),
    ),
    "joint": (spaces.MultiDiscrete([2, 3, 4]), CUBE, {}, lambda a: CUBE[tuple(a)]),
    "joint, reordered": (
        spaces.MultiDiscrete([2, 3, 4]),
        CUBE,
        {"order": [2, 0]},
        lambda a: CUBE[tuple(a)],
    ),
    "joint, unconditioned": (
        tokens(3, 2),
        SQUARE,
        {"autoregressive": False},
        lambda a: SQUARE[tuple(a)],
    ),
    "joint, by sizes": (
        keyed(unit=2, target=3, tool=4),
        CUBE,
        {},
        lambda a: CUBE[a["unit"], a["target"], a["tool"]],
    ),
    "joint, by order": (
        keyed(unit=3, target=3),
        SQUARE,
        {"order": ["unit", "target"]},
        lambda a: SQUARE[a["unit"], a["target"]],
    ),
    "joint, nested": (
        spaces.Tuple([spaces.Discrete(2), tokens(3, 2)]),
        ([0, 1], SQUARE),
        {},
        lambda a: a[0] == 1 and SQUARE[tuple(a[1])],
    ),
    "joint, under one key": (
        spaces.Dict(move=keyed(unit=2, target=3)),
        BY_UNIT,
        {},
        lambda a: BY_UNIT[a["move"]["unit"], a["move"]["target"]],
    ),
    "joint, keys in the user's order": (
        spaces.Dict([("unit", spaces.Discrete(3)), ("target", spaces.Discrete(3))]),
        SQUARE,
        {"order": ["target", "unit"]},
        lambda a: SQUARE[a["unit"], a["target"]],
    ),
    "2 x 2 pairs": (tokens(2, 2), np.eye(2), {"joint_mask": True}, lambda a: a[0] == a[1]),
    "2 x 2 rows": (tokens(2, 2), np.eye(2), {"joint_mask": False}, lambda a: list(a) == [0, 1]),
    "listed tuples": (
        spaces.MultiDiscrete([3, 3], start=[1, 0]),
        [(1, 2), (3, 0), (-1, -1)],
        {"mask": "list:info.action_mask"},
        lambda a: tuple(a) in [(1, 2), (3, 0)],
    ),
    "listed dicts": (
        keyed(unit=3, target=3),
        [{"unit": 0, "target": 2}, {"unit": 1, "target": 1}],
        {"mask": "list:info.action_mask"},
        lambda a: (a["unit"], a["target"]) in [(0, 2), (1, 1)],
    ),
    "chained joint masks": (
        keyed(unit=2, target=3, tool=4),
        {"target": BY_UNIT, "tool": BY_TARGET},
        {"order": "unit, target, tool"},
        lambda a: BY_UNIT[a["unit"], a["target"]] and BY_TARGET[a["target"], a["tool"]],
    ),
    "declared table": (
        tokens(3, 3),
        (None, [1, 1, 0], SQUARE),
        {"rule": rules.Table(2, by=0)},
        lambda a: a[1] < 2 and SQUARE[a[0], a[2]],
    ),
    "function": (tokens(4, 3), None, {"rule": rising}, lambda a: sorted(a) == list(a)),
    "batched": (
        tokens(4, 3),
        None,
        {"rule": rules.Batched(rising_batched)},
        lambda a: sorted(a) == list(a),
    ),
    "three of five": (tokens(5, 3), None, {"rule": rules.NoRepeat()}, distinct),
    "one mask for all": (
        tokens(4, 2),
        [1, 0, 1, 1],
        {"rule": rules.NoRepeat()},
        lambda a: distinct(a) and 1 not in a,
    ),
    "some positions": (
        spaces.MultiDiscrete([2, 3, 3]),
        None,
        {"rule": rules.NoRepeat([1, 2])},
        lambda a: a[1] != a[2],
    ),
    "integer Box": (spaces.Box(2, 4, (3,), np.int64), None, {"rule": rules.NoRepeat()}, distinct),
    "no repeats, masked": (
        tokens(4, 3),
        UNEVEN,
        {"rule": rules.NoRepeat()},
        lambda a: distinct(a) and strip_prefix(UNEVEN, a),
    ),
    "automaton": (tokens(3, 4), None, {"rule": AB_RULE}, spells("a+b+")),
    "automaton, masked": (
        tokens(3, 4),
        (None, None, [1, 0, 0], None),
        {"rule": AB_RULE},
        spells("aaab"),
    ),
    "end token": (tokens(3, 3), None, {"rule": rules.EndToken(2)}, spells(r"[ab]*\.*")),
    "end, then pad": (
        tokens(4, 3),
        None,
        {"rule": rules.EndToken(2, pad=3, required=True)},
        spells(r"[ab]*\._*"),
    ),
    "automaton and end": (
        tokens(3, 4),
        None,
        {"rule": [AB_RULE, rules.EndToken(2)]},
        spells(r"a+b+\.*"),
    ),
    "subset": (
        tokens(3, 4),
        None,
        {"rule": [rules.NoRepeat(), rules.EndToken(2)]},
        spells(r"(a|b|ab|ba|)\.+"),
    ),
}


def policy_for(space, mask, settings):
    info = {} if mask is None else {"action_mask": mask}
    env = Fixed(box(1), space, info)
    ppo = trainer(env, **settings).learn(32)
    return roughened(ppo.policy), info, env


def key(action):
    if isinstance(action, dict | tuple):
        return tuple(map(key, action.values() if isinstance(action, dict) else action))
    return tuple(np.ravel(action).tolist())


@pytest.mark.parametrize("name", CASES)
def test_the_support_is_the_legal_set_and_samples_follow_log_prob(name, tmp_path):
    space, mask, settings, is_legal = CASES[name]
    policy, info, env = policy_for(space, mask, settings)
    actions = rs.every_action(space)
    probs = np.exp([policy.log_prob(OBS, action, info) for action in actions])
    assert (probs > 0).tolist() == [bool(is_legal(action)) for action in actions]
    assert probs.sum() == pytest.approx(1, abs=1e-5)

    count = 3000
    seen = Counter(map(key, policy.act_batch([OBS] * count, [info] * count, deterministic=False)))
    legal = {key(action): p for action, p in zip(actions, probs, strict=True) if p}
    assert set(seen) <= set(legal)
    assert min(stats.binomtest(seen[x], count, min(p, 1)).pvalue for x, p in legal.items()) > 1e-5

    policy.save(tmp_path)
    function = settings["rule"] if name in ("function", "batched") else None
    for other in (maskrl.load(tmp_path, rule=function), pickle.loads(pickle.dumps(policy))):
        assert [math.exp(other.log_prob(OBS, x, info)) for x in actions[::3]] == pytest.approx(
            probs[::3]
        )
    for_random = {k: v for k, v in settings.items() if k != "autoregressive"}
    maskrl.evaluate("random", env, episodes=5, **for_random)
    maskrl.evaluate(policy, env, episodes=1)
    assert all(map(is_legal, env.actions))


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("name", CASES)
def test_the_ratio_is_one_before_any_step(name, memory):
    space, mask, settings, _ = CASES[name]
    env = Fixed(box(1), space, {} if mask is None else {"action_mask": mask})
    ppo = trainer(env, epochs=1, lr=0.02, memory=memory, **settings)
    assert max(ppo.learn(1).metrics["kl"] for _ in range(4)) < 1e-6


@pytest.mark.parametrize("seed", range(30))
def test_no_repeats_never_meets_a_dead_end_under_random_masks(seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((4, 5)) < 0.35
    rows[range(4), rng.permutation(5)[:4]] = True
    policy, info, _ = policy_for(tokens(5, 4), rows, {"rule": rules.NoRepeat()})
    legal = [a for a in itertools.permutations(range(5), 4) if strip_prefix(rows, a)]
    assert sum(math.exp(policy.log_prob(OBS, a, info)) for a in legal) == pytest.approx(1, abs=1e-5)
    assert all(policy.log_prob(OBS, a, info) > -math.inf for a in legal)


def test_a_rule_is_never_called_in_an_update_or_with_an_illegal_prefix():
    calls = []

    def rule(obs, chosen):
        calls.append(chosen)
        return None if chosen else [0, 1]

    policy = (
        trainer(Fixed(box(1), spaces.MultiDiscrete([2, 2], start=[5, 0])), rule=rule)
        .learn(32)
        .policy
    )
    assert calls == [(), (6,)] * 32
    assert policy.log_prob(OBS, [5, 0]) == -math.inf and calls[64:] == [()]


def test_a_rule_function_is_asked_for_and_rules_can_be_added(tmp_path):
    policy_for(tokens(4, 2), None, {"rule": rising})[0].save(tmp_path)
    with pytest.raises(maskrl.MaskRLError, match=r"rule function rising.*rule="):
        maskrl.load(tmp_path)
    policy = maskrl.load(tmp_path, rule=[rising, rules.NoRepeat()])
    assert policy.log_prob(OBS, [1, 1]) == policy.log_prob(OBS, [2, 1]) == -math.inf


def test_a_joint_mask_is_honoured_by_a_policy_trained_without():
    policy, _, env = policy_for(tokens(3, 2), None, {})
    drawn = policy.act_batch([OBS] * 200, mask=[SQUARE] * 200, deterministic=False)
    assert {tuple(x) for x in drawn} == {(0, 1), (2, 0), (2, 1)}
    env.info = {"action_mask": SQUARE}
    env.actions = []
    maskrl.evaluate(policy, env, episodes=3, deterministic=False)
    assert all(SQUARE[tuple(x)] for x in env.actions)


def test_an_empty_joint_mask_is_an_empty_mask():
    env = Fixed(box(1), tokens(3, 2), {"action_mask": np.zeros((3, 3))})
    with pytest.raises(maskrl.EmptyMaskError, match="allows no action"):
        trainer(env).learn(1)
    assert trainer(env, on_empty_mask=[2, 1]).learn(1).metrics["empty_masks"] == 16
    assert {tuple(x) for x in env.actions} == {(2, 1)}


def test_the_axes_and_the_order_are_announced(capsys):
    settings = {"order": ["unit", "target"], "rule": lambda obs, chosen: None}
    policy_for(keyed(unit=3, target=3), SQUARE, settings)
    assert capsys.readouterr().err.count('action["unit"], action["target"]') == 2


def test_an_order_settles_only_the_axes_that_it_names():
    with pytest.raises(maskrl.MaskError, match="order="):
        policy_for(keyed(a=3, b=3, c=3), np.ones((3, 3, 3)), {"order": ["c"]})


def test_nested_parameters_look_ahead_in_any_listing():
    nested = [rules.OnlyIf("b", "a", 1), rules.OnlyIf("c", "b", 1)]
    for rule in (nested, nested[::-1]):
        *_, env = policy_for(keyed(a=2, b=2, c=2), {"b": [0, 1], "c": [0, 0]}, {"rule": rule})
        assert {action["a"] for action in env.actions} == {0}


def test_constraints_have_one_order_however_the_rules_are_listed():
    space = spaces.Dict(a=tokens(3, 2), kind=spaces.Discrete(2), spend=box(1), words=tokens(3, 2))
    listed = (
        rising,
        rules.Batched(rising_batched),
        rules.Bounds("spend"),
        rules.NoRepeat("words"),
        rules.EndToken(2, part="words"),
        rules.OnlyIf("spend", "kind", 1),
    )
    for rule_list in (listed, listed[::-1]):
        structure = Structure(rules=rule_list, tables=((0, 1),))
        spec = PolicySpec(box(1), space, MaskSource("none"), structure=structure)
        assert [type(constraint).__name__ for constraint in spec.constraints] == [
            "OnlyIfConstraint",
            "JointMaskConstraint",
            "DFAConstraint",
            "NoRepeatConstraint",
            "BoundsConstraint",
            "BatchedFunctionConstraint",
            "FunctionConstraint",
            "PlaceholderConstraint",
        ]


@dataclass(frozen=True, eq=False)
class Ascending(ReadyRule):
    """A kind of rule for which nobody has written a constraint."""


def test_an_unknown_kind_of_rule_is_refused():
    for rule in (Ascending(), [rules.NoRepeat(), Ascending()]):
        with pytest.raises(maskrl.RuleError, match="Ascending is a kind of rule that nothing"):
            policy_for(tokens(3, 2), None, {"rule": rule})


SHIP = spaces.Dict(rotate=spaces.Discrete(3), thrust=box(1))


@pytest.mark.parametrize(
    ("space", "mask", "rule", "words"),
    [
        (
            tokens(4, 2),
            None,
            lambda obs, chosen: [1, 1],
            r"action\[0\]. Return flags of shape \(4,\)",
        ),
        (tokens(4, 2), None, rules.Batched(lambda obs, chosen: [1] * 4), r"shape \(1, 4\)"),
        (tokens(2, 2), None, lambda obs, chosen: [0, 0.5], "other values than 0 and 1"),
        (
            tokens(2, 2),
            None,
            lambda obs, chosen: [0, not chosen],
            r"step 0.*action\[1\] after choosing \(1,\)",
        ),
        (tokens(2, 2), None, lambda obs: None, r"\(obs, chosen\)"),
        (tokens(2, 2), None, rules.NoRepeat, r"NoRepeat\(\)"),
        (tokens(2, 3), None, rules.NoRepeat(), "cannot fill the 3 positions"),
        (tokens(3, 1), None, AB_RULE, "no sentence of length 1 for action"),
        (tokens(4, 3), None, AB_RULE, r"shape \(states, 4\)"),
        (tokens(3, 3), None, rules.Automaton(AB, [3]), "states 0 to 2"),
        (tokens(3, 3), None, rules.EndToken(3), "not a value"),
        (spaces.MultiDiscrete([2, 3]), None, rules.NoRepeat(), "one vocabulary"),
        (
            keyed(a=2, b=2),
            None,
            [rules.OnlyIf("a", "b", 0), rules.OnlyIf("b", "a", 0)],
            r'circle: action\["[ab]"\]',
        ),
        (SHIP, None, rules.OnlyIf("thrus", "rotate", 0), "no part 'thrus'"),
        (SHIP, None, rules.OnlyIf("thrust", "rotate", 3), "values are 0 to 2"),
        (SHIP, None, rules.Bounds("thrust", 0.5, 0.2), r'action\["thrust"\]\[0\] are 0.5 to 0.2'),
        (SHIP, None, rules.Bounds("thrust", high="obs.budget"), "a place in"),
        (SHIP, None, rules.Bounds("rotate"), "continuous part"),
        (SHIP, None, lambda obs, chosen: (0, 1) if chosen else None, r"rules\.Bounds"),
        (tokens(3, 3), SQUARE | True, rules.Table(1, by=0), "no such table"),
        (tokens(2, 2), np.eye(2), None, "joint_mask=True"),
        (keyed(unit=3, target=3), SQUARE, None, "order="),
        (spaces.Tuple([keyed(unit=3, target=3)]), SQUARE, None, "order="),
        (spaces.Dict(x=spaces.MultiDiscrete([3, 2])), BY_UNIT, None, "give a dict"),
        (keyed(unit=2, target=3, kind=2), {"target": BY_UNIT}, None, r"rules\.Table"),
        (keyed(kind=2, target=3), BY_UNIT, rules.OnlyIf("target", "kind", 1), "Drop OnlyIf"),
        (tokens(3, 2), SQUARE, rules.EndToken(0), "Drop EndToken"),
        (SHIP, None, [rules.OnlyIf("thrust", "rotate", x) for x in (1, 2)], "list of values"),
        (tokens(3, 3), (None, None, SQUARE), None, r"action\[0\] or action\[1\].*rules\.Table"),
    ],
)
def test_what_cannot_work_is_named(space, mask, rule, words):
    with pytest.raises(maskrl.MaskRLError, match=words):
        policy_for(space, mask, {"rule": rule})
