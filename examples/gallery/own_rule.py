"""A three-line rule, from its text to LaTeX to a measured order."""

import numpy as np
from common import SMALL, breast_cancer, panels, save

import ctopt


@ctopt.rule
def halfway(grad, step, k, x, x_prev):
    ahead = x + (x - x_prev) / 2
    return x + (x - x_prev) / 4 - step * grad(ahead)


print(ctopt.derive(halfway, 2))
print(ctopt.derive(halfway, 2).reduced().latex())
f = ctopt.problems.LogisticRegression(*breast_cancer(), l2=0.01)
studies = {
    f"resolution {r}": ctopt.convergence(halfway, f, np.zeros(30), 2, resolution=r)
    for r in range(2 if SMALL else 4)
}
ctopt.plot.convergence(studies, ax=panels(1))
save(__file__)
