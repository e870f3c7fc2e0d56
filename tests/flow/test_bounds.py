"""The published rates, along simulated paths."""

import jax.numpy as jnp
import numpy as np
import pytest

import ctopt

from ..support import W0, close, curved

# With curvatures spread over many scales, the worst-case rates are nearly attained.
SPECTRUM = np.geomspace(1e-6, 1, 60)
F, START = ctopt.problems.Quadratic(SPECTRUM), np.ones(60)


def test_su_boyd_candes():
    for f, w0 in (F, START), (curved, W0):
        path = ctopt.simulate(ctopt.su_boyd_candes(), f, w0, 100)
        assert np.all(path.values * path.ts**2 <= 2 * w0 @ w0)


def test_nag_sc():
    m, s = 0.1, 0.05
    f = lambda w: curved(w) + m * jnp.sum(w**2) / 2
    path = ctopt.simulate(ctopt.shi_nag_sc(m, s), f, W0, 60)
    assert np.all(path.values <= 2 * W0 @ W0 / s * np.exp(-np.sqrt(m) * path.ts / 4))


@pytest.mark.parametrize(
    "flow, t0, t1, power",
    [
        (ctopt.su_boyd_candes(), 0, 200, 2),
        (ctopt.attouch(0.1), 1, 200, 2),
        (ctopt.shi_nag_c(0.01), 0.15, 200, 2),
        (ctopt.wibisono(3), 0, 40, 3),
    ],
)
def test_power_laws(flow, t0, t1, power):
    path = ctopt.simulate(flow, F, START, t1, t0=t0, ts=np.linspace(t0, t1, 2000))
    rate = ctopt.fit_rate(path.ts, path.values)
    assert rate.kind == "power"
    assert rate.rate == pytest.approx(power, abs=0.1)


def test_energy_falls_by_what_the_damping_takes():
    flow = ctopt.ISHD(0.5, 0.2, 2.0)
    save = lambda t, w, v: (flow.energy(t, w, v, F), 0.5 * v @ v + 0.4 * F(v))
    path = ctopt.simulate(flow, F, START, 5, ts=np.linspace(0, 5, 4001), save=save)
    energy, loss_rate = path.saved
    close(energy[0], 2 * F(START))
    assert np.all(np.diff(energy) <= 0)
    close(energy[0] - energy[-1], np.trapezoid(loss_rate, path.ts), 1e-6)
