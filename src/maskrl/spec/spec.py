"""Everything that a policy knows about its environment: spaces, and how to read a decision."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from maskrl.errors import MaskError, MaskRLError, SettingsError, SpaceError
from maskrl.spec import spaces
from maskrl.spec.actions import ActionSpec
from maskrl.spec.candidates import Candidates
from maskrl.spec.constraints.compiled_rules import CompiledRules
from maskrl.spec.doubt import Doubt, warn_of
from maskrl.spec.features import FeatureSpec
from maskrl.spec.masks import lists
from maskrl.spec.masks.joint import JointMasks, Parts, UnexpectedJointMask
from maskrl.spec.masks.parser import BinaryMask, MaskParser
from maskrl.spec.masks.source import STANDARD_NAMES, MaskSource
from maskrl.spec.masks.validator import WHEN_TRAINING, MaskValidator
from maskrl.spec.picks import Pick, Resizing
from maskrl.spec.rules import RuleArgument
from maskrl.spec.sets.declarations import check_extra_actions, find_picks, find_sets, ignored_keys
from maskrl.spec.sets.layout import Sets, hidden_keys
from maskrl.spec.sets.row_set import RowSet
from maskrl.spec.sets.sizes import slots_in
from maskrl.spec.structure import Structure

_MOST_VARIANTS = 1024
"""How many resized specs are cached. There is one for each combination of set sizes."""


class PolicySpec:
    """A policy's layout of observations, masks and actions.

    It reads each decision into a row of features and a flat mask, both float32. The flat mask is
    of floats so that the copy loses nothing: a 0.5, a 2 or a NaN is still there to be refused when
    the batch is checked.

    Args:
        observation_space: The whole observation space, with the mask if that is in it.
        action_space: The action space.
        source: Where the mask is in training.
        binary_mask: How the mask of a MultiBinary action is to be read.
        mask_as_input: Whether the networks see the mask. By default they do if they see nothing
            else, or as a flag on each row of a set that is picked from.
        on_empty_mask: "error", "allow_all" or a fallback action.
        structure: Rules, order, joint masks and sets.
        mask_copy: How many entries of the flat mask the networks read, if they exist already.
        inferred: What was read off a log, and may give way to an environment's: any of
            "observation", "action" and "mask".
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
        structure: Structure | None = None,
        mask_copy: int | None = None,
        inferred: Sequence[str] = (),
    ) -> None:
        structure = structure or Structure()
        self.observation_space = observation_space
        self.structure = structure
        self.binary_mask = binary_mask
        self.on_empty_mask = on_empty_mask
        self.inferred = tuple(inferred)
        self.trained_source = source
        """The source that says what is left out of the features, wherever the mask is later."""
        self.source = source
        """The source that the mask is read from."""

        actions = ActionSpec(action_space)
        self.actions = actions
        self.compiled_rules = CompiledRules(actions, structure.rules, structure.order)
        self.order = self.compiled_rules.order
        """The action parts, in the order in which they are picked."""
        self.joint = JointMasks(
            actions,
            self.compiled_rules,
            covered=structure.tables,
            is_joint=structure.joint_mask,
            trained_axes=structure.axes or (),
        )
        self.ignored = ignored_keys(observation_space, structure)
        """The nodes of the observation that `ignore=` names."""
        members = find_sets(observation_space, structure, _mask_keys(source), self.ignored)
        self.candidates: Candidates | None = None
        self.picks = self._find_picks(members)
        """The action parts that pick a row of a set."""
        self.hidden_keys = [*self.ignored, *hidden_keys(members)]
        """The nodes of the observation that are neither plain features nor the mask."""
        if self.candidates is not None:
            self.hidden_keys.append(self.candidates.keys)
            if mask_as_input or structure.tables or source.place == "tail":
                raise SettingsError(
                    'candidates cannot be combined with mask_as_input, mask="tail" or a joint '
                    "mask, whose sizes are fixed. Give each part a mask of its own, or name the "
                    'part that picks: candidates={"PART": "obs.KEY"}.'
                )
        elif members and source.place == "tail":
            raise SettingsError('Sets cannot be combined with mask="tail". Give the mask a key.')
        self.mask_parser = MaskParser(actions, binary_mask, self.joint, self._sequence_parts())
        self.mask_validator = MaskValidator(actions, self.joint, self.compiled_rules.optional)

        self.features = self._feature_spec(observation_space, mask_copy=0)
        is_featureless = not (self.features.width or self.candidates or members)
        rows_can_show_mask = bool(members and self.picks)
        if mask_as_input is None:
            mask_as_input = is_featureless or (rows_can_show_mask and source.masked)
        self.mask_as_input = mask_as_input
        if is_featureless and not (mask_as_input and source.masked):
            raise SpaceError(
                f"The observation space {observation_space} holds no features. Add some, or "
                "let the networks see the mask with mask_as_input=True."
            )
        if mask_as_input and not source.masked:
            raise SettingsError("mask_as_input=True needs a mask. Name one with mask=.")
        self.mask_copy = 0
        if mask_as_input and not rows_can_show_mask:
            self.mask_copy = mask_copy or self.mask_parser.width
            self.features = self._feature_spec(observation_space, self.mask_copy)

        self.width = self.features.width + (self.candidates.width if self.candidates else 0)
        """The length of a row of features. With sets it may grow: see `spec/rows.py`."""
        self.features_need_mask = mask_as_input or self.candidates is not None
        self.sets: Sets | None = None
        if members:
            shows_legality = mask_as_input and rows_can_show_mask
            self.sets = Sets(members, self.picks, actions, self.joint, self.width, shows_legality)
            self.width = self.sets.width
            self.features_need_mask |= self.sets.exist_by_mask

        self.mask_validator.fallback_mask(on_empty_mask)  # Refuses an invalid setting.
        self.constraints = self.compiled_rules.constraints(self.features, self.joint.columns)
        """The rules and joint masks, in the order in which they narrow each part."""
        self._variants: dict[tuple[Any, ...], PolicySpec] = {}
        """The specs that `with_joint_mask` and `with_slots` made, by their arguments."""

    @property
    def slots_by_set(self) -> tuple[int, ...]:
        """How many options stand for a row of each set."""
        return tuple(x.slots for x in self.picks) if self.sets is None else tuple(self.sets.slots)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the variants out of a pickle, and out of a copy, whose settings will differ."""
        return {**vars(self), "_variants": {}}

    def __deepcopy__(self, memo: Any) -> "PolicySpec":
        """Return this spec: it never changes, and the user's functions may not be copyable."""
        return self

    def with_mask_source(self, source: MaskSource) -> "PolicySpec":
        """Return the same layout, with the mask read from another place."""
        spec = copy.copy(self)
        spec.source = source.stacked_like(self.trained_source)
        return spec

    def with_on_empty_mask(self, on_empty_mask: Any) -> "PolicySpec":
        """Return the same layout, with another answer to an empty mask."""
        self.mask_validator.fallback_mask(on_empty_mask)  # Refuses an invalid setting.
        spec = copy.copy(self)
        spec.on_empty_mask = on_empty_mask
        return spec

    def with_joint_mask(self, parts: Parts, trained: bool = True) -> "PolicySpec":
        """Return a spec with room for a joint mask over these parts.

        Under `mask_as_input`, networks that are not `trained` yet will read it too.
        """
        if (parts, trained) not in self._variants:
            self._variants[parts, trained] = self._rebuilt(
                structure=replace(self.structure, tables=(*self.structure.tables, parts)),
                mask_copy=self.mask_copy if trained else None,
            )
        return self._variants[parts, trained]

    def without_joint_masks(self) -> "PolicySpec":
        """Return the spec that `joint_mask=False` would have made."""
        return self._rebuilt(structure=replace(self.structure, joint_mask=False))

    def with_axes(self, axes: list[list[int]]) -> "PolicySpec":
        """Return the spec that knows the parts along the axes of each joint mask."""
        return self._rebuilt(structure=replace(self.structure, axes=axes))

    def with_mask_as_input(self) -> "PolicySpec":
        """Return the spec that `mask_as_input=True` would have made."""
        return self._rebuilt(mask_as_input=True, mask_copy=None)

    def with_duration(self, duration: str | None) -> "PolicySpec":
        """Return the same layout, with another place for the time that a step takes."""
        spec = copy.copy(self)
        spec.structure = replace(self.structure, duration=duration)
        return spec

    def with_slots(self, slots: tuple[int, ...]) -> "PolicySpec":
        """Return the spec in which each of the `picks` has room for so many rows."""
        if slots == tuple(found.slots for found in self.picks):
            return self
        if slots not in self._variants:
            resizing = Resizing(self.actions, self.picks, slots)
            rules = tuple(map(resizing.rule, self.structure.rules))
            space = self.observation_space
            if self.candidates is not None:
                space = self.candidates.resized(space, slots[0])
            elif self.sets is not None:
                space = self.sets.resized(space, slots)
            spec = self._rebuilt(
                observation_space=space,
                action_space=resizing.action_space(),
                structure=replace(self._structure_as_read(), rules=rules),
                mask_copy=None,
                on_empty_mask="error",
            )
            spec.on_empty_mask = resizing.fallback(self.on_empty_mask, spec.actions)
            if len(self._variants) >= _MOST_VARIANTS:
                self._variants.clear()
            self._variants[slots] = spec
        return self._variants[slots]

    def for_decision(
        self, obs: Any, info: Any, mask: Any, report: Callable[[Doubt], None] = warn_of
    ) -> "PolicySpec":
        """Return the spec with room for as many rows as this decision can pick."""
        if self.candidates is not None:
            return self.with_slots((self.candidates.count_in_obs(obs),))
        if self.sets is None or not self.picks:
            return self
        source = self.source
        if mask is None and source.place in ("obs", "info"):
            with suppress(MaskError):  # Whoever needs the mask will say that it is missing.
                mask = source.fetch(obs, info, 0)
        flags = None if source.listed and not self.mask_parser.is_dense(mask) else mask
        return self.with_slots(slots_in(self.sets, self.actions, self.joint, obs, flags, report))

    def for_spaces(self, observation_space: Space, action_space: Space) -> "PolicySpec":
        """Return the spec with room for as many rows as that environment can pick."""
        if self.candidates is not None:
            count = self.candidates.count_in_space(observation_space)
            return self.with_slots((count,)) if count else self
        sizes = ActionSpec(action_space).sizes if self.picks else ()
        if len(sizes) != self.actions.discrete_count:
            return self
        slots = tuple(int(sizes[found.parts.start]) - found.extras for found in self.picks)
        return self.with_slots(slots) if min(slots, default=0) > 0 else self

    def allocate(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return room for the features and flat masks of `count` decisions, with all legal."""
        flat_mask = np.empty((count, self.mask_parser.width), np.float32)
        flat_mask.fill(1)
        return np.empty((count, self.width), np.float32), flat_mask

    def allocate_for_sampling(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Do as `allocate`, but with listed masks where those are quicker."""
        if self.actions.width < lists.LEAST_OPTIONS:
            return self.allocate(count)
        source = self.source
        # One choice under flags is quickest by the kernel that reads those itself.
        is_plain = self.actions.discrete_count == 1 if source.masked else not self.structure.rules
        if (
            (is_plain and not source.listed)
            or self.joint.columns
            or self.features_need_mask
            or self.sets
            or source.twins
        ):
            return self.allocate(count)
        return np.empty((count, self.width), np.float32), lists.allocate_listed(count)

    # Each of these returns the row of features: the one given, or a longer copy if sets need one.

    def read(
        self,
        obs: Any,
        info: Any,
        features: np.ndarray,
        flat_mask: np.ndarray,
        from_env: Any = None,
        is_decision: bool = True,
    ) -> np.ndarray:
        """Copy one decision into its rows. `from_env` is the value of an `"env.NAME"` source.

        Unless it `is_decision`, only its value is wanted, and its mask need not fit its sets.
        """
        self.features.write(obs, features)
        source = self.source
        if from_env is not None:
            self.mask_parser.write(from_env, flat_mask, source.name, source.listed)
        elif source.masked:
            mask = source.fetch(obs, info, self.mask_parser.vector_size)
            self.mask_parser.write(mask, flat_mask, source.name, source.listed)
        else:
            self._write_unexpected_mask(obs, info, flat_mask)
        if not (self.features_need_mask or self.sets):
            return features
        mask_name = source.name if source.masked and is_decision else None
        return self.write_after_mask(obs, flat_mask, features, mask_name)

    def read_with_mask(
        self,
        obs: Any,
        mask: Any,
        features: np.ndarray,
        flat_mask: np.ndarray,
        is_decision: bool = True,
    ) -> np.ndarray:
        """Copy one decision whose mask the caller gave: dense, a set, or in the trained form."""
        self.features.write(obs, features)
        is_list = self.source.listed and not self.mask_parser.is_dense(mask)
        listed = is_list or isinstance(mask, set | frozenset)
        self.mask_parser.write(mask, flat_mask, "mask=", listed)
        if not (self.features_need_mask or self.sets):
            return features
        return self.write_after_mask(obs, flat_mask, features, "mask=" if is_decision else None)

    def read_with_flat_mask(
        self, obs: Any, flat_mask: np.ndarray, features: np.ndarray
    ) -> np.ndarray:
        """Copy one observation whose flat mask is known."""
        self.features.write(obs, features)
        return self.write_after_mask(
            obs, flat_mask, features, "the mask" if self.source.masked else None
        )

    def read_without_mask(self, obs: Any, features: np.ndarray) -> np.ndarray:
        """Copy an observation as far as that takes no mask: whole, unless `features_need_mask`."""
        self.features.write(obs, features)
        return features if self.sets is None else self.sets.write(obs, None, features, None)

    def write_after_mask(
        self, obs: Any, flat_mask: np.ndarray, features: np.ndarray, mask_name: str | None
    ) -> np.ndarray:
        """Write what depends on the mask: its copy, and the sets. See `Sets.write`."""
        if self.mask_copy:
            features[self.features.mask_columns] = flat_mask[: self.mask_copy]
        if self.candidates is not None:
            self.candidates.write(obs, flat_mask, features)
        return (
            features if self.sets is None else self.sets.write(obs, flat_mask, features, mask_name)
        )

    def error_if_invalid(self, features: np.ndarray) -> MaskRLError | None:
        """Return the error that training would raise for a row of features, if there is one."""
        error = self.features.error_if_invalid(features[: self.features.width])
        return error or (None if self.sets is None else self.sets.error_if_invalid(features))

    def whole_observation(self, obs: Any, mask: Any) -> Any:
        """Return `obs`, put back in its Dict if that holds only these features and the mask."""
        source = self.trained_source
        space = self.observation_space
        if source.place != "obs" or not isinstance(space, Dict):
            return obs
        if len(space.spaces) != 2 or len(source.keys) != 1:
            return obs
        first, second = space.spaces
        key = second if first == source.keys[0] else first
        if isinstance(obs, Mapping) and (key in obs or not isinstance(space[key], Dict)):
            return obs
        return {key: obs, source.keys[0]: mask}

    def forbids(self, mask: Any, listed: bool, action: Any) -> bool:
        """Return whether a mask as the user gives it is valid, and rules out this action."""
        _, flat_masks = self.allocate(1)
        try:
            self.mask_parser.write(mask, flat_masks[0], "", listed)
        except UnexpectedJointMask as joint:
            return self.with_joint_mask(joint.parts).forbids(mask, listed, action)
        if self.mask_validator.invalid_rows(flat_masks):
            return False
        options, _ = self.actions.encode(action)
        columns = (self.actions.offsets[:-1] + options).tolist()
        for parts, table in self.joint.columns.items():
            index = list(parts)
            cell = np.ravel_multi_index(options[index].clip(0), self.actions.sizes[index])
            columns.append(table.start + cell)
        return bool((options < 0).any() or not flat_masks[0, columns].all())

    def repair_mask(self, flat_mask: np.ndarray) -> None:
        """Repair an invalid flat mask of a running episode as `on_empty_mask` says, or raise."""
        self.mask_validator.repair(flat_mask, self.on_empty_mask, self.source.name, WHEN_TRAINING)

    def check_fits(self, observation_space: Space, action_space: Space) -> None:
        """Refuse an environment whose spaces a network made for this spec cannot serve."""
        if not self.actions.matches(ActionSpec(action_space)):
            raise _mismatch("action", self.actions.space, action_space)
        if not self._can_read(observation_space):
            raise _mismatch("observation", self.observation_space, observation_space)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(
                spaces.storable(self.observation_space, self.ignored)
            ),
            "action_space": spaces.to_json(self.actions.space),
            "trained_mask": self.trained_source.to_json(),
            "mask": self.source.to_json(),
            "binary_mask": self.binary_mask,
            "mask_as_input": self.mask_as_input,
            "mask_copy": self.mask_copy,
            "on_empty_mask": spaces.plain(self.on_empty_mask),
            "structure": self._structure_as_read().to_json(),
            "inferred": list(self.inferred),
            **({} if self.sets is None else {"sets": [x.name for x in self.sets.members]}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], rule: RuleArgument = None) -> "PolicySpec":
        """Rebuild a saved spec. `rule` supplies the rule functions, and may add rules."""
        spec = cls(
            spaces.from_json(data["observation_space"]),
            spaces.from_json(data["action_space"]),
            MaskSource.from_json(data["trained_mask"]),
            binary_mask=data["binary_mask"],
            mask_as_input=data["mask_as_input"],
            on_empty_mask=data["on_empty_mask"],
            structure=Structure.from_json(data["structure"], rule),
            mask_copy=data["mask_copy"],
            inferred=data.get("inferred", ()),
        )
        return spec.with_mask_source(MaskSource.from_json(data["mask"]))

    def _find_picks(self, members: list[RowSet]) -> list[Pick]:
        """Settle which parts pick a row. A lone padded set becomes `candidates`."""
        structure = self.structure
        picks = []
        if members:
            picks = find_picks(self.observation_space, self.actions, structure, members)
        elif isinstance(structure.candidates, str):
            self.candidates = Candidates(
                structure.candidates,
                structure.candidates_part,
                self.observation_space,
                self.actions,
            )
            picks = [self.candidates.pick]
        check_extra_actions(self.actions, structure, picks)
        return picks

    def _sequence_parts(self) -> set[int]:
        """Return the parts that are known to share a vocabulary with the rest of their leaf."""
        parts = {part for span in self.compiled_rules.spans() for part in span.parts}
        return parts.union(*(found.parts for found in self.picks if len(found.parts) > 1))

    def _structure_as_read(self) -> Structure:
        """Return the structure, with the axes of the joint masks if their sizes may change."""
        if self.sets is None or not self.picks:
            return self.structure
        return replace(self.structure, axes=self.joint.trained_axes or None)

    def _feature_spec(self, observation_space: Space, mask_copy: int) -> FeatureSpec:
        """Lay out what remains of an observation without its mask and sets."""
        source = self.trained_source
        tail = self.mask_parser.vector_size if source.place == "tail" else 0
        skip = [*_mask_keys(source), *self.hidden_keys]
        return FeatureSpec(observation_space, skip, tail, mask_copy)

    def _can_read(self, observation_space: Space) -> bool:
        """Return whether a network made for this spec can read observations from that space."""
        if self.sets is not None and not self.sets.fit(observation_space):
            return False
        features = self._feature_spec(observation_space, mask_copy=0)
        if "observation" in self.inferred:
            # What was inferred from a log has been matched already, and is checked on every step.
            features_fit = features.width == self.features.width - self.mask_copy
        else:
            features_fit = self.features.matches(features)
        if not features_fit or self.candidates is None:
            return features_fit
        return self.candidates.count_in_space(observation_space) == self.candidates.max_candidates

    def _write_unexpected_mask(self, obs: Any, info: Any, flat_mask: np.ndarray) -> None:
        """Write a mask that is offered now although training had none. It must not be ignored."""
        if self.sets is not None:
            self.sets.allow_all(flat_mask)
        if self.source.place != "absent" or not self.actions.width:
            return
        for holder in (obs, info):
            if isinstance(holder, dict):
                for name in STANDARD_NAMES:
                    if name in holder:
                        self.mask_parser.write(holder[name], flat_mask, name)

    def _rebuilt(self, **changes: Any) -> "PolicySpec":
        """Compile a new spec from this one's arguments, with these changes."""
        arguments: dict[str, Any] = {
            "observation_space": self.observation_space,
            "action_space": self.actions.space,
            "source": self.trained_source,
            "binary_mask": self.binary_mask,
            "mask_as_input": self.mask_as_input,
            "on_empty_mask": self.on_empty_mask,
            "structure": self.structure,
            "mask_copy": self.mask_copy,
            "inferred": self.inferred,
        }
        return PolicySpec(**arguments | changes).with_mask_source(self.source)


def _mask_keys(source: MaskSource) -> list[spaces.Keys]:
    return [source.keys] if source.place == "obs" else []


def _mismatch(what: str, expected: Space, actual: Space) -> SpaceError:
    return SpaceError(
        f"The policy was made for the {what} space {expected}, but the environment has {actual}. "
        "Use the environment, wrappers and env_config that it was trained with."
    )
