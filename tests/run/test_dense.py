"""Stiff flows of some hundred unknowns, which one Hessian serves for many steps."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import ctopt

from ..support import close

SIZE = 420
CURVATURES = np.geomspace(0.1, 1e6, SIZE)
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0]
TS = np.linspace(0, 10, 21)


def in_modes(of_modes):
    return lambda w: of_modes(jnp.asarray(BASIS) @ w)


def quadratic(z):
    return jnp.sum(CURVATURES * z**2) / 2


def test_ishd_at_every_row():
    flow, w0 = ctopt.ISHD(1.0, 0.1), BASIS.T @ np.ones(SIZE)
    path = ctopt.simulate(flow, in_modes(quadratic), w0, 10, ts=TS, rtol=1e-6)
    modes = np.array([[[0, 1], [-c, -1 - 0.1 * c]] for c in CURVATURES])
    close(path.ws @ BASIS.T, np.array([expm(t * modes)[:, 0, 0] for t in TS]), 2e-5)
    assert path.solver.endswith("Spectral")


@pytest.mark.parametrize("strength", [0.1, 30.0])
def test_a_hessian_that_changes(strength):
    f = in_modes(lambda z: quadratic(z) + strength * jnp.sum(z**4) / 4)
    w0 = BASIS.T @ np.ones(SIZE)
    path = ctopt.simulate(ctopt.GradientFlow(), f, w0, 10, ts=TS, rtol=1e-6)
    decay = np.exp(-2 * CURVATURES * TS[:, None])
    exact = np.sqrt(decay / (1 + strength / CURVATURES * (1 - decay)))
    close(path.ws @ BASIS.T, exact, 2e-5)
    assert "Spectral" in path.solver


def test_a_hidden_mode_that_begins_to_grow():
    """The slowest mode decays, and so turns the curvature of another one negative."""

    def f(z):
        return quadratic(z.at[1].set(0)) + 30 * (z[0] - 0.97) * z[1] ** 2

    z0 = np.append([1, 1e-7], np.ones(SIZE - 2))
    path = ctopt.simulate(ctopt.GradientFlow(), in_modes(f), BASIS.T @ z0, 2)
    slope = lambda t, z: (
        -np.array([0.1 * z[0] + 30 * z[1] ** 2, 60 * (z[0] - 0.97) * z[1]])
    )
    exact = solve_ivp(slope, (0, 2), z0[:2], rtol=1e-12, atol=1e-30).y[1, -1]
    assert (BASIS @ path.w)[1] == pytest.approx(exact, rel=1e-3)


def test_a_cheap_gradient_keeps_chebyshev():
    f, w0 = ctopt.problems.Quadratic(np.geomspace(1, 1e5, 2000)), np.ones(2000)
    path = ctopt.simulate(ctopt.GradientFlow(), f, w0, 1, ts=[1], rtol=1e-4)
    assert path.solver == "Dopri8, Chebyshev"
    assert np.allclose(path.w[0], np.exp(-1), 1e-2)
