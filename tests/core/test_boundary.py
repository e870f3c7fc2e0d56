"""Each call reads the user's functions as they are then, and keeps nothing of them."""

import gc
import pickle
import types
import weakref

import cloudpickle
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctopt

from ..support import W0, bowl, close, compilations, curved

FLOW = ctopt.GradientFlow()
DESCENT = ctopt.gradient_descent()
HEUN = ctopt.Method(FLOW, diffrax.Heun())
rate = 1.0


def scaled(w):
    return rate * w**2 / 2


@pytest.mark.parametrize("x64", [False, True])
def test_a_global(x64, monkeypatch):
    with jax.enable_x64(x64):
        for value in 1.0, 4.0, 2:
            monkeypatch.setitem(globals(), "rate", value)
            close(ctopt.simulate(FLOW, scaled, 1.0, 1).w, np.exp(-value), 1e-5)


def _holder(kind):
    """A function that reads a number, and one that changes it."""
    if kind == "array":
        array = np.ones(1)
        return lambda: jnp.sum(array), array.fill
    if kind == "scalar array":
        array = np.ones(())
        return lambda: array, array.fill
    if kind == "array that a jit holds":
        read, write = _holder("array")
        kept = jax.jit(read)
        return lambda: 0 * float(jax.eval_shape(kept).ndim) + read(), write
    if " in " in kind:
        inner, kind = kind.split(" in ", 1)
        read, write = _holder(inner)
        body = lambda *_: jnp.asarray(read(), float)
        loop = lambda _, x: body()
        kept = jax.checkpoint(body)
        jitted = jax.jit(body)
        calls = {
            "loop": lambda: jax.lax.fori_loop(0, 1, loop, jnp.zeros(())),
            "branch": lambda: jax.lax.cond(True, body, body),
            "checkpoint": kept,
            "jit": jitted,
            "filter_jit": eqx.filter_jit(body),
            "jit in loop": lambda: jax.lax.fori_loop(0, 1, jitted, jnp.zeros(())),
            "piecewise": lambda: jnp.piecewise(jnp.ones(()), [True], [body]),
        }
        return calls[kind], write
    if kind == "helper":
        box = types.SimpleNamespace()
        return lambda: box.read(), lambda x: setattr(box, "read", lambda: x)
    box = types.SimpleNamespace()
    return lambda: box.x, lambda x: setattr(box, "x", x)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        *["array", "scalar array", "helper", "attribute", "array that a jit holds"],
        *[f"attribute in {x}" for x in ("branch", "checkpoint", "piecewise")],
        *[f"attribute in {x}" for x in ("filter_jit", "jit in loop")],
        *[f"{x} in loop" for x in ("attribute", "array", "scalar array")],
        *[f"{x} in jit" for x in ("attribute", "array", "scalar array")],
    ],
)
def test_whatever_the_objective_reads(kind, x64):
    read, write = _holder(kind)
    f = lambda w: read() * w**2 / 2
    with jax.enable_x64(x64):
        runs = []
        for value in 1.0, 4.0:
            write(value)
            runs.append(ctopt.iterate(DESCENT, f, 1.0, 0.125, 1))
        write(100.0)
        close([run.w for run in runs], [0.875, 0.5], 0)
        close([run.values[0] for run in runs], [0.5, 2.0], 0)


def test_a_jitted_objective_or_run(monkeypatch):
    f = jax.jit(scaled)
    member = jax.jit(lambda w: ctopt.iterate(DESCENT, scaled, w, 0.125, 1).w)
    for value in 1.0, 4.0:
        monkeypatch.setitem(globals(), "rate", value)
        close(ctopt.iterate(DESCENT, f, 1.0, 0.125, 1).w, 1 - value / 8)
        for run in member, lambda w: member(w):
            close(ctopt.sweep(run, np.ones(2)), 1 - value / 8)


def test_an_array_that_stays_stale_is_refused():
    read, write = _holder("array in jit in loop")
    run = lambda: ctopt.iterate(DESCENT, lambda w: read() * w, 1.0, 0.125, 1)
    with jax.enable_x64(False):
        close(run().w, 0.875)
        write(4.0)
        with pytest.raises(ValueError, match="changed in place"):
            run()


def test_new_data_under_a_jit_compile_nothing():
    def run(c):
        data = np.full(3, c)
        loss = jax.jit(lambda w: c * jnp.sum(jax.nn.softplus(data * w)))
        return ctopt.iterate(DESCENT, lambda w: loss(w), 0.0, 0.125, 1).w

    run(1.0)
    with compilations() as compiled:
        assert float(run(2.0)) == -0.75
    assert not compiled


