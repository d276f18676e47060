"""Rules as data. What each does to a decision is in `narrowing` and `sequences`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe, plain
from maskrl.validation import accepts

PartName = str | int | Sequence[str | int]


@dataclass(frozen=True, eq=False)
class NoRepeat:
    """No value is picked twice within `part`: a permutation, or k of n."""

    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class Automaton:
    """The sequence `part` is one that a finite automaton accepts.

    `transitions[state, token]` is the next state, or -1 if there is none; tokens are counted from
    0, and the first state is 0. `accept` lists the accepting states. A token is legal only if an
    accepting state can still be reached, under the environment's mask, in the positions left.
    """

    transitions: Any
    accept: Any
    _: KW_ONLY
    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class EndToken:
    """After `token`, the rest of the sequence `part` is `pad`, at no cost in probability.

    `pad` defaults to `token`. With `required`, a sequence cannot run to its length without it.
    """

    token: int
    _: KW_ONLY
    pad: int | None = None
    required: bool = False
    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class OnlyIf:
    """`part` is a parameter that matters only if the choice `when` `equals` a value, or any of a
    list. Otherwise it is set to a placeholder, and adds nothing to log-probability or entropy."""

    part: PartName
    when: PartName
    equals: int | Sequence[int]

    @property
    def _values(self) -> list[Any]:
        return list(self.equals) if isinstance(self.equals, Iterable) else [self.equals]


@dataclass(frozen=True, eq=False)
class Bounds:
    """The continuous `part` lies between bounds that change with the state.

    Each bound is a number, or a place in the observation such as "obs.budget" or "obs.3". Left
    out, it is the Box's own. With `total`, `high` bounds the sum of the part's elements. A rule
    function may narrow the bounds further by returning `(low, high)` for this part.
    """

    part: PartName | None = None
    low: float | str | None = None
    high: float | str | None = None
    _: KW_ONLY
    total: bool = False


@dataclass(frozen=True, eq=False)
class Table:
    """The mask of `part` has a row for each value of `by`. Needed only where shapes leave doubt."""

    part: PartName
    by: PartName


@dataclass(frozen=True, eq=False)
class Batched:
    """A rule function for many decisions at once: `(observations, chosen) -> masks or None`.

    `observations` is shaped like the observation without its mask, with a row for each decision.
    `chosen` is an array of shape (decisions, parts picked so far).
    """

    function: Callable[[Any, Any], Any]


Ready = NoRepeat | Automaton | EndToken | OnlyIf | Bounds | Table
Rule = Ready | Batched | Callable[[Any, tuple[Any, ...]], Any]
RuleArgument = Rule | Sequence[Rule] | None

_READY = {kind.__name__: kind for kind in Ready.__args__}


def as_rules(rule: RuleArgument) -> tuple[Rule, ...]:
    rules: Any = () if rule is None else rule if isinstance(rule, list | tuple) else (rule,)
    for one in rules:
        if isinstance(one, type) or not (isinstance(one, Ready) or _takes_two(one)):
            raise SettingsError(
                f"rule= holds {describe(one)}. Give a function of two arguments, (obs, chosen); "
                "a ready rule with its brackets, such as maskrl.rules.NoRepeat(); or a list."
            )
    return tuple(rules)


def _takes_two(rule: Any) -> bool:
    function = rule.function if isinstance(rule, Batched) else rule
    return callable(function) and accepts(function, 2)


def to_json(rule: Rule) -> dict[str, Any]:
    """A function is recorded by its name alone."""
    if isinstance(rule, Ready):
        values = {field.name: getattr(rule, field.name) for field in fields(rule)}
        listed = {
            k: sorted(v) if isinstance(v, set | frozenset | range) else v for k, v in values.items()
        }
        return {"kind": type(rule).__name__, **plain(listed)}
    function = rule.function if isinstance(rule, Batched) else rule
    return {"kind": "function", "name": getattr(function, "__name__", type(function).__name__)}


def restore(
    saved: Sequence[Mapping[str, Any]],
    given: RuleArgument,
    origin: str = "This policy was trained",
    otherwise: str = "",
) -> tuple[Rule, ...]:
    """The saved ready rules, and those given that are not among them."""
    rules = as_rules(given)
    names = [data["name"] for data in saved if data["kind"] == "function"]
    if len(names) > sum(not isinstance(rule, Ready) for rule in rules):
        raise SettingsError(
            f"{origin} with the rule function {', '.join(names)}, and its files hold no code. "
            f"Pass it as rule=, or --rule on the command line{otherwise}."
        )
    ready = [
        _READY[data["kind"]](**{name: value for name, value in data.items() if name != "kind"})
        for data in saved
        if data["kind"] != "function"
    ]
    return (*ready, *(x for x in rules if not isinstance(x, Ready) or to_json(x) not in saved))
