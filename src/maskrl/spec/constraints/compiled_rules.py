"""Rules and an order, compiled for one action space."""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from maskrl.errors import RuleError
from maskrl.spec import rules
from maskrl.spec.actions import ActionSpec
from maskrl.spec.constraints import narrowing
from maskrl.spec.constraints.decoding import Constraint
from maskrl.spec.constraints.sequences import AllDifferent, DFAConstraint, TokenSpan
from maskrl.spec.features import FeatureSpec


class CompiledRules:
    """In which order parts are picked, and what each rule means for them."""

    def __init__(
        self, actions: ActionSpec, given: Sequence[rules.Rule], order: Sequence[Any] | None
    ) -> None:
        self._actions, self._rules = actions, given
        self.indexed_by: dict[int, int] = {}
        """Parts whose mask is declared to have a row for each value of another."""
        self.optional: set[int] = set()
        """Parts that may have an empty mask, since they do not always apply."""
        needs: dict[int, list[int]] = {part: [] for part in actions.space_order}
        for rule in given:
            if isinstance(rule, rules.OnlyIf):
                for part in actions.find(rule.part):
                    if self._one_choice(rule.when) in needs[part]:
                        raise RuleError(
                            f"Two rules tie {actions.part_name(part)} to {rule.when!r}. Give one "
                            "OnlyIf, with a list of values as equals."
                        )
                    needs[part].append(self._one_choice(rule.when))
                    self.optional.add(part)
            elif isinstance(rule, rules.Table):
                part, by = self._one_choice(rule.part), self._one_choice(rule.by)
                needs[part].append(by)
                self.indexed_by[part] = by
        self.order = self._ordered(needs, order)
        self.named = {part for name in order or () for part in actions.find(name)}
        """The parts that the user has put in order."""
        for rule in self._all(rules.Bounds):
            actions.squash(self.parts_of(rule.part, is_discrete=False))
        for rule in self._all(rules.EndToken):
            self.optional.update(self._sentence(rule.part).parts[1:])

    def constraints(
        self, features: FeatureSpec, tables: dict[tuple[int, ...], slice]
    ) -> list[Constraint]:
        """Those that settle a part come before those that must leave a settled part alone."""
        actions, found = self._actions, []
        self._check_overlaps(tables)
        # From the last choice back, since an empty parameter can empty the choice before it.
        for rule in sorted(
            self._all(rules.OnlyIf), key=lambda x: -self.order.index(self._one_choice(x.when))
        ):
            parts, when = actions.find(rule.part), self._one_choice(rule.when)
            found.append(narrowing.parameter(actions, parts, when, rule))
        if tables:
            found.append(narrowing.joint(tables))
        automata, ends = self._by_sentence(rules.Automaton), self._by_sentence(rules.EndToken)
        for key, rule in (automata | ends).items():
            found.append(DFAConstraint(self._sentence(rule.part), automata.get(key), ends.get(key)))
        for key, rule in self._by_sentence(rules.NoRepeat).items():
            found.append(AllDifferent(self._sentence(rule.part), can_end=key in ends))
        for rule in self._all(rules.Bounds):
            found.append(
                narrowing.bounded(actions, features, self.parts_of(rule.part, False), rule)
            )
        found += [narrowing.batched(rule, features) for rule in self._all(rules.Batched)]
        found += [narrowing.function(rule) for rule in self._rules if callable(rule)]
        return found + [narrowing.placeholders] * bool(self._all(rules.OnlyIf))

    def sentences(self) -> list[tuple[int, ...]]:
        """The parts of each sequence that a rule is about."""
        kinds = rules.NoRepeat, rules.Automaton, rules.EndToken
        return [parts for kind in kinds for parts in self._by_sentence(kind)]

    def _check_overlaps(self, tables: Collection[tuple[int, ...]]) -> None:
        """A placeholder or padding must not break, or be held to, what ties it to other parts."""
        name = self._actions.name_of
        for rule in self._all(rules.OnlyIf):
            own = set(self._actions.find(rule.part))
            for parts in [*tables, *self.sentences()]:
                if own & set(parts) and not own >= set(parts):
                    raise RuleError(
                        f"OnlyIf cannot free {rule.part!r}, which a joint mask or another rule "
                        f"ties to {name(parts)}. Drop OnlyIf, and let the mask allow one value "
                        "where the part is unused: that costs no probability either."
                    )
        for sentence in self._by_sentence(rules.EndToken):
            if any(set(sentence) & set(parts) for parts in tables):
                raise RuleError(
                    f"A joint mask already says what may follow an end token in {name(sentence)}. "
                    "Drop EndToken."
                )

    def _all(self, kind: type) -> list[Any]:
        return [rule for rule in self._rules if isinstance(rule, kind)]

    def _by_sentence(self, kind: type) -> dict[tuple[int, ...], Any]:
        found = {tuple(self._sentence(rule.part).parts): rule for rule in self._all(kind)}
        if len(found) < len(self._all(kind)):
            raise RuleError(f"One sequence has two {kind.__name__} rules. Merge them into one.")
        return found

    def _sentence(self, name: rules.PartName | None) -> TokenSpan:
        parts = self.parts_of(name, is_discrete=True)
        return TokenSpan.of(self._actions, parts, self._actions.name_of(parts))

    def parts_of(self, name: rules.PartName | None, is_discrete: bool) -> list[int]:
        """In the order of picking. With no name, all of that kind."""
        named = set(self.order if name is None else self._actions.find(name))
        parts = [
            x
            for x in self.order
            if x in named and (x < self._actions.discrete_count) == is_discrete
        ]
        if not parts or (name is not None and len(parts) < len(named)):
            what = "the action" if name is None else f"the part {name!r}"
            raise RuleError(
                f"A rule needs a {'discrete' if is_discrete else 'continuous'} part, and {what} in "
                f"{self._actions.space} is not one. Name another, or use a rule function."
            )
        return parts

    def _one_choice(self, name: rules.PartName) -> int:
        part, *others = self._actions.find(name)
        if others or part >= self._actions.discrete_count:
            raise RuleError(f"The part {name!r} is not a single discrete choice. Name one that is.")
        return part

    def _ordered(self, needs: dict[int, list[int]], names: Sequence[Any] | None) -> list[int]:
        actions = self._actions
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            circle = " -> ".join(map(actions.part_name, error.args[1]))
            raise RuleError(
                f"The rules depend on each other in a circle: {circle}. Drop one."
            ) from None

        first = [part for name in names or () for part in actions.find(name)]
        order: dict[int, None] = {}

        def place(part: int) -> None:
            for earlier in needs[part]:
                if earlier not in order and earlier in first and part in first:
                    raise RuleError(
                        f"order puts {actions.part_name(part)} before "
                        f"{actions.part_name(earlier)}, on which it depends. Swap them."
                    )
                place(earlier)
            order[part] = None

        for position, part in enumerate(first):
            if first.index(part) != position:
                raise RuleError(f"order names {actions.part_name(part)} twice. Name it once.")
        for part in [*first, *actions.space_order]:
            place(part)
        return list(order)
