import numpy as np
import pytest

import ctopt

from ..support import W0, bowl, close, curved

XY = ctopt.problems.bilinear_game()


def test_errors_have_their_closed_form():
    result, ks = (
        ctopt.compare(ctopt.gradient_descent(), bowl, 1.0, 0.1, 20),
        np.arange(21),
    )
    close(result.iterates, 0.9**ks)
    for resolution, rate in (0, 0.1), (1, 0.105):
        close(result.errors[resolution], abs(np.exp(-rate * ks) - 0.9**ks), 1e-9)
    assert result.start == 0 and not result.notes


def test_it_reports_its_conventions():
    result = ctopt.compare(
        ctopt.nesterov(), curved, W0, 1e-4, 400, resolutions=(0, 1, 2)
    )
    close(result.ts, 0.01 * np.arange(401))
    worst = [np.nanmax(errors) for errors in result.errors.values()]
    assert worst[0] > 10 * worst[1] > 100 * worst[2]
    for phrase in "δ = √γ = 0.01", "(k + 0.5)δ", "textbook", "iterate 50", "velocity":
        assert phrase in str(result)


def test_the_transient_is_waited_out_or_reported():
    method = ctopt.heavy_ball(0.9)
    long, short = (ctopt.compare(method, curved, W0, 1e-4, n) for n in (600, 20))
    assert 0.9**long.start < 1e-8 and not long.notes
    assert long.errors[1][-1] < long.errors[0][-1] / 10
    assert "transient lasts about" in short.notes[0]


def test_an_unstable_method_with_a_stable_ode():
    assert not ctopt.compare(
        ctopt.optimistic(), XY, [1, 0], 0.5, 20, resolutions=[1]
    ).notes
    result = ctopt.compare(ctopt.optimistic(), XY, [1, 0], 0.6, 20, resolutions=[1])
    assert "method is unstable at this step, while its ODE" in str(result)
    result = ctopt.compare(ctopt.gradient_descent(), bowl, 1.0, 3, 2000)
    assert "method is unstable at this step, while its ODE" in str(result)


def test_a_stable_method_with_an_unstable_ode():
    result = ctopt.compare(ctopt.proximal_point(), bowl, 1.0, 3, 4)
    assert result.notes == (
        "The method is stable at this step, while its ODE at resolution 1 is unstable.",
    )


def test_a_method_that_diverges_before_its_ode_can_start():
    with pytest.raises(RuntimeError, match="iterates diverged"):
        ctopt.compare(ctopt.nesterov(), curved, 3 * W0, 1.0, 100)
