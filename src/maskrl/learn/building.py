"""A new run's spec and model, with the defaults that depend on the environment filled in."""

from collections.abc import Callable

import torch

from maskrl.envs.detection import FirstLook, announce, find_mask, with_joint_masks
from maskrl.errors import RuleError, SettingsError
from maskrl.learn.settings import PPOSettings
from maskrl.policy.encoders import EncoderArgument
from maskrl.policy.model import Model
from maskrl.policy.network import Architecture
from maskrl.report.progress import say
from maskrl.spec.mask_source import MaskArgument
from maskrl.spec.rules import RuleArgument, as_rules
from maskrl.spec.spec import Spec
from maskrl.spec.structure import Structure

DEFAULT_HIDDEN, SELF_PLAY_HIDDEN = (64, 64), (128, 128)


def new_spec(
    settings: PPOSettings,
    mask: MaskArgument,
    rule: RuleArgument,
    look: FirstLook,
    say: Callable[[str], None] = say,
) -> Spec:
    candidates = settings.candidates, settings.candidates_part
    spec = Spec(
        look.observation_space,
        look.action_space,
        find_mask(mask, look, settings.binary_mask),
        binary_mask=settings.binary_mask,
        mask_as_input=settings.mask_as_input,
        on_empty_mask=settings.on_empty_mask,
        structure=Structure(as_rules(rule), settings.order, settings.joint_mask, *candidates),
    )
    spec = with_joint_masks(spec, look, trained=False)
    if settings.joint_mask and not spec.structure.tables:
        raise SettingsError(
            "joint_mask=True, but the mask is not joint. Give it an axis for each part."
        )
    for part, by in spec.plan.indexed_by.items():
        if tuple(sorted((part, by))) not in spec.structure.tables:
            raise RuleError(
                f"rules.Table expects a row for each value of {spec.actions.part_name(by)} in the "
                f"mask of {spec.actions.part_name(part)}, but the first mask has no such table."
            )
    if mask is None:
        say(announce(spec))
    # What has been read from shapes or sorted keys is shown, since a swap would go unnoticed.
    name = spec.actions.part_name
    for axes in spec.joint.as_read.values():
        say(f"a joint mask has the axes {', '.join(map(name, axes))}.")
    if spec.structure.rules and len(spec.actions.leaves) > 1:
        say(f"picking {spec.actions.name_of(spec.plan.order)} in turn.")
    return spec


def new_model(
    settings: PPOSettings,
    encoder: EncoderArgument,
    device: str | torch.device,
    seed: int,
    spec: Spec,
) -> Model:
    hidden = settings.hidden
    if hidden is None:
        hidden = SELF_PLAY_HIDDEN if settings.self_play else DEFAULT_HIDDEN
        hidden = () if encoder is not None and not spec.features_need_mask else hidden
    has_parts, wanted = len(spec.plan.order) > 1, settings.autoregressive
    if wanted is False and has_parts and spec.candidates:
        raise SettingsError(
            "With candidates, each part depends on those before it. Leave autoregressive out."
        )
    if wanted is None:
        wanted = bool(spec.narrowers or spec.candidates)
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
        log_std=settings.log_std,
    )
