"""The check that an exported graph gives the policy's own actions, on random inputs."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from maskrl.engine.obs_batch import ObsBatch
from maskrl.errors import CheckpointError, MaskError, nowhere
from maskrl.interop.onnx.graph import Graph
from maskrl.interop.onnx.inputs import EMPTY, MASK, STATE_IN, STATE_OUT, Free, tensor_name
from maskrl.policy import inspection
from maskrl.policy.policy import Policy
from maskrl.spec.labels import Labels
from maskrl.spec.picks import Pick
from maskrl.spec.rows import put
from maskrl.spec.spaces import Keys, assemble, integer_range, pick
from maskrl.spec.spec import PolicySpec

Feed = dict[str, np.ndarray]
"""A batch of a graph's inputs, by name."""

BATCH_SIZES = (1, 7, 33)

_is_close = partial(np.allclose, rtol=1e-3, atol=1e-4)


def check_against_policy(session: Any, graph: Graph, policy: Policy) -> None:
    """Raise a `CheckpointError` if the onnxruntime session acts otherwise than the policy."""
    rng = np.random.default_rng(0)
    for rows in BATCH_SIZES:
        feed = random_feed(graph, policy, rows, rng)
        outputs = dict(zip(graph.output_names, session.run(graph.output_names, feed), strict=True))
        obs_batch = _as_obs_batch(graph, feed)
        for row in range(rows):
            row_outputs = {name: array[row] for name, array in outputs.items()}
            difference = _difference(graph, policy, obs_batch.take([row]), row_outputs)
            if difference is not None:
                raise CheckpointError(
                    f"Nothing was written, since in a batch of {rows} the graph gives "
                    f"{difference}. If your module branches on its input or takes len() of it, use "
                    "tensor operations and x.shape[0]."
                )


def random_feed(graph: Graph, policy: Policy, rows: int, rng: np.random.Generator) -> Feed:
    """Draw inputs near what the policy was trained on, with random masks."""
    free = [x for shape, _ in graph.inputs.values() for x in shape if isinstance(x, Free)]
    names = sorted({name for length in free for name in length.counts})
    # Tracing takes axes of equal length for the same, so all differ.
    least = max(rows, graph.spec.actions.discrete_count) % 20 + 6
    counts = {name: least + 5 * index for index, name in enumerate(names)}
    shapes = {name: (rows, *x.shape_at(counts)) for name, x in graph.inputs.items()}
    feed = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    _draw_observations(feed, graph, policy, rows, rng)
    existing = [of_set.draw(feed, rng) for of_set in graph.sets]
    spec = _spec_for(graph, feed)
    _draw_masks(feed, graph, spec, rows, rng)
    for found in spec.picks if existing else ():
        _mask_missing_rows(feed, graph, spec, found, existing[found.set_index])
    return {
        name: np.array(feed[name], dtype).reshape(shapes[name])
        for name, (_, dtype) in graph.inputs.items()
    }


def _spec_for(graph: Graph, feed: Feed) -> PolicySpec:
    """Return the spec with room for as many rows as these inputs have."""
    if not graph.sets:
        return graph.spec
    tensors = {name: torch.tensor(array) for name, array in feed.items()}
    counts = [of_set.table(tensors).shape[1] for of_set in graph.sets]
    return graph.spec.with_slots(tuple(counts[found.set_index] for found in graph.spec.picks))


def _mask_missing_rows(
    feed: Feed, graph: Graph, spec: PolicySpec, found: Pick, exists: np.ndarray
) -> None:
    flags = np.pad(exists, ((0, 0), (0, found.extras)), constant_values=True)
    for part in found.parts:
        if MASK in feed and MASK not in graph.joint_axes:
            feed[MASK][:, spec.actions.offsets[part] : spec.actions.offsets[part + 1]] &= flags
        for name, axes in graph.joint_axes.items():
            if part in axes:
                others = [axis for axis, other in enumerate(axes, 1) if other != part]
                feed[name] &= np.expand_dims(flags, others)


def _draw_observations(
    feed: Feed, graph: Graph, policy: Policy, rows: int, rng: np.random.Generator
) -> None:
    """Draw each leaf of the features from the normaliser's statistics, within its space."""
    spec = graph.spec
    normalizer = policy._model.normalizer
    for leaf in spec.features.leaves:
        space: Any = pick(spec.observation_space, leaf.keys, "obs")
        name = tensor_name(leaf.keys, "obs")
        shape = (rows, *leaf.shape)
        if leaf.kind == "category":
            low, high = (bound.reshape(leaf.shape) for bound in integer_range(space))
            feed[name] = rng.integers(low, high + 1, shape)
            continue
        if leaf.kind == "image":
            values = rng.uniform(0, 255, shape)
        else:
            mean = normalizer.mean[leaf.columns].reshape(leaf.shape)
            variance = normalizer.variance[leaf.columns].reshape(leaf.shape)
            values = rng.normal(mean, variance**0.5, shape)
        feed[name][..., : shape[-1]] = values  # The input may go on with a mask at the tail.
        feed[name] = feed[name].clip(getattr(space, "low", 0), getattr(space, "high", 1))


