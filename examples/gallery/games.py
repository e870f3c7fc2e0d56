"""On the game xy, two methods share one ODE. Their high-resolution ODEs part them."""

from common import panels, save

import ctopt

game, w0, step = ctopt.problems.bilinear_game(), [1, 0], 0.1
cases = [
    (ctopt.gradient_descent(), ctopt.gradient_descent_hrde(step)),
    (ctopt.optimistic(), ctopt.optimistic_hrde(step)),
]
*planes, regions = panels(3)
for ax, (method, literal) in zip(planes, cases, strict=True):
    low, high = (ctopt.derive(method, resolution) for resolution in (0, 1))
    print(f"{method.label}:\n  {low}\n  {high}")
    paths = {
        "low resolution": ctopt.simulate(low.flow(step), game, w0, 15),
        "high resolution": ctopt.simulate(literal, game, w0, 15),
    }
    iterates = ctopt.iterate(method, game, w0, step, 150, every=3)
    ax.plot(*iterates.ws.T, "k.", markersize=4, zorder=3, label="iterates")
    ctopt.plot.paths(paths, ax=ax).set_title(method.label)
ctopt.plot.stability([method for method, _ in cases], extent=2.2, ax=regions)
save(__file__)
