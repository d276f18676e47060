"""`PolicyFactory`: what making a run's policies takes, whether for an environment or a log."""

import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gymnasium import Space

from maskrl.errors import RuleError, SettingsError
from maskrl.networks.architecture import Architecture
from maskrl.policy.group import PolicyGroup
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import MODULE_KEYS, Model
from maskrl.policy.policy import Policy
from maskrl.policy.restore import UserCode
from maskrl.policy.team import Team, group_of
from maskrl.spec.doubt import warn_of
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.rules import Rule
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import DECLARATIONS, Structure
from maskrl.training.factory.initial import InitialPolicies
from maskrl.training.factory.layout_doubts import doubts_about_layout
from maskrl.training.factory.user_network import (
    architecture_around_network,
    check_network,
    settings_without_effect,
)
from maskrl.training.settings import Settings

_MOST_MASK_INPUTS = 256


class PolicyFactory:
    """The maker of a run's policies, which it puts in `group`.

    Each is restored from the run that is resumed, copied from `init=`, or new.
    """

    def __init__(
        self,
        settings: Settings,
        given: Collection[str],
        code: UserCode,
        seed: int,
        restored: Policy | Team | None = None,
        init: object = None,
    ) -> None:
        """`given` names the settings that the user has set in this call."""
        self.settings = settings
        self.code = code
        self.initial = InitialPolicies(init, code)
        self.is_resumed = restored is not None
        self._given = set(given)
        self._seed = seed
        if restored is None:
            self.group = PolicyGroup({}, PolicyMapping(None), code.frozen or ())
        else:
            self.group = group_of(restored)

    def seed_of(self, name: str) -> int:
        """Return a policy's own seed. A lone agent's name is empty, so its seed is the run's."""
        return self._seed + zlib.crc32(name.encode())

    def gamma_of(self, name: str) -> float:
        return self.settings.for_policy(name).gamma

    def hidden_places(self) -> set[str]:
        """Return the `Structure.hidden_places` of all learners, also of those yet to be made."""
        names = self.settings.per_policy or ()
        structures = [
            Structure(**{name: getattr(settings, name) for name in DECLARATIONS})
            for settings in (self.settings, *map(self.settings.for_policy, names))
        ]
        trained = [*self.group.trainable().values(), *(x._model for x in self.initial.policies)]
        structures += [model.spec.structure for model in trained]
        return {place for structure in structures for place in structure.hidden_places}

    def is_pretrained(self, name: str) -> bool:
        """Whether this policy starts from one in `init=`."""
        return self.initial.of(name) is not None

    def _check_one_agent(self, what: str) -> None:
        """Refuse all that is for several agents, since `what` has one."""
        self.code.check_one_agent(what)
        for name in self.settings.names_with("teams_only"):
            if getattr(self.settings, name) != getattr(type(self.settings), name):
                raise SettingsError(f"{name} is for several agents, and {what} has one.")
        self.initial.check_one_agent()

    def _check_names(self, names: Collection[str]) -> None:
        """Refuse an argument that names a policy other than these."""
        self.code.check_names(names)
        self.initial.check_names(names)
        unknown = [name for name in self.settings.per_policy or () if name not in names]
        if unknown:
            raise SettingsError(
                f"per_policy names {unknown[0]!r}. The policies are {sorted(names)}."
            )

    def _start_of(self, name: str) -> Policy | None:
        """Return the policy of `init=` that this one starts from, if the settings allow that."""
        start = self.initial.of(name)
        if start is None:
            return None
        given = self._given | set((self.settings.per_policy or {}).get(name, ()))
        _check_settings_fit(start._model, self.settings.for_policy(name), given)
        for argument in MODULE_KEYS:
            is_given = getattr(self.code.for_policy(name), argument) is not None
            if is_given and start._model.module_argument != argument:
                raise SettingsError(
                    f"The policy in init has no custom {argument}. Leave {argument}= out."
                )
        return start

    def _adopt_start(self, name: str, policy: Policy) -> Policy:
        """Make the run's copy of a policy in `init=` one that this algorithm can train."""
        settings = self.settings.for_policy(name)
        model = policy._model
        settings.check_policy(model.spec, model.architecture)
        model.architecture = replace(model.architecture, is_sampled=settings.is_for_sampling)
        if settings.learns_q_values:
            model.stop_pooling_candidates()
        return policy

    def _with_given_settings(self, name: str, spec: PolicySpec) -> PolicySpec:
        """Apply `duration` and `on_empty_mask` to a trained policy's spec, if they were given."""
        if "duration" in self._given:
            spec = spec.with_duration(self.settings.duration)
        if "on_empty_mask" not in self._given:
            return spec
        return spec.with_on_empty_mask(self.settings.for_policy(name).on_empty_mask)

    def _new_policy(self, name: str, spec: PolicySpec) -> Policy:
        settings = self.settings.for_policy(name)
        code = self.code.for_policy(name)
        seed = self.seed_of(name)
        if code.network is None and _should_read_mask(settings, spec):
            spec = spec.with_mask_as_input()
        if code.network is None and code.encoder is None:
            for doubt in doubts_about_layout(spec):
                warn_of(doubt)
        if code.network is None:
            architecture = _new_architecture(settings, spec, has_encoder=code.encoder is not None)
        else:
            architecture = architecture_around_network(settings, code, spec)
        architecture = replace(architecture, is_sampled=settings.is_for_sampling)
        settings.check_policy(spec, architecture)
        model = Model(
            spec,
            architecture,
            code.encoder if code.network is None else code.network,
            seed=seed % 2**63,
            device=code.device,
            fast=settings.fast,
            log_std=settings.initial_log_std,
        )
        if code.network is not None:
            check_network(model, settings, code.network)
        return Policy(model, seed)


