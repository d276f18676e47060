"""Trials on copies before any search: are they faithful, and do they know the future?"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from maskrl.engine.obs_batch import ObsBatch
from maskrl.envs import open_spiel
from maskrl.envs.make import layers, unwrapped
from maskrl.errors import EnvError, MaskRLError, SettingsError
from maskrl.policy.scripted import draw_uniformly
from maskrl.search.copied import CopyingSimulator, Position, shared_containers
from maskrl.search.open_spiel import OpenSpielSimulator, check_game
from maskrl.search.simulator import ModelSource, Simulator
from maskrl.spec.rows import content_of

_FAITHFUL_STEPS = 60
"""For how many steps copies are compared with their original."""
_COPIED_AT = (0, 1, 3, 8, 20)
"""The steps of an episode at which one more copy joins those that are compared."""
_DEALS = 60
_STEPS_OF_A_DEAL = 6
"""How many episodes are begun in looking for hidden chance, and how far each is played."""


def simulator_for(env: Any, model_source: ModelSource, rng: np.random.Generator) -> Simulator:
    """Return the simulator of a live environment or a `pyspiel.State`, or refuse that by name."""
    if isinstance(env, VectorEnv):
        raise SettingsError(
            "Search copies one environment at a time, and this is a vector environment. Give the "
            "factory of a single one, and set num_envs."
        )
    game = open_spiel.game_of(env)
    if game is not None:
        return OpenSpielSimulator(game, model_source, rng)
    state: Any = getattr(unwrapped(env), "game_state", None)  # As Shimmy has it.
    if open_spiel.is_open_spiel(state, "State"):
        check_game(state.get_game())

    simulator = CopyingSimulator(env, model_source, rng)
    try:
        with simulator.simulating():
            _warn_of_unlike_clones(env, simulator.name)
            _check_steps_change_one_copy(simulator)
            _check_copies_play_alike(simulator)
            _warn_of_hidden_chance(simulator)
    except MaskRLError:
        raise
    except Exception as error:
        reason = f"playing on a copy raised {type(error).__name__}: {error}"
        raise simulator.cannot_copy(reason) from error
    simulator.generators.numpy.bit_generator.advance(int(rng.integers(2**62)))  # type: ignore[attr-defined]
    return simulator


def decision_in(simulator: Simulator, position: Any) -> ObsBatch:
    """Return the decision that is due in a position, as a batch of one."""
    return simulator.read(simulator.model_at(position).spec, [position])


def random_option(decision: ObsBatch, rng: np.random.Generator) -> int:
    """Draw one of the legal options of a single decision."""
    discrete, _ = draw_uniformly(decision, rng)
    return int(discrete[0, 0])


def random_positions(simulator: Simulator, count: int) -> Iterator[Any]:
    """Yield positions of random play, from several episodes."""
    rng = np.random.default_rng(0)
    position = None
    for number in range(count):
        if position is None or simulator.mover_of(position) < 0 or number % 10 == 0:
            position = simulator.start(number)
        if simulator.mover_of(position) >= 0:
            yield position
            option = random_option(decision_in(simulator, position), rng)
            (position,) = simulator.advance([position], [option]).positions


def seen_in(simulator: Simulator, position: Any) -> tuple[Any, ...]:
    """Return all that the mover knows of a position, in a form that can be compared."""
    mover = simulator.mover_of(position)
    if mover < 0:
        return ()
    decision = decision_in(simulator, position)
    return mover, content_of(decision.features[0]), decision.flat_mask.tobytes()


def _check_copies_play_alike(simulator: CopyingSimulator) -> None:
    """Step copies beside what they were copied from, with the same actions and the same chance."""
    rng = np.random.default_rng(0)
    positions: list[Position] = []
    age = 0
    for step in range(_FAITHFUL_STEPS):
        if not positions or positions[0].mover < 0:
            first = simulator.start(step)
            for layer in layers(first.env):
                simulator.generators.put_into(layer)
            positions = [first]
            age = 0
            if first.mover < 0:
                continue
        if age in _COPIED_AT:
            positions.append(_copy_of(simulator, positions[0]))
        option = random_option(decision_in(simulator, positions[0]), rng)
        outcomes = set()
        for index, position in enumerate(positions):
            simulator.generators.seed(step)
            positions[index], rewards, _ = simulator.step_in_place(position, position.env, option)
            outcomes.add((seen_in(simulator, positions[index]), *rewards))
        age += 1
        if len(outcomes) > 1:
            raise simulator.cannot_copy(
                f"one plays differently from its original, in step {age} of an episode. It may "
                "keep state outside itself, or draw from a generator that is not its own"
            )


def _check_steps_change_one_copy(simulator: CopyingSimulator) -> None:
    """Refuse a `clone` that shares a container which a step changes."""
    rng = np.random.default_rng(0)
    position = simulator.start(0)
    for _ in range(_STEPS_OF_A_DEAL):
        if position.mover < 0:
            return
        other = _copy_of(simulator, position)
        shared = shared_containers(other.env, position.env)
        before = {name: repr(value) for name, value in shared.items()}
        option = random_option(decision_in(simulator, other), rng)
        position, _, _ = simulator.step_in_place(other, other.env, option)
        changed = [name for name, value in shared.items() if repr(value) != before[name]]
        if changed:
            raise simulator.cannot_copy(f"its clone() shares {changed[0]}, which a step changes")


def _warn_of_unlike_clones(env: Any, name: str) -> None:
    """Warn if `clone` loses a value. Comparing clones of clones with each other would miss it."""
    layer = next((x for x in layers(env) if callable(getattr(type(x), "clone", None))), None)
    if layer is None:
        return
    original, cloned = (vars(unwrapped(x)) for x in (layer, layer.clone()))
    lost = [
        key
        for key, value in original.items()
        if isinstance(value, int | float | np.ndarray | np.number) and not key.startswith("_")
        if repr(np.asarray(value)) != repr(np.asarray(cloned.get(key)))
    ]
    if lost:
        warnings.warn(
            f"{name}.clone() differs from its original in {', '.join(lost)}. Unless that is hidden "
            "from the player and drawn anew, copy it, or the search plans in another world.",
            stacklevel=1,
        )


def _copy_of(simulator: CopyingSimulator, position: Position) -> Position:
    env = simulator.copy_env(Position(position.env, position.mover, None, None))
    if env is position.env:
        raise EnvError(f"{simulator.name}.clone returns the environment itself. Return a copy.")
    return Position(env, position.mover, position.obs, position.info)


def _warn_of_hidden_chance(simulator: CopyingSimulator) -> None:
    """Look for two episodes that look alike, get the same action and chance, and then differ.

    What made them differ was settled before, out of the player's sight. All copies agree on it.
    """
    outcomes: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    for deal in range(_DEALS):
        position = _copy_of(simulator, simulator.start(deal))
        seen = seen_in(simulator, position)
        for step in range(_STEPS_OF_A_DEAL):
            if position.mover < 0:
                break
            option = random_option(decision_in(simulator, position), np.random.default_rng(step))
            before = step, seen
            simulator.generators.seed(step)
            position, rewards, _ = simulator.step_in_place(position, position.env, option)
            seen = seen_in(simulator, position)
            if outcomes.setdefault(before, (seen, *rewards)) != (seen, *rewards):
                warnings.warn(
                    f"Copies of {simulator.name} agree on something that the player cannot see, as "
                    "with a deck that is shuffled at reset. So search sees the future, and scores "
                    "too well. Draw chance in step, or add a clone() that draws that part anew.",
                    stacklevel=1,
                )
                return
