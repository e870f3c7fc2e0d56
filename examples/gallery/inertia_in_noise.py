"""The inertia estimators on real minibatches, each at its best step and momentum."""

import jax
import numpy as np
from common import SMALL, digits, panels, save, softmax_loss

import ctopt

estimators = {
    "moving average, 0.7": ctopt.MovingAverage(0.7),
    "last displacement": ctopt.LastDisplacement(),
    "(3/2, −1/2)": ctopt.AdamsBashforth(),
    "(2, −1)": ctopt.PolynomialExtrapolation(1),
    "(3, −3, 1)": ctopt.PolynomialExtrapolation(2),
}
if SMALL:
    estimators = {
        name: estimators[name] for name in ("last displacement", "(3, −3, 1)")
    }
f, w0 = ctopt.Minibatch(softmax_loss, digits(), batch_size=16), np.zeros((64, 10))
num_steps = 100
keys = jax.random.split(jax.random.key(0), 2 if SMALL else 16)
steps = np.geomspace(0.01, 2, 4 if SMALL else 16)
momenta = np.array([0.5, 0.9])


def final_values(inertia):
    """By momentum and step, as a mean over the keys."""

    def run(momentum, step, index):
        method = ctopt.extrapolated(inertia, momentum)
        options = {"key": keys[index], "every": num_steps, "throw": False}
        return f(ctopt.iterate(method, f, w0, step, num_steps, **options).w)

    grid = np.meshgrid(momenta, steps, np.arange(len(keys)), indexing="ij")
    values = ctopt.sweep(run, *map(np.ravel, grid)).reshape(grid[0].shape)
    return np.nan_to_num(values.mean(axis=-1), nan=np.inf)


axes, ranking = panels(len(momenta)), []
for name, inertia in estimators.items():
    values = final_values(inertia)
    ranking.append((*values.min(axis=1)[::-1].tolist(), name))
    for ax, row in zip(axes, values, strict=True):
        ax.loglog(steps, row, label=name)
ranking.sort()
for high, low, name in ranking:
    print(f"f = {high:.3f} at μ = {momenta[1]}, {low:.3f} at μ = {momenta[0]}: {name}")
for ax, momentum in zip(axes, momenta, strict=True):
    ax.set(title=f"μ = {momentum}", xlabel="step", ylim=(0.25, 3))
    ax.set_ylabel(f"mean f after {num_steps} steps")
    ax.spines[["top", "right"]].set_visible(False)
axes[0].legend(frameon=False, fontsize="small")
save(__file__)
