import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ctopt

from ..support import (
    VARYING,
    W0,
    Traced,
    bowl,
    close,
    compilations,
    curved,
    ishd_by_scipy,
    varying_coefficients,
)

EULER, HEUN, TSIT5 = (
    ctopt.Method(ctopt.GradientFlow(), solver)
    for solver in (diffrax.Euler(), diffrax.Heun(), diffrax.Tsit5())
)
ORDERS = {
    "LookaheadEuler": (1, 0.15),
    "Heun": (2, 0.15),
    "Bosh3": (3, 0.15),
    "Tsit5": (5, 0.4),
}


@pytest.mark.parametrize(
    "flow, f, w0, t1",
    [
        (VARYING, ctopt.problems.Rosenbrock(2.0), [-1, 1], 5),
        (ctopt.su_boyd_candes(), curved, W0, 5),
    ],
)
def test_the_orders_of_four_solvers(flow, f, w0, t1):
    solvers = ctopt.LookaheadEuler(), diffrax.Heun(), diffrax.Bosh3(), diffrax.Tsit5()
    studies = ctopt.convergence([ctopt.Method(flow, s) for s in solvers], f, w0, t1)
    for name, (order, margin) in ORDERS.items():
        assert studies[name].order == pytest.approx(order, abs=margin), studies[name]
        assert f"{studies[name].order:.2f}" in str(studies)


def test_leapfrog_keeps_its_order_from_a_singular_start():
    method = ctopt.Method(
        ctopt.ISHD(lambda t: 3 / t + 0.5, 0.1), ctopt.ConformalLeapfrog()
    )
    assert ctopt.convergence(method, curved, W0, 5).order == pytest.approx(2, abs=0.1)


def test_errors_against_scipy():
    method, ts = ctopt.Method(VARYING, diffrax.Heun()), 0.5 * np.arange(1, 9)
    study = ctopt.convergence(method, curved, W0, 4, steps=[0.1])
    gaps = (
        ctopt.iterate(method, curved, W0, 0.1, 40, every=5).ws[1:]
        - ishd_by_scipy(varying_coefficients, 0 * W0, 0, ts)[0]
    )
    close(study.errors, np.linalg.norm(gaps, axis=1).max(), 1e-7)
    assert (
        study.num_grads == 81 and study.order is None and "Add smaller" in study.advice
    )


def test_three_tenths_take_three_steps():
    study = ctopt.convergence(EULER, bowl, 1.0, 0.3, steps=[0.1])
    assert study.num_grads == 3
    close(study.errors, np.exp(-0.3) - 0.729, 1e-7)


def test_steps_that_do_not_divide_the_span():
    steps = [0.0071, 0.057, 0.0137, 0.029]
    study = ctopt.convergence(HEUN, curved, W0, 1, steps=steps)
    assert study.steps.tolist() == sorted(steps, reverse=True)
    assert study.order == pytest.approx(2, abs=0.15)


def test_float32_callers_get_float64():
    with jax.enable_x64(False):
        study = ctopt.convergence(TSIT5, curved, np.float32(W0), 1)
        assert jax.numpy.zeros(1).dtype == "float32"
    assert study.order == pytest.approx(5, abs=0.4) and study.errors.min() < 1e-11


def test_points_are_left_out_with_a_reason():
    method = ctopt.Method(ctopt.ISHD(1.0, 0.1), diffrax.Tsit5())
    study = ctopt.convergence(method, curved, W0, 8, steps=0.5 ** np.arange(-1, 12))
    assert study.reasons[0] == "diverged" and study.reasons[-1] == "on the floor"
    assert "not yet asymptotic" in study.reasons and "on the floor" in str(study)
    assert study.order == pytest.approx(5, abs=0.4)


def test_a_slope_that_has_not_come_down_to_the_order_is_withheld():
    study = ctopt.convergence(TSIT5, ctopt.problems.Rosenbrock(), [-1.2, 1], 1)
    assert study.order is None and "but the solver is of order 5" in study.advice


def test_an_unstable_but_finite_step_is_left_out():
    study = ctopt.convergence(EULER, bowl, 1.0, 20, steps=[2.5, 0.1, 0.05, 0.025])
    assert np.isfinite(study.errors[0]) and study.reasons[0] == "diverged"
    assert study.order == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "w0, steps, advice",
    [
        (W0, [1e-4, 5e-5, 2e-5], "larger steps"),
        (0 * W0, None, "floor"),
        (W0, [0.5, 0.25, 0.2], "smaller steps"),
    ],
)
def test_too_few_points_give_advice(w0, steps, advice):
    study = ctopt.convergence(TSIT5, curved, w0, 2, steps=steps)
    assert study.order is None and advice in study.advice


def test_nesterov_is_fitted_against_the_root_of_its_step():
    study = ctopt.convergence(ctopt.nesterov(), curved, W0, 3)
    close(study.deltas**2, study.steps)
    assert study.order == pytest.approx(1, abs=0.1)


def test_an_ode_that_cannot_start_from_wild_iterates_marks_them_diverged():
    f = lambda w: w**2 / 2 + jax.numpy.where(abs(w) < 100, 0, np.inf)
    study = ctopt.convergence(ctopt.heavy_ball(0.1), f, 1.0, 80, steps=[5])
    assert study.reasons == ("diverged",)


def test_more_steps_compile_nothing_more():
    f = Traced()
    ctopt.convergence(HEUN, f, W0, 1, steps=[0.1])
    f.traces = 0
    with compilations() as compiled:
        ctopt.convergence(HEUN, f, W0, 1)
    assert f.traces == 1 and not compiled


def test_methods_with_one_name_stay_apart():
    assert list(ctopt.convergence([EULER, EULER], bowl, 1.0, 1)) == [
        "Euler (1)",
        "Euler (2)",
    ]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"t1": 0}, "`t1`"),
        ({"steps": [0.1, -1]}, "`steps`"),
        ({"steps": [8, 16]}, "`steps`"),
        ({"w0": np.nan}, "NaN"),
        ({"f": lambda w: -(w**4)}, "reference solution failed"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        ctopt.convergence(EULER, **{"f": bowl, "w0": 1.0, "t1": 1} | options)


@pytest.mark.parametrize("flow", [ctopt.GradientFlow(), ctopt.ISHD(1.0, 0.1)])
@pytest.mark.parametrize("f", [lambda w: jnp.sum(jnp.cosh(w)), curved])
def test_dopri8_on_a_short_run(flow, f):
    study = ctopt.convergence(ctopt.Method(flow, diffrax.Dopri8()), f, W0, 1)
    assert study.order == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize(
    "flow, f, cause",
    [
        (ctopt.ISHD(lambda t: 3 / t, 0.1), ctopt.problems.Rosenbrock(b=5), "at t = 0"),
        (ctopt.ISHD(lambda t: jnp.where(t < 0.7, 0.1, 2)), curved, "jump or a knot"),
        (ctopt.ISHD(0.5), lambda w: jnp.sum(abs(w)), "kinks"),
    ],
)
def test_the_cause_of_a_low_order(flow, f, cause):
    study = ctopt.convergence(ctopt.Method(flow, diffrax.Tsit5()), f, [-1, 1.5], 5)
    assert cause in study.advice and cause in repr(study)


def test_the_plain_slope_stands_beside_a_corrected_order():
    method = ctopt.Method(ctopt.GradientFlow(), diffrax.Tsit5())
    study = ctopt.convergence(method, curved, W0, 2)
    assert study.order == pytest.approx(5, abs=0.2) and study.slope > study.order
    assert f"the plain slope is {study.slope:.2f}" in repr(study)
