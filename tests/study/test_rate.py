import numpy as np
import pytest
import scipy.special

import ctopt

T = np.linspace(0, 100, 4001)


@pytest.mark.parametrize(
    "values, kind, rate",
    [
        (3 / (T + 0.01) ** 2, "power", 2),
        ((scipy.special.j1(T) / (T + 1e-9)) ** 2, "power", 3),
        (np.exp(-0.2 * T) * np.cos(T) ** 2, "exponential", 0.2),
        (np.exp(-2 * T) + 1e-17, "exponential", 2),
        (np.exp(-T).astype("float32") + 1e-8, "exponential", 1),
        (
            np.exp(-0.1 * T + 0.05 * np.random.default_rng(0).normal(size=len(T))),
            "exponential",
            0.1,
        ),
    ],
)
def test_known_rates(values, kind, rate):
    fit = ctopt.fit_rate(T, values)
    assert fit.kind == kind and fit.rate == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize(
    "values",
    [
        np.exp(-np.sqrt(T)),
        1 + np.exp(-T),
        ((1 + 2 * T) ** 2 * np.exp(-4 * T) + 1e-11).astype("float32"),
        np.exp(T / 50),
        np.cos(T) ** 2,
        np.exp(-T) - 0.5,
        0 * T,
        np.nan * T,
        np.exp(-T / 9) + 1e-3,
    ],
)
def test_it_declines(values):
    fit = ctopt.fit_rate(T, values)
    assert (
        fit.kind is None and fit.rate is None and fit.advice in str(fit) and fit.advice
    )
