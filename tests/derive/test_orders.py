"""A method follows its ODE at resolution r to order r + 1."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctopt

from ..support import GAME, W0, curved, network

METHODS = {
    "gradient descent": (ctopt.gradient_descent(), 4),
    "optimistic": (ctopt.optimistic(), 2),
    "extragradient": (ctopt.extragradient(), 2),
    "proximal point": (ctopt.proximal_point(), 2),
    "heavy ball": (ctopt.heavy_ball(0.7), 2),
    "nesterov": (ctopt.nesterov(0.7), 2),
    "nesterov, convex": (ctopt.nesterov(), 2),
    "nesterov, strongly convex": (ctopt.nesterov(strong_convexity=0.5), 1),
    "igahd": (ctopt.igahd(0.2), 1),
}


def check(method, resolution, f=curved, w0=W0, t1=2):
    study = ctopt.convergence(method, f, w0, t1, resolution=resolution)
    assert study.order == pytest.approx(resolution + 1, abs=0.2), study


@pytest.mark.parametrize(
    "name, resolution",
    [(name, r) for name, (_, highest) in METHODS.items() for r in range(highest + 1)],
)
def test_named_methods(name, resolution):
    check(METHODS[name][0], resolution)


def test_a_nonlinear_game():
    check(ctopt.optimistic(), 2, GAME, (1.0, 0.5))


def test_logistic_regression_and_a_softplus_network():
    features = np.random.default_rng(0).normal(size=(30, 4))
    f = ctopt.problems.LogisticRegression(features, features[:, 0] > 0.3)
    check(ctopt.heavy_ball(0.5), 2, f, np.ones(4))
    check(ctopt.extragradient(), 2, *network(jax.nn.softplus))


@settings(max_examples=6)
@given(st.lists(st.integers(-4, 4), min_size=4, max_size=4), st.integers(1, 2))
def test_random_stable_rules(numbers, resolution):
    # |a| + |b| < 1 keeps the memory fading.
    a, b, reach, lag = np.array(numbers) / 10 + 0.03

    def update(grad, step, k, x, x1, x2):
        ahead = grad(x + reach * (x - x1))
        return x + a * (x - x1) + b * (x1 - x2) - step * (ahead + lag * grad(x2))

    check(ctopt.rule(update), resolution)
