"""Where a request's mask belongs and what it looks like, in words for an HTTP client."""

from typing import Any

from maskrl.errors import MaskError
from maskrl.policy.inputs import MaskAdvice
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.sets.layout import MissingRowAllowed
from maskrl.spec.spaces import describe
from maskrl.spec.spec import PolicySpec

ADVICE = MaskAdvice(
    given_name="mask",
    when_empty=". Allow at least one, and send no request once the episode has ended.",
    when_malformed="Send one of those for each option.",
)


def needs_mask_field(source: MaskSource) -> bool:
    """Return whether a policy's mask can reach the server only in the field `mask`."""
    return source.place == "env" or (source.place == "function" and source.function is None)


def mask_error(error: MaskError, spec: PolicySpec, obs: Any, info: Any, mask: Any) -> MaskError:
    """Reword the error of a request whose mask is missing or could not be read.

    The reader's own errors advise on settings and Python types, which a client cannot use.
    """
    source = spec.source
    if not spec.actions.discrete_count:
        return MaskError("This policy's action has no discrete part. Leave mask out.")
    if isinstance(error, MissingRowAllowed):
        return MaskError(f"The mask allows {error.row}, which does not exist. Send 0 for it.")
    if mask is not None:
        fault = f"mask is {describe(mask)}, which does not fit"
    elif needs_mask_field(source):
        fault = "mask is missing, and this policy acts only under a mask"
    elif not source.masked:
        fault = "The action mask in obs or info does not fit"
    else:
        try:
            found = source.fetch(obs, info, spec.mask_parser.vector_size)
        except MaskError:
            fault = f"{source.name} and mask are both missing, and this policy needs one of them"
        else:
            fault = f"{source.name} is {describe(found)}, which does not fit"
    return MaskError(f"{fault}. Send {describe_form(spec)}.")


def describe_form(spec: PolicySpec) -> str:
    """Say what a mask for this policy looks like in JSON."""
    actions = spec.actions
    if spec.source.listed:
        form = f"a list of the legal actions of {actions.space}"
    elif spec.picks:
        sets = " and ".join(dict.fromkeys(pick.name for pick in spec.picks))
        form = f"a flag for each row of {sets} and for each other option, 1 if it is legal or 0"
    else:
        form = f"a list of {spec.mask_parser.vector_size} flags, 1 for legal and 0 for illegal"
    if spec.joint.columns and not spec.source.listed:
        form = f"a joint mask as in training, or {form}"
    elif actions.discrete_count > 1 and not spec.source.listed:
        form = f"a mask for each part of {actions.space}, or {form}"
    return f"{form}. Allow only rows that exist" if spec.picks else form
