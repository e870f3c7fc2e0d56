"""Accuracy depends on no unit, origin, start time or idle coordinate."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import ctopt
from ctopt.problems import Quadratic

from ..support import bowl, close

FLOW = ctopt.GradientFlow()
TURN = np.array([[0.6, 0.8], [-0.8, 0.6]])


def single(*numbers):
    return np.array(numbers, "float32")


def double_well(curvature):
    return lambda w: curvature * w[0] ** 2 / 2 + (w[1] ** 2 - 1) ** 2 / 4


def oscillator(curvature, alpha, t):
    return expm(t * np.array([[0, 1], [-curvature, -alpha]]))[0, 0]


@pytest.mark.parametrize("curvature", [0.01, 1e4])
@pytest.mark.parametrize(
    "dtype, decades, tolerance", [("float32", 8, 1e-3), ("float64", 15, 1e-6)]
)
def test_an_escape_from_a_saddle(curvature, dtype, decades, tolerance):
    w0 = np.array([1, 10.0**-decades], dtype)
    path = ctopt.simulate(FLOW, double_well(curvature), w0, decades * np.log(10))
    close(path.w[1], 0.5**0.5, tolerance)
    assert ("Rodas4" in path.solver) == (curvature > 1)


@pytest.mark.parametrize("curvature", [0.01, 1e4])
def test_an_escape_that_no_coordinate_shows(curvature):
    f = lambda w: double_well(curvature)(TURN @ w)
    path = ctopt.simulate(FLOW, f, TURN.T @ [1, 1e-11], 11 * np.log(10))
    close((TURN @ path.w)[1], 0.5**0.5, 2e-3)


def test_a_coordinate_that_decays_and_grows_again():
    field = ctopt.Operator(lambda w: jnp.stack([0 * w[0] - 1, (8 - w[0]) * w[1]]))
    close(ctopt.simulate(FLOW, field, single(0, 1), 16).w[1], 1, 5e-3)


def delayed(turn, stiffness):
    """The second coordinate falls by exp(turn²/2), and is back at t = 2·turn."""
    field = lambda w: [0 * w[0] - 1, (turn - w[0]) * w[1], stiffness * (w[2] - w[0])]
    return ctopt.Operator(lambda w: jnp.stack(field(w)))


@pytest.mark.parametrize("stiffness", [1.0, 1e5])
def test_regrowth_from_below_the_depth_that_is_usually_followed(stiffness):
    close(ctopt.simulate(FLOW, delayed(12, stiffness), [0, 1, 1], 24).w[1], 1, 1e-5)


def test_regrowth_that_cannot_be_followed_is_refused():
    with pytest.raises(RuntimeError, match="and then grew back"):
        ctopt.simulate(FLOW, delayed(12.5, 1.0), single(0, 1, 1), 25)
    with pytest.raises(RuntimeError, match="and then grew back"):
        ctopt.simulate(FLOW, delayed(20, 1e5), single(0, 1, 1), 40)

    def run(w0, **options):
        return ctopt.simulate(FLOW, delayed(12, 1.0), w0, 24, throw=False, **options)

    assert not jax.jit(run)(jnp.array([0.0, 1, 1])).ok
    close(run([0, 1, 1], atol=1e-50, rtol=1e-9).w[1], 1, 1e-5)


def test_a_coordinate_that_is_driven_back_from_zero():
    push = lambda t: jnp.maximum(t - 100, 0)
    field = ctopt.Operator(lambda w: jnp.stack([0 * w[0] - 1, w[1] - push(w[0])]))
    close(ctopt.simulate(FLOW, field, single(0, 1), 101).w[1], np.exp(-1), 1e-3)


WIDTH = 0.003
# Each rises by WIDTH between 0 and WIDTH, and is flat elsewhere.
RAMPS = {
    "clip": lambda w: jnp.clip(w, 0, WIDTH),
    "two kinks": lambda w: jax.nn.relu(w) - jax.nn.relu(w - WIDTH),
    "a distance": lambda w: jnp.where((2 * w - WIDTH) ** 2 < WIDTH**2, w, 0),
    "a table": lambda w: jnp.interp(w, np.array([0, WIDTH]), np.array([0, WIDTH])),
}


@pytest.mark.parametrize("ramp", RAMPS)
def test_a_narrow_strip_is_not_stepped_over(ramp):
    f = lambda w: jnp.sum(w - 0.9 * RAMPS[ramp](w))
    close(ctopt.simulate(FLOW, f, np.full(40, 3.0), 10).w, -7 + 9 * WIDTH, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bell", [lambda x: jnp.exp(-(x**2)), lambda x: 1 / (1 + x**2)])
def test_a_narrow_well_catches_the_path(bell, dtype):
    f = lambda w: w - 2 * WIDTH * bell(w / WIDTH)
    w = ctopt.simulate(FLOW, f, np.array(3, dtype), 10).w
    assert -WIDTH < w < 0
    close(jax.grad(f)(w), 0, 1e-3)


def test_a_narrow_well_among_many():
    centres = np.append(2.3, np.linspace(20, 30, 39))
    f = lambda w: -w - jnp.sum(jnp.exp(-(((w - centres) / 0.02) ** 2))) / 2
    close(ctopt.simulate(FLOW, f, -6.0, 20).w, 2.3004, 1e-5)


def test_a_strip_whose_error_estimate_happens_to_vanish():
    f = lambda w: -w + 0.008 * jax.scipy.special.erf((w - 3) / 0.01)
    close(ctopt.simulate(FLOW, f, np.float32(0), 10).w, 9.92732, 2e-4)


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("stiffness", [1.0, 1e5])
def test_regrowth_after_a_resume_is_refused(stiffness, is_stored):
    first = ctopt.simulate(FLOW, delayed(12, stiffness), [0, 1, 1], 12)
    with pytest.raises(RuntimeError, match="and then grew back"):
        ctopt.resume(first, t1=24, state=first.state if is_stored else None)


def test_an_escape_from_a_saddle_that_is_resumed():
    first = ctopt.simulate(FLOW, double_well(1e4), [1, 1e-15], 1)
    close(ctopt.resume(first, t1=15 * np.log(10)).w[1], 0.5**0.5, 1e-6)


def test_a_tiny_oscillation_is_no_stiffness():
    f = Quadratic([1e4, 2e4])
    path = ctopt.simulate(ctopt.ISHD(0.1), f, single(1e-6, 1e-6), 50)
    close(1e6 * path.w[1], oscillator(2e4, 0.1, 50), 2e-3)
    assert path.solver == "Tsit5"


def test_one_fast_coordinate_among_many_slow():
    f = Quadratic(np.append(100, np.full(100_000, 1e-3)))
    path = ctopt.simulate(ctopt.ISHD(0.1), f, np.ones(100_001, "float32"), 20, ts=[20])
    close(path.w[0], oscillator(100, 0.1, 20), 2e-4)


def test_a_late_start():
    path = ctopt.simulate(FLOW, Quadratic([1, 1e6]), single(1, 1), 101, t0=100)
    close(path.w, [np.exp(-1), 0], 1e-5)
    until = lambda t, w, v: abs(w[0] - 0.3) - 1e-3
    late = ctopt.simulate(FLOW, bowl, single(1), 1e6 + 20, t0=1e6, until=until)
    close(late.w, 0.301, 1e-6)


@pytest.mark.parametrize("origin", [0, 1000])
def test_restarts_around_any_origin(origin):
    f = lambda w: jnp.sum(single(0.01, 1) * (w - origin) ** 2) / 2
    w0 = single(1, 1) + origin
    path = ctopt.simulate(ctopt.su_boyd_candes(), f, w0, 40, restart="speed")
    close(path.restart_times, [2.300, 4.601, 6.906, 9.229, 11.641, 34.635], 0.05)


def test_noise_before_a_restart_does_not_hide_it():
    def first_five(origin):
        f = lambda w: jnp.sum(single(0.01, 1) * (w - origin) ** 2) / 2
        w0 = single(1, 1) + origin
        flow = ctopt.su_boyd_candes()
        return ctopt.simulate(flow, f, w0, 12, restart="speed").restart_times

    for origin in np.float32(range(100, 1100, 37)):
        close(first_five(origin), [2.300, 4.601, 6.906, 9.229, 11.641], 0.05)


def test_two_crossings_of_a_restart_in_one_step():
    f = Quadratic([1, 30])
    path = ctopt.simulate(ctopt.ISHD(0.1), f, [1, 0.069], 1, restart="gradient")
    close(path.restart_times[0], 0.40171, 1e-5)


def pulse(t):
    return jnp.exp(-(((t - 50) / 3) ** 2))


def window(t):
    return jnp.where((t > 3.2) & (t < 3.4), 1.0, 0.0)


def switched_on(t):
    return jnp.where(t < 1, 0.0, 1.0)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-5), ("float64", 1e-6)])
@pytest.mark.parametrize(
    "flow, curvature, t1, expected",
    [
        (ctopt.ISHD(1.0, gamma=pulse), 1, 100, -0.005931),
        (ctopt.ISHD(1.0, gamma=ctopt.Schedule(np.eye(101)[50], 100)), 1, 100, 0.158593),
        (ctopt.ISHD(0.1, window), 4, 10, 0.344408),
        (ctopt.ISHD(1.0, switched_on), 1, 2, 0.289114),
    ],
    ids=["pulse", "knot", "window", "jump"],
)
def test_features_of_a_coefficient(flow, curvature, t1, expected, dtype, tolerance):
    f = lambda w: curvature * w**2 / 2
    close(ctopt.simulate(flow, f, np.ones((), dtype), t1).w, expected, tolerance)


class Clocked(ctopt.AbstractFlow):
    rate: object

    def __call__(self, t, w, f):
        return self.rate(t) + 0 * w


@pytest.mark.parametrize(
    "rate, integral",
    [
        (lambda t: jnp.where(abs(t - 37) < 1e-3, 1e3, 0.0), 2),
        (lambda t: jnp.tanh(1e3 * (t - 37)) - jnp.tanh(1e3 * (t - 37.01)), 0.02),
        (lambda t: jnp.maximum(0, 1 - 1e4 * (t - 37) * (t - 37)), 0.04 / 3),
        (lambda t: jnp.where(t % 7 < 0.01, 1.0, 0.0), 0.15),
        (lambda t: jnp.where(jnp.sin(t) > np.cos(1e-3), 1.0, 0.0), 16 * 2e-3),
        (
            lambda t: jax.lax.cond(
                t < 37, lambda: 0 * t, lambda: 0 * t + (t < 37.1).astype(float)
            ),
            0.1,
        ),
    ],
    ids=["box", "edges", "cap", "comb", "crests", "branch"],
)
def test_pulses_in_a_users_flow(rate, integral):
    close(ctopt.simulate(Clocked(rate), bowl, 1.0, 100).w, 1 + integral, 1e-7)


@pytest.mark.parametrize(
    "solver", [diffrax.Heun(), ctopt.SymplecticEuler(), ctopt.ConformalLeapfrog()]
)
@pytest.mark.parametrize("jump_time", [1.0, 0.3])
def test_fixed_steps_across_a_jump_in_beta(solver, jump_time):
    flow = ctopt.ISHD(1.0, lambda t: switched_on(t / jump_time))
    before = expm(jump_time * np.array([[0, 1], [-1, -1]]))
    after = expm((2 - jump_time) * np.array([[0, 1], [-1, -2]]))
    method = ctopt.Method(flow, solver)
    run = ctopt.iterate(method, bowl, 1.0, 1e-3, 2000)
    close(run.w, (after @ before)[0, 0], 1e-3)

    optimizer = ctopt.to_optax(method, 1e-3)

    def train(_, carry):
        w, state = carry
        change, state = optimizer.update(w, state, w, value_fn=bowl)
        return w + change, state

    w = jnp.ones(())
    close(jax.lax.fori_loop(0, 2000, train, (w, optimizer.init(w)))[0], run.w, 1e-10)


def test_a_ripple_in_until():
    until = lambda t, w, v: w + 0.01 * jnp.sin(500 * t)
    ts = np.arange(1.5, 1.6, 1e-7)
    first = ts[np.argmax(np.cos(ts) + 0.01 * np.sin(500 * ts) < 0)]
    close(ctopt.simulate(ctopt.ISHD(0.0), bowl, 1.0, 9, until=until).t, first, 1e-6)


@jax.custom_vjp
def reverse_only(w):
    return jnp.sum(np.array([1, 1e6]) * w**2) / 2


reverse_only.defvjp(
    lambda w: (reverse_only(w), w), lambda w, ct: (ct * np.array([1, 1e6]) * w,)
)


def on_the_host(w):
    return jax.pure_callback(lambda w: np.array([1, 1e6]) * w, w, w)


@pytest.mark.parametrize("f", [reverse_only, ctopt.Operator(on_the_host)])
def test_a_stiff_problem_without_a_jacobian(f):
    close(ctopt.simulate(FLOW, f, [1, 1], 0.02).w, [np.exp(-0.02), 0], 1e-6)


def test_robertsons_reactions_at_a_loose_tolerance():
    def rates(y):
        first = 1e4 * y[1] * y[2] - 0.04 * y[0]
        return jnp.stack([first, -first - 3e7 * y[1] ** 2, 3e7 * y[1] ** 2])

    path = ctopt.simulate(
        FLOW, ctopt.Operator(lambda y: -rates(y)), [1, 0, 0], 40, rtol=1e-3
    )
    exact = solve_ivp(
        lambda t, y: np.asarray(rates(y)),
        (0, 40),
        [1.0, 0, 0],
        "LSODA",
        rtol=1e-7,
        atol=1e-12,
    )
    close(path.w / exact.y[:, -1], 1, 1e-3)


def test_a_turn_that_is_faster_than_the_rounding_of_t():
    rates = lambda w: [w[1], 1000 * (1 - w[0] ** 2) * w[1] - w[0]]
    field = ctopt.Operator(lambda w: -jnp.stack(rates(w)))
    exact = solve_ivp(
        lambda t, w: rates(w), (0, 3000), [2, 0], "LSODA", rtol=1e-9, atol=1e-12
    )
    close(ctopt.simulate(FLOW, field, single(2, 0), 3000).w[0], exact.y[0, -1], 2e-3)
    deep = lambda w: (jnp.prod(w) - 1) ** 2 / 2
    close(ctopt.simulate(FLOW, deep, np.full(6, 1e-2, "float32"), 1e8).w, 1, 1e-3)


def test_a_long_run_whose_gradient_underflows():
    path = ctopt.simulate(FLOW, lambda w: jnp.exp(-w[0]), single(0), 1e7)
    close(path.w, np.log1p(1e7), 1e-3)


@pytest.mark.parametrize(
    "flow, t1, expected",
    [
        (
            ctopt.ISHD(0.2, lambda t: 1 + 0.3 * jnp.arctan2(jnp.sin(t), jnp.cos(t))),
            5,
            -0.0616,
        ),
        (ctopt.ISHD(0.2, lambda t: 1 + 0.5 * jnp.arctan(jnp.tan(t))), 5, -0.0988),
        (ctopt.ISHD(0.2, lambda t: 1 / (1 + jnp.exp(-50 * (t - 2)))), 5, -0.09505),
        (
            ctopt.ISHD(1.0, gamma=lambda t: 10 * jnp.exp(-500 * (t * t - 14 * t + 49))),
            30,
            0.2182,
        ),
    ],
    ids=["angle", "sawtooth", "overflow", "expanded square"],
)
def test_features_that_are_written_in_other_ways(flow, t1, expected):
    close(ctopt.simulate(flow, bowl, single(1), t1).w, expected, 1e-3)


def test_fixed_steps_that_need_an_infinite_slope_of_beta():
    flow = ctopt.ISHD(0.2, jnp.sqrt)
    with pytest.raises(ValueError, match="infinite slope"):
        ctopt.iterate(ctopt.Method(flow, diffrax.Heun()), bowl, 1.0, 1e-3, 5000)
    run = ctopt.iterate(
        ctopt.Method(flow, ctopt.ConformalLeapfrog()), bowl, 1.0, 1e-3, 5000
    )
    close(run.w, -0.01415, 1e-4)


def test_failures_name_their_cause():
    with pytest.raises(RuntimeError, match="faster than this dtype can time"):
        ctopt.simulate(Clocked(jnp.tan), bowl, single(0), 2)
    with pytest.raises(ValueError, match="The flow is singular at t0 = 0"):
        ctopt.simulate(Clocked(lambda t: 3 / t), bowl, 1.0, 1)


def test_a_loosened_run_says_so():
    path = ctopt.simulate(FLOW, lambda w: abs(w[0]), single(1), 2)
    close(path.w, 0, 5 * float(path.rtol))
    assert path.ok and "loosened to 1e-04" in path.message and "loosened" in repr(path)


@pytest.mark.parametrize("solver", [diffrax.Tsit5(), ctopt.Rodas4()])
def test_a_field_without_a_slope_at_the_start(solver):
    path = ctopt.simulate(Clocked(jnp.sqrt), bowl, single(0), 1, solver=solver)
    close(path.w, 2 / 3, 1e-5)


@pytest.mark.parametrize("solver", [ctopt.Rodas4(), ctopt.Chebyshev()])
def test_stiff_solvers_on_several_terms(solver):
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda t, y, _: -y), diffrax.ODETerm(lambda t, y, _: t + 0 * y)
    )
    solution = diffrax.diffeqsolve(terms, solver, 0, 1, 1e-3, jnp.ones(()))
    close(solution.ys, 2 * np.exp(-1), 1e-6)


@pytest.mark.parametrize("dtype, rtol", [("float32", 1e-6), ("float64", 1e-14)])
def test_hessian_damping_from_rest_at_zero(dtype, rtol):
    rng = np.random.default_rng(0)
    f = ctopt.problems.LogisticRegression(
        rng.normal(size=(500, 30)), rng.integers(2, size=500)
    )
    flow = ctopt.ISHD(3.0, 1.0)
    assert ctopt.simulate(flow, f, np.zeros(30, dtype), 5, rtol=rtol).num_grads < 3000


def stiff_run(curvature, **options):
    f = lambda w: double_well(curvature)(TURN @ w)
    return ctopt.simulate(FLOW, f, TURN.T @ [1, 0.1], 5, ts=[0, 1, 5], **options)


@pytest.mark.parametrize("transform", ["jit", "vmap", "sweep"])
def test_a_stiff_flow_under_a_transformation(transform):
    curvatures = jnp.array([1e6, 1.0])
    path = {
        "jit": lambda: jax.jit(stiff_run)(1e6),
        "vmap": lambda: jax.vmap(stiff_run)(curvatures)[0],
        "sweep": lambda: ctopt.sweep(stiff_run, curvatures)[0],
    }[transform]()
    close((path.ws @ TURN.T)[:, 1], (1 + 99 * np.exp(-2 * path.ts)) ** -0.5, 1e-7)
    assert path.solver == "Dopri8, Rodas4"
    assert int(path.num_grads) < 2 * int(stiff_run(1e6).num_grads)


def test_a_stiff_flow_with_restarts():
    f = lambda w: Quadratic([1e6, 1.0])(TURN @ w)
    flow = ctopt.ISHD(0.1, 0.1)
    path = ctopt.simulate(flow, f, TURN.T @ [0, 1], 2, restart="speed")
    slow = ctopt.simulate(flow, bowl, 1.0, 2, restart="speed")
    close(path.restart_times, slow.restart_times, 1e-4)
    close((TURN @ path.w)[1], slow.w, 1e-4)
    assert path.num_grads < 20_000


@pytest.mark.parametrize("offset", [1e-5, 1e-8])
def test_a_stiff_flow_that_starts_beside_its_minimizer(offset):
    f = lambda w: (w[0] - 1) ** 2 / 2 + 1e8 * (w[1] - w[0]) ** 2 / 2
    path = ctopt.simulate(FLOW, f, [1 + offset] * 2, 0.5)
    close((path.w - 1) / offset, np.exp(-0.25), 1e-4)
    assert path.num_grads < 20_000


@pytest.mark.parametrize("solver, tolerance", [(None, 1e-4), (ctopt.Chebyshev(), 5e-3)])
def test_a_stiff_path_keeps_its_rate_as_it_falls_to_zero(solver, tolerance):
    f = lambda w: Quadratic(single(1, 1e4))(TURN.astype("float32") @ w)
    path = ctopt.simulate(FLOW, f, single(*TURN.T @ [1, 1]), 30, solver=solver)
    close(-np.log((TURN @ np.asarray(path.w))[0]) / 30, 1, tolerance)


def test_default_rows_that_round_onto_one_another():
    path = ctopt.simulate(FLOW, bowl, np.float32(1), 1e6 + 10, t0=1e6)
    close(path.ws, np.exp(1e6 - np.asarray(path.ts, float)), 1e-4)


def test_a_slow_decay_that_begins_after_a_fast_one_has_ended():
    path = ctopt.simulate(FLOW, Quadratic([1, 1e9]), single(1, 1), 30)
    close(float(path.w[0]) * np.exp(30), 1, 2e-3)


@pytest.mark.parametrize(
    "ramp", [RAMPS["clip"], lambda z: WIDTH * (1 + jnp.tanh(z / WIDTH)) / 2]
)
def test_narrow_strips_over_the_rows_of_a_data_set(ramp):
    rows = np.eye(30)[np.arange(60) % 30]
    shifts = np.linspace(-6, 2, 60)
    f = lambda w: jnp.sum(w) - 0.9 * jnp.sum(ramp(rows @ w - shifts))
    path = ctopt.simulate(FLOW, f, np.full(30, 3.0), 10)
    # Each coordinate is held up by two strips, and by as much as its own flow shows.
    alone = ctopt.simulate(FLOW, lambda w: w - 0.9 * ramp(w), 3.0, 10).w + 7
    assert alone > WIDTH
    close(path.w, -7 + 2 * alone, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_path_that_slides_steadily_along_kinks(dtype):
    f = lambda w: bowl(w - np.array([2, 0.3, -0.5], dtype)) + 3 * jnp.sum(abs(w))
    path = ctopt.simulate(FLOW, f, np.ones(3, dtype), 3)
    close(path.w, np.zeros(3), 5e-3)
    assert "loosened" in path.message


STEEP = {
    "root": lambda t, xp: xp.sqrt(xp.maximum(t - 1.25, 0)),
    "cube root": lambda t, xp: 1.5 + xp.cbrt(t - 1.25),
    "ramp": lambda t, xp: 1 + xp.tanh(1e4 * (t - 1.25)),
    "cliff": lambda t, xp: 1 + xp.tanh(1e6 * (t - 1.25)),
}


@pytest.mark.parametrize(
    "name, dtype, tolerance",
    [*((name, "float32", 5e-5) for name in STEEP), ("cliff", "float64", 1e-9)],
)
def test_a_beta_that_is_steep_against_the_rounding_of_t(name, dtype, tolerance):
    beta = STEEP[name]
    printed = lambda t, y: [y[1], -(1 + beta(t, np)) * y[1] - y[0]]
    y = [1, 0]
    for span in [(0, 1.25), (1.25, 3)]:
        y = solve_ivp(printed, span, y, "DOP853", rtol=1e-13, atol=1e-15).y[:, -1]
    flow = ctopt.ISHD(1.0, lambda t: beta(t, jnp))
    close(ctopt.simulate(flow, bowl, np.ones((), dtype), 3).w, y[0], tolerance)


def test_noise_in_a_fast_beta_does_not_shorten_the_steps():
    wave = lambda t: 0.01 + 0.01 * jnp.sin(100 * t)
    path = ctopt.simulate(ctopt.ISHD(0.01, wave), bowl, np.float32(1), 20)
    assert path.num_grads < 20_000


ROW_WELLS = {
    "bell": lambda r: -jnp.exp(-(r**2)),
    "sigmoid": jnp.tanh,
    "softplus": lambda r: jax.nn.softplus(r + 1) - jax.nn.softplus(r - 1),
}


@pytest.mark.parametrize("loss", ROW_WELLS.values(), ids=ROW_WELLS)
def test_a_feature_that_all_rows_of_a_large_data_set_share(loss):
    rows, targets = np.ones((6000, 1)), np.linspace(-0.5, 0.5, 6000)
    f = lambda w: w[0] + 0.1 * jnp.mean(loss(1e3 * rows @ w - targets)) / 1e3
    slope = jax.jit(jax.grad(f))
    field = lambda t, w: -np.asarray(slope(w))
    near = solve_ivp(field, (0, 0.1), [0.05], rtol=1e-11, atol=1e-13, max_step=1e-3)
    close(ctopt.simulate(FLOW, f, [3.0], 10).w, near.y[0, -1] - 6.95, 1e-7)


def test_a_large_hidden_layer_that_is_mostly_saturated():
    random = np.random.default_rng(0)
    inputs, labels = 30 * random.normal(size=(300, 2)), random.normal(size=300)
    w0 = random.normal(size=(2, 20))
    f = lambda w: jnp.mean((jnp.tanh(inputs @ w).mean(axis=1) - labels) ** 2)
    slope = jax.jit(lambda w: jax.grad(f)(w.reshape(2, 20)).ravel())
    field = lambda t, y: np.concatenate([y[40:], -np.asarray(slope(y[:40]))])
    y0 = np.concatenate([w0.ravel(), np.ones(40)])
    exact = solve_ivp(field, (0, 1), y0, rtol=1e-11, atol=1e-12, max_step=1e-3).y
    path = ctopt.simulate(ctopt.ISHD(0.0), f, w0, 1, v0=np.ones((2, 20)))
    close(path.w.ravel(), exact[:40, -1], 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_start_on_a_kink_whose_slope_is_that_of_the_other_side(dtype):
    f = lambda w: (w + 2) ** 2 / 2 + abs(w) / 2
    path = ctopt.simulate(FLOW, f, np.zeros((), dtype), 2)
    close(path.w, 1.5 * np.expm1(-2), 1e-6)


def test_a_lasso_path_that_slides_from_its_start():
    f = lambda w: bowl(w - np.array([-2, -0.1, 2])) + jnp.sum(abs(w)) / 2
    path = ctopt.simulate(FLOW, f, np.zeros(3), 2)
    close(path.w, 1.5 * np.expm1(-2) * np.array([1, 0, -1]), 1e-3)


@pytest.mark.parametrize("origin", [100, 1000])
def test_a_small_motion_far_out_beside_a_large_one(origin):
    f = lambda w: (w[0] - origin) ** 2 / 2 - 1000 * w[1]
    path = ctopt.simulate(ctopt.ISHD(0.1), f, single(origin + 1, 0), 30)
    close(path.w[0] - origin, oscillator(1, 0.1, 30), 1e-3)


@pytest.mark.parametrize("centre", [500, 5000])
def test_a_well_that_is_narrower_than_the_tolerance_holds_the_path(centre):
    f = lambda w: jnp.log1p(((w - centre) / 0.1) ** 2) - w
    close(ctopt.simulate(FLOW, f, np.float32(0), 1.1 * centre).w, centre, 0.1)


def test_a_beta_that_switches_at_the_start():
    end = lambda beta: ctopt.simulate(ctopt.ISHD(1.0, beta), bowl, 1.0, 3).w
    close(end(lambda t: jnp.where(t > 0, 0.5, 0)), oscillator(1, 1.5, 3), 1e-8)


def test_errors_within_a_loose_tolerance_are_no_lost_digits():
    f, w0 = ctopt.problems.Rosenbrock(), np.resize([-1.2, 1.0], 20)
    end = lambda rtol: ctopt.simulate(ctopt.ISHD(0.5, 0.01), f, w0, 20, rtol=rtol).w
    close(end(1e-2), end(1e-9), 2e-2)
