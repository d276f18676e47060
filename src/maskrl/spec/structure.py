"""What the user says, or a first mask shows, about how the parts of an action hang together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from maskrl.spec import rules as rule_data
from maskrl.spec.arguments import as_order
from maskrl.spec.joint_masks import Parts
from maskrl.spec.rules import PartName, Rule, RuleArgument
from maskrl.spec.spaces import plain


@dataclass(frozen=True)
class Structure:
    rules: tuple[Rule, ...] = ()
    order: tuple[PartName, ...] | None = None
    joint_mask: bool | None = None
    candidates: str | None = None
    candidates_part: PartName | None = None
    tables: tuple[Parts, ...] = ()
    """The parts that each joint mask covers."""

    def to_json(self) -> dict[str, Any]:
        return plain({**vars(self), "rules": [rule_data.to_json(rule) for rule in self.rules]})

    @classmethod
    def from_json(cls, data: Mapping[str, Any], rule: RuleArgument) -> "Structure":
        restored = {
            "rules": rule_data.restore(data["rules"], rule),
            "order": as_order(data["order"]),
            "tables": tuple(map(tuple, data["tables"])),
        }
        return cls(**{**data, **restored})
