"""The shapes that an accelerator gets. They are forced on the CPU, or only lowered."""

import diffrax
import jax
import numpy as np
import pytest

import ctopt

from ..support import VARYING, W0, close, curved, ishd_by_scipy, varying_coefficients

CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())


def nestings(function, *arguments):
    """Each loop and branch on a GPU, as the names of those around it and its own."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    functions = {op.name.value: op for op in lowered.compiler_ir().body.operations}

    def inside(operation, around):
        for block in (block for region in operation.regions for block in region.blocks):
            for op in block.operations:
                name = op.operation.name
                if name == "func.call":
                    yield from inside(functions[op.attributes["callee"].value], around)
                elif name == "stablehlo.case" and len(op.regions) == 1:  # No choice.
                    yield from inside(op, around)
                elif name in CONTROL_FLOW:
                    yield (*around, name)
                    yield from inside(op, (*around, name))

    return list(inside(functions["main"], ()))


@pytest.mark.parametrize("batched", [False, True])
def test_a_step_holds_no_branch_and_no_loop(batched):
    def run(w0):
        options = {"ts": [3.0], "solver": diffrax.Dopri8(), "throw": False}
        return ctopt.simulate(ctopt.ISHD(1.0, 0.1), curved, w0, 3.0, **options).ws

    found = nestings(jax.vmap(run), W0[None]) if batched else nestings(run, W0)
    in_a_step = [path for path in found if "stablehlo.while" in path[:-1]]
    assert ("stablehlo.while",) in found
    assert not in_a_step


def test_the_default_explicit_step_is_as_plain():
    flow = ctopt.su_boyd_candes()
    run = lambda w0: ctopt.simulate(flow, curved, w0, 3, ts=[3], throw=False).w
    # One loop alternates between the explicit steps and a branch to the stiff ones.
    loops = [path for path in nestings(run, W0) if path[:2] == CONTROL_FLOW[:1] * 2]
    assert loops == [("stablehlo.while", "stablehlo.while")]


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("rtol", [1e-5, 1e-9])
def test_stages_that_are_written_out(rtol):
    ts = np.linspace(0, 4, 9)
    path = ctopt.simulate(VARYING, curved, W0, 4, ts=ts, rtol=rtol)
    close(path.ws, ishd_by_scipy(varying_coefficients, 0 * W0, 0, ts)[0], 10 * rtol)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_sweep_that_sets_its_slow_and_stiff_members_aside():
    rounds = []

    def run(curvature, alpha):
        jax.debug.callback(rounds.append, curvature)
        f = lambda w: curvature * w**2 / 2
        return ctopt.simulate(ctopt.ISHD(alpha), f, 1.0, 10, ts=[10]).w

    curvatures = np.append(np.ones(58), [1e3, 1e3, 1e3, 2e3, 3e4, 1e5])
    alphas = np.append(np.full(63, 0.2), 1e6)
    ends = ctopt.sweep(run, curvatures, alphas)
    jax.effects_barrier()
    root = np.sqrt(alphas**2 / 4 - curvatures + 0j)
    slow, fast = -curvatures / (alphas / 2 + root), -alphas / 2 - root
    exact = (fast * np.exp(10 * slow) - slow * np.exp(10 * fast)) / (fast - slow)
    close(ends, exact.real, 1e-6)
    times_run = lambda curvature: list(map(float, rounds)).count(curvature)
    assert times_run(1.0) == 58
    assert times_run(3e4) > 1
    assert times_run(1e5) > 1
