"""Restarts turn Nesterov's 1/k² into a linear rate, in steps and in continuous time."""

import numpy as np
from common import panels, save

import ctopt

f, w0 = ctopt.problems.Quadratic(np.geomspace(0.002, 1, 30)), np.ones(30)
methods = {"no restart": ctopt.nesterov()}
methods |= {
    rule: ctopt.nesterov(restart=rule) for rule in ("gradient", "function", "speed")
}
methods["known curvature"] = ctopt.nesterov(strong_convexity=0.002)
runs = {name: ctopt.iterate(m, f, w0, 1, 500) for name, m in methods.items()}
paths = {
    rule or "no restart": ctopt.simulate(
        ctopt.su_boyd_candes(), f, w0, 500, restart=rule
    )
    for rule in (None, "gradient", "speed")
}
for name, run in runs.items():
    print(f"{name}: f = {run.values[-1]:.1e}")
left, right = panels(2)
ctopt.plot.history(runs, x="gradients", ax=left).set_title("Nesterov's method")
ctopt.plot.history(paths, ax=right).set_title("Its flow")
save(__file__)
