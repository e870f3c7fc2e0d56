"""The error study, compilation included, and the cost of derivations."""

import diffrax
import jax
import numpy as np
import peers
import sympy
import workloads
from measure import enter, report, seconds

import ctopt


def _cold(call):
    def run():
        jax.clear_caches()
        return call()

    return run


def error_study():
    (f, w0), t1 = workloads.logistic(500, 30), 5.0
    solvers, counts = (
        (diffrax.Heun(), diffrax.Bosh3(), diffrax.Tsit5()),
        2 ** np.arange(3, 11),
    )
    start, args = peers.at_rest(w0), (f, 0.5, 0.1)

    def plain_loop(as_step):
        exact = peers.diffrax_solve(
            peers.ishd_field, diffrax.Dopri8(), start, args, t1, 1e-13
        )
        term, errors = diffrax.ODETerm(peers.ishd_field), []
        for solver in solvers:
            for n in map(int, counts):
                h = as_step(t1 / n)
                solution = diffrax.diffeqsolve(term, solver, 0.0, t1, h, start, args)
                errors.append(np.linalg.norm(solution.ys[0][0] - exact))
        return errors

    methods = [ctopt.Method(ctopt.ISHD(0.5, 0.1), solver) for solver in solvers]
    study = lambda: [
        s.errors
        for s in ctopt.convergence(methods, f, w0, t1, steps=t1 / counts).values()
    ]
    ours = enter("ctopt", _cold(study))
    for name, as_step in ("plain loop", float), ("loop with array steps", np.asarray):
        peer = enter(name, _cold(lambda as_step=as_step: plain_loop(as_step)))
        report("error study, 3 solvers × 8 steps, cold", ours, peer, budget=0)


def derivations():
    mu = sympy.Symbol("mu")
    methods = (
        ctopt.optimistic(),
        ctopt.heavy_ball(mu),
        ctopt.nesterov(mu),
        ctopt.nesterov(),
    )
    for method in methods:
        time = seconds(lambda method=method: str(ctopt.derive(method, 4).reduced()))
        print(f"| `derive` {method.label}, r = 4 | | | | {time:.2f} s | | |")
    f, w0 = workloads.logistic(2000, 200)
    method, repeats = ctopt.Method(ctopt.ISHD(0.5, 0.1), ctopt.LookaheadEuler()), 100
    for r in 1, 4:
        # Euler takes one evaluation of the derived field a step.
        field = ctopt.Method(ctopt.derive(method, r).flow(0.01), diffrax.Euler())
        run = lambda m, n: lambda: ctopt.iterate(m, f, w0, 0.01, n, every=n).w
        ours = enter("ctopt", run(field, repeats))
        peer = enter(f"{r + 2} steps", run(method, (r + 2) * repeats))
        report(f"from-code field at resolution {r}", ours, peer)
