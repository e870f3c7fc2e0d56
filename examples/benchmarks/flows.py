"""`simulate` beside other integrators: smooth, stiff and small flows."""

from importlib.util import find_spec

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import peers
import scipy.linalg
import workloads
from jax.flatten_util import ravel_pytree
from measure import ON_GPU, enter_at_accuracy, report
from sklearn.datasets import load_breast_cancer

import ctopt

EXPLICIT = diffrax.Tsit5(), diffrax.Dopri8()


def with_ctopt(flow, f, w0, t1):
    def solve(tolerance):
        w = ctopt.simulate(flow, f, w0, t1, ts=[t1], rtol=tolerance).w
        return w if isinstance(w, jax.Array) else ravel_pytree(w)[0]

    return solve


def enter_all(contenders, exact, target):
    return [
        enter_at_accuracy(name, solve, exact, target)
        for name, solve in contenders.items()
    ]


def race(work, ours, others, exact, target):
    return report(work, *enter_all({"ctopt": ours, **others}, exact, target))


def diffrax_peers(solvers, *problem):
    field, *rest = problem
    return {type(s).__name__: peers.with_diffrax(field, s, *rest) for s in solvers}


def hessian_free_peers(solvers, field, *rest):
    if field is not peers.ishd_field:
        return {}
    found = diffrax_peers(solvers, peers.hessian_free_field, *rest)
    return {f"Hessian-free {name}": solve for name, solve in found.items()}


def smooth():
    problems = {
        "logistic regression": workloads.logistic(
            *((20000, 2000) if ON_GPU else (2000, 200))
        ),
        "tanh network": workloads.network(*((4096, 1024) if ON_GPU else (256, 64))),
    }
    alpha, beta, t1, ratios = 0.5, 0.1, 20.0, []
    for name, (f, w0) in problems.items():
        problem = peers.ishd_field, peers.at_rest(w0), (f, alpha, beta), t1
        exact = diffrax_peers(EXPLICIT[1:], *problem)["Dopri8"](1e-13)
        for target in 1e-4, 1e-8:
            jax.clear_caches()
            others = diffrax_peers(EXPLICIT, *problem)
            if name == "tanh network" and find_spec("torchdiffeq"):
                for method in "dopri5", "dopri8":
                    others[f"torchdiffeq {method}"] = peers.with_torchdiffeq(
                        w0, f.inputs, f.targets, alpha, beta, t1, method
                    )
            ours = with_ctopt(ctopt.ISHD(alpha, beta), f, w0, t1)
            entry, *printed = enter_all({"ctopt": ours, **others}, exact, target)
            free = enter_all(hessian_free_peers(EXPLICIT, *problem), exact, target)
            work = f"ISHD, {name}, {target:.0e}"
            ratios.append([report(work, entry, *group) for group in (printed, free)])
    for form, mean in zip(peers.FORMS, np.exp(np.log(ratios).mean(0)), strict=True):
        print(f"| geometric mean, {form} | | **{mean:.2f}×** | | | | |")


def _stiff_flows(w0):
    yield "gradient flow", ctopt.GradientFlow(), peers.gradient_field, (w0,)
    yield "ISHD", ctopt.ISHD(1.0, 0.1), peers.ishd_field, peers.at_rest(w0)


def stiff_middle():
    stiff_large(500)


def stiff_large(n=2000):
    t1 = 10.0
    f = ctopt.problems.Quadratic(np.geomspace(0.1, 1e5, n), key=jax.random.key(0))
    w0, hessian, eye = jnp.ones(n), np.asarray(f.hessian), np.eye(n)
    curvatures, basis = np.linalg.eigh(hessian)
    for name, flow, field, y0 in _stiff_flows(w0):
        if len(y0) == 1:
            jacobian, decay = -hessian, np.exp(-curvatures * t1)
        else:
            jacobian = np.block([[0 * eye, eye], [-hessian, -eye - 0.1 * hessian]])
            modes = np.array([[[0, 1], [-c, -1 - 0.1 * c]] for c in curvatures])
            decay = scipy.linalg.expm(modes * t1)[:, 0, 0]
        exact = basis @ (decay * (basis.T @ w0))
        problem = y0, (f, 1.0, 0.1), t1
        others = {
            "BDF": peers.with_scipy(field, "BDF", *problem, jacobian),
            "LSODA": peers.with_scipy(
                field, "LSODA", *problem, lambda t, y, j=jacobian: j
            ),
        }
        # Diffrax's solvers take minutes on ISHD here, and its explicit ones on both.
        if len(y0) == 1:
            others |= diffrax_peers([diffrax.Kvaerno5()], field, *problem)
        race(
            f"stiff {name}, {n:,} unknowns",
            with_ctopt(flow, f, w0, t1),
            others,
            exact,
            1e-4,
        )


def stiff_small():
    f = ctopt.problems.LogisticRegression(*load_breast_cancer(return_X_y=True), 1e-3)
    w0, t1 = jnp.zeros(30), 10.0
    for name, flow, field, y0 in _stiff_flows(w0):
        problem = y0, (f, 1.0, 0.1), t1
        exact = peers.with_scipy(field, "Radau", *problem)(1e-10)
        solvers = diffrax.Tsit5(), diffrax.Kvaerno3(), diffrax.Kvaerno5()
        others = {m: peers.with_scipy(field, m, *problem) for m in ("BDF", "LSODA")}
        others |= diffrax_peers(solvers, field, *problem)
        others |= hessian_free_peers(solvers, field, *problem)
        race(
            f"stiff {name}, breast cancer",
            with_ctopt(flow, f, w0, t1),
            others,
            exact,
            1e-4,
        )


def rosenbrock():
    f, alpha, beta, t1 = ctopt.problems.Rosenbrock(), 1.0, 0.01, 10.0
    for n in 100, 2:
        w0 = jnp.resize(jnp.array([-1.2, 1.0]), n)
        problem = peers.at_rest(w0), (f, alpha, beta), t1
        scipy_solve = peers.with_scipy(peers.ishd_field, "DOP853", *problem)
        exact, ours = scipy_solve(1e-13), with_ctopt(ctopt.ISHD(alpha, beta), f, w0, t1)
        others = {"SciPy": scipy_solve}
        if find_spec("heyoka"):
            others["heyoka"] = peers.with_heyoka(w0, alpha, beta, t1)
        race(f"{n}-D Rosenbrock", ours, others, exact, 1e-8)
        jax.clear_caches()
        others = diffrax_peers(EXPLICIT, peers.ishd_field, *problem)
        others |= hessian_free_peers(EXPLICIT, peers.ishd_field, *problem)
        race(f"{n}-D Rosenbrock, against Diffrax", ours, others, exact, 1e-8)
