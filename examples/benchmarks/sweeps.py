"""`sweep` beside `jit(vmap(diffeqsolve))`."""

import jax
import jax.numpy as jnp
import numpy as np
import peers
import workloads
from flows import EXPLICIT, race
from measure import ON_GPU

import ctopt


def _race(name, f, starts, alphas):
    def peer(field, solver):
        def one(w0, alpha, tolerance):
            problem = peers.at_rest(w0), (f, alpha, 0.01), 10.0
            return peers.diffrax_solve(field, solver, *problem, tolerance)

        solve = jax.jit(jax.vmap(one, (0, 0, None)))
        return lambda tolerance: solve(starts, alphas, tolerance)

    def ours(tolerance):
        def run(w0, alpha):
            flow = ctopt.ISHD(alpha, 0.01)
            return ctopt.simulate(
                flow, f, w0, 10.0, ts=[10.0], rtol=tolerance, throw=False
            ).w

        return ctopt.sweep(run, starts, alphas)

    exact = peer(peers.ishd_field, EXPLICIT[1])(1e-12)
    others = {
        f"{form} {type(solver).__name__}": peer(field, solver)
        for form, field in peers.FORMS.items()
        for solver in EXPLICIT
    }
    race(f"{len(starts):,} runs, {name}", ours, others, np.asarray(exact), 1e-5)


def sweeps():
    rng, count = np.random.default_rng(0), 2**17 if ON_GPU else 4096
    starts = jnp.asarray(rng.uniform(-2, 2, (count, 2)))
    alphas = jnp.asarray(np.exp(rng.uniform(-2, 2, count)))
    _race("uneven (Rosenbrock)", ctopt.problems.Rosenbrock(), starts, alphas)
    quartic = lambda w: jnp.sum(jnp.array([1.0, 4.0]) * (w - 1) ** 2 + w**4 / 10)
    _race("even (2-D quartic)", quartic, starts, jnp.ones(count))
    _race("even (2-D quartic)", quartic, starts[:32], jnp.ones(32))
    starts = jnp.asarray(rng.normal(size=(count, 20)))
    _race(
        "even (logistic, 200 × 20)",
        workloads.logistic(200, 20)[0],
        starts,
        jnp.ones(count),
    )
