"""The scripts that a careful user would write without ctopt."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp


def ishd_field(t, y, args):
    """ISHD as it is printed, with one fused Hessian-vector product."""
    (w, v), (f, alpha, beta) = y, args
    g, hv = jax.jvp(jax.grad(f), (w,), (v,))
    return v, jax.tree.map(lambda v, hv, g: -alpha * v - beta * hv - g, v, hv, g)


def hessian_free_field(t, y, args):
    """ISHD in u = v + β∇f, as an expert would write it."""
    (w, u), (f, alpha, beta) = y, args
    g = jax.grad(f)(w)
    v = jax.tree.map(lambda u, g: u - beta * g, u, g)
    return v, jax.tree.map(lambda v, g: -alpha * v - g, v, g)


def hessian_free_start(y0, args):
    (w, v), (f, _, beta) = y0, args
    return w, jax.tree.map(lambda v, g: v + beta * g, v, jax.grad(f)(w))


def start_for(field, y0, args):
    return hessian_free_start(y0, args) if field is hessian_free_field else y0


FORMS = {"printed": ishd_field, "Hessian-free": hessian_free_field}


def gradient_field(t, y, args):
    return (-jax.grad(args[0])(y[0]),)


def diffrax_solve(field, solver, y0, args, t1, tolerance):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        solver,
        0.0,
        t1,
        None,
        start_for(field, y0, args),
        args,
        stepsize_controller=diffrax.PIDController(tolerance, tolerance / 100),
        max_steps=10**7,
        throw=False,
    )
    return ravel_pytree(solution.ys[0])[0]


def with_diffrax(field, solver, y0, args, t1):
    # Plain `jit` has the lowest cost per call. The data stay arguments.
    arrays, rest = eqx.partition(args, eqx.is_array)

    @jax.jit
    def solve(y0, arrays, tolerance):
        return diffrax_solve(
            field, solver, y0, eqx.combine(arrays, rest), t1, tolerance
        )

    arrays = jax.device_put(arrays)
    return lambda tolerance: solve(y0, arrays, tolerance)


def with_scipy(field, method, y0, args, t1, jacobian=None):
    """SciPy on a compiled field, with the exact Jacobian for its stiff methods."""
    flat, unravel = ravel_pytree(y0)
    slope = lambda z: ravel_pytree(field(0.0, unravel(z), args))[0]
    compiled, derivative = jax.jit(slope), jax.jit(jax.jacfwd(slope))
    if jacobian is None:
        jacobian = lambda t, z: np.asarray(derivative(z))
    options = {} if method == "DOP853" else {"jac": jacobian}

    def solve(tolerance):
        solution = solve_ivp(
            lambda t, z: np.asarray(compiled(z)),
            (0, t1),
            np.asarray(flat),
            method,
            t_eval=[t1],
            rtol=tolerance,
            atol=tolerance / 100,
            **options,
        )
        return solution.y[: len(y0[0]), -1]

    return solve


def with_heyoka(w0, alpha, beta, t1):
    """ISHD on Rosenbrock's function by Taylor series, in Hessian-free variables."""
    import heyoka

    n = len(w0)
    w, u = (heyoka.make_vars(*(f"{name}{i}" for i in range(n))) for name in "wu")
    g = [0.0] * n
    for i in range(n - 1):
        gap = w[i + 1] - w[i] ** 2
        g[i], g[i + 1] = g[i] - 400 * gap * w[i] - 2 * (1 - w[i]), 200 * gap
    v = [u[i] - beta * g[i] for i in range(n)]
    system = [
        *zip(w, v, strict=True),
        *((u[i], -alpha * v[i] - g[i]) for i in range(n)),
    ]
    w0 = np.asarray(w0)
    start = np.concatenate([w0, beta * heyoka.cfunc(g, w, compact_mode=True)(w0)])
    integrators = {}

    def solve(tolerance):
        if tolerance not in integrators:
            integrators[tolerance] = heyoka.taylor_adaptive(
                system, start, tol=tolerance, compact_mode=n > 10
            )
        integrator = integrators[tolerance]
        integrator.time, integrator.state[:] = 0.0, start
        integrator.propagate_until(t1)
        return integrator.state[:n].copy()

    return solve


def with_torchdiffeq(layers, inputs, targets, alpha, beta, t1, method):
    """ISHD on the benchmark's tanh network, in PyTorch."""
    import torch
    from torchdiffeq import odeint

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensor = lambda x: torch.tensor(np.array(x), device=device)
    x, y, w0 = tensor(inputs), tensor(targets), tuple(map(tensor, layers))

    def loss(w):
        hidden = x
        for matrix in w[:-1]:
            hidden = torch.tanh(hidden @ matrix)
        return torch.mean((hidden @ w[-1] - y) ** 2)

    def field(t, state):
        w, v = state[: len(w0)], state[len(w0) :]
        g, hv = torch.func.jvp(torch.func.grad(loss), (tuple(w),), (tuple(v),))
        return *v, *(
            -alpha * a - beta * b - c for a, b, c in zip(v, hv, g, strict=True)
        )

    def solve(tolerance):
        start, times = (*w0, *map(torch.zeros_like, w0)), tensor([0.0, t1])
        options = {"rtol": tolerance, "atol": tolerance / 100, "method": method}
        rows = odeint(field, start, times, **options)[: len(w0)]
        return torch.cat([row[-1].flatten() for row in rows]).cpu().numpy()

    return solve


def at_rest(w0):
    return w0, jax.tree.map(jnp.zeros_like, w0)
