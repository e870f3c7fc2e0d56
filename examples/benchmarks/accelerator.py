"""The rows that tell most on a GPU: a mid-sized run, and large networks."""

import jax
import numpy as np
import peers
import workloads
from flows import EXPLICIT, hessian_free_peers, race, with_ctopt
from measure import ON_GPU, enter, report

import ctopt

ALPHA, BETA = 0.5, 0.1
FLOW = ctopt.ISHD(ALPHA, BETA)
# Rows, width and depth.
NETWORKS = (
    [(1024, 128, 12), (4096, 1024, 2), (256, 4096, 2)] if ON_GPU else [(256, 64, 2)]
)


def mid_sized():
    f, w0 = workloads.logistic(2000, 200)
    problem = peers.ishd_field, peers.at_rest(w0), (f, ALPHA, BETA), 20.0
    others = hessian_free_peers(EXPLICIT, *problem)
    exact = np.asarray(others["Hessian-free Dopri8"](1e-13))
    race("ISHD, logistic, 1e-06", with_ctopt(FLOW, f, w0, 20.0), others, exact, 1e-6)


@jax.jit
def _gradients_alone(f, w0, count):
    def descend(_, w):
        return jax.tree.map(lambda x, g: x - 1e-6 * g, w, jax.grad(f)(w))

    with jax.default_matmul_precision("highest" if ON_GPU else "default"):
        return jax.lax.fori_loop(0, count, descend, w0)


def _beside_its_gradients(f, w0):
    run = lambda: ctopt.simulate(FLOW, f, w0, 5.0, ts=[5.0], rtol=1e-4)
    ours = enter("ctopt", lambda: run().w)
    count = run().num_grads
    alone = enter(f"its {count} gradients", lambda: _gradients_alone(f, w0, count))
    report(f"float32 network, {sum(x.size for x in w0):,} parameters", ours, alone)


def large_networks():
    for sizes in NETWORKS:
        network = workloads.network(*sizes)
        _beside_its_gradients(*jax.tree.map(lambda x: x.astype("float32"), network))
