"""Rules and an order, compiled for one action space into an ordered list of constraints."""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints.decoding import Constraint
from maskrl.spec.constraints.dependencies import (
    BoundsConstraint,
    JointMaskConstraint,
    OnlyIfConstraint,
    PlaceholderConstraint,
)
from maskrl.spec.constraints.functions import BatchedFunctionConstraint, FunctionConstraint
from maskrl.spec.constraints.sequences import DFAConstraint, NoRepeatConstraint, TokenSpan
from maskrl.spec.features import FeatureSpec


class CompiledRules:
    """The order in which action parts are picked, and what each rule means for them.

    Making one marks the parts under a `Bounds` rule as squashed in `actions`. The constraints come
    later, from `constraints`, since they need the layout of the features and of the flat mask.
    """

    def __init__(
        self, actions: ActionSpec, rule_list: Sequence[rules.Rule], order: Sequence[Any] | None
    ) -> None:
        self._actions = actions
        self._rules = rule_list
        self.indexed_by: dict[int, int] = {}
        """The parts whose mask is declared to have a row for each option of another."""
        self.optional: set[int] = set()
        """The parts that may have an empty mask, since they do not always apply."""

        depends_on: dict[int, list[int]] = {part: [] for part in actions.space_order}
        for rule in rule_list:
            if isinstance(rule, rules.OnlyIf):
                for part in actions.find(rule.part):
                    when = self._single_discrete_part(rule.when)
                    if when in depends_on[part]:
                        raise RuleError(
                            f"Two rules tie {actions.part_name(part)} to {rule.when!r}. Give one "
                            "OnlyIf, with a list of values as equals."
                        )
                    depends_on[part].append(when)
                    self.optional.add(part)
            elif isinstance(rule, rules.Table):
                part = self._single_discrete_part(rule.part)
                by = self._single_discrete_part(rule.by)
                depends_on[part].append(by)
                self.indexed_by[part] = by

        _check_no_cycle(actions, depends_on)
        named = actions.find(list(order or ()))
        self.named = set(named)
        """The parts that the user has put in order."""
        self.order = _picking_order(actions, depends_on, named)
        """Every part, in the order in which they are picked."""

        for rule in self._rules_of(rules.Bounds):
            actions.squash(self._parts_of(rule.part, is_discrete=False))
        for rule in self._rules_of(rules.EndToken):
            self.optional.update(self._span(rule.part).parts[1:])

    def constraints(
        self, features: FeatureSpec, joint_columns: dict[tuple[int, ...], slice]
    ) -> list[Constraint]:
        """Return the constraints in the order in which acting and an ONNX graph apply them.

        Those that settle a part come before those that must leave a settled part alone.
        """
        self._check_overlaps(joint_columns)
        actions = self._actions
        constraints: list[Constraint] = []

        # From the last part back, since an empty parameter can empty the part that it depends on.
        conditions = self._rules_of(rules.OnlyIf)
        conditions.sort(key=lambda rule: -self.order.index(self._single_discrete_part(rule.when)))
        for rule in conditions:
            when = self._single_discrete_part(rule.when)
            constraints.append(OnlyIfConstraint(rule, actions, when))

        if joint_columns:
            constraints.append(JointMaskConstraint(joint_columns))

        automata = self._by_span(rules.Automaton)
        end_tokens = self._by_span(rules.EndToken)
        for span in automata | end_tokens:
            constraints.append(DFAConstraint(span, automata.get(span), end_tokens.get(span)))

        for span, rule in self._by_span(rules.NoRepeat).items():
            constraints.append(NoRepeatConstraint(rule, span, can_end=span in end_tokens))

        for rule in self._rules_of(rules.Bounds):
            parts = self._parts_of(rule.part, is_discrete=False)
            constraints.append(BoundsConstraint(rule, actions, features, parts))

        for rule in self._rules_of(rules.Batched):
            constraints.append(BatchedFunctionConstraint(rule, features))

        for function in filter(callable, self._rules):
            constraints.append(FunctionConstraint(function))

        if conditions:
            constraints.append(PlaceholderConstraint(actions))

        self._check_all_enforced(constraints)
        return constraints

    def spans(self) -> list[TokenSpan]:
        """Return each sequence of tokens that a rule is about."""
        kinds = rules.SequenceRule.__subclasses__()
        return [span for kind in kinds for span in self._by_span(kind)]

    def _check_all_enforced(self, constraints: list[Constraint]) -> None:
        """Refuse a rule that no constraint was compiled from, since it would have no effect."""
        enforced = {id(rule) for constraint in constraints for rule in constraint.compiled_from}
        for rule in self._rules:
            # A Table only says how to read a mask, which the joint masks' constraint then enforces.
            if id(rule) not in enforced and not isinstance(rule, rules.Table):
                raise RuleError(
                    f"{type(rule).__name__} is a kind of rule that nothing enforces. Use one from "
                    "maskrl.rules, or a rule function."
                )

    def _check_overlaps(self, joint_parts: Collection[tuple[int, ...]]) -> None:
        """Refuse placeholders and padding that could break what ties their part to other parts."""
        name_of = self._actions.name_of
        for rule in self._rules_of(rules.OnlyIf):
            parameter = set(self._actions.find(rule.part))
            span_parts = [span.parts for span in self.spans()]
            for tied in [*joint_parts, *span_parts]:
                if parameter.intersection(tied) and not parameter.issuperset(tied):
                    raise RuleError(
                        f"OnlyIf cannot free {rule.part!r}, which a joint mask or another rule "
                        f"ties to {name_of(tied)}. Drop OnlyIf, and let the mask allow one value "
                        "where the part is unused: that costs no probability either."
                    )
        for span in self._by_span(rules.EndToken):
            if any(set(span.parts) & set(parts) for parts in joint_parts):
                raise RuleError(
                    f"A joint mask already says what may follow an end token in {span.name}. "
                    "Drop EndToken."
                )

    def _rules_of(self, kind: type) -> list[Any]:
        return [rule for rule in self._rules if isinstance(rule, kind)]

    def _by_span(self, kind: type) -> dict[TokenSpan, Any]:
        """Return the sequence rules of one kind by their span, which may have only one."""
        of_kind = self._rules_of(kind)
        by_span = {self._span(rule.part): rule for rule in of_kind}
        if len(by_span) < len(of_kind):
            raise RuleError(f"One sequence has two {kind.__name__} rules. Merge them into one.")
        return by_span

    def _span(self, name: rules.PartName | None) -> TokenSpan:
        return TokenSpan.of(self._actions, self._parts_of(name, is_discrete=True))

    def _parts_of(self, name: rules.PartName | None, is_discrete: bool) -> list[int]:
        """Return the named parts in picking order, or with no name all parts of that kind."""
        named = set(self.order if name is None else self._actions.find(name))
        discrete_count = self._actions.discrete_count
        of_kind = [part for part in self.order if (part < discrete_count) == is_discrete]
        parts = [part for part in of_kind if part in named]
        if not parts or (name is not None and len(parts) < len(named)):
            kind = "discrete" if is_discrete else "continuous"
            what = "the action" if name is None else f"the part {name!r}"
            raise RuleError(
                f"A rule needs a {kind} part, and {what} in {self._actions.space} is not one. "
                "Name another, or use a rule function."
            )
        return parts

    def _single_discrete_part(self, name: rules.PartName) -> int:
        part, *others = self._actions.find(name)
        if others or part >= self._actions.discrete_count:
            raise RuleError(f"The part {name!r} is not a single discrete choice. Name one that is.")
        return part


def _check_no_cycle(actions: ActionSpec, depends_on: dict[int, list[int]]) -> None:
    try:
        TopologicalSorter(depends_on).prepare()
    except CycleError as error:
        cycle = " -> ".join(map(actions.part_name, error.args[1]))
        raise RuleError(f"The rules depend on each other in a circle: {cycle}. Drop one.") from None


def _picking_order(
    actions: ActionSpec, depends_on: dict[int, list[int]], named: list[int]
) -> list[int]:
    """Order the `named` parts first and then the rest, each after the parts that it depends on."""
    for position, part in enumerate(named):
        if named.index(part) != position:
            raise RuleError(f"order names {actions.part_name(part)} twice. Name it once.")

    order: dict[int, None] = {}  # An ordered set.

    def add(part: int) -> None:
        for earlier in depends_on[part]:
            if earlier not in order and earlier in named and part in named:
                raise RuleError(
                    f"order puts {actions.part_name(part)} before "
                    f"{actions.part_name(earlier)}, on which it depends. Swap them."
                )
            add(earlier)
        order[part] = None

    for part in [*named, *actions.space_order]:
        add(part)
    return list(order)