def _parts(read):
    """Calls in which one of the user's functions reads c, and each gives 1 − c/8."""

    class Flow(ctopt.AbstractFlow):
        def __call__(self, t, w, f):
            return -read() * ctopt.gradient(f, w)

    class Solver(ctopt.AbstractSolver):
        def step(self, terms, t0, t1, y0, args, solver_state, made_jump):
            y1 = y0 + read() * terms.contr(t0, t1) * terms.vf(t0, y0, args)
            return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful

    class Problem(ctopt.AbstractProblem):
        def gradient(self, w):
            return read() * w

    class Inertia(ctopt.AbstractInertia):
        memory = 0

        def __call__(self, displacement):
            return (read() * displacement,)

    @jax.custom_jvp
    def custom(w):
        return bowl(w)

    custom.defjvp(lambda w, dw: (bowl(*w), read() * w[0] * dw[0]))
    step = lambda method, f=bowl, **options: ctopt.iterate(
        method, f, 1.0, 0.125, 1, **options
    )
    rule = ctopt.rule(lambda grad, step, k, x: x - read() * step * grad(x))
    sgd = ctopt.from_optax(lambda step: optax.sgd(read() * step))
    momentum = ctopt.heavy_ball(lambda k, step: read())
    inertia = ctopt.extrapolated(Inertia(), 1.0, sequence="lookahead")
    gamma = ctopt.ISHD(0.0, gamma=lambda t: 8 * read())
    operator = ctopt.Operator(lambda w: read() * w)
    game = ctopt.Game(lambda x, y: read() * x * y)
    save = lambda t, w, v: 1 - read() * t
    until = lambda t, w, v: 1 - read() / 8 - t
    member = lambda x: x - read() / 8
    return {
        "flow": lambda: step(ctopt.Method(Flow(), diffrax.Euler())).w,
        "solver": lambda: step(ctopt.Method(FLOW, Solver())).w,
        "problem": lambda: step(DESCENT, Problem()).w,
        "operator": lambda: step(DESCENT, operator).w,
        "game": lambda: ctopt.iterate(DESCENT, game, [1, 1], 0.125, 1).w[0],
        "derivative": lambda: step(DESCENT, custom).w,
        "rule": lambda: step(rule).w,
        "optax": lambda: step(sgd).w,
        "momentum": lambda: ctopt.iterate(momentum, lambda w: w, 1.25, 0.125, 2).w,
        "inertia": lambda: step(inertia).w + 0.125,
        "coefficient": lambda: step(ctopt.Method(gamma, ctopt.SymplecticEuler())).w,
        "save": lambda: step(DESCENT, save=save).saved[-1],
        "until": lambda: ctopt.simulate(FLOW, bowl, 1.0, 1, until=until).t,
        "sweep": lambda: ctopt.sweep(member, np.ones(3))[0],
        "stability": lambda: ctopt.spectral_radius(rule, [1], 0.125),
        "compare": lambda: ctopt.compare(
            rule, bowl, 1.0, 0.125, 1, resolutions=[0]
        ).iterates[1],
        "minimize": lambda: (
            ctopt.minimize(DESCENT, operator, 1.0, 0.125, max_steps=1, throw=False).w
        ),
        "tune": lambda: (
            ctopt.tune(rule, bowl, 1.0, 0.125, 1, trials=1, loss=lambda run: run.w).loss
        ),
    }


@pytest.mark.parametrize("name", _parts(None))
def test_each_of_the_users_functions(name):
    read, write = _holder("attribute")
    call = _parts(read)[name]
    for value in 1.0, 4.0:
        write(value)
        close(call(), 1 - value / 8)


def test_a_study(monkeypatch):
    errors = []
    for value in 1.0, 4.0:
        monkeypatch.setitem(globals(), "rate", value)
        errors.append(
            ctopt.convergence(DESCENT, scaled, 1.0, 0.1, steps=[0.1]).errors[0]
        )
    close(np.array(errors), [np.exp(-0.1) - 0.9, np.exp(-0.4) - 0.6], 1e-6)


def test_new_lambdas_compile_nothing():
    def run(r):
        f = lambda w: r * curved(w)
        return ctopt.simulate(ctopt.ISHD(lambda t: r / t), f, W0, 1).values

    run(1.5)
    with compilations() as compiled:
        for r in np.linspace(2, 5, 10).tolist():
            run(r)
    assert not compiled


