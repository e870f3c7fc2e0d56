"""Nesterov's iterates moving along their high-resolution flow."""

import numpy as np
from common import SMALL, panels
from matplotlib.animation import FuncAnimation

import ctopt

f, w0, step, count = (
    ctopt.problems.Rosenbrock(b=5),
    [-1, 1.5],
    0.002,
    8 if SMALL else 180,
)
method = ctopt.nesterov(strong_convexity=0.2)
equation = ctopt.derive(method, resolution=2)
ts = equation.delta(step) * np.arange(count + 1)
path = ctopt.simulate(equation.flow(step), f, w0, ts[-1], ts=ts)
iterates = np.asarray(ctopt.iterate(method, f, w0, step, count).ws)

ax = panels(1)
(trail,) = ax.plot([], [], ".", color="#D55E00", zorder=3, label="Nesterov's iterates")
ctopt.plot.paths({"flow at resolution 2": path}, ax=ax)
ax.figure.canvas.draw()
ax.figure.set_layout_engine("none")
draw = lambda k: trail.set_data(iterates[max(k - 14, 0) : k + 1].T)
FuncAnimation(ax.figure, draw, range(0, count + 1, 3)).save(
    "animation.gif", "pillow", 15, 70
)
