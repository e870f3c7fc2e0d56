"""Input as users type it, through both drivers."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.sparse

import ctopt

from ..support import W0, arrays, bowl, close, network

FLOW = ctopt.ISHD(1, 0.1)
METHOD = ctopt.Method(FLOW, ctopt.LookaheadEuler())


def simulate(f, w0, **options):
    return ctopt.simulate(FLOW, f, w0, 1, **options)


def iterate(f, w0, **options):
    return ctopt.iterate(METHOD, f, w0, 0.1, 10, **options)


both = pytest.mark.parametrize("run", [simulate, iterate])


@both
def test_numbers_in_any_container(run):
    expected = run(bowl, jnp.array([1.0, 2.0])).w
    for w0 in [1, 2], [1.0, np.float64(2)], np.array([1, 2]), jnp.array([1, 2]):
        close(run(bowl, w0).w, expected, 0)
    close(run(bowl, 1).w, expected[0], 1e-9)
    parts = run(lambda w: bowl(w["a"]) + bowl(w["b"]), {"a": 1, "b": [2]}).w
    close(parts, {"a": expected[0], "b": expected[1:]}, 1e-9)
    close(run(bowl, [1, 2], v0=[0, 0]).w, expected, 1e-12)


def test_a_dataclass_as_the_objective():
    @dataclasses.dataclass
    class Loss:
        scale: float

        def __call__(self, w):
            return self.scale * bowl(w)

    close(iterate(Loss(1.0), W0).w, iterate(bowl, W0).w)


@both
def test_an_equinox_model(run):
    loss, model = network()
    flat, unravel = jax.flatten_util.ravel_pytree(arrays(model))
    path = run(loss, model)
    expected = run(lambda z: loss(eqx.combine(unravel(z), model)), flat)
    close(arrays(path.w), unravel(expected.w), 1e-9)
    close(path.values, expected.values, 1e-9)
    close(loss(path.w), expected.values[-1], 1e-9)


@both
def test_float32_stays_float32_with_x64_on(run):
    @jax.numpy_dtype_promotion("standard")
    def f(w):
        return bowl(w["a"] * np.ones(3)) + bowl(w["b"])

    path = run(f, {"a": W0.astype("float32"), "b": 1.0})
    leaves = jax.tree.leaves((path.ts, path.ws, path.vs, path.w))
    assert {leaf.dtype for leaf in leaves} == {np.dtype("float32")}
    close(path.w["a"], run(bowl, W0).w, 1e-5)


@both
def test_without_x64(run):
    expected = np.asarray(run(bowl, W0).w)
    with jax.enable_x64(False):
        w = run(bowl, W0).w
    assert w.dtype == "float32"
    close(w, expected, 1e-5)


@both
@pytest.mark.parametrize(
    "f, w0, options, message",
    [
        (lambda w: w**2, W0, {}, "must return a scalar"),
        (lambda w: (bowl(w), 1.0), W0, {}, "must return a scalar"),
        (lambda w: np.sum(np.exp(w)), W0, {}, "NumPy"),
        (lambda w: math.cos(w), 1.0, {}, "NumPy"),
        (lambda w: jnp.log(w), -1.0, {}, "NaN or infinite at w0"),
        (bowl, [1.0, np.nan], {}, "`w0` or `v0` holds a NaN"),
        (bowl, [1j, 2.0], {}, "Complex"),
        (bowl, W0 + 0j, {}, "Complex"),
        (bowl, "abc", {}, "no numbers"),
        (bowl, W0, {"v0": 1.0}, "`v0` must have"),
        (bowl, W0, {"t0": np.nan}, "`t0`"),
        (W0, bowl, {}, "`f` must be a function"),
    ],
)
def test_bad_input_is_named(run, f, w0, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(f, w0, **options)


def test_complex_parameters_never_ascend_in_plain_diffrax():
    with pytest.raises(TypeError, match="Complex"):
        ctopt.GradientFlow()(0.0, jnp.array(1j), lambda w: abs(w) ** 2)


def test_flows_and_methods_are_not_confused():
    with pytest.raises(TypeError, match="use `iterate`"):
        ctopt.simulate(METHOD, bowl, W0, 1)
    with pytest.raises(TypeError, match="must be a method"):
        ctopt.iterate(FLOW, bowl, W0, 0.1, 1)
    with pytest.raises(ValueError, match="first order"):
        ctopt.iterate(ctopt.gradient_descent(), bowl, W0, 0.1, 1, v0=W0)


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_a_random_key_in_the_start_stays(make):
    w0 = {"w": np.ones(2), "key": make(3)}
    f = lambda p: jnp.sum((p["w"] - jax.random.normal(p["key"], (2,))) ** 2) / 2
    run = ctopt.iterate(ctopt.gradient_descent(), f, w0, 1.0, 1)
    close(run.w["w"], jax.random.normal(make(3), (2,)))
    assert run.w["key"].dtype == w0["key"].dtype and np.all(run.w["key"] == w0["key"])


def test_array_likes():
    series = pandas.Series([1, 2])
    step = lambda f, w0: ctopt.iterate(ctopt.gradient_descent(), f, w0, 0.5, 1).w
    close(step(bowl, series), [0.5, 1])
    close(
        step(lambda p: bowl(p["a"]) + bowl(p["b"]), {"a": series, "b": 1})["a"],
        [0.5, 1],
    )
    with pytest.raises(TypeError, match="must hold numbers alone"):
        step(bowl, pandas.Series(["a"]))
    with pytest.raises(TypeError, match="Sparse"):
        ctopt.problems.LogisticRegression(scipy.sparse.eye(2), [0, 1])


def test_a_rule_has_one_meaning_on_a_pytree():
    unit = lambda g: jax.tree.map(lambda leaf: leaf / jnp.linalg.norm(leaf), g)
    w0 = {"a": np.array([3.0]), "b": np.array([4.0])}
    f = lambda w: bowl(w["a"]) + bowl(w["b"])
    for clip in lambda g: g, lambda g: jnp.clip(g, -9, 9):
        rule = ctopt.rule(
            lambda grad, step, k, x, clip=clip: x - step * unit(clip(grad(x)))
        )
        close(ctopt.iterate(rule, f, w0, 1.0, 1).w, {"a": 2.4, "b": 3.2})


def test_limits_are_refused_at_once():
    with pytest.raises(ValueError, match="`end` must be"):
        ctopt.Schedule([1, 2], end=0)
    with pytest.raises(ValueError, match="would take"):
        ctopt.iterate(ctopt.gradient_descent(), bowl, np.ones(200), 0.1, 2e9)


def test_tuning_from_a_later_start():
    method = ctopt.Method(ctopt.attouch(0.1), ctopt.LookaheadEuler())
    tuned = ctopt.tune(method, bowl, 1.0, 0.1, 10, t0=1.0, trials=5)
    assert tuned.loss < tuned.losses[0]


def test_inside_shard_map():
    mesh = jax.make_mesh((1,), ("members",), (jax.sharding.AxisType.Auto,))
    spec = jax.sharding.PartitionSpec("members")
    run = lambda w: ctopt.simulate(ctopt.GradientFlow(), bowl, w, 1).w
    mapped = jax.shard_map(
        run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    close(jax.jit(mapped)(jnp.ones(2)), np.exp(-1), 1e-8)
