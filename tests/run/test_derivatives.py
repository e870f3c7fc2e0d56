"""A derivative of a run is as accurate as its path, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import ctopt

from ..support import bowl, close

FLOW = ctopt.GradientFlow()


@pytest.mark.parametrize(
    "differentiate",
    [jax.jacrev, jax.jacfwd, lambda run: jax.jacrev(jax.jit(run))],
    ids=["reverse", "forward", "around jit"],
)
def test_at_rest_and_in_a_mode_that_is(differentiate):
    f = ctopt.problems.Quadratic([1, 100])
    jacobian = differentiate(lambda w0: ctopt.simulate(FLOW, f, w0, 5).w)
    for w0 in [1.0, 0.0], [0.0, 0.0]:
        close(jacobian(jnp.array(w0)), np.diag(np.exp([-5, -500])), 1e-9)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("float64", 1e-7)])
def test_a_hypergradient_after_convergence_and_from_a_warm_start(dtype, tolerance):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 4)).astype(dtype), rng.normal(size=20).astype(dtype)

    @jax.jit
    @jax.grad
    def slope(penalty, w0):
        f = lambda w: jnp.mean((x @ w - y) ** 2) / 2 + penalty * bowl(w)
        return jnp.sum(ctopt.simulate(FLOW, f, w0, 1000, ts=[1000]).w ** 2)

    hessian = x.T @ x / 20 + 0.1 * np.eye(4)
    best = np.linalg.solve(hessian, x.T @ y / 20)
    exact = -2 * best @ np.linalg.solve(hessian, best)
    for w0 in best, 0 * best:
        close(
            float(slope(np.array(0.1, dtype), w0.astype(dtype))) / exact, 1, tolerance
        )


def test_in_the_times_of_the_rows():
    total = lambda ts: ctopt.simulate(FLOW, bowl, 1.0, 2, ts=ts).ws.sum()
    close(jax.grad(total)(jnp.arange(3.0)), -np.exp(-np.arange(3)), 1e-6)


def test_in_the_time_and_the_size_of_a_jump():
    def end(p):
        time, size = p
        alpha = lambda t: jnp.where(t < time, 0.1, 2.0)
        beta = lambda t: jnp.where(t < time, 0.0, size)
        return ctopt.simulate(ctopt.ISHD(alpha, beta), bowl, 1.0, 3).w

    def exact(time, size):
        before = expm(time * np.array([[0, 1], [-1, -0.1]]))
        return (expm((3 - time) * np.array([[0, 1], [-1, -2 - size]])) @ before)[0, 0]

    slope = jax.jit(jax.grad(end))
    close(slope(jnp.array([1.0, 0.0]))[0], -0.411826, 1e-6)
    nudges = 1e-6 * np.eye(2)
    rises = [exact(*([1, 0.5] + d)) - exact(*([1, 0.5] - d)) for d in nudges]
    close(slope(jnp.array([1.0, 0.5])), np.array(rises) / 2e-6, 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_across_a_kink(dtype):
    end = lambda w0, t1: ctopt.simulate(ctopt.ISHD(0.5), jnp.abs, w0, t1).w
    close(jax.grad(end)(jnp.ones((), dtype), 1.0), 1, 1e-6)
    with pytest.raises(ValueError, match="crosses a kink"):
        jax.grad(end)(jnp.ones((), dtype), 3.0)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("float64", 1e-6)])
def test_across_a_bend_of_the_gradient(dtype, tolerance):
    huber = lambda w: jnp.where(abs(w) < 1, w**2 / 2, abs(w) - 0.5)
    end = lambda w0: ctopt.simulate(FLOW, huber, w0, 3).w
    close(jax.grad(end)(jnp.array(2, dtype)), np.exp(-2), tolerance)


def test_a_second_derivative():
    end = lambda c: ctopt.simulate(FLOW, lambda w: c * bowl(w), 1.0, 2, ts=[2]).w
    close(jax.hessian(end)(1.0), 4 * np.exp(-2), 1e-7)


def test_beside_a_parameter_in_other_units():
    def end(p):
        f = lambda w: (w[0] - 1e6 * p[0]) ** 2 / 200 + 50 * (w[1] - p[1]) ** 2
        return ctopt.simulate(ctopt.ISHD(0.1), f, jnp.zeros_like(p), 10, ts=[10]).w[1]

    exact = 1 - expm(10 * np.array([[0, 1], [-100, -0.1]]))[0, 0]
    close(jax.grad(end)(np.zeros(2, "float32"))[1], exact, 1e-3)


def test_across_the_kink_of_a_norm():
    end = lambda w0: ctopt.simulate(ctopt.ISHD(0.0), jnp.linalg.norm, w0, 3).w[0]
    with pytest.raises(ValueError, match="crosses a kink"):
        jax.grad(end)(np.ones(1, "float32"))


def test_a_state_of_many_leaves_and_its_derivative():
    shapes = [(), (2,), (0,), (2, 3), (2,), (1, 1)]
    w0 = [jnp.full(shape, 1.0 + index) for index, shape in enumerate(shapes)]
    f = lambda w: sum((1 + i) ** 2 * jnp.sum(x**2) / 2 for i, x in enumerate(w))
    run = lambda w0: ctopt.simulate(ctopt.ISHD(0.0), f, tuple(w0), 1.0, ts=[0.5, 1])
    rows = [
        np.multiply.outer(np.cos([(1 + i) / 2, 1 + i]), x) for i, x in enumerate(w0)
    ]
    close(run(w0).ws, rows, 1e-7)
    slopes = jax.grad(lambda w0: sum(map(jnp.sum, run(w0).w)))(w0)
    close(slopes, [np.full(x, np.cos(1 + i)) for i, x in enumerate(shapes)], 1e-7)


def test_a_rate_of_contraction_keeps_its_digits():
    end = lambda w0: (
        ctopt.simulate(ctopt.GradientFlow(), lambda w: bowl(w - 1), w0, 35).w
    )
    close(float(jax.grad(end)(np.float32(0))) * np.exp(35), 1, 1e-3)


def test_the_derivative_in_the_end_of_a_run_of_no_length():
    end = lambda t1: ctopt.simulate(ctopt.GradientFlow(), bowl, 2.0, t1).w
    close(jax.grad(end)(0.0), -2)


def _bootstrapped(w, target=0.0):
    return (w - target - jax.lax.stop_gradient(w) / 2) ** 2 / 2


def _bootstrapped_in_a_loop(w):
    add = lambda _, total: total + _bootstrapped(w) / 2
    return jax.lax.fori_loop(0, 2, add, 0.0)


@pytest.mark.parametrize("f", [_bootstrapped, _bootstrapped_in_a_loop])
def test_a_path_depends_on_what_its_objective_stops(f):
    end = lambda w0: ctopt.simulate(ctopt.GradientFlow(), f, w0, 2).w
    assert jax.jacfwd(end)(1.0) == pytest.approx(np.exp(-1), rel=1e-8)


def test_a_minimizer_depends_on_what_its_objective_stops():
    def best(target, stopped):
        f = lambda w: _bootstrapped(w, target + jax.lax.stop_gradient(stopped))
        return ctopt.minimize(ctopt.gradient_descent(), f, 0.0, 0.5).w

    assert jax.grad(best, (0, 1))(1.0, 1.0) == pytest.approx((2, 0))


def test_a_beta_has_its_slope_behind_a_stop():
    end = lambda beta: ctopt.simulate(ctopt.ISHD(1.0, beta), jnp.square, 1.0, 5).w
    stopped = end(lambda t: jax.lax.stop_gradient(t / 5))
    assert stopped == pytest.approx(end(lambda t: t / 5))


def test_a_second_derivative_across_a_jump_of_the_hessian_is_refused():
    huber = lambda w: jnp.where(abs(w) < 1, w**2 / 2, abs(w) - 0.5)
    end = lambda w0, t1: ctopt.simulate(ctopt.GradientFlow(), huber, w0, t1).w
    assert jax.hessian(end)(2.0, 0.5) == 0
    with pytest.raises(Exception, match="jump of the Hessian"):
        jax.hessian(end)(2.0, 3.0)


def test_a_gradient_of_a_gradient():
    end = lambda a: ctopt.simulate(FLOW, lambda w: a * w**2 / 2, 1.0, 1).w
    assert jax.grad(jax.grad(end))(1.0) == pytest.approx(np.exp(-1), rel=1e-7)
