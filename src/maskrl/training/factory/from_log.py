"""Making a run's policies from its log, each with the buffer that it learns from."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from maskrl.buffers.offline import OfflineBuffer
from maskrl.data.dataset import Dataset
from maskrl.data.durations import doubt_about_durations
from maskrl.data.table import StepTable
from maskrl.errors import DataError, MaskRLError, SettingsError, SpaceError, say
from maskrl.policy.group import SINGLE_AGENT, place_of
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import Model
from maskrl.policy.policy import Policy
from maskrl.policy.transfer import transfer_weights
from maskrl.spec import rules
from maskrl.spec.doubt import warn_of
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from maskrl.training.factory.base import PolicyFactory, check_structure, new_spec
from maskrl.training.settings import OfflineSettings

_MIN_EPISODES_TO_SPLIT = 20
_DEFAULT_HELD_OUT = 0.1
_SETS = ("candidates", "candidates_part", "entities", "extra_actions", "coordinates")


class LogPolicyFactory(PolicyFactory):
    """The factory that makes a policy for each group of a log's agents."""

    settings: OfflineSettings

    def build(self, dataset: Dataset, is_regrouped: bool) -> dict[str, OfflineBuffer]:
        """Fill `group`. Returns each policy's share of the log, prepared for it.

        `is_regrouped` is whether `policies=` has been given, now or before the run was resumed.
        """
        tables_by_name = self._assign(dataset, is_regrouped)
        if self.is_resumed and tables_by_name.keys() != self.group.members.keys():
            raise SettingsError(
                f"The run trained {_listed(list(self.group.members))}, and the log is for "
                f"{_listed(list(tables_by_name))}. Pass the log and the policies= that it was "
                "started with."
            )
        buffers = {}
        for name, tables in tables_by_name.items():
            try:
                buffers[name] = self._build_one(name, tables)
            except MaskRLError as error:
                raise error._at(place_of(name)) from None
        return buffers

    def build_untimed(
        self, table: StepTable, spec: PolicySpec | None
    ) -> tuple[Model, OfflineBuffer]:
        """Make a new model and its buffer outside any run, with this spec or else the log's own."""
        spec = spec or self._new_spec(SINGLE_AGENT, table)
        model = self._new_policy(SINGLE_AGENT, spec.with_duration(None))._model
        rng = np.random.default_rng(self._seed)
        return model, OfflineBuffer([table], model, _held_out([table], None, rng))

    def _assign(self, dataset: Dataset, is_regrouped: bool) -> dict[str, list[StepTable]]:
        """Settle which policy learns from which episodes."""
        if None in dataset._tables:
            self._check_one_agent("the log")
            return {SINGLE_AGENT: [dataset._tables[None]]}

        tables = {str(name): table for name, table in dataset._tables.items()}
        # RLlib's JSON has only the agents' positions. A mapping by id then serves for acting alone.
        has_ids = all(x.agents and x.names.get("agent") != "agent_index" for x in tables.values())
        is_as_logged = not is_regrouped
        if self.is_resumed:  # A saved run has its own mapping, unless another was given.
            is_as_logged &= tables.keys() == self.group.members.keys()
        elif is_as_logged:
            self.group.mapping = _logged_mapping(tables, has_ids)
        else:
            self.group.mapping = PolicyMapping(self.code.policies)

        can_regroup = has_ids or len(self.group.mapping.names or ()) == 1
        if is_as_logged or not can_regroup:
            tables_by_name = {name: [table] for name, table in tables.items()}
        else:
            tables_by_name = _regroup(list(tables.values()), self.group.mapping)
        self._check_names(tables_by_name)
        return tables_by_name

    def _build_one(self, name: str, tables: list[StepTable]) -> OfflineBuffer:
        settings = self.settings.for_policy(name)
        if settings.learns_q_values:
            tables = [table.with_ends() for table in tables]
        first = tables[0]
        for table in tables:
            settings.check_log(has_rewards="reward" in table.columns)
            _check_same_spaces(table, first)

        if self.is_resumed:
            policy = self.group.policies()[name]
            _check_same_masking(policy._model.spec, first)
            _fit_to_log(policy, first)
            policy._model.set_spec(self._with_given_settings(name, policy._model.spec))
        elif (start := self._start_of(name)) is not None:
            policy = self._adopt_start(name, self._copy_initial(name, start, first))
        else:
            policy = self._new_policy(name, self._new_spec(name, first))
        self.group.members[name] = policy
        self._settle_duration(policy._model, first, settings)

        rng = np.random.default_rng(self.seed_of(name))
        is_held_out = _held_out(tables, settings.validation, rng)
        return OfflineBuffer(tables, policy._model, is_held_out, settings.learns_q_values)

    def _settle_duration(self, model: Model, table: StepTable, settings: OfflineSettings) -> None:
        """Set where the time of each step is read from.

        A recording brings its durations. One that a policy in `init=` had is for other data.
        """
        if "duration" in self._given:
            duration = settings.duration
        elif self.is_resumed:
            duration = model.spec.structure.duration
        elif (duration := (table.recorded or {}).get("duration")) is not None:
            say(f"discounting by the time that each step took, as recorded from {duration}.")
        elif (
            settings.gamma < 1
            and settings.reads_returns
            and (doubt := doubt_about_durations(table))
        ):
            warn_of(doubt)
        model.set_spec(model.spec.with_duration(duration))

    def _new_spec(self, name: str, table: StepTable) -> PolicySpec:
        """Make the spec for a log. A recording brings its own rules and mask settings."""
        settings = self.settings.for_policy(name)
        code = self.code.for_policy(name)
        policy_rules = rules.as_rules(code.rule)
        if table.recorded is not None:
            structure = table.recorded["structure"]
            wants_no_rules = code.rule is not None and not policy_rules
            if not wants_no_rules:
                policy_rules = rules.restore(
                    structure["rules"],
                    code.rule,
                    "This log was recorded",
                    "; rule=[] learns without",
                )
            unset = [key for key in ("order", "joint_mask") if getattr(settings, key) is None]
            if table.recorded.get("has_sets") and all(getattr(settings, x) is None for x in _SETS):
                unset += [key for key in _SETS if key in structure]
            if "ignore" in structure and settings.ignore is None and "ignore" not in self._given:
                unset.append("ignore")
            recorded_settings = {key: structure[key] for key in unset}
            settings = replace(
                settings, binary_mask=table.recorded["binary_mask"], **recorded_settings
            )

        if settings.candidates is None and code.network is None:
            settings = replace(settings, candidates=table.candidates)

        source = table.source
        inferred = table.inferred
        if code.mask is not None:  # Where the policy is to read its mask when it acts.
            source = MaskSource.parse(code.mask, table.observation_space)
            if source.argument != table.source.argument:
                if not (source.masked and "mask" in table.columns):
                    raise SettingsError(
                        "The log has been read with another mask. Pass mask= to read_dataset."
                    )
                inferred = tuple(what for what in inferred if what != "mask")

        spaces = table.observation_space, table.action_space
        spec = new_spec(settings, *spaces, table.source, policy_rules, inferred)
        spec = table.with_joint_masks(spec, trained=False)
        if spec.sets is not None and spec.picks and (axes := (table.recorded or {}).get("axes")):
            spec = spec.with_axes(axes)  # With other numbers of rows, a mask's shape may not tell.
        check_structure(settings, spec, say)
        doubt = table.doubt_about_masks(spec)
        if doubt is not None:
            warn_of(doubt)
        return spec if code.mask is None else spec.with_mask_source(source)

    def _copy_initial(self, name: str, start: Policy, table: StepTable) -> Policy:
        code = self.code.for_policy(name)
        return copy_for_log(start, table, code.rule, device=code.device, fast=self.settings.fast)


