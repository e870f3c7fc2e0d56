"""A more accurate estimate of the next displacement amplifies more noise."""

import numpy as np
from common import panels, save

import ctopt

estimators = {
    "moving average, 0.7": ctopt.MovingAverage(0.7),
    "last displacement": ctopt.LastDisplacement(),
    "(3/2, −1/2)": ctopt.AdamsBashforth(),
    "(2, −1)": ctopt.PolynomialExtrapolation(1),
    "(3, −3, 1)": ctopt.PolynomialExtrapolation(2),
}
steps = np.geomspace(1e-3, 0.1, 30)
rng = np.random.default_rng(0)
smooth = np.exp(np.arange(-50, 2)[:, None] * steps)[..., None]

for ax, noise in zip(panels(2), (0, 1e-5), strict=True):
    path = smooth + noise * rng.normal(size=(52, 30, 400))
    *past, _ = np.diff(path, axis=0)
    for name, inertia in estimators.items():
        memory = [0.0] * inertia.memory
        for displacement in past:
            estimate, *memory = inertia(displacement, *memory)
        miss = np.sqrt(np.mean((estimate - (smooth[-1] - smooth[-2])) ** 2, axis=1))
        ax.loglog(steps, miss, label=name)
        print(f"noise {noise:g}, {name}: misses by {miss[0]:.1e} at h = {steps[0]:g}")
    ax.set(
        title=f"Noise of size {noise:g}",
        xlabel="step $h$",
        ylabel="error of the estimate",
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize="small")
save(__file__)
