"""Random policies over sets, with observations and masks for them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from maskrl import rules
from maskrl.networks.architecture import Architecture
from maskrl.policy.inputs import read_many
from maskrl.policy.model import Model
from maskrl.spec.masks.source import MaskSource
from maskrl.spec.spec import PolicySpec
from maskrl.spec.structure import Structure
from tests.toys import box


class Form(NamedTuple):
    observation_space: spaces.Space
    action_space: spaces.Space
    structure: Structure
    draw: Any
    """A function that returns an observation and its mask."""


def some_of(rng, flags):
    """Return a random subset of the flags, which is empty only if they are."""
    kept = flags & (rng.random(flags.shape) < 0.7)
    return kept if kept.any() else flags


def tour(rng):
    slots = int(rng.integers(3, 40))
    space = spaces.Dict(cities=box(slots, 3), present=spaces.MultiBinary(slots), fuel=box(2))

    def draw():
        present = some_of(rng, np.ones(slots, bool))
        cities = np.where(present[:, None], rng.normal(size=(slots, 3)), np.nan)
        obs = {"cities": cities, "present": present, "fuel": rng.normal(size=2)}
        return obs, some_of(rng, present)

    structure = Structure(
        entities={"obs.cities": "obs.present"},
        candidates="obs.cities",
        coordinates={"obs.cities": [2, 0]},
    )
    return Form(space, spaces.Discrete(slots), structure, draw)


def dispatch(rng):
    job = spaces.Dict(kind=spaces.Discrete(3, start=1), where=box(2), weight=box())
    space = spaces.Dict(
        vehicles=spaces.Sequence(box(4), stack=True),
        jobs=spaces.Sequence(job),
        depot=box(2),
        shift=spaces.Discrete(3),
    )
    actions = spaces.Dict([("vehicle", spaces.Discrete(5)), ("job", spaces.Discrete(7))])

    def draw():
        vehicles, jobs = rng.integers(1, 6), rng.choice([0, 1, 4, 9, 30])
        table = np.zeros((5, 7), bool)
        table[:vehicles, : min(jobs, 6)] = rng.random((vehicles, min(jobs, 6))) < 0.6
        table[0, 6] = True
        obs = {
            "vehicles": rng.normal(size=(vehicles, 4)),
            "jobs": [
                {"kind": rng.integers(1, 4), "where": rng.normal(size=2), "weight": rng.random()}
                for _ in range(jobs)
            ],
            "depot": rng.normal(size=2),
            "shift": rng.integers(3),
        }
        return obs, table

    structure = Structure(
        candidates={"vehicle": "obs.vehicles", "job": "obs.jobs"},
        extra_actions={"job": 1},
        coordinates={"obs.vehicles": [0, 1], "obs.jobs": "where", "obs.depot": [0, 1]},
        tables=((0, 1),),
    )
    return Form(space, actions, structure, draw)


def graphs(rng):
    space = spaces.Dict(
        roads=spaces.Graph(box(2), box(2)),
        friends=spaces.Graph(spaces.Discrete(4), spaces.Discrete(3)),
        bare=spaces.Graph(box(1), None),
    )

    def links(nodes):
        return rng.integers(max(nodes, 1), size=(rng.integers(12) if nodes else 0, 2))

    def draw():
        counts = rng.integers(3, 9), rng.integers(6), rng.integers(4)
        roads, friends, bare = map(links, counts)
        obs = {
            "roads": spaces.GraphInstance(
                rng.normal(size=(counts[0], 2)), rng.normal(size=(len(roads), 2)), roads
            ),
            "friends": spaces.GraphInstance(
                rng.integers(4, size=counts[1]), rng.integers(3, size=len(friends)), friends
            ),
            "bare": spaces.GraphInstance(rng.normal(size=(counts[2], 1)), None, bare),
        }
        return obs, np.arange(8) < counts[0]

    structure = Structure(rules=(rules.NoRepeat(),), candidates="obs.roads")
    return Form(space, spaces.MultiDiscrete([8, 8, 8]), structure, draw)


def context_only(rng):
    def draw():
        return tuple(rng.normal(size=(rng.integers(7), 3))), some_of(rng, np.ones(4, bool))

    actions = spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (2,))])
    return Form(spaces.Sequence(box(3)), actions, Structure(), draw)


FORMS = [tour, dispatch, graphs, context_only]


def twins(rng, form):
    """Return one random model on the fast engine and on the reference."""
    spec = PolicySpec(
        form.observation_space,
        form.action_space,
        MaskSource("info", ("action_mask",)),
        structure=form.structure,
    )
    architecture = Architecture(
        hidden=(24, 16),
        activation=rng.choice(["tanh", "tanh", "relu", "gelu"]),
        share_encoder=bool(rng.integers(2)),
        autoregressive=bool(spec.picks) and len(spec.order) > 1,
        decoder_size=int(rng.choice([20, 64])),
        memory_size=int(rng.choice([0, 0, 8])),
        attention_size=int(rng.choice([32, 64])),
        attention_layers=int(rng.integers(4)),
    )
    fast = Model(spec, architecture, seed=int(rng.integers(1000)))
    with torch.no_grad():
        for parameter in fast.network.parameters():
            parameter += 0.05 * torch.from_numpy(rng.normal(size=parameter.shape))
    fast.normalizer.update(decisions(form, fast, 30).features)
    return fast, fast.copy_to("cpu", fast=False)


def decisions(form, model, count):
    observations, masks = zip(*(form.draw() for _ in range(count)), strict=True)
    return read_many(model.spec, list(observations), None, list(masks), "error")
