import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import pytest

import ctopt

from ..support import VARYING, W0, arrays, close, curved, curved_gradient, network

LOOKAHEAD = ctopt.Method(ctopt.ISHD(1.0, 0.2), ctopt.LookaheadEuler())
TSIT5 = ctopt.Method(VARYING, diffrax.Tsit5())


def train(optimizer, losses, w=W0, state=None):
    state = state or optimizer.init(jnp.asarray(w))
    for f in losses:
        change, state = optimizer.update(
            jax.grad(f)(w), state, w, value_fn=f, value=f(w)
        )
        w = w + change
    return w, state


def test_in_a_chain_it_sees_the_clipped_gradient():
    clip = optax.clip_by_global_norm(0.1)
    ours = optax.chain(clip, ctopt.to_optax(ctopt.heavy_ball(0.9), 0.1))
    theirs = optax.chain(clip, optax.sgd(0.1, 0.9))
    close(train(ours, [curved] * 5)[0], train(theirs, [curved] * 5)[0])


def test_a_schedule_sets_both_the_step_and_the_time():
    method = ctopt.Method(ctopt.ISHD(lambda t: t), diffrax.Euler())
    w, v, t = W0, 0 * W0, 0.0
    for h in 0.2 / np.arange(1, 6):
        w, v, t = w + h * v, v - h * (t * v + curved_gradient(w)), t + h
    optimizer = ctopt.to_optax(method, lambda count: 0.2 / (count + 1.0))
    close(train(optimizer, [curved] * 5)[0], w)


@pytest.mark.parametrize(
    "solver", [diffrax.Bosh3(), ctopt.Chebyshev(stages=3), diffrax.Kvaerno3()]
)
def test_a_new_minibatch_meets_no_stale_gradient(solver):
    method, w = ctopt.Method(ctopt.GradientFlow(), solver), W0
    losses = [ctopt.problems.Quadratic(c) for c in ([1, 2, 3], [5, 1, 0], [2, 2, 9])]
    for f in losses:
        w = ctopt.iterate(method, f, w, 0.1, 1).w
    optimizer = ctopt.to_optax(method, 0.1)
    close(
        train(
            optax.GradientTransformationExtraArgs(
                optimizer.init, eqx.filter_jit(optimizer.update)
            ),
            losses,
        )[0],
        w,
    )


def test_the_lookahead_step_takes_each_batch_once():
    gradients, w, u = np.random.default_rng(0).normal(size=(4, 3)), W0, None
    for g in gradients:
        v = 0 * g if u is None else u - 0.2 * g
        w, u = w + 0.1 * v, v + 0.2 * g - 0.1 * (v + g)
    close(
        train(
            ctopt.to_optax(LOOKAHEAD, 0.1), [lambda w, g=g: w @ g for g in gradients]
        )[0],
        w,
    )


@pytest.mark.parametrize("method", [LOOKAHEAD, TSIT5, ctopt.nesterov()])
def test_on_a_filtered_equinox_model(method):
    (loss, start), optimizer = network(), ctopt.to_optax(method, 0.1)

    @eqx.filter_jit
    def advance(model, state):
        grads = eqx.filter_grad(loss)(model)
        value_fn = lambda params: loss(eqx.combine(params, model))
        change, state = optimizer.update(grads, state, arrays(model), value_fn=value_fn)
        return eqx.apply_updates(model, change), state

    model, state = start, optimizer.init(arrays(start))
    for _ in range(4):
        model, state = advance(model, state)
    close(arrays(model), arrays(ctopt.iterate(method, loss, start, 0.1, 4).w))


def test_the_loss_gets_the_keywords_that_it_names():
    optimizer, f = ctopt.to_optax(TSIT5, 0.1), lambda w, scale: scale * curved(w)
    change, _ = optimizer.update(
        jax.grad(f)(W0, 2), optimizer.init(W0), W0, value_fn=f, scale=2, other=0
    )
    close(W0 + change, ctopt.iterate(TSIT5, lambda w: f(w, 2), W0, 0.1, 1).w)


@pytest.mark.parametrize("method", [ctopt.heavy_ball(0.5), ctopt.extragradient()])
def test_in_optimistix(method):
    f, optimizer = lambda w, _: curved(w - 1), ctopt.to_optax(method, 0.1)
    solver = optimistix.OptaxMinimiser(optimizer, 1e-10, 1e-10)
    close(
        optimistix.minimise(f, solver, jnp.asarray(W0), max_steps=2000).value, 1, 1e-7
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "method", [LOOKAHEAD, TSIT5, ctopt.nesterov(restart="speed"), ctopt.heavy_ball(0.9)]
)
def test_state_keeps_its_dtypes_and_survives_saving(method, dtype, tmp_path):
    optimizer, w0 = ctopt.to_optax(method, 0.1), jnp.asarray(W0, dtype)
    w, state = train(optimizer, [curved] * 2, w0)
    describe = lambda tree: [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]
    assert describe((w, state)) == describe((w0, optimizer.init(w0)))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", optimizer.init(w0))
    assert (
        train(optimizer, [curved], w, loaded)[0]
        == train(optimizer, [curved], w, state)[0]
    ).all()


@pytest.mark.parametrize(
    "method, vectors",
    [
        (ctopt.gradient_descent(), 0),
        (ctopt.heavy_ball(0.9), 1),
        (ctopt.nesterov(), 1),
        (ctopt.optimistic(), 1),
        (LOOKAHEAD, 1),
        (TSIT5, 1),
    ],
)
def test_no_more_state_than_needed(method, vectors):
    state = ctopt.to_optax(method, 0.1).init(W0)
    assert sum(leaf.ndim for leaf in jax.tree.leaves(state)) == vectors


def test_a_line_search_gets_its_arguments():
    path = ctopt.iterate(
        ctopt.from_optax(lambda step: optax.lbfgs()), curved, W0, 1, 25
    )
    close(path.w, 0, 1e-9)
    assert path.num_grads is None


def test_misuse():
    with pytest.raises(ValueError, match="not finite at t0"):
        ctopt.to_optax(ctopt.Method(ctopt.attouch(0.1), diffrax.Euler()), 0.1)
    with pytest.raises(TypeError, match="function from the step"):
        ctopt.from_optax(optax.adam(0.1))
    with pytest.raises(ValueError, match="`step`"):
        ctopt.to_optax(LOOKAHEAD, -1)
    optimizer = ctopt.to_optax(LOOKAHEAD, 0.1)
    with pytest.raises(ValueError, match="params"):
        optimizer.update(W0, optimizer.init(W0))
