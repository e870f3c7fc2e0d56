import jax.numpy as jnp
import numpy as np
import pytest

import ctopt

from ..support import W0, bowl, curved

FAMILY = [ctopt.problems.Quadratic([1, 9]), ctopt.problems.Quadratic([9, 1])]


@pytest.mark.parametrize("step", [0.01, 50.0])
def test_it_finds_the_optimal_step_even_from_a_diverging_one(step):
    tuned = ctopt.tune(ctopt.gradient_descent(), FAMILY, [1, 1], step, 100)
    # At the best step, 2/(1 + 9), the stiff mode's gradient is nine times the larger.
    steps = np.linspace(0.15, 0.21, 6001)
    best = steps[np.hypot((1 - steps) ** 100, 9 * (1 - 9 * steps) ** 100).argmin()]
    assert tuned.step == pytest.approx(best, rel=0.005)
    assert np.isinf(tuned.losses[0]) == (step == 50)


def test_it_never_returns_something_worse():
    tuned = ctopt.tune(
        ctopt.heavy_ball(0.25), FAMILY, [1, 1], 0.24, 30, trials=8, learning_rate=30
    )
    assert np.isinf(tuned.losses).any() and tuned.loss == tuned.losses.min()
    norm = lambda f: ctopt.iterate(
        tuned.method, f, [1, 1], tuned.step, 30
    ).gradient_norms[-1]
    assert np.mean(np.log10([norm(f) for f in FAMILY])) == pytest.approx(
        tuned.loss, abs=1e-3
    )


@pytest.mark.parametrize(
    "method, read",
    [
        (
            ctopt.Method(
                ctopt.ISHD(ctopt.Schedule([1, 1], 2), 0.1), ctopt.LookaheadEuler()
            ),
            lambda m: m.flow.alpha.values,
        ),
        (
            ctopt.extrapolated(ctopt.MovingAverage(0.5), 0.5),
            lambda m: m.solver.inertia.decay,
        ),
        (
            ctopt.heavy_ball(ctopt.Schedule([0.5, 0.5], 20)),
            lambda m: m.solver.momentum.values,
        ),
    ],
)
def test_it_learns_schedules_and_inertia(method, read, capfd):
    tuned = ctopt.tune(method, [curved, bowl], W0, 0.05, 20, trials=60, progress=True)
    assert tuned.loss < tuned.losses[0] - 1 and "100%" in capfd.readouterr().err
    assert jnp.all(abs(read(tuned.method) - read(method)) > 1e-3)
