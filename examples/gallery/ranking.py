"""Flows × solvers on real data, ranked per gradient, each at its best step."""

import diffrax
import numpy as np
import optax
from common import SMALL, breast_cancer, panels, save

import ctopt

f, w0 = ctopt.problems.LogisticRegression(*breast_cancer(), l2=1e-3), np.zeros(30)
budget, steps = 240, np.geomspace(1e-3, 100, 16 if SMALL else 101)
flows = {
    "α = 3/t": ctopt.su_boyd_candes(),
    "Polyak": ctopt.polyak(1e-3),
    "α = 0.07, β = 0.5": ctopt.ISHD(0.07, 0.5),
}
solvers = [ctopt.LookaheadEuler(), ctopt.SymplecticEuler(), ctopt.ConformalLeapfrog()]
solvers = solvers[:1] if SMALL else [*solvers, diffrax.Heun(), diffrax.Tsit5()]
methods = {
    f"{name}, {type(solver).__name__}": ctopt.Method(flow, solver)
    for name, flow in flows.items()
    for solver in solvers
}
methods["Nesterov"] = ctopt.nesterov()
methods["Nesterov, gradient restart"] = ctopt.nesterov(restart="gradient")
methods["Adam"] = ctopt.from_optax(optax.adam)


def best_result(method):
    start, first = ctopt.iterate(method, f, w0, 1e-3, 1).grads_spent
    count = int((budget - start) // (first - start))
    run = lambda step: ctopt.iterate(
        method, f, w0, step, count, every=count, throw=False
    )
    norms = np.nan_to_num(ctopt.sweep(run, steps).gradient_norms[:, -1], nan=np.inf)
    return norms.min(), steps[norms.argmin()]


ranking = sorted((*best_result(method), name) for name, method in methods.items())
for norm, step, name in ranking:
    print(f"{norm:.1e}  at step {step:<8.3g} {name}")
norms, _, names = zip(*ranking[::-1], strict=True)
ax = panels(1)
ax.figure.set_size_inches(7, 4.6)
ax.semilogx(norms, names, "o")
ax.grid(axis="y", color="0.92")
ax.set_xlabel(rf"$\|\nabla f\|$ after {budget} gradients")
save(__file__)
