"""A new run's spec and model, with the defaults that depend on the environment filled in."""

from collections.abc import Callable, Sequence

import torch
from gymnasium import Space

from maskrl.envs.mask_detection import FirstReset, announce, find_mask, with_joint_masks
from maskrl.errors import RuleError, SettingsError, say
from maskrl.learn.settings import Settings
from maskrl.networks.actor_critic import Architecture
from maskrl.networks.encoders import EncoderArgument
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskArgument, MaskSource
from maskrl.spec.rules import Rule, RuleArgument, as_rules
from maskrl.spec.spec import ActionStructure, PolicySpec


def new_spec(
    settings: Settings,
    mask: MaskArgument,
    rule: RuleArgument,
    first_reset: FirstReset,
    say: Callable[[str], None] = say,
) -> PolicySpec:
    source = find_mask(mask, first_reset, settings.binary_mask)
    spec = plain_spec(
        settings, first_reset.observation_space, first_reset.action_space, source, as_rules(rule)
    )
    spec = with_joint_masks(spec, first_reset, trained=False)
    if mask is None:
        say(announce(spec))
    check_structure(settings, spec, say)
    return spec


def plain_spec(
    settings: Settings,
    observation_space: Space,
    action_space: Space,
    source: MaskSource,
    rules: tuple[Rule, ...],
    inferred: Sequence[str] = (),
) -> PolicySpec:
    """With no room yet for joint masks."""
    candidates = settings.candidates, settings.candidates_part
    return PolicySpec(
        observation_space,
        action_space,
        source,
        binary_mask=settings.binary_mask,
        mask_as_input=settings.mask_as_input,
        on_empty_mask=settings.on_empty_mask,
        structure=ActionStructure(rules, settings.order, settings.joint_mask, *candidates),
        inferred=inferred,
    )


def check_structure(settings: Settings, spec: PolicySpec, say: Callable[[str], None] = say) -> None:
    if settings.joint_mask and not spec.structure.tables:
        raise SettingsError(
            "joint_mask=True, but the mask is not joint. Give it an axis for each part."
        )
    for part, by in spec.compiled_rules.indexed_by.items():
        if tuple(sorted((part, by))) not in spec.structure.tables:
            raise RuleError(
                f"rules.Table expects a row for each value of {spec.actions.part_name(by)} in the "
                f"mask of {spec.actions.part_name(part)}, but the first mask has no such table. "
                "Give it that shape, or drop the rule."
            )
    # What has been read from shapes or sorted keys is shown, since a swap would go unnoticed.
    name = spec.actions.part_name
    for axes in spec.joint.as_read.values():
        say(f"a joint mask has the axes {', '.join(map(name, axes))}.")
    if spec.structure.rules and len(spec.actions.leaves) > 1:
        say(f"picking {spec.actions.name_of(spec.order)} in turn.")


def new_model(
    settings: Settings,
    encoder: EncoderArgument,
    device: str | torch.device,
    seed: int,
    spec: PolicySpec,
) -> Model:
    hidden = settings.hidden
    if hidden is None:
        is_encoded = encoder is not None and not spec.features_need_mask
        hidden = () if is_encoded else settings.default_hidden
    has_parts, wanted = len(spec.order) > 1, settings.autoregressive
    if wanted is False and has_parts and spec.candidates:
        raise SettingsError(
            "With candidates, each part depends on those before it. Leave autoregressive out."
        )
    if wanted is None:
        wanted = bool(spec.constraints or spec.candidates)
    architecture = Architecture(
        hidden,
        settings.activation,
        settings.share_encoder,
        settings.normalize_obs,
        autoregressive=wanted and has_parts,
        decoder_size=settings.decoder_size,
        memory_size=settings.memory_size if settings.memory else 0,
    )
    return Model(
        spec,
        architecture,
        encoder,
        seed=seed % 2**63,
        device=device,
        fast=settings.fast,
        log_std=getattr(settings, "log_std", 0.0),
    )