def _draw_masks(
    feed: Feed, graph: Graph, spec: PolicySpec, rows: int, rng: np.random.Generator
) -> None:
    """Draw masks of varying density. In a batch of several, the last mask is empty."""
    for name in sorted({MASK, *graph.joint_axes} & feed.keys()):
        density = rng.uniform(0.4, 1, rows)
        feed[name] = (density > rng.random(feed[name].shape).T).T
        if rows > 1:
            feed[name][-1] = False
    if MASK in feed and MASK not in graph.joint_axes:
        # In every row but the last, make sure that each part has a legal option.
        actions = spec.actions
        options = rng.integers(actions.sizes, size=(rows - 1, actions.discrete_count))
        feed[MASK] = feed[MASK].reshape(rows, -1)
        np.put_along_axis(feed[MASK][:-1], actions.offsets[:-1] + options, True, axis=1)


def _as_obs_batch(graph: Graph, feed: Feed) -> ObsBatch:
    """Read a graph's inputs as the policy reads observations."""
    spec = _spec_for(graph, feed)
    tensors = {name: torch.from_numpy(array) for name, array in feed.items()}
    flat_mask = graph.flat_mask(tensors).numpy()[:, : spec.mask_parser.width].copy()
    features, _ = spec.allocate(len(flat_mask))
    for row in range(len(flat_mask)):
        obs = assemble(spec.observation_space, partial(_leaf_value, graph, feed, row))
        features = put(features, row, spec.read_with_flat_mask(obs, flat_mask[row], features[row]))

    def repair(row_mask: np.ndarray) -> None:
        spec.mask_validator.repair(row_mask, on_empty_mask="error", name=MASK, remedy="")

    return ObsBatch(spec, features, flat_mask, (), repair, nowhere, feed.get(STATE_IN))


def _leaf_value(graph: Graph, feed: Feed, row: int, keys: Keys) -> Any:
    """Return one row of an observation leaf, or None for a leaf that is no input."""
    for of_set in graph.sets:
        if of_set.member.keys == keys and not of_set.member.is_padded:
            return of_set.value(feed, row)
    is_mask = graph.spec.trained_source.place == "obs" and keys == graph.spec.trained_source.keys
    name = MASK if is_mask and graph.sets else tensor_name(keys, "obs")
    if name not in feed:
        return None
    return _as_value(pick(graph.spec.observation_space, keys, "obs"), feed[name][row])


def _as_value(leaf: Space, numbers: Any) -> Any:
    """Return a leaf as the policy has it. A graph has a label's position in its place."""
    return leaf.labels[numbers] if isinstance(leaf, Labels) else numbers


def _difference(
    graph: Graph, policy: Policy, obs_batch: ObsBatch, outputs: dict[str, Any]
) -> str | None:
    """Say how the graph's outputs for one decision differ from the policy's, if they do."""
    actions = obs_batch.spec.actions
    try:
        (expected,), rnn_states = policy._sample(obs_batch, deterministic=True)
    except MaskError:
        return None if outputs[EMPTY] else "an action where there is no legal one"
    if outputs[EMPTY]:
        return f"no action, and the policy {expected}"

    leaf_names = zip(actions.leaves, graph.action_names, strict=True)
    by_keys = {leaf.keys: _as_value(leaf.space, outputs[name]) for leaf, name in leaf_names}
    actual = assemble(actions.space, by_keys.__getitem__)
    discrete, continuous = actions.encode(actual)
    expected_discrete, expected_continuous = actions.encode(expected)
    if (discrete != expected_discrete).any():  # Rounding may break a tie the other way.
        scores = [inspection.log_prob(policy._model, obs_batch, x) for x in (actual, expected)]
        is_same = abs(scores[0] - scores[1]) < 1e-5
    else:
        is_same = _is_close(continuous, expected_continuous)
    if not is_same:
        return f"{actual}, and the policy {expected}"
    if rnn_states is not None and not _is_close(rnn_states[0], outputs[STATE_OUT]):
        return "another state"
    return None
