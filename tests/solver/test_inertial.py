import diffrax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctopt

from ..support import (
    VARYING,
    W0,
    bowl,
    close,
    curved,
    curved_gradient,
    ishd_by_scipy,
    slope,
    varying_coefficients,
)

LOOKAHEAD = ctopt.LookaheadEuler()


def test_the_lookahead_step_is_exact_for_varying_coefficients():
    h, w, v = 0.1, W0, np.array([0.2, 0.5, -1.0])
    path = ctopt.iterate(ctopt.Method(VARYING, LOOKAHEAD), curved, w, h, 20, t0=1, v0=v)
    for k in range(20):
        a, b, c = varying_coefficients(1 + k * h)
        g, w = curved_gradient(w), w + h * v
        v = (1 - h * a) * v - b * (curved_gradient(w) - g) - h * c * g
    close((path.w, path.vs[-1]), (w, v))
    assert path.num_grads == 21


@settings(max_examples=25)
@given(st.floats(0.01, 0.2), st.floats(0.1, 4), st.floats(0.2, 2))
def test_identities_with_the_classics(h, alpha, gamma):
    mu, eta = 1 - h * alpha, h**2 * gamma

    def rows(solver, beta):
        method, v0 = (
            ctopt.Method(ctopt.ISHD(alpha, beta, gamma), solver),
            -beta * curved_gradient(W0),
        )
        return ctopt.iterate(method, curved, W0, h, 30, v0=v0).ws

    classic = lambda method: ctopt.iterate(method, curved, W0, eta, 30).ws
    close(rows(LOOKAHEAD, h * gamma), classic(ctopt.heavy_ball(mu)))
    nesterov = ctopt.nesterov(mu, sequence="lookahead")
    close(rows(LOOKAHEAD, h * gamma * (1 + mu)), classic(nesterov))
    close(rows(LOOKAHEAD, 0.3), rows(diffrax.Euler(), 0.3))
    close(rows(ctopt.SymplecticEuler(), 0.0), classic(ctopt.heavy_ball(mu)))


def test_the_often_printed_variant_is_the_step_with_minus_beta():
    h, a, b, c, w, v = 0.1, 1.0, 0.3, 1.0, W0, 0 * W0
    for _ in range(10):
        g, w = curved_gradient(w), w + h * v
        v = (1 - h * a) * v - (b + h * c) * g + b * curved_gradient(w)
    method = lambda b: ctopt.Method(ctopt.ISHD(a, b, c), LOOKAHEAD)
    close(ctopt.iterate(method(-b), curved, W0, h, 10).w, w)
    close(ctopt.spectral_radius(method(b), [4], h), 0.905539, 1e-6)
    close(ctopt.spectral_radius(method(-b), [4], h), 1.029563, 1e-6)


@pytest.mark.parametrize(
    "solver, order",
    [
        (LOOKAHEAD, 1),
        (ctopt.SymplecticEuler(), 1),
        (ctopt.ConformalLeapfrog(), 2),
        (ctopt.Chebyshev(), 2),
        (ctopt.Chebyshev(1, stages=4), 1),
        (ctopt.Rodas4(), 4),
    ],
)
def test_declared_orders_against_scipy(solver, order):
    exact = ishd_by_scipy(varying_coefficients, 0 * W0, 0, [3.0])[0][0]
    counts, method = np.array([100, 200, 400]), ctopt.Method(VARYING, solver)
    ends = [ctopt.iterate(method, curved, W0, 3 / n, 400).ws[n] for n in counts]
    errors = np.linalg.norm(np.array(ends) - exact, axis=1)
    assert solver.order(None) == order
    assert slope(1 / counts, errors) == pytest.approx(order, abs=0.15)


def test_leapfrog_is_exact_on_viscous_damping():
    method = ctopt.Method(ctopt.ISHD(2.0), ctopt.ConformalLeapfrog())
    path = ctopt.iterate(method, lambda w: 0 * w, 0.0, 0.7, 5, v0=1.0)
    close((path.ws, path.vs), ((1 - np.exp(-2 * path.ts)) / 2, np.exp(-2 * path.ts)))
    assert path.num_grads == 6


@pytest.mark.parametrize(
    "solver", [LOOKAHEAD, ctopt.SymplecticEuler(), ctopt.ConformalLeapfrog()]
)
def test_refusals(solver):
    with pytest.raises(TypeError, match="cannot step GradientFlow"):
        ctopt.iterate(ctopt.Method(ctopt.GradientFlow(), solver), bowl, 1.0, 0.1, 1)
    y0 = jnp.array(1.0), jnp.array(0.0)
    with pytest.raises(Exception, match="forward in time"):
        diffrax.diffeqsolve(diffrax.ODETerm(VARYING), solver, 1.0, 0.0, -0.1, y0, bowl)


def test_a_jump_refreshes_the_cached_gradient():
    term, y = diffrax.ODETerm(VARYING), (jnp.asarray(W0), jnp.zeros(3))
    stale, fresh = (LOOKAHEAD.init(term, 0.0, 0.1, y, f) for f in (bowl, curved))
    step = lambda state, jump: LOOKAHEAD.step(term, 0.0, 0.1, y, curved, state, jump)[0]
    close(step(stale, jnp.array(True)), step(fresh, False))
