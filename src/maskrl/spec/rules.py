"""Rules as data, and their JSON form. `constraints.compiled_rules` turns them into constraints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from maskrl.errors import SettingsError
from maskrl.spec.spaces import describe, plain
from maskrl.validation import accepts

PartName = str | int | Sequence[str | int]
"""A key or position in the action space, several joined by dots, or a list of such names."""

VALUE_OF = "value_of"
"""The metadata key of a field that holds a value of an action part. It names the part's field."""
VALUES_OF = "values_of"
"""The same for a field that holds one such value or a list of them."""


@dataclass(frozen=True, eq=False)
class ReadyRule:
    """The base of the ready rules, which are plain data and are saved with a policy.

    To add one:

    1. Derive a dataclass from this, or from `SequenceRule`, and export it from `maskrl.rules`. Mark
       fields that hold action values with `VALUE_OF` or `VALUES_OF`, so that they follow when the
       number of candidates changes.
    2. Write its `Constraint`, and append that in `CompiledRules.constraints`.
    3. For ONNX, add the constraint's tensor form in `interop.onnx.constraints`.

    Without step 2 the rule is refused, and without step 3 its export is.
    """


class SequenceRule(ReadyRule):
    """The base of the ready rules whose `part` is a sequence of tokens over one vocabulary."""


@dataclass(frozen=True, eq=False)
class NoRepeat(SequenceRule):
    """The rule that no value is picked twice within `part`: a permutation, or k of n.

    Args:
        part: The discrete parts that it covers, which share their values. Default: all of them.
    """

    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class Automaton(SequenceRule):
    """The rule that the sequence `part` is one that a finite automaton accepts.

    A token is legal only if an accepting state can still be reached, under the environment's mask,
    in the positions left.

    Args:
        transitions: An array in which `transitions[state, token]` is the next state, or -1 if
            there is none. Tokens are counted from 0, and the first state is 0.
        accept: The accepting states.
        part: The sequence. Default: all discrete parts.
    """

    transitions: Any
    accept: Any
    _: KW_ONLY
    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class EndToken(SequenceRule):
    """The rule that after `token` the sequence `part` is all `pad`, at no cost in probability.

    Args:
        token: The value that ends the sequence.
        pad: The value of every position after it. Default: `token`.
        required: Whether every sequence must have the end token, and so cannot just run to its
            full length.
        part: The sequence. Default: all discrete parts.
    """

    token: int = field(metadata={VALUE_OF: "part"})
    _: KW_ONLY
    pad: int | None = field(default=None, metadata={VALUE_OF: "part"})
    required: bool = False
    part: PartName | None = None


@dataclass(frozen=True, eq=False)
class OnlyIf(ReadyRule):
    """The rule that the parameter `part` matters only if the discrete part `when` `equals` a value.

    Under any other value, `part` is set to a placeholder, and adds nothing to log-probability or
    entropy.

    Args:
        part: The part that does not always apply.
        when: The single discrete part that decides whether it does.
        equals: The value of `when` under which it applies, or a list of such values.
    """

    part: PartName
    when: PartName
    equals: int | Sequence[int] = field(metadata={VALUES_OF: "when"})


@dataclass(frozen=True, eq=False)
class Bounds(ReadyRule):
    """The rule that the continuous `part` lies between bounds that change with the state.

    A rule function may narrow the bounds further by returning `(low, high)` for this part.

    Args:
        part: The continuous parts that it bounds. Default: all of them.
        low: A number, or a place in the observation such as "obs.budget" or "obs.3". Default: the
            Box's own bound.
        high: The upper bound, in the same forms.
        total: Whether `high` bounds the sum of the part's elements, and not each of them.
    """

    part: PartName | None = None
    low: float | str | None = None
    high: float | str | None = None
    _: KW_ONLY
    total: bool = False


