import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctopt

from ..support import W0, Counted, bowl, close, curved, curved_gradient

DESCENT = ctopt.gradient_descent()


@pytest.mark.parametrize(
    "method",
    [
        DESCENT,
        ctopt.heavy_ball(0.8),
        ctopt.nesterov(restart="gradient"),
        ctopt.proximal_point(),
        ctopt.Method(ctopt.ISHD(1.0, 0.1), ctopt.LookaheadEuler()),
        ctopt.Method(ctopt.polyak(1.0), diffrax.Tsit5()),
    ],
    ids=lambda method: method.label,
)
def test_it_picks_a_step_and_converges(method):
    result = ctopt.minimize(method, curved, W0, tol=1e-9)
    assert result.status == "converged" and result.num_steps > 0
    assert np.linalg.norm(curved_gradient(np.asarray(result.w))) <= 1e-9


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_step_is_one_over_the_curvature_at_any_scale(scale):
    f = ctopt.problems.Quadratic(scale * np.linspace(1, 10, 50))
    result = ctopt.minimize(DESCENT, f, np.ones(50))
    assert result.step == pytest.approx(0.1 / scale, rel=0.01)
    close(result.w, 0, 1e-5)


@pytest.mark.parametrize(
    "f, w0",
    [
        (ctopt.problems.Rosenbrock(), [0, 0]),
        (lambda w: jnp.sum(jnp.sqrt(1 + (w - 1) ** 2)), [30, -9]),
    ],
)
def test_curvature_that_rises_on_the_way(f, w0):
    close(ctopt.minimize(ctopt.nesterov(restart="gradient"), f, w0).w, 1, 1e-5)


def test_a_game():
    game = ctopt.problems.bilinear_game()
    close(ctopt.minimize(ctopt.extragradient(), game, [1, 1]).w, 0, 1e-6)
    with pytest.raises(ValueError, match="every step"):
        ctopt.minimize(DESCENT, game, [1, 1])


def test_a_start_at_the_minimizer():
    for f, w0 in (bowl, 0.0), (lambda w: (3 * w - 1) ** 2 + w / 7, 1 / 3 - 1 / 126):
        result = ctopt.minimize(ctopt.nesterov(), f, w0)
        assert result.ok and result.num_steps == 0 and result.w == w0


def test_float32():
    result = ctopt.minimize(DESCENT, lambda w: curved(w - 3), W0.astype("float32") + 3)
    close(result.w, 3, 1e-3)


def test_a_far_start_does_not_loosen_the_default_tolerance():
    f = lambda w: w**4 / 1e6 + (w - 1) ** 2
    close(ctopt.minimize(DESCENT, f, np.float32(1e4)).w, 1, 1e-3)
    stiff = ctopt.minimize(
        ctopt.nesterov(), ctopt.problems.Quadratic([1, 1e6]), np.float32([1, 1])
    )
    assert stiff.gradient_norms[-1] <= 1e-4


def test_bad_input_is_named_before_a_step_is_chosen():
    with pytest.raises(ValueError, match="NaN or infinite at w0"):
        ctopt.minimize(DESCENT, jnp.sqrt, -1.0)


def test_statuses_and_counts():
    f = Counted()
    short = ctopt.minimize(DESCENT, f, W0, 0.01, tol=1e-9, max_steps=25, throw=False)
    assert (short.status, short.num_steps, short.num_grads) == (
        "out of steps",
        25,
        f.take(),
    )
    assert ctopt.minimize(DESCENT, bowl, 1.0, 3, throw=False).status == "diverged"
    with pytest.raises(RuntimeError, match="diverged"):
        ctopt.minimize(DESCENT, bowl, 1.0, 3)
    with pytest.raises(ValueError, match="Give `minimize` a `step`"):
        ctopt.minimize(ctopt.from_optax(optax.adam), bowl, 1.0)


def test_under_vmap():
    run = lambda step: ctopt.minimize(DESCENT, bowl, 1.0, step, tol=1e-6, throw=False)
    batch = jax.vmap(run)(jnp.array([0.5, 0.1, 3.0]))
    assert batch.ok.tolist() == [True, True, False]
    assert batch.num_steps[:2].tolist() == [20, 140]