def copy_for_log(
    policy: Policy, table: StepTable, rule: rules.RuleArgument = None, **options: Any
) -> Policy:
    """Copy a policy into a network that reads this table. `options` are for `transfer_weights`.

    Where the log's spaces were inferred, the policy's own stand, and the rows must fit.
    """
    trained_source = policy._model.spec.source
    if not table.inferred_spaces:
        spec = policy._model.spec.for_spaces(table.observation_space, table.action_space)
        policy = Policy(policy._model.with_spec(spec))
    copy = transfer_weights(
        policy,
        policy.observation_space if "observation" in table.inferred else table.observation_space,
        policy.action_space if "action" in table.inferred else table.action_space,
        trained_source if trained_source.masked else table.source,
        rule,
        **options,
    )
    _fit_to_log(copy, table)
    return copy


def _fit_to_log(policy: Policy, table: StepTable) -> None:
    model = policy._model
    table.check_fits(model.spec)
    model.set_spec(table.with_joint_masks(model.spec, trained=True))


def _check_same_spaces(table: StepTable, first: StepTable) -> None:
    spaces = table.observation_space, table.action_space
    first_spaces = first.observation_space, first.action_space
    if spaces != first_spaces:
        raise SpaceError(
            f"Agents with the spaces {spaces} and {first_spaces} cannot share a policy. Give each "
            "its own in policies=, or pass env= if the spaces were inferred."
        )


