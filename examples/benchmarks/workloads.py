"""The objectives that the benchmarks run on."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

import ctopt


def logistic(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(rows, columns))
    labels = features @ rng.normal(size=columns) + 3 * rng.normal(size=rows) > 0
    return ctopt.problems.LogisticRegression(features, labels, 1e-3), jnp.zeros(columns)


class TanhNetwork(eqx.Module):
    inputs: jnp.ndarray
    targets: jnp.ndarray

    def __call__(self, layers):
        hidden = self.inputs
        for matrix in layers[:-1]:
            hidden = jnp.tanh(hidden @ matrix)
        return jnp.mean((hidden @ layers[-1] - self.targets) ** 2)


def network(rows, width, depth=2):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(rows, 16))
    targets = np.sin(inputs[:, :1] + inputs[:, 1:2] * inputs[:, 2:3])
    sizes = [16, *[width] * depth, 1]
    shapes = zip(sizes, sizes[1:], strict=False)
    layers = [jnp.asarray(rng.normal(size=s) / np.sqrt(s[0])) for s in shapes]
    return TanhNetwork(jnp.asarray(inputs), jnp.asarray(targets)), layers


def residual_network(rows, width, depth):
    rng = np.random.default_rng(0)
    inputs = jnp.asarray(rng.normal(size=(rows, width)))

    def loss(layers):
        hidden = inputs
        for matrix in layers:
            hidden += jnp.tanh(hidden @ matrix) / depth
        return jnp.mean((hidden - jnp.sin(inputs)) ** 2)

    layers = rng.normal(size=(depth, width, width)) / np.sqrt(width)
    return loss, list(map(jnp.asarray, layers))
