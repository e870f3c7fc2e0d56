"""A script's whole wait, from a cold start, beside Hessian-free Diffrax."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import peers
import workloads
from measure import seconds

import ctopt

ALPHA, BETA, T1, TOLERANCE = 1.0, 0.1, 10.0, 1e-9
ROUNDS = 2


def _with_ctopt(f, w0):
    return ctopt.simulate(ctopt.ISHD(ALPHA, BETA), f, w0, T1).ws


def _with_diffrax(f, w0):
    @jax.jit
    def solve(w0):
        args = f, ALPHA, BETA
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: peers.hessian_free_field(t, y, args)),
            diffrax.Dopri8(),
            0.0,
            T1,
            None,
            peers.hessian_free_start(peers.at_rest(w0), args),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, T1, 201)),
            stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE / 100),
        ).ys[0]

    return solve(w0)


def _compare(work, script):
    def cold(simulate):
        jax.clear_caches()
        return seconds(lambda: script(simulate))

    times = [[cold(_with_ctopt), cold(_with_diffrax)] for _ in range(ROUNDS)]
    ours, theirs = np.min(times, axis=0)
    print(f"| {work} | **{theirs / ours:.2f}×** | {ours:.2f} s / {theirs:.2f} s |")


def first_calls():
    print("| script | speed-up | first call |\n|---|---|---|")
    w0 = np.array([-1.0, 1.5])
    _compare("2-D Rosenbrock", lambda run: run(ctopt.problems.Rosenbrock(), w0))

    def ten_lambdas(run):
        quartic = lambda c: lambda w: jnp.sum(c * w**2 + w**4)
        return [run(quartic(1.0 + c), w0) for c in range(10)]

    _compare("ten objectives, each a `lambda`", ten_lambdas)
    for leaves in 60, 200:
        f, layers = workloads.residual_network(64, 16, depth=leaves)
        _compare(f"network of {leaves} leaves", lambda run, p=(f, layers): run(*p))