@dataclass(frozen=True, eq=False)
class Table(ReadyRule):
    """The declaration that the mask of `part` has a row for each value of `by`.

    It is needed only where the mask's shape would fit several parts.

    Args:
        part: The discrete part whose mask is a matrix.
        by: The discrete part whose value picks the row. It is then picked before `part`.
    """

    part: PartName
    by: PartName


@dataclass(frozen=True, eq=False)
class Batched:
    """A rule function for many decisions at once: `(observations, chosen) -> masks or None`.

    `observations` is shaped like the observation without its mask, with a row for each decision.
    `chosen` is an array of shape (decisions, parts picked so far).
    """

    function: Callable[[Any, Any], Any]


RuleFunction = Callable[[Any, tuple[Any, ...]], Any]
"""A rule for one decision: `(obs, chosen) -> a mask, (low, high) or None`."""
Rule = ReadyRule | Batched | RuleFunction
RuleArgument = Rule | Sequence[Rule] | None
"""What `rule=` takes."""


def as_rules(rule: RuleArgument) -> tuple[Rule, ...]:
    """Return `rule=` as a tuple of rules, and refuse anything that is no rule."""
    if rule is None:
        return ()
    rules: tuple[Any, ...] = tuple(rule) if isinstance(rule, list | tuple) else (rule,)
    for item in rules:
        if not _is_rule(item):
            raise SettingsError(
                f"rule= holds {describe(item)}. Give a function of two arguments, (obs, chosen); "
                "a ready rule with its brackets, such as maskrl.rules.NoRepeat(); or a list."
            )
    return rules


def as_values(values: Any) -> list[Any]:
    """Return one value or several, such as `OnlyIf.equals`, as a list."""
    return list(values) if isinstance(values, Iterable) else [values]


def to_json(rule: Rule) -> dict[str, Any]:
    """Return a rule as plain data. A function is recorded by its name alone."""
    if not isinstance(rule, ReadyRule):
        function = _function_of(rule)
        return {"kind": "function", "name": getattr(function, "__name__", type(function).__name__)}
    kind = next(base for base in type(rule).__mro__ if base in _kinds())  # Not a user's subclass.
    data = {"kind": kind.__name__}
    for rule_field in fields(kind):
        value = getattr(rule, rule_field.name)
        if isinstance(value, set | frozenset | range):
            value = sorted(value)
        data[rule_field.name] = plain(value)
    return data


def restore(
    saved: Sequence[Mapping[str, Any]],
    rule: RuleArgument,
    origin: str = "This policy was trained",
    otherwise: str = "",
) -> tuple[Rule, ...]:
    """Return the saved ready rules, followed by those in `rule=` that are not among them.

    Saved rule functions have to be passed again. The error for a missing one begins with `origin`
    and ends with `otherwise`.
    """
    passed = as_rules(rule)
    passed_functions = [x for x in passed if not isinstance(x, ReadyRule)]
    function_names = [data["name"] for data in saved if data["kind"] == "function"]
    if len(function_names) > len(passed_functions):
        raise SettingsError(
            f"{origin} with the rule function {', '.join(function_names)}, and its files hold no "
            f"code. Pass it as rule=, or --rule on the command line{otherwise}."
        )
    restored = [_from_json(data) for data in saved if data["kind"] != "function"]
    added = [x for x in passed if not isinstance(x, ReadyRule) or to_json(x) not in saved]
    return (*restored, *added)


def _kinds() -> list[type[ReadyRule]]:
    return [*ReadyRule.__subclasses__(), *SequenceRule.__subclasses__()]


def _from_json(data: Mapping[str, Any]) -> ReadyRule:
    kind = {kind.__name__: kind for kind in _kinds()}[data["kind"]]
    return kind(**{name: value for name, value in data.items() if name != "kind"})


def _is_rule(value: Any) -> bool:
    if isinstance(value, type):  # A class is callable, but stands for forgotten brackets.
        return False
    if isinstance(value, ReadyRule):
        return True
    function = _function_of(value)
    return callable(function) and accepts(function, 2)


def _function_of(rule: Any) -> Any:
    return rule.function if isinstance(rule, Batched) else rule
