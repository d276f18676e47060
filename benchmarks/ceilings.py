"""Two yardsticks: masked PPO as one JAX program, and PPO's matrix products with nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, pairwise
from typing import Any

import numpy as np

from benchmarks.contestants import CLIP, ENTROPY, GRADIENT_NORM, LR, Contestant
from benchmarks.workloads import EPISODE_LENGTH, STATES, Lookup, Workload

GAMMA, LAMBDA = 0.99, 0.95


@contextmanager
def jax_program(size: Workload) -> Iterator[Contestant]:
    """The environment, the rollout and the update in one compiled function, with no guards."""
    import jax
    import jax.numpy as jnp
    import optax

    env = Lookup({"workload": size})
    features, masks, paying = map(jnp.asarray, (env._features, env._masks == 1, env._paying))
    optimiser = optax.chain(optax.clip_by_global_norm(GRADIENT_NORM), optax.adam(LR, eps=1e-5))

    def network(key: Any, outputs: int, gain: float) -> list[Any]:
        shapes = list(pairwise([size.features, size.hidden, size.hidden, outputs]))
        parts = zip(jax.random.split(key, 3), shapes, [2**0.5, 2**0.5, gain], strict=True)
        return [(jax.nn.initializers.orthogonal(g)(k, x), jnp.zeros(x[1])) for k, x, g in parts]

    def forward(layers: list[Any], x: Any) -> Any:
        for weight, bias in layers[:-1]:
            x = jnp.tanh(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    def log_probs(actor: list[Any], obs: Any, mask: Any) -> Any:
        return jax.nn.log_softmax(jnp.where(mask, forward(actor, obs), -1e9))

    def loss(weights: Any, batch: Any) -> Any:
        obs, mask, action, old, advantage, target = batch
        own = log_probs(weights[0], obs, mask)
        ratio = jnp.exp(jnp.take_along_axis(own, action[:, None], 1)[:, 0] - old)
        gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
        error = forward(weights[1], obs)[:, 0] - target
        return jnp.mean(0.5 * error**2 - gain + ENTROPY * (jnp.exp(own) * own).sum(1))

    @jax.jit
    def iterate(weights: Any, moments: Any, state: Any, age: Any, key: Any) -> Any:
        def step(carried: Any, key: Any) -> Any:
            (state, age), (for_action, for_reset) = carried, jax.random.split(key)
            own = log_probs(weights[0], features[state], masks[state])
            action, done = jax.random.categorical(for_action, own), age == EPISODE_LENGTH - 1
            after = jnp.where(
                done,
                jax.random.randint(for_reset, state.shape, 0, STATES),
                (5 * state + 1) % STATES,
            )
            old, reward = own[jnp.arange(size.envs), action], 1.0 * (action == paying[state])
            return (after, (age + 1) % EPISODE_LENGTH), (
                features[state],
                masks[state],
                action,
                old,
                reward,
                done,
            )

        def back(advantage: Any, x: Any) -> Any:
            reward, done, value, following = x
            advantage = reward - value + (1 - done) * GAMMA * (following + LAMBDA * advantage)
            return advantage, advantage

        def descend(carried: Any, rows: Any) -> Any:
            gradients = jax.grad(loss)(carried[0], [column[rows] for column in batch])
            updates, moments = optimiser.update(gradients, carried[1])
            return (optax.apply_updates(carried[0], updates), moments), None

        key, for_steps, for_order = jax.random.split(key, 3)
        (state, age), (obs, mask, action, old, reward, done) = jax.lax.scan(
            step, (state, age), jax.random.split(for_steps, size.rollout_steps)
        )
        values = forward(weights[1], jnp.concatenate([obs, features[state][None]]))[..., 0]
        _, advantage = jax.lax.scan(
            back, jnp.zeros(size.envs), (reward, done, values[:-1], values[1:]), reverse=True
        )
        standard = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        batch = [
            x.reshape(size.rollout, *x.shape[2:])
            for x in (obs, mask, action, old, standard, advantage + values[:-1])
        ]
        orders = [
            jax.random.permutation(k, size.rollout)
            for k in jax.random.split(for_order, size.epochs)
        ]
        (weights, moments), _ = jax.lax.scan(
            descend, (weights, moments), jnp.stack(orders).reshape(-1, size.minibatch)
        )
        return weights, moments, state, age, key

    keys = jax.random.split(jax.random.key(0), 4)
    weights = network(keys[0], size.actions, 0.01), network(keys[1], 1, 1.0)
    start = jax.random.randint(keys[2], (size.envs,), 0, STATES)
    carried, rollouts = [(weights, optimiser.init(weights), start, 0 * start, keys[3])], count(1)

    def run() -> int:
        carried[0] = jax.block_until_ready(iterate(*carried[0]))
        return next(rollouts) * size.rollout

    yield Contestant(run)


@contextmanager
def matrix_products(size: Workload) -> Iterator[Contestant]:
    """Those of acting, of the values and of the update. Where few actions are legal, the last layer
    is only as wide as they are many. A rollout's acting is one batch, to save the calls."""
    legal = (
        size.actions if size.legal_share > 0.15 else max(round(size.actions * size.legal_share), 1)
    )
    actor, critic = (
        list(pairwise([size.features, size.hidden, size.hidden, x])) for x in (legal, 1)
    )
    shapes = [(size.rollout, *x, 1) for x in actor + critic]
    updates = size.epochs * size.rollout // size.minibatch
    for layers in (actor, critic):
        for depth, (inputs, outputs) in enumerate(layers):
            shapes += [
                (size.minibatch, inputs, outputs, updates),
                (inputs, size.minibatch, outputs, updates),
            ]
            shapes += [(size.minibatch, outputs, inputs, updates)] * (depth > 0)
    products = [
        ([np.ones(x, np.float32) for x in [(m, k), (k, n), (m, n)]], times)
        for m, k, n, times in shapes
    ]
    rollouts = count(1)

    def run() -> int:
        for arrays, times in products:
            for _ in range(times):
                np.dot(*arrays)
        return next(rollouts) * size.rollout

    yield Contestant(run)
