import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from scipy.integrate import solve_ivp

import ctopt

from ..support import W0, bowl, close, curved, curved_gradient, curved_hessian

FLOW = ctopt.su_boyd_candes()
SPEED, GRADIENT = 2.29991033, 3.83170597


def test_speed_restarts():
    path = ctopt.simulate(
        FLOW, bowl, 1.0, 5, restart="speed", ts=[1, SPEED, SPEED + 1, 2 * SPEED]
    )
    close(path.restart_times, [SPEED, 2 * SPEED], 1e-6)
    close(
        path.ws, [0.88010117, 0.46948665, 0.46948665 * 0.88010117, 0.46948665**2], 1e-6
    )
    close(path.vs[2], 0.46948665 * path.vs[0], 1e-6)


@pytest.mark.parametrize("rule", ["gradient", "function"])
def test_a_restart_at_the_minimizer_does_not_fire_again(rule):
    path = ctopt.simulate(FLOW, bowl, 1.0, 5000, restart=rule)
    close(path.restart_times[0], GRADIENT, 1e-6)
    assert np.all(np.diff(path.restart_times) > 1) and len(path.restart_times) < 5
    close(path.w, 0, 1e-8)


def test_with_varying_hessian_damping_against_scipy():
    def field(t, y):
        w, v = y[:3], y[3:]
        return np.append(
            v, -0.3 * v - t / 9 * curved_hessian(w) @ v - curved_gradient(w)
        )

    slowing = lambda t, y: y[3:] @ field(t, y)[3:]
    slowing.terminal, slowing.direction = True, -1
    w, times = W0, [0.0]
    for _ in range(3):
        leg = solve_ivp(
            field, (0, 9), np.append(w, 0 * w), events=slowing, rtol=1e-12, atol=1e-13
        )
        w, times = leg.y[:3, -1], [*times, times[-1] + leg.t[-1]]
    flow = ctopt.ISHD(0.3, lambda t: t / 9)
    path = ctopt.simulate(flow, curved, W0, times[-1] + 0.5, restart="speed")
    close(path.restart_times, times[1:], 1e-6)


def test_under_jit_and_vmap():
    run = lambda c: ctopt.simulate(FLOW, lambda w: c * bowl(w), 1.0, 3, restart="speed")
    batch = jax.jit(jax.vmap(run))(jnp.array([0.25, 1.0, 4.0]))
    expected = [[np.inf] * 3, [SPEED, np.inf, np.inf], [SPEED / 2, SPEED, np.inf]]
    close(batch.restart_times[:, :3], expected, 1e-6)
    assert batch.ok.all() and np.isfinite(batch.ws).all()


def test_in_float32():
    path = ctopt.simulate(FLOW, bowl, np.float32(1), 5, restart="speed")
    close(path.restart_times, [SPEED, 2 * SPEED], 1e-3)
    assert path.ws.dtype == "float32"


@pytest.mark.parametrize("rule", ["speed", "gradient"])
def test_a_run_resumed_at_or_just_before_a_restart(rule):
    run = lambda t1: ctopt.simulate(
        ctopt.su_boyd_candes(), f, [1, 0.2], t1, restart=rule
    )
    f = ctopt.problems.Quadratic([0.15, 2.6])
    whole = run(30)
    for due in whole.restart_times[:2]:
        for lead in 1e-2, 1e-4, 1e-15, 0, -1e-15, -1e-6:
            close(ctopt.resume(run(due - lead), t1=30).w, whole.w, 1e-7)


def test_restarts_go_on_as_the_path_falls_to_zero():
    run = lambda t1: ctopt.simulate(ctopt.su_boyd_candes(), f, w0, t1, restart="speed")
    f, w0 = lambda w: w**2 / 2, np.float32(1)
    period = 2.299910330  # The first peak of the speed, 2·J₂(t)/t.
    bessel = lambda t: 2 * scipy.special.j1(t) / t
    path = run(60)
    assert len(path.restart_times) == 26
    close(float(path.w) / (bessel(period) ** 26 * bessel(60 - 26 * period)), 1, 2e-3)
