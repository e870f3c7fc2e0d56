"""The lookahead step converges to ISHD, at order 1."""

from common import panels, save

import ctopt

f, w0 = ctopt.problems.Rosenbrock(b=5), [-1, 1.5]
flow = ctopt.ISHD(alpha=0.8, beta=0.05)
method = ctopt.Method(flow, ctopt.LookaheadEuler())
paths = {f"h = {h}": ctopt.iterate(method, f, w0, h, 6 / h) for h in (0.06, 0.02)}
paths["ISHD"] = ctopt.simulate(flow, f, w0, 6)
study = ctopt.convergence(method, f, w0, 6)
print(study)
left, right = panels(2)
ctopt.plot.paths(paths, ax=left)
ctopt.plot.convergence(study, ax=right)
save(__file__)
