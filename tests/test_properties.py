"""What must hold for any flow, problem and method, on seeded random ones.

`CASES=300 pytest tests/test_properties.py` tries that many of each.
"""

import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import ctopt

from .support import close

CASES = int(os.environ.get("CASES", 8))
T1 = 6.0
TOLERANCES = {"float32": 3e-4, "float64": 1e-7}
in_both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


class Case(NamedTuple):
    """ISHD with a jump in α and β, on a coupled objective that need not be convex."""

    matrix: np.ndarray
    target: np.ndarray
    ripple: np.ndarray
    w0: np.ndarray
    alphas: np.ndarray
    betas: np.ndarray
    jump: np.ndarray

    def f(self, w):
        residual = self.matrix @ w - self.target
        return jnp.sum(jnp.sqrt(1 + residual**2) + self.ripple * jnp.cos(w)) + w @ w / 8

    def flow(self, t0=0):
        pick = lambda pair: lambda t: jnp.where(t < t0 + self.jump, pair[0], pair[1])
        return ctopt.ISHD(pick(self.alphas), pick(self.betas))

    def run(self, t1=T1):
        return ctopt.simulate(self.flow(), self.f, self.w0, t1, ts=[t1])

    def moved(self, direction, size):
        return jax.tree.map(lambda x, d: np.float64(x) + size * d, self, direction)

    def exact(self):
        """By SciPy, with the Hessian."""
        matrix, target, ripple, w0, alphas, betas, jump = (np.float64(x) for x in self)

        def field(t, y, alpha, beta):
            w, v = np.split(y, 2)
            r = matrix @ w - target
            g = matrix.T @ (r / np.sqrt(1 + r**2)) - ripple * np.sin(w) + w / 4
            bent = (
                matrix.T @ (matrix @ v / (1 + r**2) ** 1.5)
                + (0.25 - ripple * np.cos(w)) * v
            )
            return np.append(v, -alpha * v - beta * bent - g)

        y = np.append(w0, 0 * w0)
        for span, *pair in zip([(0, jump), (jump, T1)], alphas, betas, strict=True):
            y = solve_ivp(
                field, span, y, "DOP853", args=pair, rtol=1e-13, atol=1e-13
            ).y[:, -1]
        return y[:3]


def cases(seed, dtype, count=CASES):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        numbers = Case(
            matrix=rng.normal(size=(3, 3)),
            target=rng.normal(size=3),
            ripple=rng.uniform(0, 0.5),
            w0=rng.normal(size=3),
            alphas=rng.uniform(0.2, 3, 2),
            betas=rng.uniform(0, 1, 2),
            jump=rng.integers(1, 24) / 4,  # So that a late start leaves it exact.
        )
        yield Case(*(np.array(x, dtype) for x in numbers)), rng


def scaled(case, rng):
    unit = np.array(10 ** rng.uniform(-12, 12), case.w0.dtype)
    f = lambda w: unit**2 * case.f(w / unit)
    return ctopt.simulate(case.flow(), f, unit * case.w0, T1, ts=[T1]).w / unit


def shifted(case, rng):
    farthest = 30 if case.w0.dtype == "float32" else 1e6
    origin = rng.uniform(-farthest, farthest, 3).astype(case.w0.dtype)
    f = lambda w: case.f(w - origin)
    return ctopt.simulate(case.flow(), f, origin + case.w0, T1, ts=[T1]).w - origin


def delayed(case, rng):
    latest = 100 if case.w0.dtype == "float32" else 10**6
    t0 = float(rng.integers(-latest, latest))
    return ctopt.simulate(
        case.flow(t0), case.f, case.w0, t0 + T1, t0=t0, ts=[t0 + T1]
    ).w


def padded(case, rng):
    idle = (10 ** rng.uniform(-9, 9, 500)).astype(case.w0.dtype)
    f = lambda w: case.f(w[:3])
    return ctopt.simulate(case.flow(), f, np.append(case.w0, idle), T1, ts=[T1]).w[:3]


def regrouped(case, rng):
    join = lambda w: jnp.append(w["first"], w["rest"][0])
    w0 = {"first": case.w0[0], "rest": (case.w0[1:],)}
    return join(
        ctopt.simulate(case.flow(), lambda w: case.f(join(w)), w0, T1, ts=[T1]).w
    )


def halved(case, rng):
    return ctopt.resume(case.run(rng.integers(1, 24) / 4), t1=T1, ts=[T1]).w


@in_both_dtypes
@pytest.mark.parametrize("end", [scaled, shifted, delayed, padded, regrouped, halved])
def test_what_must_not_change_a_path(end, dtype):
    for case, rng in cases(0, dtype):
        close(end(case, rng), case.exact(), TOLERANCES[dtype])


