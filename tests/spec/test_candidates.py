"""Rules under another number of candidates."""

from dataclasses import dataclass, field

import pytest
from gymnasium import spaces

import maskrl
from maskrl import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.candidates import Candidates
from maskrl.spec.picks import Resizing
from maskrl.spec.rules import VALUE_OF, ReadyRule
from tests.toys import box

# Each pick has 3 candidates and 2 extra options, which move from 3 and 4 to 5 and 6.
ACTIONS = spaces.Dict(kind=spaces.Discrete(5), picks=spaces.MultiDiscrete([5, 5]))
CANDIDATES = Candidates("obs.items", "picks", spaces.Dict(items=box(3, 2)), ActionSpec(ACTIONS))


@dataclass(frozen=True, eq=False)
class AtMost(ReadyRule):
    """A kind of rule that `Candidates` has never heard of."""

    part: str
    token: int = field(metadata={VALUE_OF: "part"})
    times: int


def resized(rule):
    return vars(Resizing(ActionSpec(ACTIONS), [CANDIDATES.pick], [5]).rule(rule))


def test_the_extra_options_in_a_rule_move_with_the_number_of_candidates():
    assert resized(rules.OnlyIf("kind", "picks.0", [2, 3]))["equals"] == [2, 5]
    assert resized(rules.OnlyIf("kind", "picks.0", [0, 1, 2]))["equals"] == [0, 1, 2, 3, 4]
    assert resized(rules.OnlyIf("picks", "kind", 4))["equals"] == 4
    end = resized(rules.EndToken(3, pad=4, part="picks"))
    assert (end["token"], end["pad"]) == (5, 6)
    assert resized(rules.EndToken(4, part="picks"))["pad"] is None
    assert resized(AtMost("picks", 4, times=4)) == {"part": "picks", "token": 6, "times": 4}


def test_an_automaton_fixes_the_number_of_candidates():
    with pytest.raises(maskrl.RuleError, match="at 3 slots"):
        resized(rules.Automaton([[0] * 5], [0], part="picks"))
