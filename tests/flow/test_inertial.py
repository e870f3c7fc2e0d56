import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import ctopt

from ..support import (
    BESSEL,
    VARYING,
    W0,
    bowl,
    by_scipy,
    close,
    curved,
    curved_gradient,
    ishd_by_scipy,
    varying_coefficients,
)

V0 = np.array([0.2, 0.5, -1.0])
TS = np.array([1.0, 2.5, 4.0])


@pytest.mark.parametrize("flow", [ctopt.ISHD(lambda t: 3 / t), ctopt.su_boyd_candes()])
def test_bessel_values_from_zero(flow):
    close(ctopt.simulate(flow, bowl, 1.0, 10, ts=[1, 5, 10]).ws, BESSEL, 1e-9)


def test_the_singular_start_in_float32_with_hessian_damping():
    flow = ctopt.ISHD(lambda t: 3 / t, 0.5)
    single = ctopt.simulate(flow, curved, W0.astype("float32"), 4)
    close(single.ws, ctopt.simulate(flow, curved, W0, 4).ws, 5e-5)


def test_time_varying_coefficients_match_scipy_on_the_hessian_form():
    path = ctopt.simulate(VARYING, curved, W0, 4, t0=0.5, v0=V0, ts=TS, rtol=1e-12)
    close((path.ws, path.vs), ishd_by_scipy(varying_coefficients, V0, 0.5, TS), 1e-10)


def test_it_works_in_plain_diffrax():
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(VARYING),
        diffrax.Tsit5(),
        0.0,
        4.0,
        0.01,
        VARYING.init(0.0, W0, curved, V0),
        args=curved,
    )
    y = jax.tree.map(lambda rows: rows[0], solution.ys)
    ws, vs = ishd_by_scipy(varying_coefficients, V0, 0, TS)
    close(
        (VARYING.position(y), VARYING.velocity(4.0, y, curved)), (ws[-1], vs[-1]), 1e-9
    )


def test_the_gradient_through_a_singular_start():
    def exact(r):
        order = (r - 1) / 2
        return scipy.special.gamma(order + 1) * scipy.special.jv(order, 2.0)

    end = lambda r: ctopt.simulate(ctopt.ISHD(lambda t: r / t), bowl, 1.0, 2.0).w
    close(jax.grad(end)(3.0), (exact(3 + 1e-5) - exact(3 - 1e-5)) / 2e-5, 1e-8)


def test_a_module_is_a_coefficient():
    flow = ctopt.ISHD(ctopt.Schedule([1, 1, 1], 4.0), ctopt.PowerLaw(0.1, 1))
    end = lambda flow: ctopt.simulate(flow, curved, W0, 4).w[0]
    expected = lambda b: ishd_by_scipy(lambda t: (1, b * t, 1), 0 * V0, 0, TS)[0][-1, 0]
    value, slopes = eqx.filter_value_and_grad(end)(flow)
    close(value, expected(0.1), 1e-8)
    close(slopes.beta.scale, (expected(0.1001) - expected(0.0999)) / 2e-4, 1e-5)


@pytest.mark.parametrize(
    "flow, options, message",
    [
        (ctopt.su_boyd_candes(), {"v0": 1.0}, "only start at rest"),
        (ctopt.attouch(0.1), {}, "not finite at t0"),
        (ctopt.ISHD(1.0, jnp.sqrt), {}, "infinite slope"),
        (ctopt.ISHD(lambda t: np.exp(t)), {}, "cannot trace a coefficient"),
        (ctopt.ISHD(lambda t: t * jnp.ones(2)), {}, "must be a scalar"),
    ],
)
def test_refusals(flow, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ctopt.simulate(flow, bowl, 1.0, 1.0, **options)


def test_a_wild_but_continuous_beta_is_accepted():
    flow = ctopt.ISHD(1.0, lambda t: 0.1 * abs(jnp.sin(40 * t)))
    coefficients = lambda t: (1, 0.1 * abs(np.sin(40 * t)), 1)
    expected = ishd_by_scipy(coefficients, 0 * V0, 0, [1.0])[0][0]
    close(ctopt.simulate(flow, curved, W0, 1.0, rtol=1e-10).w, expected, 1e-7)


@pytest.mark.parametrize(
    "flow, coefficients, kick",
    [
        (ctopt.polyak(0.25), lambda t: (1, 0, 1), 0),
        (ctopt.attouch(0.2, 4), lambda t: (4 / t, 0.2, 1 + 0.2 / t), 0),
        (ctopt.shi_heavy_ball(0.25, 0.04), lambda t: (1, 0, 1.1), 0.4 / 1.1),
        (ctopt.shi_nag_sc(0.25, 0.04), lambda t: (1, 0.2, 1.1), 0.4 / 1.1),
        (ctopt.shi_nag_c(0.04), lambda t: (3 / t, 0.2, 1 + 0.3 / t), 0.2),
        (ctopt.wibisono(3, 0.1), lambda t: (4 / t, 0, 0.9 * t), 0),
        (ctopt.gradient_descent_hrde(0.1), lambda t: (20, 0, 20), 1),
        (ctopt.optimistic_hrde(0.1), lambda t: (20, 2, 20), 1),
    ],
)
def test_named_flows(flow, coefficients, kick):
    expected, _ = ishd_by_scipy(coefficients, -kick * curved_gradient(W0), 0.3, TS)
    close(ctopt.simulate(flow, curved, W0, 4, t0=0.3, ts=TS).ws, expected, 1e-7)


def test_implicit_hessian_damping():
    flow = ctopt.ImplicitHessianDamping(0.5, lambda t: t / 10, 2.0)
    acceleration = lambda t, w, v: -0.5 * v - 2 * curved_gradient(w + t / 10 * v)
    path = ctopt.simulate(flow, curved, W0, 4, v0=V0, ts=TS, rtol=1e-11)
    close((path.ws, path.vs), by_scipy(acceleration, W0, V0, 0, TS), 1e-9)
    singular = ctopt.ImplicitHessianDamping(lambda t: 3 / t)
    close(ctopt.simulate(singular, bowl, 1.0, 10, ts=[1, 5, 10]).ws, BESSEL, 1e-9)
