"""`to_optax` inside Optax's wrappers and Flax's tools."""

import io

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import ctopt

from ..support import bowl, close

DESCENT = ctopt.gradient_descent()


def train(optimizer, w, count, state=None):
    state = optimizer.init(w) if state is None else state
    ws = [w]
    for _ in range(count):
        change, state = optimizer.update(w, state, w, value_fn=bowl)
        w = optax.apply_updates(w, change)
        ws.append(w)
    return np.array(ws), state


class Clock(ctopt.AbstractFlow):
    def __call__(self, t, w, f):
        return t + 0 * w


def injected(method, schedule):
    make = lambda step: ctopt.to_optax(method, step)
    return optax.inject_hyperparams(make)(step=schedule)


def test_an_injected_step_moves_the_clock_by_itself():
    steps = jnp.array([1, 1, 1, 0.1, 0.1])
    optimizer = injected(ctopt.Method(Clock(), diffrax.Euler()), lambda k: steps[k])
    ws, _ = train(optimizer, jnp.zeros(()), 5)
    close(np.diff(ws) / steps, [0, 1, 2, 3, 3.1])


def test_the_migration_of_a_state_whose_step_is_an_array():
    method = ctopt.Method(ctopt.su_boyd_candes(), ctopt.LookaheadEuler())
    plain = ctopt.to_optax(method, 0.1)
    ws, state = train(plain, jnp.ones(()), 5)
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, state)
    file.seek(0)

    old = eqx.tree_deserialise_leaves(file, plain.init(jnp.ones(())))
    new = old._replace(elapsed=old.count.astype(float) * 0.1)
    later, _ = train(ctopt.to_optax(method, jnp.array(0.1)), jnp.array(ws[-1]), 5, new)
    close(later[-1], train(plain, jnp.ones(()), 10)[0][-1])


@pytest.mark.parametrize("wrap", [ctopt.to_optax, injected])
def test_a_warm_up_from_zero(wrap):
    method = ctopt.Method(ctopt.ISHD(lambda t: 3 / t, 0.1), ctopt.ConformalLeapfrog())
    warm_up = lambda first: lambda k: jnp.where(k == 0, first, 0.02 * k.astype(float))
    ws, _ = train(wrap(method, warm_up(0.0)), jnp.ones(()), 5)
    close(ws, train(ctopt.to_optax(method, warm_up(1e-12)), jnp.ones(()), 5)[0], 1e-10)


@pytest.mark.parametrize(
    "first", [optax.clip_by_global_norm(1e-6), optax.add_decayed_weights(0.5)]
)
def test_a_transformation_before_it_acts_or_is_refused(first):
    with pytest.raises(ValueError, match="`grads` is not the gradient"):
        train(
            optax.chain(first, ctopt.to_optax(ctopt.nesterov(), 0.5)), jnp.ones(()), 1
        )
    ours, _ = train(optax.chain(first, ctopt.to_optax(DESCENT, 0.5)), jnp.ones(()), 3)
    close(ours, train(optax.chain(first, optax.sgd(0.5)), jnp.ones(()), 3)[0])


def test_a_transformation_that_seldom_acts_is_refused():
    once = optax.scale_by_schedule(lambda count: jnp.where(count == 5, 0.5, 1))
    optimizer = optax.chain(once, ctopt.to_optax(ctopt.extragradient(), 0.1))
    train(optimizer, jnp.ones(()), 5)
    with pytest.raises(ValueError, match="`grads` is not the gradient"):
        train(optimizer, jnp.ones(()), 6)


def test_a_loss_that_takes_any_keywords():
    optimizer = ctopt.to_optax(ctopt.extragradient(), 0.25)
    loss = lambda w, **kwargs: kwargs["scale"] * bowl(w)
    w = jnp.ones(())
    change, _ = optimizer.update(2 * w, optimizer.init(w), w, value_fn=loss, scale=2.0)
    close(change, -0.25)


@pytest.mark.parametrize("method", [DESCENT, ctopt.heavy_ball(0.9)])
def test_a_small_update_in_bfloat16(method):
    optimizer, w = ctopt.to_optax(method, 1e-4), jnp.ones(2, "bfloat16")
    first = optimizer.init(w)
    change, state = optimizer.update(w, first, w)
    close(change.astype(float), -1e-4, 1e-6)
    assert change.dtype == w.dtype
    assert jax.tree.map(jnp.result_type, state) == jax.tree.map(jnp.result_type, first)


def test_python_floats_and_whole_numbers():
    params = {"w": jnp.ones(2), "c": 2.0, "n": jnp.arange(2)}
    loss = lambda p: bowl(p["w"]) + bowl(p["c"])
    grads = jax.grad(loss, allow_int=True)(params)
    optimizer = ctopt.to_optax(ctopt.heavy_ball(0.5), 0.25)
    change, _ = optimizer.update(grads, optimizer.init(params), params)
    close(change, {"w": np.full(2, -0.25), "c": -0.5, "n": np.zeros(2)})


@pytest.mark.parametrize(
    "method", [ctopt.nesterov(restart="gradient"), ctopt.optimistic()]
)
def test_flax_stores_the_state(method):
    optimizer = ctopt.to_optax(method, 0.1)
    _, state = train(optimizer, jnp.ones(2), 3)
    like = optimizer.init(jnp.ones(2))
    close(serialization.from_bytes(like, serialization.to_bytes(state)), state, 0)


def test_a_flax_models_statistics_are_not_trained():
    model = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    inputs = np.float32([[1, 2], [3, 5]])
    loss = lambda model: bowl(model(inputs) - 1)
    with pytest.raises(TypeError, match=r"\['BatchStat'\].*nnx.split"):
        ctopt.iterate(DESCENT, loss, model, 0.1, 1)
    graph, w0, rest = nnx.split(model, nnx.Param, ...)
    f = lambda w: loss(nnx.merge(graph, w, rest, copy=True))
    assert ctopt.iterate(DESCENT, f, w0, 0.1, 100).values[-1] < 1e-6


def test_a_group_without_parameters():
    own = ctopt.to_optax(ctopt.nesterov(0.9, sequence="lookahead"), 0.1)
    params = {"w": jnp.ones(2)}
    both = optax.partition({"none": own, "all": optax.sgd(0.5)}, {"w": "all"})
    updates, _ = both.update(params, both.init(params), params)
    np.testing.assert_allclose(updates["w"], -0.5)
