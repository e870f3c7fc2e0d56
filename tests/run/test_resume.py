import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctopt

from ..support import (
    BESSEL,
    VARYING,
    W0,
    arrays,
    bowl,
    close,
    curved,
    ishd_by_scipy,
    network,
    varying_coefficients,
)
from .test_restart import SPEED

FLOW = ctopt.GradientFlow()
METHODS = {
    "nesterov": ctopt.nesterov(),
    "restart": ctopt.nesterov(restart="speed"),
    "function restart": ctopt.nesterov(restart="function"),
    "optimistic": ctopt.optimistic(),
    "rule": ctopt.rule(
        lambda grad, step, k, x, y: x + k / (k + 9) * (x - y) - step * grad(y)
    ),
    "adam": ctopt.from_optax(
        lambda step: optax.adam(optax.linear_schedule(step, 0, 99))
    ),
    "lookahead": ctopt.Method(VARYING, ctopt.LookaheadEuler()),
    "chebyshev": ctopt.Method(VARYING, ctopt.Chebyshev()),
    "implicit": ctopt.proximal_point(),
    "slow/fast": ctopt.slow_fast(ctopt.nesterov(), 3),
}


@pytest.mark.parametrize("name", METHODS)
def test_two_halves_are_the_whole(name):
    run = lambda count: ctopt.iterate(METHODS[name], curved, W0, 0.1, count, t0=1)
    whole, later = run(40), ctopt.resume(run(20), num_steps=20)
    close((later.ts, later.ws, later.vs), (whole.ts[20:], whole.ws[20:], whole.vs[20:]))
    assert later.num_steps == 40 and later.num_grads == whole.num_grads
    if whole.grads_spent is not None:
        close(later.grads_spent, whole.grads_spent[20:], 0)


def test_after_minimize():
    method = ctopt.nesterov()
    short = ctopt.minimize(method, curved, W0, 0.01, max_steps=20, throw=False)
    assert short.status == "out of steps"
    close(
        ctopt.resume(short, num_steps=9).w,
        ctopt.iterate(method, curved, W0, 0.01, 29).w,
    )


def test_a_flow_against_scipy():
    first = ctopt.simulate(VARYING, curved, W0, 1.3)
    later = ctopt.resume(first, t1=4)
    close(
        (later.ws, later.vs),
        ishd_by_scipy(varying_coefficients, 0 * W0, 0, later.ts),
        1e-7,
    )
    assert later.ts[0] == 1.3 and later.t == 4 and later.num_grads > first.num_grads


@pytest.mark.parametrize("middle", [0, 1])
def test_a_singular_flow(middle):
    first = ctopt.simulate(ctopt.su_boyd_candes(), bowl, 1.0, middle)
    close(ctopt.resume(first, t1=10, ts=[1, 5, 10]).ws, BESSEL, 1e-8)


def test_the_clock_of_a_restart_goes_on():
    run = lambda t1, **options: ctopt.simulate(
        ctopt.su_boyd_candes(), bowl, 1.0, t1, restart="speed", **options
    )
    later = ctopt.resume(run(3), t1=7)
    close(later.restart_times, [2 * SPEED, 3 * SPEED], 1e-6)
    whole = run(7, ts=later.ts)
    close((later.ws, later.vs), (whole.ws, whole.vs), 1e-7)


def test_a_stiff_run_stays_with_its_solver():
    first = ctopt.simulate(FLOW, ctopt.problems.Quadratic([1, 1e6]), [1, 1], 1)
    later = ctopt.resume(first, t1=2)
    assert later.solver == "Rodas4"
    close(later.w, [np.exp(-2), 0], 1e-8)


def test_a_run_that_was_out_of_steps():
    run = ctopt.simulate(ctopt.ISHD(0.0), bowl, 1.0, 9, max_steps=12, throw=False)
    assert run.status == "out of steps"
    for _ in range(9):
        run = ctopt.resume(run, t1=9, throw=False)
    close(run.w, np.cos(9), 1e-8)


def test_under_transformations():
    method = ctopt.nesterov()
    steps = jnp.array([0.05, 0.1])
    whole = lambda step: ctopt.iterate(method, curved, W0, step, 9)
    half = lambda step: ctopt.iterate(method, curved, W0, step, 4)
    finish = lambda run: ctopt.resume(run, num_steps=5)
    expected = jax.vmap(whole)(steps).w
    close(jax.jit(jax.vmap(lambda step: finish(half(step))))(steps).w, expected)
    close(jax.vmap(finish)(jax.vmap(half)(steps)).w, expected)
    close(finish(ctopt.sweep(half, steps)).w, expected)
    close(jax.jit(finish)(half(0.1)).w, expected[1])
    close(
        jax.grad(lambda s: finish(half(s)).w[0])(0.1),
        jax.grad(lambda s: whole(s).w[0])(0.1),
    )


