"""From a dataset to a learner for each of its policies, and the `Policy` or `Team` they train."""

import zlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from maskrl.data.dataset import Dataset
from maskrl.data.table import StepTable
from maskrl.errors import DataError, MaskRLError, SettingsError, SpaceError
from maskrl.learn.building import check_structure, new_model, plain_spec
from maskrl.learn.examples import Examples
from maskrl.learn.imitator import Imitator
from maskrl.learn.settings import MARWILSettings
from maskrl.learn.starts import Starts
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Team
from maskrl.policy.transfer import transfer_weights
from maskrl.spec import rules
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec

_FEWEST_TO_SPLIT = 20


def cast(
    data: Dataset, settings: MARWILSettings, code: UserCode, starts: Starts, seed: int
) -> tuple[Any, dict[str, Imitator]]:
    if (table := data._tables.get(None)) is not None:
        code.check_one_agent("the log")
        if settings.per_policy:
            raise SettingsError("per_policy is for several agents, and the log has one.")
        imitator = _imitator([table], settings, code, starts.alone(), seed)
        return Policy(imitator.model, None, seed), {"": imitator}
    groups, mapping = _grouped(data, code.policies)
    code.check_names(groups)
    starts.check_names(groups)
    for name in (settings.per_policy or {}).keys() - groups.keys():
        raise SettingsError(f"per_policy names {name!r}. The policies are {sorted(groups)}.")
    imitators = {}
    for name, tables in groups.items():
        own = settings.of_policy(name), code.of(name), starts.of(name)
        try:
            imitators[name] = _imitator(tables, *own, seed + zlib.crc32(name.encode()))
        except MaskRLError as error:
            raise error._at(f"policy {name!r}") from None
    team = Team({name: Policy(x.model) for name, x in imitators.items()}, mapping)
    team.set_seed(seed)
    return team, imitators


def _grouped(data: Dataset, policies: Any) -> tuple[dict[str, list[StepTable]], PolicyMapping]:
    """`policies` regroups the log's agents. RLlib's JSON has only their positions, so there a
    mapping by id serves for acting alone."""
    tables = {str(name): table for name, table in data._tables.items()}
    has_ids = all(x.agents and x.names.get("agent") != "agent_index" for x in tables.values())
    if policies is None:
        by_agent = {
            table.agents[number]: name
            for name, table in tables.items()
            for number in (np.unique(table.episode_agents) if has_ids else ())
        }
        mapping = PolicyMapping(next(iter(tables)) if len(tables) == 1 else by_agent)
    else:
        mapping = PolicyMapping(policies)
    if policies is None or not (has_ids or len(mapping.names or ()) == 1):
        return {name: [table] for name, table in tables.items()}, mapping
    groups = defaultdict(list)
    for table in tables.values():
        agents = table.agents or [None]
        continuous = table.episode_agents
        names = {number: mapping.name_of(agents[number]) for number in np.unique(continuous)}
        for name in dict.fromkeys(names.values()):
            groups[name].append(
                table.only(np.isin(continuous, [k for k in names if names[k] == name]))
            )
    return groups, mapping


def _imitator(
    tables: list[StepTable],
    settings: MARWILSettings,
    code: UserCode,
    start: Policy | None,
    seed: int,
) -> Imitator:
    first = tables[0]
    for table in tables:
        if settings.beta and "reward" not in table.columns:
            raise DataError(
                'The log has no rewards, which MARWIL needs. Name them with columns={"reward": '
                '"NAME"}, or use BC (--beta 0).'
            )
        own, others = ((x.observation_space, x.action_space) for x in (table, first))
        if own != others:
            raise SpaceError(
                f"Agents with the spaces {own} and {others} cannot share a policy. Give each its "
                "own in policies=, or pass env= if the spaces were inferred."
            )
    if start is None:
        model = new_model(settings, code.encoder, code.device, seed, _spec(first, settings, code))
    else:
        model = _continued(start, first, settings, code)._model
    is_held_out = _held_out(tables, settings.validation, np.random.default_rng(seed))
    return Imitator(model, Examples(tables, model), is_held_out, settings, is_new=start is None)


def _spec(table: StepTable, settings: MARWILSettings, code: UserCode) -> PolicySpec:
    """A recording brings the rules and mask settings that it was made under."""
    own_rules = rules.as_rules(code.rule)
    if (recorded := table.recorded) is not None:
        structure = recorded["structure"]
        if code.rule is None or own_rules:
            own_rules = rules.restore(
                structure["rules"], code.rule, "This log was recorded", "; rule=[] learns without"
            )
        unset = {x: structure[x] for x in ("order", "joint_mask") if getattr(settings, x) is None}
        settings = replace(settings, binary_mask=recorded["binary_mask"], **unset)
    spaces = table.observation_space, table.action_space
    spec = plain_spec(settings, *spaces, table.source, own_rules, table.inferred)
    spec = table.with_joint_masks(spec, trained=False)
    check_structure(settings, spec)
    if code.mask is None:
        return spec
    source = MaskSource.parse(code.mask, table.observation_space)
    if source.argument == table.source.argument:
        return spec.with_mask_source(source)
    if not (source.masked and "mask" in table.columns):
        raise SettingsError("The log has been read with another mask. Pass mask= to read_dataset.")
    spec.inferred = tuple(what for what in spec.inferred if what != "mask")
    return spec.with_mask_source(source)


def _continued(start: Policy, table: StepTable, settings: MARWILSettings, code: UserCode) -> Policy:
    """Where the log's spaces were inferred, the policy's own stand, and the rows must fit them."""
    old, placement = start._spec, {"device": code.device, "fast": settings.fast}
    spaces = [
        getattr(start if what in table.inferred else table, f"{what}_space")
        for what in ("observation", "action")
    ]
    source = old.source if old.source.masked else table.source
    policy = transfer_weights(start, spaces[0], spaces[1], source, code.rule, **placement)
    table.check_fits(policy._spec)
    policy._model.spec = table.with_joint_masks(policy._spec, trained=True)
    return policy


def _held_out(tables: list[StepTable], share: float | None, rng: np.random.Generator) -> np.ndarray:
    """For each trajectory. The agents of one episode stay together, or the test would leak."""
    ids = np.concatenate([table.columns["episode"][table.last_rows] for table in tables])
    _, groups = np.unique(ids, return_inverse=True)
    if groups.max() + 1 < min(_FEWEST_TO_SPLIT, len(ids)) or len(tables[0].agents) < 2:
        groups = np.arange(len(ids))
    count = int(groups.max()) + 1
    if share is None:
        share = 0.1 * (count >= _FEWEST_TO_SPLIT)
    if share and count < 2:
        raise SettingsError("validation needs two or more episodes. Set it to 0.")
    held = min(max(round(share * count), share > 0), count - 1)
    return np.isin(groups, rng.permutation(count)[:held])
