"""`compare` and `convergence` with a key."""

import numpy as np
import pytest

import ctopt

from .example import CURVED, KEY, SGD, W0, least_squares


def test_a_comparison_has_the_exact_moments_within_its_error_bars():
    result = ctopt.compare(
        SGD, least_squares(), W0, 0.1, 10, key=KEY, max_samples=30_000
    )
    exact = [
        (result.method, 0.6960639713, 0.0821228144),
        (result.equations[0], 0.7222357529, 0.0755820655),
        (result.equations[1], 0.6982764599, 0.0815788976),
    ]
    for moments, value, spread in exact:
        assert abs(moments.value[-1] - value) < 4 * moments.value_error[-1] < 0.006
        assert abs(moments.spread[-1] - spread) < 4 * moments.spread_error[-1] < 0.006
    assert result.iterates[-1] == pytest.approx([0.7453580487, -0.0664115032], abs=2e-3)
    for y in None, "spread", 0:
        assert len(ctopt.plot.comparison(result, y=y).collections) == 3
    assert "tr Cov" in repr(result)


@pytest.mark.parametrize("resolution", [0, 1])
def test_weak_orders_far_from_a_quadratic(resolution):
    options = {"resolution": resolution, "key": KEY, "max_samples": 200_000}
    study = ctopt.convergence(SGD, CURVED, 2.5, 2, steps=[0.5, 0.25, 0.125], **options)
    assert study.order == pytest.approx(resolution + 1, abs=0.3)
    assert resolution or study.spread.order == pytest.approx(2, abs=0.3)
    assert "weak order" in repr(study)
    ctopt.plot.convergence(study)


def test_shuffled_rows_have_order_two_and_a_variance_of_order_three():
    f = least_squares("shuffle")
    study = ctopt.convergence(SGD, f, W0, 1, resolution=1, key=KEY)
    orders = [x.order for x in (study.mean, study.value, study.spread)]
    assert orders == pytest.approx([2, 2, 3], abs=0.2)


def test_noise_is_never_fitted():
    steps = np.array([4, 2, 1]) / 1000
    options = {"resolution": 1, "key": KEY, "max_samples": 100}
    study = ctopt.convergence(SGD, CURVED, 2.5, 0.5, steps=steps, **options)
    assert study.order is study.value.order is study.spread.order is None
    assert "Noise hides" in study.advice