def _check_same_masking(spec: PolicySpec, table: StepTable) -> None:
    """Refuse to go on without masks in a run that has had them."""
    if spec.trained_source.masked and "mask" not in table.columns:
        raise DataError(
            "This run has learnt under masks, and the log has none. Pass the log, and the mask= or "
            "columns= that it was first read with."
        )


def _listed(names: list[str]) -> str:
    return "one agent" if names == [SINGLE_AGENT] else f"the policies {names}"


def _logged_mapping(tables: dict[str, StepTable], has_ids: bool) -> PolicyMapping:
    """Map each agent to the policy that it is logged under."""
    if len(tables) == 1:
        return PolicyMapping(next(iter(tables)))
    names_by_agent: dict[Any, str] = {}
    if has_ids:
        for name, table in tables.items():
            names_by_agent |= {table.agents[x]: name for x in np.unique(table.episode_agents)}
    return PolicyMapping(names_by_agent)


def _regroup(tables: list[StepTable], mapping: PolicyMapping) -> dict[str, list[StepTable]]:
    """Sort the episodes by the policy that their agent is mapped to."""
    tables_by_name = defaultdict(list)
    for table in tables:
        agents = table.agents or [None]
        numbers_by_name = defaultdict(list)
        for number in np.unique(table.episode_agents):
            numbers_by_name[mapping.name_of(agents[number])].append(number)
        for name, numbers in numbers_by_name.items():
            tables_by_name[name].append(table.only(np.isin(table.episode_agents, numbers)))
    return tables_by_name


def _held_out(tables: list[StepTable], share: float | None, rng: np.random.Generator) -> np.ndarray:
    """Say for each trajectory whether it is kept for validation.

    The agents of one episode stay together, or the test would leak; unless that leaves too few.
    """
    episode_ids = np.concatenate([table.columns["episode"][table.last_rows] for table in tables])
    _, groups = np.unique(episode_ids, return_inverse=True)
    has_too_few = groups.max() + 1 < min(_MIN_EPISODES_TO_SPLIT, len(episode_ids))
    if has_too_few or len(tables[0].agents) < 2:
        groups = np.arange(len(episode_ids))
    count = int(groups.max()) + 1

    if share is None:
        share = _DEFAULT_HELD_OUT if count >= _MIN_EPISODES_TO_SPLIT else 0.0
    if share and count < 2:
        raise SettingsError("validation needs two or more episodes. Set it to 0.")
    held = min(max(round(share * count), 1), count - 1) if share else 0
    return np.isin(groups, rng.permutation(count)[:held])
