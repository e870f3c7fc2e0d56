"""What the gallery's scripts share. Each saves one figure in the current folder."""

import sys
from pathlib import Path

import jax
from matplotlib import pyplot
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale

jax.config.update("jax_enable_x64", True)

SMALL = "--small" in sys.argv  # A quick run, for the tests.


def breast_cancer():
    features, labels = load_breast_cancer(return_X_y=True)
    return scale(features), labels


def panels(count):
    size = 4.6 * count + 0.6, 3.8
    return pyplot.subplots(1, count, figsize=size, layout="constrained")[1]


def save(script):
    pyplot.savefig(Path(script).with_suffix(".png").name, dpi=110)