def new_spec(
    settings: Settings,
    observation_space: Space,
    action_space: Space,
    source: MaskSource,
    rules: tuple[Rule, ...],
    inferred: Sequence[str] = (),
) -> PolicySpec:
    """Make the spec that the settings describe, with no room yet for joint masks."""
    structure = Structure(
        rules=rules,
        order=settings.order,
        joint_mask=settings.joint_mask,
        candidates_part=settings.candidates_part,
        **{name: getattr(settings, name) for name in DECLARATIONS},
    )
    return PolicySpec(
        observation_space,
        action_space,
        source,
        binary_mask=settings.binary_mask,
        mask_as_input=settings.mask_as_input,
        on_empty_mask=settings.on_empty_mask,
        structure=structure,
        inferred=inferred,
    )


def check_structure(settings: Settings, spec: PolicySpec, say: Callable[[str], None]) -> None:
    """Refuse joint masks that were declared and have not shown up, and say what was inferred."""
    name_of = spec.actions.part_name
    if settings.joint_mask and not spec.structure.tables:
        raise SettingsError(
            "joint_mask=True, but the mask is not joint. Give it an axis for each part."
        )
    for part, by in spec.compiled_rules.indexed_by.items():
        if tuple(sorted((part, by))) not in spec.structure.tables:
            raise RuleError(
                f"rules.Table expects a row for each value of {name_of(by)} in the mask of "
                f"{name_of(part)}, but the first mask has no such table. Give it that shape, or "
                "drop the rule."
            )
    # What has been read from shapes or sorted keys is shown, since a swap would go unnoticed.
    for axes in spec.joint.as_read.values():
        say(f"a joint mask has the axes {', '.join(map(name_of, axes))}.")
    for pick in spec.picks:
        if not pick.slots:
            raise SettingsError(
                f"extra_actions leaves {name_of(pick.parts.start)} no value for a row of "
                f"{pick.name}. It needs one for each row, and then the extra ones."
            )
    if spec.sets is not None:
        say(f"attention reads {', '.join(member.name for member in spec.sets.members)}.")
    if spec.structure.rules and len(spec.actions.leaves) > 1:
        say(f"picking {spec.actions.name_of(spec.order)} in turn.")


def _should_read_mask(settings: Settings, spec: PolicySpec) -> bool:
    """Whether to feed the networks the mask, though the user has not asked for that.

    A state's Q-values depend on what is legal in it, which its observation may not show.
    """
    is_open = settings.learns_q_values and settings.mask_as_input is None and not spec.picks
    return is_open and spec.trained_source.masked and spec.mask_parser.width <= _MOST_MASK_INPUTS


def _new_architecture(settings: Settings, spec: PolicySpec, has_encoder: bool) -> Architecture:
    """Fill in the defaults that depend on the spaces and the rules."""
    hidden = settings.hidden
    if hidden is None:
        encoder_reads_all = has_encoder and not (spec.features_need_mask or spec.sets)
        hidden = () if encoder_reads_all else settings.default_hidden

    has_several_parts = len(spec.order) > 1
    autoregressive = settings.autoregressive
    if autoregressive is False and has_several_parts and spec.picks:
        raise SettingsError(
            "With candidates, each part depends on those before it. Leave autoregressive out."
        )
    if autoregressive is None:
        autoregressive = bool(spec.constraints or spec.picks)

    has_sets = spec.sets is not None
    if settings.board_blocks and (has_encoder or settings.memory or has_several_parts):
        raise SettingsError(
            "board_blocks is for one choice, with no encoder= and no memory. Leave one of them out."
        )
    shares_encoder = has_sets or settings.board_blocks > 0

    return Architecture(
        hidden=hidden,
        activation=settings.activation,
        share_encoder=shares_encoder if settings.share_encoder is None else settings.share_encoder,
        normalize_obs=settings.normalize_obs,
        autoregressive=autoregressive and has_several_parts,
        decoder_size=settings.decoder_size or (64 if has_sets else 128),
        memory_size=settings.memory_size if settings.memory else 0,
        pools_candidates=not settings.learns_q_values,
        attention_size=settings.attention_size if has_sets else 0,
        attention_layers=settings.attention_layers if has_sets else 0,
        board_blocks=settings.board_blocks,
        board_channels=settings.board_channels if settings.board_blocks else 0,
    )


def _check_settings_fit(start: Model, settings: Settings, given: Collection[str]) -> None:
    """Refuse a setting that the user has given and that trained weights contradict."""
    has_memory = start.architecture.memory_size > 0
    in_effect = {
        **vars(start.architecture),
        **vars(start.spec.structure),
        "binary_mask": start.spec.binary_mask,
        "mask_as_input": start.spec.mask_as_input,
        "memory": "lstm" if has_memory else None,
    }
    if start.spec.structure.tables:
        in_effect["joint_mask"] = start.spec.structure.joint_mask is not False
    if not has_memory:
        del in_effect["memory_size"]
    if start.spec.sets is None:
        del in_effect["attention_size"], in_effect["attention_layers"]
    if not start.architecture.board_blocks:
        del in_effect["board_channels"]
    del in_effect["duration"]
    for name in sorted((in_effect.keys() & given) - settings_without_effect(start)):
        if getattr(settings, name) not in (None, in_effect[name]):
            raise SettingsError(
                f"{name} is {getattr(settings, name)!r}, but the weights in init depend on its "
                f"being {in_effect[name]!r}. Leave it out, or train or clone that policy with it."
            )
