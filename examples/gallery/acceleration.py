"""Gradient descent falls as 1/k and Nesterov as 1/k², on a problem that forces both."""

import numpy as np
from common import panels, save

import ctopt

# Curvatures at every scale leave no linear rate to be had.
f, w0 = ctopt.problems.Quadratic(np.geomspace(1e-9, 1, 100)), np.ones(100)
runs = {}
for method in ctopt.gradient_descent(), ctopt.nesterov():
    run = ctopt.iterate(method, f, w0, step=1, num_steps=2000)
    rate = ctopt.fit_rate(run.ts, run.values)
    runs[f"{method.label}, 1/k^{rate.rate:.2f}"] = run
    print(f"{method.label}: {rate}")
ctopt.plot.history(runs, x="gradients", ax=panels(1)).set_xscale("log")
save(__file__)