def test_a_flow_under_transformations():
    def end(c, t1):
        first = ctopt.simulate(FLOW, lambda w: c * bowl(w), 1.0, 0.5)
        return ctopt.resume(first, t1=t1).w

    close(
        jax.jit(jax.grad(end, (0, 1)))(2.0, 1.0), (-np.exp(-2), -2 * np.exp(-2)), 1e-7
    )
    first = ctopt.simulate(FLOW, bowl, 1.0, 0.5)
    ends = jax.vmap(lambda t1: ctopt.resume(first, t1=t1, throw=False))(
        jnp.array([0.1, 2])
    )
    assert ends.ok.tolist() == [False, True]
    close(ends.w[1], np.exp(-2), 1e-8)


def test_options_carry_over_and_can_be_changed():
    loss, model = network()
    method = ctopt.heavy_ball(0.5)
    run = lambda n: ctopt.iterate(
        method, loss, model, 0.1, n, every=2, save=lambda t, w, v: loss(w)
    )
    later = ctopt.resume(run(4), num_steps=4)
    close((later.saved, arrays(later.w)), (run(8).saved[2:], arrays(run(8).w)))
    other = ctopt.resume(run(4), num_steps=4, every=4, save=lambda t, w, v: -loss(w))
    close(other.saved, -later.saved[::2])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_an_event_stops_a_run_once(wrap):
    def ends(w0):
        early = ctopt.simulate(FLOW, bowl, w0, 0.1, until=lambda t, w, v: w - 0.5)
        stopped = ctopt.resume(early, t1=5)
        again = ctopt.resume(stopped, t1=5, until=lambda t, w, v: w - 0.25)
        beyond = ctopt.resume(ctopt.resume(stopped, t1=2), t1=5)
        return jnp.stack([stopped.t, again.t, beyond.t])

    close(wrap(ends)(1.0), [np.log(2), np.log(4), 5], 1e-7)


def test_it_keeps_the_objective_of_its_run():
    scale = [1.0]
    run = ctopt.iterate(
        ctopt.gradient_descent(), lambda w: scale[0] * bowl(w), 1.0, 0.5, 1
    )
    scale[0] = 2.0
    assert ctopt.resume(run, num_steps=1).w == 0.25


IN_A_NEW_PROCESS = """
import sys, equinox as eqx, jax, jax.numpy as jnp, numpy as np, ctopt
jax.config.update("jax_enable_x64", True)
f = lambda w: jnp.sum(jnp.cosh(w))
like = ctopt.iterate(ctopt.nesterov(), f, np.zeros(3), 1.0, 0)
state = eqx.tree_deserialise_leaves(sys.argv[1], like.state)
np.save(sys.argv[2], ctopt.resume(like, state=state, num_steps=5).w)
"""


def test_in_a_new_process(tmp_path):
    run = lambda n: ctopt.iterate(
        ctopt.nesterov(), lambda w: jnp.sum(jnp.cosh(w)), W0, 0.1, n
    )
    stored, result = tmp_path / "state.eqx", tmp_path / "w.npy"
    eqx.tree_serialise_leaves(stored, run(7).state)
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, stored, result], check=True)
    close(np.load(result), run(12).w)


def test_a_stored_state_has_its_random_keys_and_its_event(tmp_path):
    noisy = ctopt.from_optax(lambda step: optax.noisy_sgd(step, key=0))
    run = lambda n, **options: ctopt.iterate(noisy, bowl, 1.0, 0.1, n, **options)
    until = lambda t, w, v: 0.25 - t
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", run(9, until=until).state)
    like = run(0, until=until)
    state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", like.state)
    close(ctopt.resume(like, state=state, num_steps=4).w, run(7).w)


def test_refusals():
    run = ctopt.iterate(ctopt.gradient_descent(), bowl, 1.0, 3.0, 99, throw=False)
    path = ctopt.simulate(FLOW, bowl, 1.0, 1)
    with pytest.raises(ValueError, match="This run failed"):
        ctopt.resume(run, num_steps=1)
    with pytest.raises(TypeError, match="give `num_steps`"):
        ctopt.resume(run, t1=1)
    with pytest.raises(TypeError, match="give `t1`"):
        ctopt.resume(path, num_steps=1)
    with pytest.raises(ValueError, match="the time at which to end"):
        ctopt.resume(path, t1=0.5)
    with pytest.raises(ValueError, match="same method or flow"):
        ctopt.resume(path, t1=2, state=run.state)
    with pytest.raises(TypeError, match="pass it as `state`"):
        ctopt.resume(path.state, t1=2)


@pytest.mark.parametrize("pause", [0.5, 1.0, 1.5])
@pytest.mark.parametrize("is_before", [jnp.less, jnp.less_equal])
def test_across_a_jump_in_beta(pause, is_before):
    flow = ctopt.ISHD(1.0, lambda t: jnp.where(is_before(t, 1), 0.0, 1.0))
    later = ctopt.resume(ctopt.simulate(flow, bowl, 1.0, pause), t1=2)
    close(later.w, 0.289114, 1e-6)
