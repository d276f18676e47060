"""Everything that a policy knows about its environment: spaces, and how to read a decision."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from maskrl.errors import SettingsError, SpaceError
from maskrl.spec import rules as rule_data
from maskrl.spec import spaces
from maskrl.spec.actions import ActionSpec
from maskrl.spec.candidates import Candidates
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.features import FeatureSpec
from maskrl.spec.masks.joint import JointMasks, Parts
from maskrl.spec.masks.parser import BinaryMask, MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.masks.validator import WHEN_TRAINING, MaskValidator
from maskrl.spec.rules import PartName, Rule, RuleArgument
from maskrl.spec.spaces import plain
from maskrl.validation import as_order


@dataclass(frozen=True)
class ActionStructure:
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
    def from_json(cls, data: Mapping[str, Any], rule: RuleArgument) -> "ActionStructure":
        restored = {
            "rules": rule_data.restore(data["rules"], rule),
            "order": as_order(data["order"]),
            "tables": tuple(map(tuple, data["tables"])),
        }
        return cls(**{**data, **restored})


class PolicySpec:
    """Splits an observation into a row of features and a row of mask flags, both float32.

    Flags are floats so that the copy loses nothing: a 0.5, a 2 or a NaN is still there to be
    refused when the batch is checked.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        source: MaskSource,
        *,
        binary_mask: BinaryMask = "pairs",
        mask_as_input: bool | None = None,
        on_empty_mask: Any = "error",
        structure: ActionStructure | None = None,
        mask_copy: int | None = None,
        inferred: Sequence[str] = (),
    ) -> None:
        """`mask_copy` is how many flags the networks were made to read, if they exist already."""
        self.observation_space = observation_space
        self.inferred = tuple(inferred)
        """What was read off a log, and may give way to an environment's: any of "observation",
        "action" and "mask"."""
        self.structure = structure = structure or ActionStructure()
        self.actions = actions = ActionSpec(action_space)
        self.compiled_rules = CompiledRules(actions, structure.rules, structure.order)
        self.order = self.compiled_rules.order
        """The action parts, in the order in which they are picked."""
        self.joint = JointMasks(
            actions, self.compiled_rules, structure.tables, structure.joint_mask
        )
        self.mask_validator = MaskValidator(actions, self.joint, self.compiled_rules.optional)
        self.binary_mask, self.on_empty_mask = binary_mask, on_empty_mask
        self.trained_source = source
        """Decides what is cut out of the observation, wherever the mask is read from later."""
        self.source = source
        self._source_name = source.name
        self.candidates: Candidates | None = None
        if structure.candidates is not None:
            place, part = structure.candidates, structure.candidates_part
            self.candidates = Candidates(place, part, observation_space, actions)
            if mask_as_input or structure.tables or source.place == "tail":
                raise SettingsError(
                    'candidates cannot be combined with mask_as_input, mask="tail" or a joint '
                    "mask, whose sizes are fixed. Give each part a mask of its own."
                )
        sequences = {part for parts in self.compiled_rules.sentences() for part in parts}
        if self.candidates is not None:
            sequences.update(range(actions.discrete_count)[self.candidates.leaf.parts])
        self.mask_parser = MaskParser(actions, binary_mask, self.joint, sequences)

        self.features = self._lay_out(observation_space, 0)
        featureless = self.features.width == 0 and self.candidates is None
        self.mask_as_input = featureless if mask_as_input is None else mask_as_input
        if featureless and not (self.mask_as_input and source.masked):
            raise SpaceError(
                f"The observation space {observation_space} holds no features. Add some, or "
                "let the networks see the mask with mask_as_input=True."
            )
        self.mask_copy = (mask_copy or self.mask_parser.width) if self.mask_as_input else 0
        if self.mask_as_input:
            if not source.masked:
                raise SettingsError("mask_as_input=True needs a mask. Name one with mask=.")
            self.features = self._lay_out(observation_space, self.mask_copy)
        self.width = self.features.width + (self.candidates.width if self.candidates else 0)
        self.features_need_mask = self.mask_as_input or self.candidates is not None
        self.mask_validator.fallback_mask(on_empty_mask)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("constraints", "_variants")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Compiled rules are closures, which cannot be pickled, so they are made here."""
        vars(self).update(state)
        self.constraints = self.compiled_rules.constraints(self.features, self.joint.columns)
        self._variants: dict[Any, PolicySpec] = {}

    def __deepcopy__(self, memo: Any) -> "PolicySpec":
        """A spec never changes, and the user's functions in it may not be copyable."""
        return self

    def with_mask_source(self, source: MaskSource) -> "PolicySpec":
        """The same layout, with the mask read from another place."""
        other = copy.copy(self)
        other.source = source.stacked_like(self.trained_source)
        other._source_name = source.name
        return other

    def with_on_empty_mask(self, on_empty_mask: Any) -> "PolicySpec":
        """The same layout, with another answer to an empty mask."""
        self.mask_validator.fallback_mask(on_empty_mask)
        other = copy.copy(self)
        other.on_empty_mask = on_empty_mask
        return other

    def with_joint_mask(self, parts: Parts, trained: bool = True) -> "PolicySpec":
        """With room for a joint mask over these parts. Untrained networks will read it too."""
        if parts not in self._variants:
            structure = replace(self.structure, tables=(*self.structure.tables, parts))
            same = self.observation_space, self.actions.space
            self._variants[parts] = self._remade(
                *same, structure, self.mask_copy if trained else None, self.on_empty_mask
            )
        return self._variants[parts]

    def with_max_candidates(self, max_candidates: int) -> "PolicySpec":
        """For another number of candidates."""
        if self.candidates is None or max_candidates == self.candidates.max_candidates:
            return self
        if (variant := self._variants.get(max_candidates)) is None:
            candidates = self.candidates
            resized = candidates.resized(self.observation_space, max_candidates)
            rules = tuple(
                candidates.moved_rule(rule, max_candidates) for rule in self.structure.rules
            )
            variant = self._remade(*resized, replace(self.structure, rules=rules), None, "error")
            variant.on_empty_mask = candidates.moved_fallback(self.on_empty_mask, variant.actions)
            self._variants[max_candidates] = variant
        return variant

    def allocate(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Room for the features and flags of `count` decisions. Everything starts out legal."""
        flat_mask = np.empty((count, self.mask_parser.width), np.float32)
        flat_mask.fill(1)
        return np.empty((count, self.width), np.float32), flat_mask

    def read(
        self, obs: Any, info: Any, features: np.ndarray, flat_mask: np.ndarray, from_env: Any = None
    ) -> None:
        """Copy one decision into its rows. `from_env` is the value of an `"env.NAME"` source."""
        self.features.write(obs, features)
        source = self.source
        if from_env is not None:
            self.mask_parser.write(from_env, flat_mask, self._source_name, source.listed)
        elif source.masked:
            mask = source.fetch(obs, info, self.mask_parser.flat_size)
            self.mask_parser.write(mask, flat_mask, self._source_name, source.listed)
        elif source.place == "absent" and self.actions.width:
            # There was no mask in training, but one that is offered now must not be ignored.
            for holder in (obs, info):
                for name in STANDARD_NAMES if isinstance(holder, dict) else ():
                    if name in holder:
                        self.mask_parser.write(holder[name], flat_mask, name)
        if self.features_need_mask:
            self._finish(obs, features, flat_mask)

    def read_with_mask(
        self, obs: Any, mask: Any, features: np.ndarray, flat_mask: np.ndarray
    ) -> None:
        """Copy one decision whose mask the caller gave, as flags or in the form trained with."""
        self.features.write(obs, features)
        listed = self.source.listed and not self.mask_parser.is_flags(mask)
        self.mask_parser.write(
            mask, flat_mask, "mask=", listed or isinstance(mask, set | frozenset)
        )
        if self.features_need_mask:
            self._finish(obs, features, flat_mask)

    def read_with_flat_mask(self, obs: Any, flat_mask: np.ndarray, features: np.ndarray) -> None:
        """Copy one observation whose flags are known."""
        self.features.write(obs, features)
        if self.features_need_mask:
            self._finish(obs, features, flat_mask)

    def repair_mask(self, flat_mask: np.ndarray) -> None:
        """Mend a refused row of a running episode, by the setting that was trained with."""
        self.mask_validator.repair(flat_mask, self.on_empty_mask, self._source_name, WHEN_TRAINING)

    def check_fits(self, observation_space: Space, action_space: Space) -> None:
        """Refuse an environment whose spaces a network made for this spec cannot serve."""
        if not self.actions.matches(ActionSpec(action_space)):
            mine, theirs, what = self.actions.space, action_space, "action"
        elif not self._reads(self._lay_out(observation_space, 0)) or (
            self.candidates
            and self.candidates.count_in_space(observation_space) != self.candidates.max_candidates
        ):
            mine, theirs, what = self.observation_space, observation_space, "observation"
        else:
            return
        raise SpaceError(
            f"The policy was made for the {what} space {mine}, but the environment has {theirs}. "
            "Use the environment, wrappers and env_config that it was trained with."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.actions.space),
            "trained_mask": self.trained_source.to_json(),
            "mask": self.source.to_json(),
            "binary_mask": self.binary_mask,
            "mask_as_input": self.mask_as_input,
            "mask_copy": self.mask_copy,
            "on_empty_mask": spaces.plain(self.on_empty_mask),
            "structure": self.structure.to_json(),
            "inferred": list(self.inferred),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], rule: RuleArgument = None) -> "PolicySpec":
        return cls(
            spaces.from_json(data["observation_space"]),
            spaces.from_json(data["action_space"]),
            MaskSource.from_json(data["trained_mask"]),
            binary_mask=data["binary_mask"],
            mask_as_input=data["mask_as_input"],
            on_empty_mask=data["on_empty_mask"],
            structure=ActionStructure.from_json(data["structure"], rule),
            mask_copy=data["mask_copy"],
            inferred=data.get("inferred", ()),
        ).with_mask_source(MaskSource.from_json(data["mask"]))

    def _reads(self, theirs: FeatureSpec) -> bool:
        """What was inferred from a log has been matched already, and is checked on every step."""
        if "observation" in self.inferred:
            return theirs.width == self.features.width - self.mask_copy
        return self.features.matches(theirs)

    def _finish(self, obs: Any, features: np.ndarray, flat_mask: np.ndarray) -> None:
        """Write the features that depend on the mask."""
        features[self.features.mask_columns] = flat_mask[: self.mask_copy]
        if self.candidates is not None:
            self.candidates.write(obs, flat_mask, features)

    def _remade(
        self,
        observation_space: Space,
        action_space: Space,
        structure: ActionStructure,
        mask_copy: int | None,
        on_empty_mask: Any,
    ) -> "PolicySpec":
        return PolicySpec(
            observation_space,
            action_space,
            self.trained_source,
            binary_mask=self.binary_mask,
            mask_as_input=self.mask_as_input,
            on_empty_mask=on_empty_mask,
            structure=structure,
            mask_copy=mask_copy,
            inferred=self.inferred,
        ).with_mask_source(self.source)

    def _lay_out(self, observation_space: Space, mask_copy: int) -> FeatureSpec:
        source = self.trained_source
        skip = [source.keys] * (source.place == "obs")
        skip += [self.candidates.keys] if self.candidates else []
        tail = self.mask_parser.flat_size if source.place == "tail" else 0
        return FeatureSpec(observation_space, skip, tail, mask_copy)
