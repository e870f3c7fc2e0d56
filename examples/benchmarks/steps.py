"""`iterate` and `to_optax` beside hand-written loops and Optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import workloads
from measure import enter, report

import ctopt

STEP = 0.01


def _scan(advance, state, num_steps):
    return jax.lax.scan(
        lambda state, _: (advance(state), None), state, length=num_steps
    )[0]


def lookahead():
    alpha, beta, num_steps = 0.5, 0.1, 1000
    method = ctopt.Method(ctopt.ISHD(alpha, beta), ctopt.LookaheadEuler())

    @eqx.filter_jit
    def by_hand(f, w0, h):
        def advance(state, _):
            w, v, g = state
            w = jax.tree.map(lambda w, v: w + h * v, w, v)
            new = jax.grad(f)(w)
            kick = lambda v, g, new: (1 - h * alpha) * v - beta * (new - g) - h * g
            v = jax.tree.map(kick, v, g, new)
            return (w, v, new), (w, v)

        start = w0, jax.tree.map(jnp.zeros_like, w0), jax.grad(f)(w0)
        return jax.lax.scan(advance, start, length=num_steps)[1]

    problems = {
        "logistic": workloads.logistic(2000, 200),
        "network": workloads.network(256, 64),
    }
    for name, (f, w0) in problems.items():
        ours = lambda f=f, w0=w0: ctopt.iterate(method, f, w0, STEP, num_steps).ws
        peer = lambda f=f, w0=w0: by_hand(f, w0, jnp.asarray(STEP))
        report(
            f"`iterate`, lookahead, {name}", enter("ctopt", ours), enter("scan", peer)
        )


def _with_optax(optimizer, num_steps):
    @eqx.filter_jit
    def run(f, w0):
        def advance(pair):
            w, state = pair
            change, state = optimizer.update(jax.grad(f)(w), state, w)
            return optax.apply_updates(w, change), state

        return _scan(advance, (w0, optimizer.init(w0)), num_steps)[0]

    return run


def _beside_optax(name, method, optimizer, size, num_steps):
    f = ctopt.problems.Quadratic(jnp.linspace(1e-4, 1e-2, size))
    w0 = jnp.ones(size)
    theirs = _with_optax(optimizer, num_steps)
    bridged = _with_optax(ctopt.to_optax(method, STEP), num_steps)
    peer = enter("Optax", lambda: theirs(f, w0))
    calls = {
        "iterate": lambda: (
            ctopt.iterate(method, f, w0, STEP, num_steps, every=num_steps).w
        ),
        "to_optax": lambda: bridged(f, w0),
    }
    for interface, call in calls.items():
        work = f"`{interface}`, {name}, {size:,} parameters"
        report(work, enter("ctopt", call), peer)


def optax_steps():
    pairs = {
        "gradient descent": (ctopt.gradient_descent(), optax.sgd(STEP)),
        "Heavy-Ball": (ctopt.heavy_ball(0.9), optax.sgd(STEP, 0.9)),
        "Nesterov": (
            ctopt.nesterov(0.9, sequence="lookahead"),
            optax.sgd(STEP, 0.9, True),
        ),
        "optimistic": (ctopt.optimistic(), optax.optimistic_gradient_descent(STEP)),
    }
    for size, num_steps in (100, 500_000), (1_000_000, 500):
        for name, pair in pairs.items():
            _beside_optax(name, *pair, size, num_steps)
