"""The time until the objective falls below a level, beside Diffrax's own events."""

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import peers
import workloads
from flows import EXPLICIT, race

import ctopt

ALPHA, BETA, T1 = 0.5, 0.1, 100.0


@eqx.filter_jit
def _with_event(field, solver, f, w0, level, tolerance):
    signal = lambda t, y, args, **_: f(y[0]) - level
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        0.0,
        T1,
        None,
        peers.start_for(field, peers.at_rest(w0), (f, ALPHA, BETA)),
        (f, ALPHA, BETA),
        stepsize_controller=diffrax.PIDController(tolerance, tolerance / 100),
        event=diffrax.Event(signal, optx.Newton(tolerance, tolerance)),
        throw=False,
    )
    return solution.ts


def events():
    flow = ctopt.ISHD(ALPHA, BETA)
    f, w0 = workloads.logistic(2000, 200)
    level = f(ctopt.simulate(flow, f, w0, 20.0).w)

    def ours(tolerance):
        until = lambda t, w, v: f(w) - level
        path = ctopt.simulate(flow, f, w0, T1, ts=[T1], rtol=tolerance, until=until)
        return np.atleast_1d(path.t)

    def peer(field, solver):
        return lambda tolerance: _with_event(
            field, solver, f, w0, level, jnp.asarray(tolerance)
        )

    others = {
        f"{form} {type(solver).__name__}": peer(field, solver)
        for form, field in peers.FORMS.items()
        for solver in EXPLICIT
    }
    exact = np.asarray(others["printed Dopri8"](1e-13))
    race("time until f is below a level, logistic", ours, others, exact, 1e-6)
