import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import ctopt

from ..support import (
    VARYING,
    W0,
    bowl,
    close,
    curved,
    ishd_by_scipy,
    varying_coefficients,
)
from .test_restart import SPEED

FLOW = ctopt.GradientFlow()
DESCENT = ctopt.gradient_descent()


def below(level, f=bowl):
    return lambda t, w, v: f(w) - level


@pytest.mark.parametrize(
    "solver, tolerance",
    [
        (None, 1e-7),
        (ctopt.Rodas4(), 1e-7),
        (diffrax.Kvaerno5(), 1e-4),
        (ctopt.ConformalLeapfrog(), 1e-4),
    ],
    ids=lambda x: type(x).__name__,
)
def test_against_scipy(solver, tolerance):
    exact = lambda t: ishd_by_scipy(varying_coefficients, 0 * W0, 0, np.array([t]))[0][
        0
    ]
    expected = brentq(lambda t: curved(exact(t)) - 0.3, 0.1, 1.5)
    path = ctopt.simulate(
        VARYING, curved, W0, 10, solver=solver, until=below(0.3, curved)
    )
    assert path.status == "stopped" and path.ok and path.stopped
    close(path.t, expected, tolerance)
    close(path.ts, [*np.arange(0, expected, 0.05), path.t])
    close((path.ws[-1], path.values[-1]), (path.w, 0.3))


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), ("float64", 1e-7)])
@pytest.mark.parametrize("level", [1e-2, 1e-10, 1e-25])
def test_a_level_far_below_the_tolerance(level, dtype, tolerance):
    path = ctopt.simulate(FLOW, bowl, np.ones((), dtype), 99, until=below(level))
    close(path.t, -np.log(2 * level) / 2, tolerance)
    assert path.t.dtype == dtype


