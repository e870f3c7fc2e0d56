import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import ctopt

from ..support import W0, Traced, bowl, close, compilations, curved

DESCENT = ctopt.gradient_descent()


def lookahead(alpha, beta=0.1):
    return ctopt.Method(ctopt.ISHD(alpha, beta), ctopt.LookaheadEuler())


def test_the_step_is_not_respaced():
    path = ctopt.iterate(DESCENT, bowl, 1.0, 0.3, 4)
    close(path.ws, [1, 0.7, 0.49, 0.343, 0.2401])
    close(path.ts, 0.3 * np.arange(5))
    close(path.values, 0.49 ** np.arange(5) / 2)


def test_a_million_exact_steps_in_float32():
    h = np.float32(0.1)
    tally = ctopt.rule(
        lambda grad, step, k, x: x + jnp.array([True, step != h]).astype(x.dtype)
    )
    path = ctopt.iterate(tally, bowl, np.zeros(2, "float32"), h, 1e6, every=10**6)
    close(path.w, [1e6, 0], 0)
    # At t = 1e6 a float32 cannot even resolve this step.
    heun = ctopt.Method(ctopt.GradientFlow(), diffrax.Heun())
    close(ctopt.iterate(heun, bowl, np.float32(1), 0.01, 1, t0=1e6).w, 0.99005, 1e-7)


@pytest.mark.parametrize(
    "num_steps, every, ks",
    [
        (10, 1, range(11)),
        (0, 1, [0]),
        (10, 4, [0, 4, 8, 10]),
        (3, 5, [0, 3]),
        (0.3 / 0.1, 1, range(4)),
    ],
)
def test_rows(num_steps, every, ks):
    path, ks = (
        ctopt.iterate(DESCENT, bowl, 1.0, 0.1, num_steps, every=every),
        np.array(ks),
    )
    close((path.ws, path.ts, path.grads_spent), (0.9**ks, 0.1 * ks, ks))
    assert path.w == path.ws[-1]


def test_memory_follows_the_saved_rows():
    run = lambda w: ctopt.iterate(DESCENT, bowl, w, 0.1, 10**6, every=10**5).ws
    memory = jax.jit(run).lower(jnp.ones(1000)).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 50 * 8000


def test_too_many_rows_are_refused():
    with pytest.raises(ValueError, match="`every`"):
        ctopt.iterate(DESCENT, bowl, np.ones(10**6), 0.1, 10**8)


@pytest.mark.parametrize("num_steps", [30, 2000])
def test_divergence(num_steps):
    with pytest.raises(
        RuntimeError, match=r"diverged by step 21 \(t = 63\). Lower the"
    ):
        ctopt.iterate(DESCENT, bowl, 1.0, 3, num_steps)
    path = ctopt.iterate(DESCENT, bowl, 1.0, 3, num_steps, throw=False)
    assert not path.ok and path.status == "diverged"


def test_a_far_minimizer_is_no_divergence():
    close(ctopt.iterate(DESCENT, lambda w: bowl(w - 1e9), 0.0, 1, 3).w, 1e9)


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: jax.jit(jax.grad(fn))])
def test_divergence_raises_under_transformations(transform):
    end = transform(lambda step: ctopt.iterate(DESCENT, bowl, 1.0, step, 30).w)
    with pytest.raises(Exception, match="diverged by step 21"):
        end(3.0).block_until_ready()


def test_one_diverging_member_leaves_the_others_alone():
    run = lambda step: ctopt.iterate(lookahead(1.0), curved, W0, step, 50, throw=False)
    batch = jax.vmap(run)(jnp.array([0.1, 9.0, 0.2, -0.1]))
    assert batch.ok.tolist() == [True, False, True, False]
    for i, step in (0, 0.1), (2, 0.2):
        solo = run(step)
        close(
            (batch.ws[i], batch.vs[i], batch.values[i]), (solo.ws, solo.vs, solo.values)
        )


def test_derivatives_in_everything():
    def end(x):
        method = ctopt.Method(ctopt.ISHD(lambda t: x[0] / t, x[1]), diffrax.Tsit5())
        f = ctopt.problems.Huber(x[2] * np.eye(3), W0)
        return ctopt.iterate(method, f, x[3] * W0, x[4], 10).values[-1]

    x, end = np.array([3.0, 0.1, 2.0, -1.0, 0.1]), jax.jit(end)
    differences = [(end(x + e) - end(x - e)) / 2e-6 for e in 1e-6 * np.eye(5)]
    close(jax.grad(end)(x), differences, 1e-7)
    close(jax.jacfwd(end)(x), differences, 1e-7)


def test_one_compilation_for_five_steps_and_alphas():
    f = Traced()
    ctopt.iterate(lookahead(1), f, W0, 0.1, 5)
    f.traces = 0
    steps = 0.1, 0.05, np.float32(0.02), np.float64(0.03), jnp.array(0.04, "float64")
    with compilations() as compiled:
        for step in steps:
            ctopt.iterate(lookahead(10 * float(step)), f, W0, step, 5)
    assert f.traces == len(steps) and not compiled


@pytest.mark.parametrize(
    "options, name",
    [
        ({"step": 0}, "step"),
        ({"step": -1}, "step"),
        ({"step": np.nan}, "step"),
        ({"step": [0.1, 0.2]}, "step"),
        ({"num_steps": 2.5}, "num_steps"),
        ({"num_steps": -1}, "num_steps"),
        ({"every": 0}, "every"),
    ],
)
def test_bad_arguments(options, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        ctopt.iterate(DESCENT, bowl, 1.0, **{"step": 0.1, "num_steps": 3} | options)


def test_save():
    save = lambda t, w, v: {"f": curved(w), "speed": jnp.linalg.norm(v), "t": t}
    path, full = (
        ctopt.iterate(lookahead(1), curved, W0, 0.1, 9, every=2, save=s)
        for s in (save, None)
    )
    close(
        path.saved,
        {"f": full.values, "speed": np.linalg.norm(full.vs, axis=1), "t": full.ts},
    )
    close(path.w, full.w)
    with pytest.raises(ValueError, match="kept only `saved`"):
        _ = path.ws


def test_a_save_that_keeps_nothing():
    save = lambda t, w, v: None
    runs = (
        ctopt.iterate(
            ctopt.gradient_descent(),
            bowl,
            1.0,
            0.5,
            3,
            save=save,
            until=lambda t, w, v: w,
        ),
        ctopt.simulate(ctopt.GradientFlow(), bowl, 1.0, np.log(8), save=save),
    )
    for run in runs:
        assert run.saved is None
        close(run.w, 0.125, 1e-8)


def test_gradients_are_counted_without_jit_too():
    with jax.disable_jit():
        assert ctopt.iterate(ctopt.extragradient(), bowl, 1.0, 0.1, 3).num_grads == 6


class OwnISHD(ctopt.ISHD):
    pass


@pytest.mark.parametrize("flow, middle", [(ctopt.ISHD, 2.0), (OwnISHD, 2.003)])
def test_a_hessian_damping_far_steeper_than_the_step(flow, middle):
    steep = lambda t: 0.35 + 0.25 * jnp.tanh(1e6 * (t - middle))
    method = ctopt.Method(flow(1.0, steep), diffrax.Heun())
    over = lambda beta, t: expm(t * np.array([[0, 1], [-1, -1 - beta]]))
    exact = (over(0.6, 4 - middle) @ over(0.1, middle))[0, 0]
    close(ctopt.iterate(method, bowl, 1.0, 0.01, 400).w, exact, 1e-3)