@in_both_dtypes
def test_eager_jit_vmap_and_sweep_agree(dtype):
    members = [case for case, _ in cases(1, dtype)]
    batch = jax.tree.map(lambda *x: np.stack(x), *members)
    end = lambda case: case.run().w
    exact = np.stack([case.exact() for case in members])
    for each in end, jax.jit(end):
        close(np.stack(list(map(each, members))), exact, TOLERANCES[dtype])
    close(jax.vmap(end)(batch), exact, TOLERANCES[dtype])
    close(ctopt.sweep(end, batch), exact, TOLERANCES[dtype])


@in_both_dtypes
def test_a_methods_halves_and_batches_agree(dtype):
    def run(case, num_steps):
        method = ctopt.Method(case.flow(), ctopt.ConformalLeapfrog())
        return ctopt.iterate(method, case.f, case.w0, 0.05, num_steps)

    members = [case for case, _ in cases(2, dtype)]
    whole = np.stack([run(case, 120).w for case in members])
    halves = np.stack([ctopt.resume(run(case, 60), num_steps=60).w for case in members])
    batch = jax.tree.map(lambda *x: np.stack(x), *members)
    rounding = 300 * np.finfo(dtype).eps
    close(halves, whole, rounding)
    close(ctopt.sweep(lambda case: run(case, 120).w, batch), whole, rounding)


@in_both_dtypes
def test_derivatives_against_matrix_exponentials(dtype):
    @jax.jit
    @jax.jacrev
    def jacobian(w0, hessian, alpha, beta, t1):
        f = lambda w: w @ hessian @ w / 2
        return ctopt.simulate(ctopt.ISHD(alpha, beta), f, w0, t1, ts=[t1]).w

    for case, rng in cases(3, dtype):
        turn, _ = np.linalg.qr(case.matrix)
        hessian = (turn @ np.diag(10 ** rng.uniform(-2, 2, 3)) @ turn.T).astype(dtype)
        alpha, beta, t1 = case.alphas[0], case.betas[0], 4 * case.jump
        damping = alpha * np.eye(3) + beta * np.float64(hessian)
        system = np.block([[np.zeros((3, 3)), np.eye(3)], [-hessian, -damping]])
        w0 = case.w0 * int(rng.integers(2))  # Half of them are at rest.
        exact = expm(t1 * system)[:3, :3]
        close(jacobian(w0, hessian, alpha, beta, t1), exact, TOLERANCES[dtype])


@in_both_dtypes
def test_derivatives_against_differences(dtype):
    slope = jax.jit(jax.grad(lambda case: case.run().w[0]))
    # In float32, about one run in a hundred has a step that rounding could tip.
    for case, rng in cases(4, dtype, max(CASES, 250 if dtype == "float32" else 0)):
        direction = Case(*(rng.normal(size=x.shape) for x in case))
        ends = [case.moved(direction, size).exact()[0] for size in (1e-5, -1e-5)]
        exact = (ends[0] - ends[1]) / 2e-5
        found = sum(
            np.sum(np.float64(a) * b)
            for a, b in zip(slope(case), direction, strict=True)
        )
        close(found, exact, 10 * TOLERANCES[dtype] * max(1, abs(exact)))


def random_rule(rng):
    """With a momentum, a lookahead and a share of the last gradient."""
    momentum, ahead, old = rng.integers(-2, 8, 3) / 10

    def update(grad, step, k, x, x_prev):
        g = grad(x + ahead * (x - x_prev)) + old * (grad(x) - grad(x_prev))
        return x + momentum * (x - x_prev) - step * g

    return update


def by_numpy(update, grad, w0, step, num_steps):
    x = x_prev = w0
    for k in range(num_steps):
        x, x_prev = update(grad, step, k, x, x_prev), x
    return x


def test_a_derived_flow_follows_its_iterates_at_its_order():
    rng = np.random.default_rng(5)
    grad = lambda w: np.tanh(w) + w[::-1] / 4
    f = ctopt.Operator(lambda w: jnp.tanh(w) + w[::-1] / 4)
    for case in range(max(CASES // 4, 2)):
        update, w0, resolution = random_rule(rng), rng.normal(size=2), case % 2
        equation = ctopt.derive(ctopt.rule(update), resolution)
        errors = []
        for count in 1000, 2000:
            path = ctopt.simulate(equation.flow(0.5 / count), f, w0, 0.5, rtol=1e-13)
            iterate = by_numpy(update, grad, w0, 0.5 / count, count)
            errors.append(np.linalg.norm(path.w - iterate))
        # For a few rules the leading error cancels, and the order is higher.
        assert np.log2(errors[0] / errors[1]) > resolution + 0.9


def test_the_largest_stable_step_separates_runs():
    rng = np.random.default_rng(6)
    for _ in range(CASES):
        update, curvatures = (
            random_rule(rng),
            10 ** rng.uniform(-3, 3) * rng.uniform(1, 5, 3),
        )
        limit = ctopt.max_stable_step(ctopt.rule(update), curvatures)
        grad = lambda w: curvatures * w  # noqa: B023
        size = lambda step: abs(by_numpy(update, grad, np.ones(3), step, 1500)).max()  # noqa: B023
        assert size(0.97 * limit) < 1e-2 < 1e2 < size(1.03 * limit)