@pytest.mark.parametrize(
    "level, dtype", [(1e-3, "float32"), (1e-9, "float32"), (1e-20, "float64")]
)
def test_the_first_dip_inside_a_step(level, dtype):
    run = lambda c: (
        ctopt.simulate(
            ctopt.ISHD(0.0, gamma=c**2), bowl, jnp.ones_like(c), 50, until=below(level)
        ).t
    )
    speeds = np.linspace(0.5, 3, 200, dtype=dtype)
    close(ctopt.sweep(run, speeds), np.arccos((2 * level) ** 0.5) / speeds, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "until",
    [
        lambda t, w, v: jnp.log10(bowl(w)) + 10,
        lambda t, w, v: 1 - 1e-7 / bowl(w),
        lambda t, w, v: 1 - 1e-12 / bowl(w),
        lambda t, w, v: jnp.tanh(bowl(w) / 1e-8 - 1) + t / 100,
        lambda t, w, v: jnp.minimum(bowl(w) - 1e-11, 1e-7),
        lambda t, w, v: jnp.array([1e9 * bowl(w) - 1, 50 - t]).min(),
        lambda t, w, v: 0.5 - jnp.exp(-((w / 1e-4) ** 2)),
        lambda t, w, v: 0.5 - jax.nn.sigmoid(1e5 * w + 9) + jax.nn.sigmoid(1e5 * w),
    ],
    ids=["log", "ratio", "tiny ratio", "tanh", "capped", "either", "bell", "window"],
)
def test_other_ways_to_write_a_level(until, dtype):
    run = lambda a: (
        ctopt.simulate(ctopt.ISHD(a), bowl, jnp.ones_like(a), 99, until=until).t
    )
    alphas = np.linspace(0, 1, 50, dtype=dtype)
    frequency = np.sqrt(1 - alphas**2 / 4)
    first_zero = (np.pi - np.arctan2(frequency, alphas / 2)) / frequency
    close(ctopt.sweep(run, alphas), first_zero, 2e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_signal_that_swings_faster_than_the_flow(dtype):
    def run(rate):
        until = lambda t, w, v: jnp.sin(rate * t) + 2 - t / 10
        return ctopt.simulate(FLOW, bowl, jnp.zeros_like(rate), 99, until=until).t

    rates = np.linspace(5, 200, 40, dtype=dtype)
    ts = np.linspace(9, 12, 300_001)
    first = [ts[np.argmax(np.sin(rate * ts) + 2 - ts / 10 < 0)] for rate in rates]
    close(ctopt.sweep(run, rates), np.array(first), 1e-4)


def test_a_level_below_the_noise_of_the_objective():
    matrix = np.random.default_rng(0).normal(size=(20, 5)).astype("float32")
    target = matrix.astype(float) @ np.arange(1, 6) / 3
    f = lambda w: jnp.mean((matrix @ w - target.astype("float32")) ** 2)
    w0 = np.zeros(5, "float32")
    plain = ctopt.simulate(ctopt.ISHD(1.0), f, w0, 500)
    path = ctopt.simulate(ctopt.ISHD(1.0), f, w0, 500, until=below(-1e-20, f))
    assert path.status == "finished" and path.num_grads < 5 * plain.num_grads


CURVATURES = np.array([1, 1.1, 0.9, 1.05], "float32")
CROWDED = {
    "product": lambda w, p: jnp.prod(w - p),
    "cubic": lambda w, p: (w[0] - p) * (w[0] - p - 0.01) * (w[0] - p - 0.02),
    "shell": lambda w, p: abs(w @ w - p**2 - 0.015) - 1e-4,
    "index": lambda w, p: abs(w - p)[jnp.argmin(abs(w - p))] - 1e-4,
    "singular value": lambda w, p: jnp.linalg.svdvals(jnp.diag(w - p))[-1] - 1e-3,
    "determinant": lambda w, p: jnp.linalg.det(jnp.diag(w - p)),
    "rounded": lambda w, p: abs(jnp.round(100 * (w[0] - p))) - 0.1 + 1e-2 * w[1],
    "loop": lambda w, p: jax.lax.fori_loop(
        0, 4, lambda i, least: jnp.minimum(least, abs(w[i] - p) - 1e-3), 0.01
    ),
    "map": lambda w, p: jax.lax.map(lambda x: jnp.tanh(1e3 * abs(x - p) - 1), w).min(),
}


@pytest.mark.parametrize("name", CROWDED)
def test_the_first_of_several_roots_close_together(name):
    signal = CROWDED[name]
    f = lambda w: jnp.sum(CURVATURES * w**2) / 2
    run = lambda p: ctopt.simulate(
        ctopt.ISHD(0.0), f, np.ones(4, "float32"), 9, until=lambda t, w, v: signal(w, p)
    )
    levels = np.linspace(-0.6, 0.7, 27, dtype="float32")
    ts = np.arange(0.6, 2.6, 2e-5)
    ws = np.cos(ts[:, None] * CURVATURES[None] ** 0.5)
    along = jax.jit(jax.vmap(signal, (0, None)))
    first = [ts[np.argmax(along(ws, float(p)) < 0)] for p in levels]
    close(ctopt.sweep(run, levels).t, np.array(first), 1e-3)


def test_a_jump_upward_is_no_dip():
    until = lambda t, w, v: 0.995 - t % 1 + jnp.maximum(w, 0)
    close(ctopt.simulate(ctopt.ISHD(0.2), bowl, 1.0, 20, until=until).t, 1.995, 1e-9)


def test_a_near_miss_does_not_stop_it():
    path = ctopt.simulate(ctopt.ISHD(0.0), bowl, 1.0, 20, until=below(-1e-12))
    assert path.status == "finished" and not path.stopped and len(path.ts) == 201
    close(path.ws, np.cos(path.ts), 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_level_that_is_never_reached(dtype):
    f = lambda w: jnp.sum(jnp.cosh(w - 1))
    path = ctopt.simulate(
        ctopt.ISHD(0.3), f, W0.astype(dtype), 300, until=below(2.99, f)
    )
    assert path.status == "finished"


def test_a_dip_below_rounding_is_found_or_refused():
    run = lambda a: ctopt.simulate(
        ctopt.ISHD(a), bowl, jnp.ones_like(a), 99, until=below(1e-20), throw=False
    )
    batch = ctopt.sweep(run, np.linspace(0, 0.5, 50, dtype="float32"))
    assert np.all(batch.t < 2) and np.all(batch.stopped == batch.ok)
    assert "can't tell whether it turns negative" in batch.message


@pytest.mark.parametrize(
    "until",
    [lambda t, w, v: jnp.where(w < 0.5, -1.0, 1.0), lambda t, w, v: jnp.sign(w - 0.5)],
)
def test_a_jump_serves_a_method_but_no_flow(until):
    assert ctopt.iterate(DESCENT, bowl, 1.0, 0.1, 99, until=until).num_steps == 7
    with pytest.raises(TypeError, match="only jumps"):
        ctopt.simulate(FLOW, bowl, 1.0, 9, until=until)


@pytest.mark.parametrize(
    "dtype, level, expected",
    [
        ("float32", 1e-12, 41.200),
        ("float32", 1e-20, 68.992),
        ("float64", 1e-30, 104.636),
    ],
)
def test_restarts_go_on_down_to_the_level(dtype, level, expected):
    w0 = np.ones((), dtype)
    path = ctopt.simulate(
        ctopt.su_boyd_candes(), bowl, w0, 200, restart="speed", until=below(level)
    )
    close(path.t, expected, 5e-3)


def test_the_velocity_is_the_users():
    path = ctopt.simulate(
        ctopt.ISHD(1.0, 1.0), bowl, 1.0, 9, until=lambda t, w, v: v + 0.2
    )
    close(path.t * np.exp(-path.t), 0.2, 1e-8)


def test_derivatives_of_the_stop():
    def stop(x, **options):
        path = ctopt.simulate(
            FLOW,
            lambda w: x[0] * bowl(w),
            x[1],
            9,
            until=lambda t, w, v: w - x[2],
            **options,
        )
        return jnp.stack([path.t, path.w])

    x = np.array([2.0, 3.0, 0.5])
    expected = np.array([[-np.log(6) / 4, 1 / 6, -1], [0, 0, 1]])
    close(jax.jacrev(stop)(x), expected, 1e-6)
    close(jax.jacfwd(stop)(x, adjoint=diffrax.ForwardMode()), expected, 1e-6)


def test_with_restarts():
    flow = ctopt.su_boyd_candes()
    for t in SPEED - 1e-3, SPEED + 1e-3, SPEED + 1:
        path = ctopt.simulate(
            flow, bowl, 1.0, 9, restart="speed", until=lambda s, w, v, t=t: t - s
        )
        close(path.t, t)
        assert len(path.restart_times) == (t > SPEED)
    close(path.w, 0.46948665 * 0.88010117, 1e-6)


def test_a_batch_repeats_each_members_end():
    run = lambda level: ctopt.simulate(
        FLOW, bowl, 1.0, 2, ts=[0, 1, 1.5, 2], until=lambda t, w, v: w - level
    )
    batch = jax.vmap(run)(jnp.array([2, 0.5, 0.01]))
    assert batch.stopped.tolist() == [True, True, False] and batch.status == "finished"
    close(batch.ts, [[0] * 4, [0] + [np.log(2)] * 3, [0, 1, 1.5, 2]], 1e-8)
    close(batch.ws, np.exp(-batch.ts), 1e-8)
    assert [len(member.ws) for member in batch] == [1, 2, 4]


@pytest.mark.parametrize(
    "every, ks", [(1, [0, 1, 2, 3, 4]), (3, [0, 3, 4]), (4, [0, 4])]
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_method_stops_at_the_first_iterate(wrap, every, ks):
    run = wrap(
        lambda w: ctopt.iterate(
            DESCENT, bowl, w, 0.5, 20, every=every, until=lambda t, w, v: w - 0.1
        )
    )(1.0)
    ks = np.array(ks)
    close(
        (run.ts, run.ws, run.values, run.grads_spent),
        (ks / 2, 0.5**ks, 0.25**ks / 2, ks),
        0,
    )
    assert (run.status, run.t, run.num_steps, run.num_grads) == ("stopped", 2, 4, 4)
    close(jax.jit(lambda run: run.ws[-1])(run), 1 / 16, 0)


def test_a_method_has_the_derivative_of_its_last_iterate():
    end = lambda s: (
        ctopt.iterate(DESCENT, bowl, 1.0, s, 20, until=lambda t, w, v: w - 0.1).w
    )
    close(jax.vmap(jax.grad(end))(jnp.array([0.5, 0.75])), [-4 / 8, -2 / 4])


RUNS = {
    "simulate": lambda until: ctopt.simulate(FLOW, bowl, 1.0, 9, until=until),
    "iterate": lambda until: ctopt.iterate(DESCENT, bowl, 1.0, 0.1, 90, until=until),
}


@pytest.mark.parametrize("name", RUNS)
def test_at_the_start_and_refusals(name):
    run = RUNS[name](below(1))
    assert (run.status, run.t, run.ws.tolist()) == ("stopped", 0, [1])
    with pytest.raises(TypeError, match="not a truth value"):
        RUNS[name](lambda t, w, v: w < 0.5)
    with pytest.raises(ValueError, match="must return one number"):
        RUNS[name](lambda t, w, v: jnp.stack([w, v]))
    with pytest.raises(ValueError, match="`until` is NaN at t = 0.[67]"):
        RUNS[name](lambda t, w, v: jnp.sqrt(w - 0.5))
