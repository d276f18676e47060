"""Holds an exported graph to the policy's own actions, on made-up observations and masks."""

from functools import partial
from typing import Any

import numpy as np
import torch

from maskrl.errors import CheckpointError, MaskError, nowhere
from maskrl.interop.onnx.graph import EMPTY, MASK, STATE_IN, STATE_OUT, Graph, name_of
from maskrl.policy import acting
from maskrl.policy.acting import ObsBatch
from maskrl.policy.policy import Policy
from maskrl.spec.spaces import Keys, assemble, pick, whole_range

BATCH_SIZES = (1, 7, 33)


def made_up(
    graph: Graph, policy: Policy, rows: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Near what the policy was trained on. In a batch of several, the last mask is empty."""
    spec, normalizer = graph.spec, policy._model.normalizer
    feed: dict[str, Any] = {
        name: rng.normal(0, 0.5, (rows, *port.shape)) for name, port in graph.ports.items()
    }
    for leaf in spec.features.leaves:
        space: Any = pick(spec.observation_space, leaf.keys, "obs")
        name, shape = name_of(leaf.keys, "obs"), (rows, *leaf.shape)
        if leaf.kind == "category":
            low, high = (x.reshape(leaf.shape) for x in whole_range(space))
            feed[name] = rng.integers(low, high + 1, shape)
            continue
        mean, variance = (
            x[leaf.columns].reshape(leaf.shape) for x in (normalizer.mean, normalizer.variance)
        )
        values = (
            rng.uniform(0, 255, shape)
            if leaf.kind == "image"
            else rng.normal(mean, variance**0.5, shape)
        )
        feed[name][..., : shape[-1]] = values
        feed[name] = feed[name].clip(getattr(space, "low", 0), getattr(space, "high", 1))
    for name in {MASK, *graph.table_axes} & feed.keys():
        feed[name] = (rng.uniform(0.4, 1, rows) > rng.random(feed[name].shape).T).T
        feed[name][-1] &= rows == 1
    if MASK in feed and MASK not in graph.table_axes:
        actions = spec.actions
        ensured = actions.offsets[:-1] + rng.integers(
            actions.sizes, size=(rows - 1, actions.discrete_count)
        )
        feed[MASK] = feed[MASK].reshape(rows, -1)
        np.put_along_axis(feed[MASK][:-1], ensured, True, 1)
    return {k: np.array(feed[k], x.dtype).reshape(rows, *x.shape) for k, x in graph.ports.items()}


def check(session: Any, graph: Graph, policy: Policy) -> None:
    rng = np.random.default_rng(0)
    for rows in BATCH_SIZES:
        feed = made_up(graph, policy, rows, rng)
        results = dict(zip(graph.output_names, session.run(graph.output_names, feed), strict=True))
        obs_batch = _situation(graph, feed)
        for row in range(rows):
            own = {name: array[row] for name, array in results.items()}
            if fault := _difference(graph, policy, obs_batch.take([row]), own):
                raise CheckpointError(
                    f"Nothing was written, since in a batch of {rows} the graph gives {fault}. If "
                    "the encoder branches on its input or takes len() of it, use tensor operations "
                    "and x.shape[0]."
                )


def _situation(graph: Graph, feed: dict[str, np.ndarray]) -> ObsBatch:
    spec = graph.spec
    flat_mask = graph.flat_mask({name: torch.from_numpy(x) for name, x in feed.items()}).numpy()
    features, flat_mask = (
        spec.allocate(len(flat_mask))[0],
        flat_mask[:, : spec.mask_parser.width].copy(),
    )
    for row in range(len(flat_mask)):
        obs = assemble(spec.observation_space, partial(_value, feed, row))
        spec.read_with_flat_mask(obs, flat_mask[row], features[row])

    def repair(row_flags: np.ndarray) -> None:
        spec.mask_validator.repair(row_flags, "error", MASK, "")

    return ObsBatch(spec, features, flat_mask, (), repair, nowhere, feed.get(STATE_IN))


def _value(feed: dict[str, np.ndarray], row: int, keys: Keys) -> Any:
    return feed[name][row] if (name := name_of(keys, "obs")) in feed else None


def _difference(graph: Graph, policy: Policy, obs_batch: ObsBatch, results: dict[str, Any]) -> str:
    actions = obs_batch.spec.actions
    try:
        (wanted,), rnn_states = policy._choose(obs_batch, None)
    except MaskError:
        return "" if results[EMPTY] else "an action where there is no legal one"
    if results[EMPTY]:
        return f"no action, and the policy {wanted}"
    by_keys = {
        x.keys: results[name] for x, name in zip(actions.leaves, graph.action_names, strict=True)
    }
    found = assemble(actions.space, by_keys.__getitem__)
    (discrete, continuous), (own_choices, own_numbers) = (
        actions.encode(found),
        actions.encode(wanted),
    )
    if (discrete != own_choices).any():  # Rounding may break a tie the other way.
        scores = [acting.log_prob(policy._model, obs_batch, action) for action in (found, wanted)]
        is_same = abs(scores[0] - scores[1]) < 1e-5
    else:
        is_same = np.allclose(continuous, own_numbers, 1e-3, 1e-4)
    if not is_same:
        return f"{found}, and the policy {wanted}"
    return (
        ""
        if rnn_states is None or np.allclose(rnn_states[0], results[STATE_OUT], 1e-3, 1e-4)
        else "another state"
    )
