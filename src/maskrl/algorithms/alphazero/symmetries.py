"""The symmetries of a game: those that the user declares, or those that hold in random play."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from maskrl.errors import SettingsError
from maskrl.search.simulator import Simulator
from maskrl.search.trials import decision_in, random_option
from maskrl.spec.board import TRANSFORMS, Board, Symmetry
from maskrl.spec.spec import PolicySpec

_LEAST_STEPS = 200
_LEAST_EPISODES = 10
"""Many rules show only in how a game ends."""
_MOST_STEPS = 2000
_MOST_SYMMETRIES = 128


def find_symmetries(simulator: Simulator, spec: PolicySpec) -> dict[str, Symmetry]:
    """Return the board's transforms under which the game has played alike, by name."""
    board = Board.of(spec)
    if board is None or spec.structure.rules:
        return {}
    found: dict[str, Symmetry] = {}
    for name in TRANSFORMS:
        view = board.symmetry(name, spec)
        is_new = view is not None and not _is_among(view, symmetry_group(found.values(), spec))
        if view is not None and is_new and _holds(view, simulator, spec):
            found[name] = view
    return found


def declared_symmetries(
    declared: Sequence[Any], simulator: Simulator, spec: PolicySpec
) -> list[Symmetry]:
    """Return what `symmetries=` stands for. One that play shows to be false is refused."""
    symmetries = [_as_symmetry(entry, spec) for entry in declared]
    for entry, symmetry in zip(declared, symmetries, strict=True):
        if _holds(symmetry, simulator, spec) is False:
            raise SettingsError(
                f"symmetries has {entry!r:.80}, but a game and its image under that have gone "
                "differently. Leave it out, or correct how the actions map."
            )
    return symmetries


def symmetry_group(generators: Collection[Symmetry], spec: PolicySpec) -> list[Symmetry]:
    """Return the identity, these symmetries and all their products."""
    group = [Symmetry(np.arange(spec.width), np.arange(spec.actions.width))]
    for member in group:  # It grows on the way.
        for product in map(member.then, generators):
            if not _is_among(product, group) and len(group) < _MOST_SYMMETRIES:
                group.append(product)
    return group


def _is_among(symmetry: Symmetry, group: list[Symmetry]) -> bool:
    return any(all(map(np.array_equal, symmetry, known)) for known in group)


def _as_symmetry(entry: Any, spec: PolicySpec) -> Symmetry:
    if isinstance(entry, str):
        board = Board.of(spec)
        symmetry = None if board is None else board.symmetry(entry, spec)
        if symmetry is None:
            raise SettingsError(
                f"symmetries has {entry!r}, which needs a board that keeps its shape, and actions "
                'that are its cells, columns or rows. Give {"obs": [...], "action": [...]}.'
            )
        return symmetry

    leaf = max(spec.features.leaves, key=lambda leaf: leaf.size, default=None)
    if leaf is None or spec.picks or spec.sets:
        raise SettingsError("symmetries cannot be combined with sets, which have no order anyway.")
    orders = {key: np.ravel(order) for key, order in entry.items()}
    for key, size in [("obs", leaf.size), ("action", spec.actions.width)]:
        if orders[key].dtype.kind not in "iu" or sorted(orders[key]) != list(range(size)):
            raise SettingsError(f"A symmetry's {key!r} has to list each of 0 to {size - 1} once.")
    features = np.arange(spec.width)
    features[leaf.columns] = leaf.columns.start + orders["obs"]
    if spec.mask_copy:
        features[spec.features.mask_columns] = spec.features.mask_columns.start + orders["action"]
    return Symmetry(features, orders["action"])


def _holds(symmetry: Symmetry, simulator: Simulator, spec: PolicySpec) -> bool | None:
    """Play random games beside their images. None if those cannot tell."""
    rng = np.random.default_rng(0)
    image_of_option = np.argsort(symmetry.options)
    pair: list[Any] = []
    episodes = 0
    payments = set()
    for step in range(_MOST_STEPS):
        is_start = not pair or simulator.mover_of(pair[0]) < 0
        if is_start:
            pair = [simulator.start(step)] * 2
            if simulator.mover_of(pair[0]) < 0:
                return None
        original, image = (decision_in(simulator, position) for position in pair)
        if original.features.shape[1] != spec.width:  # Another policy's turn, with other spaces.
            return None
        if not (
            np.array_equal(original.features[0, symmetry.features], image.features[0])
            and np.array_equal(original.flat_mask[0, symmetry.options], image.flat_mask[0])
        ):
            return None if is_start else False
        option = random_option(original, rng)
        steps = simulator.advance(pair, [option, int(image_of_option[option])])
        if steps.is_random.any():
            return None
        if steps.movers[0] != steps.movers[1] or not np.allclose(*steps.rewards):
            return False
        pair = steps.positions
        episodes += int(steps.movers[0] < 0)
        payments.add(steps.rewards[0].tobytes())
        # Rewards that never vary say nothing about where the goal is.
        if step >= _LEAST_STEPS and episodes >= _LEAST_EPISODES and len(payments) > 1:
            return True
    return None
