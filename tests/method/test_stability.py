import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctopt

XY = [1j, -1j]


@pytest.mark.parametrize(
    "method, eigenvalues, limit",
    [
        (ctopt.gradient_descent(), [0, 1, 8], 2 / 8),
        (ctopt.gradient_descent(), 1e9, 2e-9),
        (ctopt.gradient_descent(), XY, 0),
        (ctopt.gradient_descent(), [-1], 0),
        (ctopt.optimistic(), XY, 3**-0.5),
        (ctopt.extragradient(), XY, 1),
        (ctopt.proximal_point(), XY, np.inf),
        (ctopt.heavy_ball(0.9), [4], 3.8 / 4),
        (ctopt.from_optax(lambda step: optax.sgd(step, 0.9)), [4], 3.8 / 4),
        (ctopt.nesterov(0.5), [1], 1.5),
        (ctopt.nesterov(), [1], 4 / 3),
        (ctopt.Method(ctopt.GradientFlow(), diffrax.Bosh3()), XY, 3**0.5),
        (ctopt.Method(ctopt.ISHD(0.0), ctopt.ConformalLeapfrog()), [4], 1),
    ],
)
def test_known_limits(method, eigenvalues, limit):
    assert ctopt.max_stable_step(method, eigenvalues) == pytest.approx(
        limit, rel=1e-5, abs=0
    )


@settings(max_examples=40)
@given(*(st.floats(0.05, high) for high in (1.5, 3, 1, 2, 20)))
def test_the_lookahead_condition(h, alpha, beta, gamma, curvature):
    method = ctopt.Method(ctopt.ISHD(alpha, beta, gamma), ctopt.LookaheadEuler())
    first = 2 / h - (beta - h * gamma / 2) * curvature - alpha
    margin = min(first, alpha - (h * gamma - beta) * curvature)
    radius = ctopt.spectral_radius(method, [curvature], h)
    assert (radius < 1) == (margin > 0) or abs(margin) < 1e-9


def test_linear_extrapolation_has_a_band_of_unstable_steps():
    method = ctopt.extrapolated(ctopt.PolynomialExtrapolation(1), 0.9)
    radii = ctopt.spectral_radius(method, [1], [0.012, 0.016, 0.40, 0.42])
    assert list(radii > 1) == [False, True, True, False]
    assert ctopt.max_stable_step(method, [1]) == pytest.approx(0.014, abs=5e-4)


def test_refusals():
    with pytest.raises(ValueError, match="no linearization"):
        ctopt.max_stable_step(ctopt.from_optax(optax.adam), [1])
    with pytest.raises(ValueError, match="not a matrix"):
        ctopt.max_stable_step(ctopt.gradient_descent(), np.eye(2))


class TwoStep(ctopt.AbstractSolver):
    """Adams and Bashforth's method, which begins with Euler's."""

    def init(self, terms, t0, t1, y0, args):
        return 0 * y0, jnp.zeros(()), jax.random.key(0)

    def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
        last, weight, key = solver_state
        slope = terms.vf(t0, y0, args)
        y1 = y0 + terms.contr(t0, t1) * (slope + weight * (slope - last))
        state = slope, jnp.array(0.5), key
        return y1, None, {"y0": y0, "y1": y1}, state, diffrax.RESULTS.successful


def test_a_solver_is_judged_after_its_start_up():
    method = ctopt.Method(ctopt.GradientFlow(), TwoStep())
    assert ctopt.max_stable_step(method, [1.0]) == pytest.approx(1)
    run = jax.jit(lambda w: ctopt.iterate(method, lambda w: w**2 / 2, w, 0.5, 2).w)
    assert run(1.0) == 0.375


def _scaled(factor):
    return ctopt.rule(lambda grad, step, k, x: x - step * factor(k, x) * grad(x))


@pytest.mark.parametrize(
    "method, reason",
    [
        (_scaled(lambda k, x: jnp.array([1.0, 10])), "one shape"),
        (_scaled(lambda k, x: jnp.ones_like(x).at[1].set(10)), "coordinates"),
        (_scaled(lambda k, x: 1 / x.size), "coordinates"),
        (_scaled(lambda k, x: jnp.where(k % 2 == 0, 0.1, 1)), "keeps changing"),
        (_scaled(lambda k, x: jnp.where(k % 977 == 5, 9, 1)), "keeps changing"),
        (ctopt.from_optax(optax.sign_sgd), "switches"),
        (ctopt.from_optax(optax.lion), "switches"),
        (ctopt.nesterov(restart="gradient"), "switches"),
        # It settles at a step of 1.6, past the limit of its linearization, 1.5.
        (ctopt.nesterov(0.5, restart="function"), "switches"),
    ],
)
def test_where_eigenvalues_do_not_decide(method, reason):
    with pytest.raises(ValueError, match=reason):
        ctopt.max_stable_step(method, [1, 4])
    with pytest.raises(ValueError, match=reason):
        ctopt.spectral_radius(method, [1 + 1j], 0.02)


def test_leapfrog_on_a_rotation():
    method = ctopt.Method(ctopt.GradientFlow(), diffrax.LeapfrogMidpoint())
    assert ctopt.max_stable_step(method, [1j]) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("last_share", [0.0, 0.1])
def test_a_schedule_must_be_stable_before_it_has_decayed(last_share):
    schedule = lambda step: optax.cosine_decay_schedule(step, 1000, last_share)
    method = ctopt.from_optax(lambda step: optax.sgd(schedule(step)))
    limit = ctopt.max_stable_step(method, [1, 4])
    shares = np.asarray(schedule(1.0)(np.arange(1000.0)))
    peak = lambda step: np.cumsum(np.log10(abs(1 - 4 * step * shares))).max()
    assert peak(0.98 * limit) < 6 < peak(1.02 * limit)
    assert ctopt.spectral_radius(method, [1, 4], 1.1 * limit) > 1
    assert ctopt.max_stable_step(method, [1, 4], k=10**6) > 4.99


def test_an_earlier_decay_does_not_excuse_a_later_burst():
    burst = lambda k: jnp.where((k >= 20_000) & (k < 21_000), 1.0, 0.1)
    method = ctopt.from_optax(lambda step: optax.sgd(lambda k: step * burst(k)))
    limit = ctopt.max_stable_step(method, [1.0])
    assert limit == pytest.approx(1 + 1e6 ** (1 / 1000), rel=1e-3)


def test_the_eigenvalues_of_a_singular_hessian():
    eigenvalues = np.array([-3e-7, 0, 4], "float32")
    limit = ctopt.max_stable_step(ctopt.gradient_descent(), eigenvalues)
    assert limit == pytest.approx(0.5)
    assert ctopt.max_stable_step(ctopt.gradient_descent(), [-3e-7, 0, 4]) < 1e-5


@pytest.mark.parametrize("real", [1e-6, 1e-5])
def test_a_nearly_imaginary_eigenvalue(real):
    limit = ctopt.max_stable_step(ctopt.gradient_descent(), [real + 1j])
    assert limit == pytest.approx(2 * real, rel=2e-3)


def test_an_optax_optimizer_with_a_flag_for_its_first_step():
    method = ctopt.from_optax(optax.optimistic_gradient_descent)
    assert ctopt.max_stable_step(method, [1]) == pytest.approx(2 / 3, rel=1e-5)
    assert ctopt.max_stable_step(method, [1j]) == pytest.approx(3**-0.5, rel=1e-5)
    flow = ctopt.derive(method, 1).flow(0.1)
    assert flow(0.0, jnp.ones(1), lambda w: w @ w / 2)[0] == pytest.approx(-0.95)
