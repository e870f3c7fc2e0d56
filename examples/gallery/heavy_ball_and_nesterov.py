"""Heavy-Ball and Nesterov differ by one term, Hessian damping, at resolution 1."""

from common import panels, save

import ctopt

f, w0 = ctopt.problems.Quadratic([1, 20]), [1, 1]
momentum = ctopt.CurvatureMomentum(0.1)
methods = ctopt.heavy_ball(momentum), ctopt.nesterov(momentum)
for ax, method in zip(panels(2), methods, strict=True):
    print(f"{method.label}: {ctopt.derive(method).reduced()}")
    result = ctopt.compare(method, f, w0, step=0.004, num_steps=90)
    ctopt.plot.comparison(result, y=1, ax=ax).set_title(method.label)
save(__file__)
