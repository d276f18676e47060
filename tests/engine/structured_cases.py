"""Random policies with dependent parts, candidates and memory, and decisions for them."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from maskrl import rules
from maskrl.networks.architecture import Architecture
from maskrl.policy.inputs import read_many
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure


class Form(NamedTuple):
    """An action space, how its parts depend on each other, and a source of masks."""

    action_space: spaces.Space
    structure: Structure
    draw_mask: Any
    slots: int = 0
    """How many candidates the observation has room for."""


def flags(rng, *shape, may_be_empty=False):
    """Return a mask of a random density, with something legal along its last axis."""
    mask = rng.random(shape) < rng.choice([0.1, 0.4, 0.8, 1])
    if not may_be_empty:
        np.put_along_axis(mask, rng.integers(shape[-1], size=(*shape[:-1], 1)), True, -1)
    return mask


def sentence(rng, least_words=2):
    length, words = int(rng.integers(2, 7)), int(rng.choice([least_words, 7, 70]))
    return spaces.MultiDiscrete([words] * length), length, words


def plain(rng):
    sizes = rng.integers(1, 50, 3)
    space = spaces.Tuple([*map(spaces.Discrete, sizes), spaces.Box(-2, 3, (2,))])
    order = tuple(rng.permutation(4).tolist())
    return Form(space, Structure(order=order), lambda: (*(flags(rng, n) for n in sizes), None))


def one_part(rng):
    size = int(rng.integers(2, 90))
    return Form(spaces.Discrete(size), Structure(), lambda: flags(rng, size))


def tokens(rng):
    space, length, words = sentence(rng)
    return Form(space, Structure(joint_mask=False), lambda: flags(rng, length, words))


def joint(rng):
    sizes = (rng.permutation(6)[: rng.integers(2, 5)] + 3).tolist()
    structure = Structure(order=tuple(rng.permutation(len(sizes)).tolist()))
    return Form(
        spaces.MultiDiscrete(sizes), structure, lambda: flags(rng, np.prod(sizes)).reshape(sizes)
    )


def chain_of_tables(rng):
    space = spaces.Dict(a=spaces.Discrete(4), b=spaces.Discrete(5), c=spaces.Discrete(6))
    structure = Structure((rules.Table("b", by="a"), rules.Table("c", by="b")))

    def draw():
        last = flags(rng, 5, 6) & flags(rng, 5)[:, None]
        return {"a": flags(rng, 4), "b": flags(rng, 4, 5), "c": last}

    return Form(space, structure, draw)


def parameters(rng):
    space = spaces.Dict(
        kind=spaces.Discrete(4),
        target=spaces.Discrete(5),
        detail=spaces.MultiDiscrete([3, 3, 3]),
        power=spaces.Box(1, 4, (2,)),
    )
    conditions = (
        rules.OnlyIf("target", "kind", [1, 2]),
        rules.OnlyIf("detail", "target", [0, 3]),
        rules.OnlyIf("power", "kind", 2),
        *[rules.NoRepeat("detail"), rules.Bounds("power", high=3)][: rng.integers(3)],
    )

    def draw():
        target, detail = flags(rng, 5, may_be_empty=True), flags(rng, 3, 3, may_be_empty=True)
        return {"kind": flags(rng, 4), "target": target, "detail": detail.ravel()}

    return Form(space, Structure(conditions), draw)


def grammar(rng):
    space, length, words = sentence(rng, least_words=4)
    states = int(rng.integers(1, 6))
    transitions = rng.integers(-1, states, (states, words))
    transitions[0, [0, 3]] = 0
    automaton = rules.Automaton(transitions, accept=[0, states - 1])
    end = rules.EndToken(1, pad=rng.choice([None, 2]), required=bool(rng.integers(2)))
    chosen = [[automaton], [end], [automaton, end], [end, rules.NoRepeat()]][rng.integers(4)]

    def draw():
        return flags(rng, length, words) | (rng.random((length, 1)) < 0.5)

    return Form(space, Structure(tuple(chosen), joint_mask=False), draw)


def two_grammars(rng):
    space = spaces.Dict(a=spaces.MultiDiscrete([3] * 4), b=spaces.MultiDiscrete([5] * 3))
    parity = rules.Automaton([[0, 1, -1], [1, 0, 1]], [1], part="a")
    both = parity, rules.EndToken(4, part="b"), rules.NoRepeat("b")
    return Form(space, Structure(both), lambda: {"a": flags(rng, 4, 3), "b": flags(rng, 3, 5)})


def assignment(rng):
    length = int(rng.integers(3, 9))
    words = length + int(rng.choice([0, 1, 9]))

    def draw():
        mask = (
            flags(rng, length, words)
            if rng.integers(4)
            else np.tile(flags(rng, words), (length, 1))
        )
        return mask | np.eye(words, dtype=bool)[rng.permutation(words)[:length]] * rng.integers(4)

    structure = Structure((rules.NoRepeat(),))
    return Form(spaces.MultiDiscrete([words] * length), structure, lambda: draw() > 0)


def budget(rng):
    space = spaces.Dict(
        kind=spaces.Discrete(3), spend=spaces.Box(0, 5, (3,)), free=spaces.Box(-1, 1, (1,))
    )
    total = rules.Bounds("spend", low=0.1, high="obs.x.0", total=True)
    each = rules.Bounds("spend", low="obs.x.1", high=[4, 2, 3])
    chosen = [(total,), (each,), (rules.Bounds("free", 0.5, 0.5), total)][rng.integers(3)]
    return Form(space, Structure(chosen), lambda: {"kind": flags(rng, 3)})


def functions(rng):
    space = spaces.Tuple([spaces.MultiDiscrete([6] * 4), spaces.Box(0, 9, (1,))])

    def not_the_last(obs, chosen):
        if len(chosen) == 4:
            return chosen[0], chosen[0] + obs["x"][0]
        return (np.arange(6) != chosen[-1]).astype([bool, int][len(chosen) % 2]) if chosen else None

    def not_the_count(observations, chosen):
        count = chosen.shape[1]
        return None if count == 4 else np.tile(np.arange(6) != count, (len(chosen), 1))

    chosen = [
        rules.Bounds(1),
        not_the_last,
        rules.Batched(not_the_count),
        rules.EndToken(5, part=0),
    ]
    structure = Structure(tuple(chosen[: rng.integers(2, 5)]))
    return Form(space, structure, lambda: (flags(rng, 4, 6) | flags(rng, 4, 6), None))


def one_candidate(rng):
    slots = int(rng.integers(1, 30))
    size = slots + int(rng.integers(3))
    structure = Structure(candidates="obs.items")
    return Form(
        spaces.Discrete(size), structure, lambda: flags(rng, size, may_be_empty=True), slots
    )


def several_candidates(rng):
    size = 9 + int(rng.integers(3))
    space = spaces.Dict(
        mode=spaces.Discrete(3), picks=spaces.MultiDiscrete([size] * 3), x=spaces.Box(0, 1, (1,))
    )
    structure = Structure(
        rules=(rules.NoRepeat("picks"),)[: rng.integers(2)],
        order=("picks",) if rng.integers(2) else None,
        candidates="obs.items",
        candidates_part="picks",
    )
    return Form(space, structure, lambda: {"picks": flags(rng, 3, size)}, slots=9)


FORMS = [
    plain,
    one_part,
    tokens,
    joint,
    chain_of_tables,
    parameters,
    grammar,
    two_grammars,
    assignment,
    budget,
    functions,
    one_candidate,
    several_candidates,
]


def twins(rng, form):
    """Return the same random, far from uniform model on the fast engine and on the reference."""
    leaves = {"x": spaces.Box(np.float32([1, 0]), np.float32([8, 1])), "c": spaces.Discrete(4)}
    if form.slots:
        leaves["items"] = spaces.Box(-3, 3, (form.slots, int(rng.choice([1, 5, 30]))))
    observation_space = spaces.Dict(leaves, seed=int(rng.integers(1000)))
    source = MaskSource("info", ("mask",))
    spec = PolicySpec(observation_space, form.action_space, source, structure=form.structure)
    architecture = Architecture(
        hidden=tuple(rng.integers(3, 80, rng.integers(1, 3)).tolist()),
        activation=str(rng.choice(["tanh", "relu", "elu"])),
        share_encoder=bool(rng.integers(2)),
        autoregressive=bool(rng.integers(3)),
        decoder_size=int(rng.choice([5, 32, 70])),
        memory_size=int(rng.choice([0, 0, 7, 32])),
        pools_candidates=bool(rng.integers(2)),
        unseen_extras=(0,) if form.slots and spec.candidates.extras and rng.integers(2) else (),
    )
    fast = Model(spec, architecture, seed=int(rng.integers(1000)))
    arrays = fast.state_dict()
    for name in arrays:
        if name.endswith(("bias", "head.weight", "out.weight", "score.weight", "log_std")):
            arrays[name] = rng.normal(0, 0.3, arrays[name].shape).astype(np.float32)
    reference = Model(spec, architecture, fast=False)
    for model in (fast, reference):
        model.load_state_dict(arrays)
    return fast, reference


def decisions(rng, form, model, count):
    """Return a function that reads the same random decisions anew each time, by their rows."""
    observations = [model.spec.observation_space.sample() for _ in range(count)]
    infos = [{"mask": form.draw_mask()} for _ in range(count)]
    states = rng.normal(0, 0.5, (count, model.network.rnn_state_size)).astype(np.float32)

    def read(rows):
        chosen = [[values[row] for row in rows] for values in (observations, infos)]
        batch = read_many(model.spec, *chosen, None, "allow_all")
        batch.rnn_states = states[rows] if states.size else None
        return batch

    return read
