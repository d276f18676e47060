"""Noticing inputs that are far outside training, such as seconds in place of minutes."""

from maskrl.engine.obs_batch import ObsBatch
from maskrl.policy.model import Model
from maskrl.spec.spec import PolicySpec


def describe_far_input(model: Model, obs: ObsBatch) -> str | None:
    """Return a warning about the first such input in these decisions, if there is one."""
    found = model.normalizer.find_far_value(obs.features)
    if found is None:
        return None
    return (
        f"{feature_name(model.spec, found.column)} is {found.value:g}, far outside training, where "
        f"it was {found.mean:.3g} give or take {found.std:.3g}. The networks see it clipped, so "
        "the action may be poor. Check its units."
    )


def feature_name(spec: PolicySpec, column: int) -> str:
    """Return the name of a normaliser's column. Those of the sets' rows come after the others."""
    if column < spec.features.width:
        return spec.features.name_of(column)
    column -= spec.features.width
    if spec.candidates is not None:
        return f"{spec.candidates.name}[:, {column}]"
    for member in spec.sets.members if spec.sets is not None else ():
        for name, layout in [(member.rows_name, member.row), (f"{member.name}.edges", member.edge)]:
            if layout is not None and column < layout.width:
                return layout.name_of(column, root=f"{name}[:]")
            column -= 0 if layout is None else layout.width
    raise IndexError(column)