@pytest.mark.parametrize("wrap", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(
    "call",
    [
        lambda f: ctopt.simulate(FLOW, f, 1.0, 1).values,
        lambda f: ctopt.iterate(DESCENT, f, 1.0, 0.1, 3).values,
        lambda f: (
            ctopt.sweep(lambda w: ctopt.iterate(DESCENT, f, w, 0.1, 3), [1, 2]).values
        ),
        lambda f: ctopt.convergence(HEUN, f, 1.0, 1, steps=[0.1]),
        lambda f: ctopt.tune(DESCENT, f, 1.0, 0.1, 3, trials=2),
    ],
    ids=["simulate", "iterate", "sweep", "convergence", "tune"],
)
def test_data_are_freed_with_the_run(call, wrap):
    def run_and_drop():
        data = wrap(np.full(54_321, 0.5))
        call(lambda w: jnp.mean((data - w) ** 2))
        return weakref.ref(data)

    held = run_and_drop()
    gc.collect()
    assert held() is None
    assert not [x for x in jax.live_arrays() if x.size == 54_321]


def test_a_model_is_read_through_its_fields():
    class Model(eqx.Module):
        weight: jax.Array
        power: int

    f = lambda model: model.weight**model.power
    ends = [
        ctopt.iterate(DESCENT, f, Model(jnp.ones(()), p), 0.125, 1).w for p in (2, 4)
    ]
    assert [(end.weight, end.power) for end in ends] == [(0.75, 2), (0.5, 4)]


def test_pickling():
    @ctopt.rule
    def coasting(grad, step, k, x, x_prev):
        return x + (x - x_prev) / 2 - step * grad(x)

    again = lambda x: pickle.loads(cloudpickle.dumps(x))
    close(again(coasting).solver.length, 2)
    close(
        *(ctopt.iterate(m, curved, W0, 0.1, 5).ws for m in (coasting, again(coasting))),
        0,
    )
    derived = ctopt.derive(coasting, 1).flow(0.01)
    close(
        *(ctopt.simulate(flow, curved, W0, 1).w for flow in (derived, again(derived))),
        0,
    )
    path = ctopt.simulate(ctopt.ISHD(lambda t: 3 / t, 0.1), curved, W0, 2)
    close((again(path).values, again(path).vs), (path.values, path.vs), 0)
    close(ctopt.resume(again(path), t1=3).w, ctopt.resume(path, t1=3).w, 0)


def test_pickling_a_batch_and_a_run_that_was_printed():
    batch = ctopt.sweep(lambda w: ctopt.iterate(DESCENT, curved, w, 0.1, 2), np.eye(3))
    for run in batch, batch[1]:
        repr(run)
        close(pickle.loads(cloudpickle.dumps(run)).values, run.values, 0)


def test_a_new_lambda_with_a_loop_compiles_nothing():
    def run(c):
        f = lambda w: jax.lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(x * w), c * w)
        return ctopt.iterate(DESCENT, f, 1.0, 0.125, 1).w

    run(1.0)
    with compilations() as compiled:
        assert float(run(2.0)) == 0.25
    assert not compiled


def test_a_pickled_run_keeps_its_own_numbers(monkeypatch):
    run = ctopt.iterate(DESCENT, scaled, 1.0, 0.1, 1)
    monkeypatch.setitem(globals(), "rate", 3.0)
    assert pickle.loads(cloudpickle.dumps(run)).values[0] == 0.5


def test_a_run_is_not_read_through_a_callback_that_has_changed():
    factor = 1.0
    field = ctopt.Operator(lambda w: jax.pure_callback(lambda w: factor * w, w, w))
    run = ctopt.iterate(DESCENT, field, 1.0, 0.1, 1)
    close(run.gradient_norms, [1, 0.9])
    close(ctopt.resume(run, num_steps=1).w, 0.81)
    factor = 3.0
    for late in (lambda: run.gradient_norms, lambda: ctopt.resume(run, num_steps=1)):
        with pytest.raises(ValueError, match="host callback"):
            late()
    close(run.ws, [1, 0.9])


@pytest.mark.parametrize("place", ["save", "rule"])
def test_a_run_is_not_resumed_through_a_callback_that_has_changed(place):
    factor = 1.0
    on_host = lambda x: jax.pure_callback(lambda x: factor * x, x, x)
    if place == "save":
        run = ctopt.iterate(DESCENT, bowl, 1.0, 0.1, 1, save=lambda t, w, v: on_host(w))
    else:
        method = ctopt.rule(lambda grad, step, k, x: x - step * on_host(grad(x)))
        run = ctopt.iterate(method, bowl, 1.0, 0.1, 1)
    close(ctopt.resume(run, num_steps=1).w, 0.81)
    factor = 3.0
    with pytest.raises(ValueError, match="host callback"):
        ctopt.resume(run, num_steps=1)
