"""Hessian damping suppresses oscillation. With its sign flipped, it feeds it."""

from common import panels, save

import ctopt

f, w0 = ctopt.problems.Quadratic([1, 40]), [2, 1]
paths = {
    f"β = {beta}": ctopt.simulate(ctopt.ISHD(1.0, beta), f, w0, 8) for beta in (0, 0.2)
}
left, right = panels(2)
ctopt.plot.paths(paths, ax=left).set_title("ISHD in a narrow valley")

# The variant μv − (β + hγ)g + βg⁺, often printed, is the lookahead step with −β.
runs = {}
for name, beta in {"lookahead step": 0.3, "printed variant (−β)": -0.3}.items():
    method = ctopt.Method(ctopt.ISHD(1.0, beta), ctopt.LookaheadEuler())
    runs[name] = ctopt.iterate(method, lambda w: 2 * w**2, 1.0, 0.1, 100)
    print(f"{name}: spectral radius {ctopt.spectral_radius(method, [4], 0.1):.6f}")
ctopt.plot.history(runs, ax=right).set_title("The sign of β, on f = 2w²")
save(__file__)
