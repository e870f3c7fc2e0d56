"""Small problems whose moments under noise are known without sampling."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import ctopt

X = np.array([[1.0, 0], [0, 1], [1, 1], [2, -1]])
Y = np.array([1.0, -1, 2, 0])
W0 = np.array([2.0, -1.0])
KEY = jax.random.key(0)
SGD = ctopt.gradient_descent()


def squares(w, batch):
    x, y = batch
    return jnp.mean((x @ w - y) ** 2) / 2


def least_squares(sampling="subset"):
    return ctopt.Minibatch(squares, (X, Y), 2, sampling)


def sample(run, count):
    return np.asarray(jax.jit(jax.vmap(run))(jax.random.split(KEY, count)))


def agrees(samples, expected, slack=0.0):
    """Whether their mean is within four standard errors, and some more."""
    error = samples.std() / len(samples) ** 0.5
    return abs(samples.mean() - expected) <= 4 * error + slack


def values(ws):
    return np.mean((ws @ X.T - Y) ** 2, axis=1) / 2


def spreads(ws):
    return np.sum((ws - ws.mean(axis=0)) ** 2, axis=1)


# One dimension, far from quadratic, with batches of one row.
SCALES, CENTRES = np.array([0.5, 2.0, 1.0]), np.array([-1.5, 0.5, 1.5])


def curved_loss(w, batch):
    scale, centre = batch
    return jnp.mean(scale * jnp.sqrt(1 + (w - centre) ** 2))


def curved_slope(w, row):
    return SCALES[row] * (w - CENTRES[row]) / np.sqrt(1 + (w - CENTRES[row]) ** 2)


CURVED = ctopt.Minibatch(curved_loss, (SCALES, CENTRES), 1)


def all_ends(step, state, num_steps):
    """The states after every sequence of rows, by `step(state, row)`."""
    rows = np.array(list(itertools.product(range(3), repeat=num_steps)))
    for column in rows.T:
        state = step(state, column)
    return state
